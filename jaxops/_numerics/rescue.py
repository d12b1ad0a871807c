"""Runs the quick form of a portable rule, and the careful one only if the data needs it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.extended import Extended, NumberType, Plain
from jaxops._numerics.floats import with_derivatives_of
from jaxops._numerics.scan_axis import ScanAxis

Tree = TypeVar("Tree")

# Up to this many steps, the careful form costs less than a branch around it.
_BRANCH_THRESHOLD = 256
_MODERATE = 2.0**20


@jax.custom_batching.custom_vmap
def _everywhere(flags: Array) -> Array:
    return flags.all()


@_everywhere.def_vmap
def _in_every_example(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    # With a verdict for each example, vmap would run both branches.
    return _everywhere(flags), False


def _are_few(steps: int) -> bool:
    return isinstance(steps, int) and steps <= _BRANCH_THRESHOLD


def quick_or_careful(is_sound: Array, quick: Tree, careful: Callable[[], Tree], steps: int) -> Tree:
    """Take `quick` where it is sound, and elsewhere `careful()`, which makes `steps` additions."""

    def mend() -> Tree:
        return jax.tree.map(lambda a, b: jnp.where(is_sound, a, b), quick, careful())

    return mend() if _are_few(steps) else lax.cond(_everywhere(is_sound), lambda: quick, mend)


def plain_or_extended(
    rule: Callable[[NumberType], Tree], scan_axis: ScanAxis, factors: Array, *terms: Array
) -> Tree:
    """Evaluate `rule`, which multiplies runs of `factors` on `scan_axis`, and some `terms`.

    It runs in plain floats if no partial result can leave their range and come back, which holds
    if the factors only shrink or their running product stays moderate. Its derivatives, which
    are an op's second ones, always run in plain floats.
    """
    quick = rule(Plain)
    if _are_few(scan_axis.steps(factors)):
        return with_derivatives_of(quick, rule(Extended))

    def is_moderate(x: Array) -> Array:
        return (jnp.abs(x) <= _MODERATE) & (jnp.abs(x) >= 1 / _MODERATE)

    factors, terms = lax.stop_gradient((factors, terms))
    shrinks = (jnp.abs(factors) <= 1).all()
    is_steady = is_moderate(scan_axis.products(Plain(factors)).value()).all()
    for term in terms:
        shrinks &= (jnp.abs(term) <= _MODERATE).all()
        is_steady &= (is_moderate(term * _MODERATE) | is_moderate(term) | (term == 0)).all()
    is_sound = _everywhere(shrinks | is_steady)
    chosen = lax.cond(is_sound, lambda: lax.stop_gradient(quick), lambda: rule(Extended))
    return with_derivatives_of(quick, chosen)


def running_products(scan_axis: ScanAxis, x: Array) -> Array:
    return plain_or_extended(lambda number: scan_axis.products(number.of(x)).value(), scan_axis, x)
