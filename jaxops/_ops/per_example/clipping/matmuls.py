"""The matmuls of clipping, each with the most that it can be off.

An H100 multiplies bfloat16 numbers fifteen times as fast as float32 ones, and exactly. So on a GPU
or TPU, a float32 factor is taken as two bfloat16 pieces, and what they leave out is allowed for.
XLA's own `BF16_BF16_F32_X3` does not say how it rounds, and older GPUs refuse it.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.steering import unmerged
from jaxops._core.target import current_target
from jaxops._numerics.floats import rounded_as

_BF16 = np.dtype(jnp.bfloat16)
# With fewer multiplications for each example, the pieces would take longer than they save.
_LEAST_WORK = 2**13


def rounding(terms: float, dtype: np.dtype) -> float:
    """The most that a sum of products can be off, as a share of the sum of their magnitudes."""
    return math.expm1((terms + 4) * float(jnp.finfo(dtype).eps) / 2)


def _dot(x: Array, y: Array, axis: int, dtype: np.dtype) -> Array:
    """Over the same `axis` of both, which is one of their last two."""
    shared = tuple(range(x.ndim - 2))
    # By default, GPUs and TPUs round float32 operands to about three digits.
    precision = lax.Precision.DEFAULT if x.dtype == _BF16 else lax.Precision.HIGHEST
    return lax.dot_general(x, y, (((axis,), (axis,)), (shared, shared)), precision, dtype)


def exact_sum(left: Array, right: Array, dtype: np.dtype) -> Array:
    """`left.mT @ right`, with no rounding but that of `dtype`."""
    return _dot(left.astype(dtype), right.astype(dtype), left.ndim - 2, dtype)


def _pieces(x: Array) -> list[Array]:
    """Their sum is within `2**-17` of `x`, and any second one is at most `2**-8` of it."""
    if x.dtype == _BF16:
        return [x]
    x, largest = x.astype(np.float32), float(jnp.finfo(_BF16).max)
    high = jnp.clip(rounded_as(x, _BF16), -largest, largest)
    return [high.astype(_BF16), rounded_as(x - high, _BF16).astype(_BF16)]


def _left_out(*dtypes: np.dtype) -> float:
    """Of a product: what each split drops, and with two splits the product of the small pieces."""
    return (0, 2.0**-17, 2.0**-15)[sum(dtype != _BF16 for dtype in dtypes)]


def _of_tensor_cores(terms: int, *dtypes: np.dtype) -> float:
    """They may truncate, so each sum is off by a whole unit. Pieces add under 2% of magnitude."""
    return 1.02 * (rounding(2 * terms + 8, np.dtype(np.float32)) + _left_out(*dtypes))


def _takes_pieces(work: int, dtype: np.dtype) -> bool:
    target = current_target()
    is_accelerator = target.is_gpu or target.platform == "tpu"
    is_wanted = dtype == np.float32 and work >= _LEAST_WORK and not target.is_differentiated
    return is_accelerator and is_wanted


class Gram(NamedTuple):
    """`x @ x.mT`."""

    dtype: np.dtype
    work: int  # multiplications for each example

    def __call__(self, x: Array) -> Array:
        dot = functools.partial(_dot, axis=x.ndim - 1, dtype=self.dtype)
        if not _takes_pieces(self.work, self.dtype):
            return dot(*[x.astype(self.dtype)] * 2)
        high, *low = _pieces(x)
        if not low:
            return dot(high, high)
        across = dot(unmerged(high), *low)
        return dot(high, high) + (across + across.mT)

    def rounding(self, width: int, dtype: np.dtype) -> float:
        if _takes_pieces(self.work, self.dtype):
            return _of_tensor_cores(width, dtype, dtype)
        return rounding(width, self.dtype)


class BatchSum(NamedTuple):
    """`left.mT @ right` over all the examples' tokens, where the narrower has been scaled."""

    dtype: np.dtype  # of the scaled factor
    wide_dtype: np.dtype
    shape: tuple[int, ...]  # of the narrower factor: (matrices, examples, tokens, size)
    width: int  # of the wider

    @property
    def takes_pieces(self) -> bool:
        return _takes_pieces(self.shape[0] * math.prod(self.shape[2:]) * self.width, self.dtype)

    @property
    def _joins_pieces(self) -> bool:
        """Whether one matmul of joined pieces moves fewer bytes than adding up several results."""
        _, examples, tokens, size = self.shape
        return not jax.export.is_symbolic_dim(examples) and examples * tokens < 2 * size

    def __call__(self, left: Array, right: Array) -> Array:
        left, right = (lax.collapse(x, 1, 3) for x in (left, right))
        if not self.takes_pieces:
            return exact_sum(left, right, self.dtype)
        (high, *low), (their_high, *their_low) = _pieces(left), _pieces(right)
        pairs = [*((x, their_high) for x in low), *((high, y) for y in their_low)]
        pairs.append((high, their_high))
        if self._joins_pieces:
            lefts, rights = zip(*pairs, strict=True)
            pairs = [(jnp.concatenate(lefts, 1), jnp.concatenate(rights, 1))]
        return functools.reduce(jnp.add, (_dot(x, y, 1, self.dtype) for x, y in pairs))

    def rounding(self) -> float:
        """For one example, as a share of the sum of its tokens' sizes."""
        tokens = self.shape[2]
        if not self.takes_pieces:
            return rounding(tokens, self.dtype)
        pairs = 2 + (self.wide_dtype != _BF16) if self._joins_pieces else 1
        return _of_tensor_cores(tokens * pairs, self.dtype, self.wide_dtype)
