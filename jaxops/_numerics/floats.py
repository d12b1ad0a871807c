"""Exact scaling by powers of two, and other care that floating-point ranges need."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.dtypes import compute_dtype, largest_exponent
from jaxops._core.target import current_target

Tree = TypeVar("Tree")


def unshared(arrays: Tree) -> Tree:
    """`arrays`, such that what is computed from them is not merged with the same work elsewhere.

    On a GPU, XLA tends to write out an array that several passes share, however cheap it is.
    """
    return lax.optimization_barrier(arrays) if current_target().is_gpu else arrays


def rounded_as(x: Array, dtype: DTypeLike) -> Array:
    """`x` in its own type, with only the digits of `dtype`. XLA may elide a round trip."""
    return lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


def _bits_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"int{jnp.finfo(dtype).bits}")


def _has_bits(dtype: DTypeLike) -> bool:
    """A TPU emulates float64, and its compiler has refused to bitcast that (jax#21108)."""
    return dtype != np.float64 or current_target().is_cpu_or_gpu


def _halving_steps(dtype: DTypeLike) -> list[int]:
    """Powers of two, largest first, some of which add up to any exponent."""
    return [1 << bit for bit in reversed(range(largest_exponent(dtype).bit_length()))]


def mantissa_and_exponent(x: Array) -> tuple[Array, Array]:
    """For a normal number: the mantissa, from 1 to 2 in size, and the exponent as a float."""
    if _has_bits(x.dtype):
        digits, bias = int(jnp.finfo(x.dtype).nmant), largest_exponent(x.dtype) + 1
        bits = lax.bitcast_convert_type(x, _bits_dtype(x.dtype))
        field = bits & ((2 * bias + 1) << digits)
        mantissa = lax.bitcast_convert_type(bits ^ field | bias << digits, x.dtype)
        return mantissa, ((field >> digits) - bias).astype(x.dtype)
    exponent = jnp.zeros_like(x)
    for step in _halving_steps(x.dtype):
        is_large, is_small = jnp.abs(x) >= 2.0**step, jnp.abs(x) < 2.0 ** (1 - step)
        x *= jnp.where(is_large, 2.0**-step, jnp.where(is_small, 2.0**step, 1))
        exponent += jnp.where(is_large, step, jnp.where(is_small, -step, 0)).astype(x.dtype)
    return x, exponent


def exponent_of(x: Array) -> Array:
    """`floor(log2(abs(x)))` in the dtype of `x`; 0 for zero, inf and NaN. It has no derivative."""
    limit = largest_exponent(x.dtype)
    exponent = jnp.clip(mantissa_and_exponent(lax.stop_gradient(x))[1], -limit, limit)
    return jnp.where((x == 0) | ~jnp.isfinite(x), 0, exponent)


def power_of_two(exponent: Array) -> Array:
    """`2**exponent` for whole exponents, held within the normal numbers."""
    dtype, limit = exponent.dtype, largest_exponent(exponent.dtype)
    exponent = jnp.clip(exponent, -limit, limit)
    if _has_bits(dtype):
        digits = int(jnp.finfo(dtype).nmant)
        # This sum has the exponent's field in its last bits, and is far quicker than a conversion.
        field = lax.bitcast_convert_type(exponent + (2.0**digits + limit + 1), _bits_dtype(dtype))
        return lax.bitcast_convert_type(field << digits, dtype)
    power, size = jnp.ones_like(exponent), jnp.abs(exponent).astype(np.int32)
    for step in _halving_steps(dtype):
        power *= jnp.where(size & step == 0, 1, jnp.where(exponent < 0, 2.0**-step, 2.0**step))
    return power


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
