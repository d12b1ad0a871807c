"""Sums that neither drift nor overflow on the way."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import is_complex, is_float, largest_exponent
from jaxops._core.target import current_target, xla_may_be_before, xla_may_be_from

Tree = TypeVar("Tree")

HEADROOM = 2.0**32  # dividing by this leaves room to add more terms than any array has


def opaque_product(x: Array, scale: float) -> Array:
    """`x * scale`, with `scale` kept apart from the factors that made `x`.

    XLA merges scalar factors, even past a barrier, and even if that overflows or underflows.
    jaxlib 0.12 has stopped doing so on a CPU. Other platforms have not been tried.
    """
    if current_target().platform == "cpu" and not xla_may_be_before(0, 12):
        return x * scale
    return x * jnp.where(jnp.isfinite(x), np.array(scale, x.dtype), 1)


def has_accumulator(x: Array) -> bool:
    """Whether `x` is float32 where there is float64, which has room for its sums and squares."""
    return x.dtype == np.float32 and current_target().is_cpu_or_gpu


def to_accumulator(x: Array) -> Array:
    return x.astype(np.float64) if has_accumulator(x) else x


def unfused_sum(total: Array, terms: int) -> Array:
    """`total`, kept apart from what reads it if it is a long float64 sum on a CPU.

    Fused with its rounding to float32, a sum of broadcast terms takes five times as long there.
    """
    target = current_target()
    if target.platform != "cpu" or not xla_may_be_from(0, 12) or target.is_differentiated:
        return total
    is_long = not jax.export.is_symbolic_dim(terms) and terms >= 16
    return lax.optimization_barrier(total) if is_long and total.dtype == np.float64 else total


def guarded_sum(add_up: Callable[[Tree], Any], x: Tree) -> Any:
    """The linear `add_up(x)`, even where a partial sum overflows. It may come in float64."""
    first = jax.tree.leaves(x)[0]
    if is_complex(first):  # which comes alone
        parts: list[Any] = [lax.real(first), lax.imag(first)]
        return lax.complex(*(guarded_sum(add_up, part) for part in parts))
    leaves, tree = jax.tree.flatten(x)
    totals = (
        add_up(jax.tree.unflatten(tree, each)) for each in zip(*map(tries, leaves), strict=True)
    )
    return jax.tree.map(best_try, *totals)


def tries(x: Array) -> tuple[Array, ...]:
    """`x` in each form that a guarded sum adds up."""
    return (x, opaque_product(x, 1 / HEADROOM)) if _needs_second_try(x) else (to_accumulator(x),)


def best_try(total: Array, shrunk: Array | None = None) -> Array:
    return total if shrunk is None else jnp.where(jnp.isfinite(total), total, shrunk * HEADROOM)


def guarded_dot(add_up: Callable[[Array], Array], x: Array, y: Array | None) -> Array:
    """`guarded_sum(add_up, x * y)`, even where the products overflow. None stands for ones."""
    if y is None:
        return guarded_sum(add_up, x)
    total = add_up(to_accumulator(x) * to_accumulator(y))
    if not _needs_second_try(x):
        return total
    # Leaves room for the largest products, and for any number of them.
    room = 2.0 ** (largest_exponent(x.dtype) // 2 + 17)
    shrunk = add_up(opaque_product(x, 1 / room) * opaque_product(y, 1 / room))
    return jnp.where(jnp.isfinite(total), total, opaque_product(opaque_product(shrunk, room), room))


def product_rule(
    product: Callable[[Array, Any], Array], factors: Sequence[Any], tangents: Sequence[Any]
) -> Array:
    """The tangent of a bilinear `product`. A tangent may be None, for zeros."""
    (x, y), (dx, dy) = factors, tangents
    pairs = [(dx, y)] * (dx is not None) + [(x, dy)] * (dy is not None)
    return functools.reduce(jnp.add, itertools.starmap(product, pairs))


def summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return (guarded_sum(lambda x: x.sum(axes), x) if axes else x).reshape(shape)


def _needs_second_try(x: Array) -> bool:
    """Choosing between two sums is not linear in form, so a differentiated rule takes the first."""
    return is_float(x) and not has_accumulator(x) and not current_target().is_differentiated
