"""Euclidean norms whose squares neither overflow nor underflow."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.floats import (
    exponent_of,
    largest_exponent,
    power_of_two,
    sqrt_with_flat_zero,
    with_derivatives_of,
)
from jaxops._numerics.groups import Groups
from jaxops._numerics.rescue import quick_or_careful

# Arrays that are grouped alike, so that one norm spans a group of each.
Parts = Sequence[tuple[Groups, Array]]


def scaled_norm(parts: Parts) -> tuple[Array, Array]:
    """A power of two near each norm, and the norm divided by it."""
    squares = sum_over([(groups, x * x) for groups, x in parts])

    def rescaled() -> tuple[Array, Array]:
        peak = functools.reduce(jnp.maximum, (groups.max(jnp.abs(x)) for groups, x in parts))
        return exponent_of(peak), _scaled(parts, power_of_two(exponent_of(peak)))[1]

    # Above this, the squares that underflowed cannot have mattered.
    limit = largest_exponent(squares.dtype)
    is_sound = jnp.isfinite(squares) & (squares > 2.0 ** -(limit // 2))
    quick = jnp.zeros_like(squares), jnp.sqrt(squares)
    steps = sum(x.size for _, x in parts) - squares.size
    exponent, root = quick_or_careful(is_sound, quick, rescaled, steps)
    final = jnp.clip(exponent + exponent_of(root), -limit, limit)
    return power_of_two(final), root * power_of_two(exponent - final)


def directions(parts: Parts, scale: Array, root: Array) -> tuple[list[Array], Array]:
    """From what `scaled_norm` gave: the parts divided by `scale`, and `root` with derivatives."""
    scaled, model = _scaled(parts, scale)
    return scaled, with_derivatives_of(model, root)


def _scaled(parts: Parts, scale: Array) -> tuple[list[Array], Array]:
    scaled = [(groups, x * groups.spread(1 / scale)) for groups, x in parts]
    root = sqrt_with_flat_zero(sum_over([(groups, x * x) for groups, x in scaled]))
    return [x for _, x in scaled], root


def sum_over(parts: Parts) -> Array:
    return functools.reduce(jnp.add, (groups.sum(x) for groups, x in parts))
