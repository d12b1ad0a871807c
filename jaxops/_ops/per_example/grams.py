"""The norm of a gradient from the Gram matrices of its factors, and the most that it could be.

For factors `a` and `g`, the squared norm is `sum((a @ a.T) * (g @ g.T))`. That sum can cancel, so
each rounding in it is allowed for at its worst.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import traced_once
from jaxops._numerics.floats import scale_of, sqrt_with_flat_zero
from jaxops._ops.per_example.gradients import InFactors, Tokens, einsum
from jaxops._ops.per_example.scaling import along, norms_of

# The worst rounding of a dot product grows with its length, so a wide factor is taken in blocks.
_BLOCK_WIDTH = 512


class Measures(NamedTuple):
    """For each example, over the parameters whose tokens may cancel."""

    norms: Array
    ceilings: Array  # with all that rounding could hide in the norm, or add to the batch's sum
    uncancelled: Array  # the norm if no token cancelled another, times `FINEST_SHARE`


# Of the size of its tokens, float32 keeps about three digits of a gradient that is this small.
FINEST_SHARE = 2.0**-14


class _Gram(NamedTuple):
    entries: Array  # (examples, matrices, tokens, tokens)
    errors: Array  # the most that each is off


def _rounding(terms: int, dtype: np.dtype) -> float:
    """The most that a sum of products can be off, as a share of the sum of their magnitudes."""
    return math.expm1((terms + 4) * float(jnp.finfo(dtype).eps) / 2)


def _lengths(entries: Array) -> Array:
    return sqrt_with_flat_zero(jnp.diagonal(entries, 0, 2, 3))


def _gram(x: Array, dtype: np.dtype) -> _Gram:
    def of_block(block: Array) -> tuple[Array, Array]:
        """Its Gram matrix and, by Cauchy and Schwarz, a bound on that of its magnitudes."""
        entries = einsum("bgtm,bgsm->bgts", *[block.astype(dtype)] * 2)
        lengths = _lengths(entries)
        return entries, lengths[..., None] * lengths[..., None, :]

    def add_block(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        block = lax.dynamic_slice_in_dim(x, index * _BLOCK_WIDTH, _BLOCK_WIDTH, axis=3)
        return jax.tree.map(jnp.add, sums, of_block(block))

    width = x.shape[-1]
    count = (width - 1) // _BLOCK_WIDTH if width > 2 * _BLOCK_WIDTH else 0
    sums = of_block(x[..., count * _BLOCK_WIDTH :])
    entries, magnitudes = lax.fori_loop(0, count, add_block, sums) if count else sums
    # The lengths come from sums that are rounded too.
    share = _rounding(_BLOCK_WIDTH + count if count else width, dtype)
    return _Gram(entries, magnitudes * (share / (1 - share)))


def _with_one_hot_tokens(gram: _Gram, vectors: Array, ids: Array) -> _Gram:
    """The Gram matrix of `vectors`, extended by a one-hot vector for each id. That is exact."""
    entries, errors = gram
    across = jnp.take_along_axis(vectors[:, 0], ids[:, None], axis=2).astype(entries.dtype)
    same = (ids[:, :, None] == ids[:, None]).astype(entries.dtype)
    return _Gram(
        jnp.block([[entries[:, 0], across], [across.mT, same]])[:, None],
        jnp.pad(errors, [(0, 0)] * 2 + [(0, ids.shape[1])] * 2),
    )


@traced_once
def _measure(part: InFactors, *, dtype: np.dtype) -> tuple[Array, ...]:
    """A power of two for each example. In that unit: the squared norm, what rounding could hide
    in it, the squared norm with no cancelling, and the share of that norm that a matmul rounds.
    """
    assert part.products
    weights, left_vectors, right_vectors = part.products
    left = _gram(left_vectors, dtype)
    if part.lookups:
        rows = Tokens.of(part.lookups.rows[:, None])
        left = _with_one_hot_tokens(left, left_vectors, part.lookups.ids)
        right_vectors = jnp.concatenate([right_vectors, rows.vectors], axis=2)
        weights = jnp.concatenate([weights, rows.sizes], axis=2)
    right = _gram(right_vectors, dtype)
    _, matrices, tokens = weights.shape
    of_sum = _rounding(tokens, weights.dtype)

    unit = scale_of(weights.max(axis=(1, 2)), weights.dtype)
    weights = (weights * along(1 / unit, weights)).astype(dtype)

    def total(entries: Array) -> Array:
        # Row by row: as one sum, its rounding could grow with the square of the tokens.
        return ((entries * weights[..., None, :]).sum(3) * weights).sum((1, 2))

    products = left.entries * right.entries
    hidden = (
        left.errors * jnp.abs(right.entries)
        + right.errors * (jnp.abs(left.entries) + left.errors)
        + _rounding(tokens * (1 + matrices), dtype) * jnp.abs(products)
    )
    sizes = (_lengths(products) * weights).sum(2)
    return (
        unit,
        total(products),
        total(hidden),
        jnp.square(sizes).sum(1),
        jnp.full_like(unit, of_sum),
    )


def measure(parts: Sequence[InFactors], dtype: np.dtype) -> Measures:
    """With Gram matrices in `dtype`. The results have the dtype of the factors."""
    each = zip(*(_measure(part, dtype=dtype) for part in parts), strict=True)
    units, squares, hidden, uncancelled, of_sum = (jnp.stack(xs, axis=1) for xs in each)
    squares, uncancelled = jnp.maximum(squares, 0), sqrt_with_flat_zero(uncancelled)
    ceilings = sqrt_with_flat_zero(squares + hidden) + of_sum.astype(dtype) * uncancelled
    in_units = sqrt_with_flat_zero(squares), ceilings, FINEST_SHARE * uncancelled
    return Measures(*(norms_of(x.astype(units.dtype) * units) for x in in_units))
