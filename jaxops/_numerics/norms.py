"""Euclidean norms whose squares neither overflow nor underflow."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import largest_exponent
from jaxops._core.sums import has_accumulator, to_accumulator
from jaxops._core.target import current_target
from jaxops._numerics.floats import exponent_of, power_of_two, scale_of, sqrt_with_flat_zero
from jaxops._numerics.groups import Groups, Slices

# Arrays that are grouped alike, so that one norm spans a group of each.
Parts = Sequence[tuple[Groups, Array]]


def is_one_element(parts: Parts) -> bool:
    """Whether each norm is a magnitude, which needs no square and no root."""
    groups = parts[0][0]
    return len(parts) == 1 and isinstance(groups, Slices) and groups.view.length == 1


def scaled_norm(parts: Parts) -> tuple[Array, Array]:
    """A power of two near each norm, and the norm divided by it."""
    dtype = parts[0][1].dtype

    def split(norm: Array) -> tuple[Array, Array]:
        scale = scale_of(norm, dtype)
        return scale.astype(dtype), (norm / scale).astype(dtype)

    if is_one_element(parts):
        return split(sum_over([(groups, jnp.abs(x)) for groups, x in parts]))
    if has_accumulator(parts[0][1]):
        return split(_norm([(groups, to_accumulator(x)) for groups, x in parts]))

    peak = functools.reduce(jnp.maximum, (groups.max(jnp.abs(x)) for groups, x in parts))
    exponent, limit = exponent_of(peak), largest_exponent(dtype)
    root = _norm(_divided(parts, power_of_two(exponent)))
    final = jnp.clip(exponent + exponent_of(root), -limit, limit)
    return power_of_two(final), root * power_of_two(exponent - final)


def directions(parts: Parts, scale: Array, root: Array) -> tuple[list[Array], Array]:
    """From what `scaled_norm` gave: the parts divided by `scale`, and `root` with derivatives."""
    scaled = _divided(parts, scale)
    return [x for _, x in scaled], _norm(scaled) if current_target().is_differentiated else root


def _divided(parts: Parts, scale: Array) -> Parts:
    return [(groups, x * groups.spread(1 / scale)) for groups, x in parts]


def _norm(parts: Parts) -> Array:
    return sqrt_with_flat_zero(sum_over([(groups, x * x) for groups, x in parts]))


def sum_over(parts: Parts) -> Array:
    return functools.reduce(jnp.add, (groups.sum(x) for groups, x in parts))
