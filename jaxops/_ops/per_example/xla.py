"""Measures each example's gradient, whole or in factors, and adds up the scaled gradients.

The bound holds because the very arrays that are measured are then added. An example is scaled by
its ceiling: its norm, plus all that rounding could hide in that norm or add to the sum.
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import compute_dtype, is_float, promoted_dtype
from jaxops._core.target import Target, current_target, tracing_for
from jaxops._numerics.floats import (
    computed_once,
    round_toward_zero,
    scale_of,
    sqrt_with_flat_zero,
)
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import scaled_norm
from jaxops._ops.per_example.contract import ClippedSumOptions
from jaxops._ops.per_example.terms import Factored

# By default, GPUs and TPUs round a matmul's operands to about three digits.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)

# A gradient counts as at least this share of its tokens' sizes. Larger tokens that cancel would
# round away the other examples' terms in the sum.
_DEEPEST_CANCELLATION = 2.0**-10


def _norms(x: Array, rank: int = 1) -> Array:
    """The L2 norms over all but the first `rank` axes."""
    scale, root = scaled_norm([(Slices(x.shape, tuple(range(rank, x.ndim))), x)])
    return scale * root


def _along(values: Array, x: Array) -> Array:
    """`values`, to broadcast against the leading axes of `x`."""
    return jnp.expand_dims(values, range(values.ndim, x.ndim))


class _Scaling:
    """What each example is multiplied by, in two steps because `bound / norm` may underflow."""

    def __init__(self, ceilings: Array, bound: Array, where: Array) -> None:
        self.is_added = where & jnp.isfinite(ceilings)
        is_clipped = self.is_added & (ceilings > bound)
        ceilings = jnp.where(is_clipped, ceilings, 1)
        self.first = 1 / scale_of(ceilings, ceilings.dtype)
        second = jnp.where(is_clipped, bound, 1) / (ceilings * self.first)
        self.second = jnp.where(bound >= 0, second, jnp.nan)  # a traced bound cannot be refused

    def apply(self, x: Array) -> Array:
        kept = jnp.where(_along(self.is_added, x), x, 0)
        return kept * _along(self.first, x) * _along(self.second, x)


class _Whole:
    """A parameter whose gradient has been formed for each example."""

    def __init__(self, gradients: Array, dtype: np.dtype) -> None:
        self.gradients = computed_once(gradients.astype(dtype))
        self.norms = self.ceilings = _norms(self.gradients)

    def sum(self, scaling: _Scaling) -> Array:
        return scaling.apply(self.gradients).sum(0)


class _Tokens(NamedTuple):
    """One factor, as a power of two for each token times a finite vector near 1."""

    sizes: Array  # zero for a token of zeros, and inf for one that is not finite
    vectors: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        peaks = jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(lax.stop_gradient(x))).max(-1)
        scales = scale_of(peaks, x.dtype)
        vectors = jnp.where(jnp.isfinite(x), x * _along(1 / scales, x), 0)
        # Derivatives pass through a token of zeros, so there it keeps a size.
        is_plain = jnp.isfinite(peaks) & ((peaks > 0) | current_target().is_differentiated)
        return cls(computed_once(jnp.where(is_plain, scales, peaks)), computed_once(vectors))


class _InFactors:
    """A parameter whose gradient is left in factors, of `(examples, matrices, tokens, size)`."""

    def __init__(self, gradients: Factored, dtype: np.dtype) -> None:
        self.layout, self.dtype = gradients, dtype
        products = jax.vmap(lambda one: one.products(dtype))(gradients)
        lookups = jax.vmap(lambda one: one.lookups(dtype))(gradients)
        self.lookups = lookups and jax.vmap(_merge_repeated_ids)(*lookups)
        self.products = products and (_Tokens.of(products[0]), _Tokens.of(products[1]))
        if not self.products:
            self.norms = self.ceilings = _norms(self.lookups[1])
            return

        left, right = self.products
        weights = left.sizes * right.sizes
        if weights.shape[-1] == 1 and not self.lookups:  # nothing can cancel
            sizes = _norms(left.vectors, 3) * _norms(right.vectors, 3)
            self.norms = self.ceilings = _norms(sizes * weights)
            return

        left_gram, right_vectors = _gram(left.vectors), right.vectors
        if self.lookups:
            ids, rows = self.lookups[0], _Tokens.of(self.lookups[1][:, None])
            left_gram = _with_one_hot_tokens(left_gram, left.vectors, ids)
            right_vectors = jnp.concatenate([right_vectors, rows.vectors], axis=2)
            weights = jnp.concatenate([weights, rows.sizes], axis=2)
        self.norms, self.ceilings = _norms_and_ceilings(
            left_gram, _gram(right_vectors), weights, gradients.matrix_shape
        )

    def sum(self, scaling: _Scaling) -> Array:
        total = jnp.zeros(self.layout.matrix_shape, self.dtype)
        if self.products:
            (left_sizes, left), (right_sizes, right) = self.products
            weights = scaling.apply(left_sizes * right_sizes)[..., None]
            if left.shape[-1] <= right.shape[-1]:
                total = _einsum("bgtm,bgtn->gmn", left * weights, right)
            else:
                total = _einsum("bgtn,bgtm->gnm", right * weights, left).mT
        if self.lookups:
            ids, rows = self.lookups
            total = total[0].at[ids].add(scaling.apply(rows))
        return self.layout.from_matrices(total)


def _merge_repeated_ids(ids: Array, rows: Array) -> tuple[Array, Array]:
    """One example's distinct ids and the sum of each one's rows, padded with rows of zeros."""
    distinct, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=0)
    return distinct, jnp.zeros_like(rows).at[places].add(rows)


def _gram(x: Array) -> Array:
    return _einsum("bgtm,bgsm->bgts", x, x)


def _with_one_hot_tokens(gram: Array, vectors: Array, ids: Array) -> Array:
    """The Gram matrix of `vectors`, extended by a one-hot vector for each id."""
    across = jnp.take_along_axis(vectors[:, 0], ids[:, None], axis=2)
    same = (ids[:, :, None] == ids[:, None]).astype(gram.dtype)
    return jnp.block([[gram[:, 0], across], [across.mT, same]])[:, None]


def _norms_and_ceilings(
    left: Array, right: Array, weights: Array, matrix_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """From the Gram matrices of the two factors, whose products sum to the squared norm."""
    unit = scale_of(weights.max(axis=(1, 2)), weights.dtype)
    weights = weights * _along(1 / unit, weights)

    def outer(x: Array) -> Array:
        return x[..., None] * x[..., None, :]

    def total(entries: Array) -> Array:
        # Row by row: as one sum, its rounding could grow with the square of the tokens.
        return lax.optimization_barrier((entries * outer(weights)).sum(3)).sum(2).sum(1)

    def rounding(terms: int) -> float:
        """The most that a sum of products can be off, as a share of the sum of their magnitudes."""
        roundoff = float(jnp.finfo(weights.dtype).eps) / 2
        return math.expm1((terms + 4) * roundoff)

    (matrices, rows, columns), tokens = matrix_shape, weights.shape[-1]
    left_norms, right_norms = (sqrt_with_flat_zero(jnp.diagonal(x, 0, 2, 3)) for x in (left, right))
    left_error = rounding(rows) * outer(left_norms)
    right_error = rounding(columns) * outer(right_norms)
    hidden = total(
        left_error * jnp.abs(right)
        + right_error * (jnp.abs(left) + left_error)
        + rounding(2 * tokens + matrices) * jnp.abs(left * right)
    )
    squares = jnp.maximum(total(left * right), 0)
    uncancelled = _norms((left_norms * right_norms * weights).sum(2))
    as_added = sqrt_with_flat_zero(squares + hidden) + rounding(tokens) * uncancelled
    ceilings = jnp.maximum(as_added, _DEEPEST_CANCELLATION * uncancelled)
    return sqrt_with_flat_zero(squares) * unit, ceilings * unit


def _sums_and_norms(
    options: ClippedSumOptions, arrays: list[Array], bound: Array, where: Array
) -> list[Array]:
    dtype = compute_dtype(promoted_dtype(bound, *filter(is_float, arrays)))
    parts = [
        _InFactors(each, dtype) if isinstance(each, Factored) else _Whole(each, dtype)
        for each in options.gradients.unflatten(arrays)
    ]

    def together(each: list[Array]) -> Array:
        return _norms(jnp.stack([jnp.zeros(where.shape, dtype), *each], axis=1))

    scaling = _Scaling(together([part.ceilings for part in parts]), bound.astype(dtype), where)
    return [*(part.sum(scaling) for part in parts), together([part.norms for part in parts])]


class PortableClippedSum(Portable[ClippedSumOptions]):
    def forward(
        self, options: ClippedSumOptions, arrays: list[Array], bound: Array, where: Array
    ) -> Results:
        *sums, norms = _sums_and_norms(options, arrays, bound, where)
        types = options.parameter_types
        return [
            *(round_toward_zero(x, t.dtype) for x, t in zip(sums, types, strict=True)),
            norms,
        ], {}

    def backward(
        self,
        options: ClippedSumOptions,
        grad: list[Array],
        residuals: Residuals,
        arrays: list[Array],
        bound: Array,
        where: Array,
    ) -> Gradients:
        with tracing_for(Target(current_target().platform, is_differentiated=True)):
            results, pull = jax.vjp(
                functools.partial(_sums_and_norms, options), arrays, bound, where
            )
            return pull([g.astype(x.dtype) for g, x in zip(grad, results, strict=True)])
