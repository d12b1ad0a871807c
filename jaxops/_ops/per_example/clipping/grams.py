"""The norm of a gradient from the Gram matrices of its factors, and the most that it could be.

For factors `a` and `g`, the squared norm is `sum((a @ a.T) * (g @ g.T))`. That sum can cancel, so
each rounding in it is allowed for at its worst.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import compute_dtype
from jaxops._core.steering import overlapping_block
from jaxops._core.sums import has_accumulator, to_accumulator
from jaxops._core.target import current_target, traced_once
from jaxops._numerics.floats import scale_of, sqrt_with_flat_zero
from jaxops._ops.per_example.clipping.gradients import InFactors, Tokens
from jaxops._ops.per_example.clipping.matmuls import Gram, rounding
from jaxops._ops.per_example.clipping.scaling import along, by_group

# The worst rounding of a dot product grows with its length, so a wide factor is taken in blocks.
_BLOCK_WIDTH, _FEW_BLOCKS = 512, 8
_WIDENED_BLOCK = 256  # a copy in float64 is made of only this many columns at a time
# In the batch's matmul, a gradient counts as at least this share of its tokens' sizes. Larger
# tokens that cancel would round away the other examples' terms.
_DEEPEST_CANCELLATION = 2.0**-10


class Measures(NamedTuple):
    """Over the parts whose tokens may cancel, as `(examples, groups)`."""

    norms: Array
    ceilings: Array  # with all that rounding could hide in the norm, or add to the batch's sum
    of_sum: Array  # the latter alone
    least: Array  # the least that it counts as in the batch's sum
    underflow: Array  # the most of the norm that underflow could hide
    longest: Array  # at least the length of any token of either factor


class _Gram(NamedTuple):
    entries: Array  # (matrices, examples, tokens, tokens)
    errors: Array  # the most that each is off


def _lengths(entries: Array) -> Array:
    # Unlike the gather in `jnp.diagonal`, a slice fuses with whatever reads it.
    return sqrt_with_flat_zero(lax.collapse(entries, -2)[..., :: entries.shape[-1] + 1])


def _gram(x: Array, dtype: np.dtype) -> _Gram:
    matrices, _, tokens, width = x.shape
    matmul = Gram(dtype, matrices * tokens * tokens * width)
    is_widened = dtype.itemsize > compute_dtype(x.dtype).itemsize
    size = _BLOCK_WIDTH if width > 2 * _BLOCK_WIDTH else width
    size = min(size, _WIDENED_BLOCK) if is_widened else size
    count = -(-width // size)

    def of_blocks(columns: Array) -> tuple[Array, Array]:
        """Their Gram matrix and, by Cauchy and Schwarz, a bound on that of their magnitudes."""
        blocks = columns.reshape(*x.shape[:3], columns.shape[3] // size, size).swapaxes(2, 3)
        entries = matmul(blocks)
        lengths = _lengths(entries)
        return entries.sum(2), (lengths[..., None] * lengths[..., None, :]).sum(2)

    def add_block(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(jnp.add, sums, of_blocks(overlapping_block(x, index, size)[1]))

    # All blocks at once take few launches, but may need a copy of the factor.
    if count > 1 and (is_widened or (count > _FEW_BLOCKS and current_target().platform == "cpu")):
        zeros = jnp.zeros_like(x, dtype, (*x.shape[:3], tokens))
        entries, magnitudes = lax.fori_loop(0, count, add_block, (zeros, zeros))
    else:
        entries, magnitudes = of_blocks(jnp.pad(x, [(0, 0)] * 3 + [(0, -width % size)]))
    share = matmul.rounding(size, x.dtype) + rounding(count, dtype) * (count > 1)
    # The lengths come from sums that are rounded too.
    return _Gram(entries, magnitudes * (share / (1 - share)))


def _with_one_hot_tokens(gram: _Gram, vectors: Array, ids: Array) -> _Gram:
    """The Gram matrix of `vectors`, extended by a one-hot vector for each id. That is exact."""
    entries, errors = gram
    across = jnp.take_along_axis(vectors, ids[:, :, None], axis=3).astype(entries.dtype)
    same = (ids[..., None] == ids[:, :, None]).astype(entries.dtype)
    return _Gram(
        jnp.block([[entries, across], [across.mT, same]]),
        jnp.pad(errors, [(0, 0)] * 2 + [(0, ids.shape[2])] * 2),
    )


@traced_once
def _measure_tokens(part: InFactors, *, dtype: np.dtype) -> tuple[Array | None, Array]:
    """A power of two for each example, if the part is normalised. In that unit, for each token:
    its terms of the squared norm, what rounding could hide in those, its size and its length.
    """
    assert part.products
    left_vectors, right_vectors, weights = part.products
    left = _gram(left_vectors, dtype)
    if part.lookups:
        rows = part.lookups.rows
        if weights is not None:
            sizes, rows = Tokens.of(rows, rows.dtype)
            weights = jnp.concatenate([weights, sizes], axis=2)
        left = _with_one_hot_tokens(left, left_vectors, part.lookups.ids)
        right_vectors = jnp.concatenate([right_vectors.astype(rows.dtype), rows], axis=2)
    right = _gram(right_vectors, dtype)
    matrices, _, tokens, _ = right_vectors.shape
    later_terms = 0 if has_accumulator(left.entries) else tokens * matrices

    products = left.entries * right.entries
    hidden = (
        left.errors * jnp.abs(right.entries)
        + right.errors * (jnp.abs(left.entries) + left.errors)
        # It is summed by rows. As one sum, its rounding could grow with the square of the tokens.
        + rounding(tokens + later_terms, dtype) * jnp.abs(products)
    )
    lengths = [_lengths(gram.entries) for gram in (left, right)]
    sizes, unit = lengths[0] * lengths[1], None
    if weights is not None:
        unit = scale_of(weights.max(axis=(0, 2)), weights.dtype)
        weights = (weights * along(1 / unit, weights, 1)).astype(dtype)
        pairs = weights[..., None] * weights[..., None, :]
        products, hidden, sizes = products * pairs, hidden * pairs, sizes * weights
    return unit, jnp.stack([products.sum(3), hidden.sum(3), sizes, lengths[0] + lengths[1]])


def _allowances(part: InFactors, dtype: np.dtype, sum_dtype: np.dtype) -> tuple[float, float]:
    """The share of its tokens' sizes that the batch's sum rounds. And the most that underflow hides
    in its squared norm, over the square of its longest token.
    """
    assert part.products
    matrices, _, tokens, _ = part.products.left.shape
    tokens += part.lookups.ids.shape[2] if part.lookups else 0
    of_lookups = rounding(0, sum_dtype) * bool(part.lookups)
    lost = 8.0 * matrices * tokens**2 * sum(part.matrix_shape[1:]) * float(jnp.finfo(dtype).tiny)
    return part.products.matmul(sum_dtype).rounding() + of_lookups, lost


def _over_tokens(alike: Sequence[Array]) -> Array:
    squares, hidden, sizes, lengths = to_accumulator(jnp.stack(alike, -1))
    uncancelled = jnp.square(sizes.sum(2)).sum(0)
    totals = [squares.sum((0, 2)), hidden.sum((0, 2)), uncancelled, lengths.max((0, 2))]
    return jnp.stack(totals).astype(alike[0].dtype)


def _stacked(
    parts: Sequence[InFactors], groups: Sequence[int]
) -> tuple[list[InFactors], list[int]]:
    """Parts of one shape and bound as one part of more matrices, which takes fewer launches."""
    alike: dict[Any, list[InFactors]] = {}
    for index, (part, group) in enumerate(zip(parts, groups, strict=True)):
        types = tuple((x.shape, x.dtype) for x in jax.tree.leaves(part))
        alike.setdefault((group, index if part.lookups else types), []).append(part)
    stacks = [
        replace(
            xs[0], products=jax.tree.map(lambda *a: jnp.concatenate(a), *(x.products for x in xs))
        )
        for xs in alike.values()
    ]
    return stacks, [group for group, _ in alike]


def measure(
    parts: Sequence[InFactors], groups: Sequence[int], bounds: Array, dtype: np.dtype
) -> Array:
    """The `Measures`, stacked and in the dtype of `bounds`, from Gram matrices in `dtype`."""
    if current_target().platform != "cpu":
        parts, groups = _stacked(parts, groups)
    units, of_tokens = zip(*(_measure_tokens(part, dtype=dtype) for part in parts), strict=True)
    alike: dict[Any, list[int]] = {}  # parts with as many tokens are finished in the same passes
    for index, x in enumerate(of_tokens):
        alike.setdefault(x.shape, []).append(index)
    order = [index for indices in alike.values() for index in indices]
    totals = [_over_tokens([of_tokens[index] for index in indices]) for indices in alike.values()]
    squares, hidden, uncancelled, longest = jnp.concatenate(totals, 2)

    allowances = np.array([_allowances(parts[i], dtype, bounds.dtype) for i in order], dtype).T
    squares, uncancelled = jnp.maximum(squares, 0), sqrt_with_flat_zero(uncancelled)
    of_sum, lost = allowances[:1] * uncancelled, allowances[1:] * jnp.square(1 + longest)
    lost = lost if units[0] is None else jnp.zeros_like(lost)  # tokens near 1 do not underflow
    measures = Measures(
        norms=sqrt_with_flat_zero(squares),
        ceilings=sqrt_with_flat_zero(squares + hidden + lost) + of_sum,
        of_sum=of_sum,
        least=_DEEPEST_CANCELLATION * uncancelled,
        underflow=sqrt_with_flat_zero(lost),
        longest=longest,
    )
    stacked = jnp.stack(measures).astype(bounds.dtype)
    if units[0] is not None:
        stacked *= jnp.stack([units[index] for index in order], 1)[None]
    return by_group(stacked, [groups[index] for index in order], len(bounds))
