"""Exact scaling by powers of two, and other care that floating-point ranges need."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.dtypes import compute_dtype, is_float
from jaxops._core.target import current_target

Tree = TypeVar("Tree")

HEADROOM = 2.0**32  # dividing by this leaves room to add more terms than any array has


def opaque(constant: float, like: Array) -> Array:
    """A factor that XLA cannot merge with another, which it does even if that overflows."""
    return lax.optimization_barrier(jnp.asarray(constant, like.dtype))


def unshared(arrays: Tree) -> Tree:
    """`arrays`, such that what is computed from them is not merged with the same work elsewhere.

    On a GPU, XLA tends to write out an array that several passes share, however cheap it is.
    """
    return lax.optimization_barrier(arrays) if current_target().is_gpu else arrays


def computed_once(x: Array) -> Array:
    """`x`, the same in every pass that reads it, so that its peak is equal to one of its elements.

    XLA repeats a cheap producer in each pass, and may round `a * b + c` differently in each.
    """
    target = current_target()
    if target.is_differentiated or not is_float(x):
        return x
    if target.platform != "cpu":
        return lax.optimization_barrier(x)
    # On a CPU, XLA 0.10 fuses across a barrier. It never repeats a division.
    return x / jnp.where(jnp.isnan(x), x, 1)


def upcast(x: Array) -> Array:
    """Half types as float32, and any other type as it is."""
    return x.astype(compute_dtype(x.dtype))


def has_accumulator(x: Array) -> bool:
    """Whether `x` is float32 where there is float64, which has room for its sums and squares."""
    return x.dtype == np.float32 and current_target().is_cpu_or_gpu


def to_accumulator(x: Array) -> Array:
    return x.astype(np.float64) if has_accumulator(x) else x


def rounded_as(x: Array, dtype: DTypeLike) -> Array:
    """`x` in its own type, with only the digits of `dtype`. XLA may elide a round trip."""
    return lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


def guarded_sum(add_up: Callable[[Tree], Any], x: Tree) -> Any:
    """The linear `add_up(x)`, even where a partial sum overflows. It may come in float64."""
    first = jax.tree.leaves(x)[0]
    if not _needs_second_try(first):
        return add_up(jax.tree.map(to_accumulator, x))
    shrunk = add_up(jax.tree.map(lambda x: _times_if_finite(x, 1 / HEADROOM), x))
    return jax.tree.map(lambda y, z: jnp.where(jnp.isfinite(y), y, z * HEADROOM), add_up(x), shrunk)


def guarded_dot(add_up: Callable[[Array], Array], x: Array, y: Array | None) -> Array:
    """`guarded_sum(add_up, x * y)`, even where the products overflow. None stands for ones."""
    if y is None:
        return guarded_sum(add_up, x)
    total = add_up(to_accumulator(x) * to_accumulator(y))
    if not _needs_second_try(x):
        return total
    # Leaves room for the largest products, and for any number of them.
    room = 2.0 ** (largest_exponent(x.dtype) // 2 + 17)
    shrunk = add_up(_times_if_finite(x, 1 / room) * _times_if_finite(y, 1 / room))
    return jnp.where(jnp.isfinite(total), total, shrunk * opaque(room, x) * opaque(room, x))


def summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return (guarded_sum(lambda x: x.sum(axes), x) if axes else x).reshape(shape)


def _needs_second_try(x: Array) -> bool:
    """Choosing between two sums is not linear in form, so a differentiated rule takes the first."""
    return is_float(x) and not has_accumulator(x) and not current_target().is_differentiated


def _times_if_finite(x: Array, scale: float) -> Array:
    # The select stops LLVM from merging the scale with another factor, which could underflow.
    return jnp.where(jnp.isfinite(x), x * opaque(scale, x), x)


def largest_exponent(dtype: DTypeLike) -> int:
    """The largest `e` for which both `2**e` and `2**-e` are normal numbers."""
    return -int(jnp.finfo(dtype).minexp)


def bits_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"int{jnp.finfo(dtype).bits}")


def exponent_of(x: Array) -> Array:
    """`floor(log2(abs(x)))` in the dtype of `x`; 0 for zero, inf and NaN. It has no derivative."""
    limit = largest_exponent(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), bits_dtype(x.dtype))
    all_ones = 2 * limit + 3
    field = (bits >> int(jnp.finfo(x.dtype).nmant)) & all_ones
    exponent = jnp.clip(field - (limit + 1), -limit, limit)
    return jnp.where((x == 0) | (field == all_ones), 0, exponent).astype(x.dtype)


def power_of_two(exponent: Array) -> Array:
    """`2**exponent` for whole exponents, held within the normal numbers."""
    dtype, limit = exponent.dtype, largest_exponent(exponent.dtype)
    field = jnp.clip(exponent, -limit, limit).astype(bits_dtype(dtype)) + (limit + 1)
    return lax.bitcast_convert_type(field << int(jnp.finfo(dtype).nmant), dtype)


def scale_of(x: Array, dtype: DTypeLike) -> Array:
    """A power of two near `abs(x)`, by which division is exact. It and its inverse fit `dtype`."""
    limit = largest_exponent(dtype)
    return power_of_two(jnp.clip(exponent_of(x), -limit, limit))


def reciprocal_or_zero(x: Array) -> Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def sqrt_with_flat_zero(x: Array) -> Array:
    """A square root whose derivatives at zero are zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def gap_below(x: Array, peak: Array) -> Array:
    """`x - peak` for `x <= peak`: -inf for -inf under any peak, and 0 for +inf."""
    # XLA may fuse the product that made `x` into the difference, which is then not 0 at the peak.
    is_peak = x >= peak
    if current_target().is_differentiated:  # a finite peak has a derivative
        is_peak &= jnp.isinf(peak)
    return jnp.where(is_peak, jnp.where(peak == -jnp.inf, peak, 0), x - peak)


def round_toward_zero(x: Array, dtype: DTypeLike) -> Array:
    """Convert to `dtype`, without growing any magnitude if that is a half type."""
    x = x.astype(compute_dtype(dtype))
    if x.dtype == dtype:
        return x
    # On bits, since XLA may elide a round trip through the half type.
    info = jnp.finfo(dtype)
    mask = -1 << (int(jnp.finfo(x.dtype).nmant) - int(info.nmant))
    cut = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32) & mask, x.dtype)
    if dtype == jnp.float16:
        step = float(info.smallest_subnormal)
        cut = jnp.where(jnp.abs(x) < float(info.tiny), jnp.trunc(x / step) * step, cut)
    return cut.astype(dtype)
