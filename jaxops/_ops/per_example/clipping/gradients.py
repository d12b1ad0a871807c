"""One block of a gradient for a batch of examples, in the form that is measured and added.

The bound holds because the very arrays that are measured are then added. XLA would compute a cheap
array again for each use, and might round it differently, so these go through `computed_once`.

The examples lie along axis 1, behind the matrices. That is how a scan stacks them, so no factor
needs to be copied.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import promoted_dtype
from jaxops._core.recomputing import computed_once
from jaxops._core.steering import computed_once_in_place, in_place_if
from jaxops._core.target import current_target, traced_once, xla_may_be_before
from jaxops._numerics.floats import scale_of
from jaxops._ops.per_example.clipping.matmuls import BatchSum, exact_sum
from jaxops._ops.per_example.clipping.scaling import Scaling, along, norms_of
from jaxops._ops.per_example.factoring.layouts import Block, Pattern
from jaxops._ops.per_example.factoring.terms import STATIC, Shape
from jaxops._ops.reduce.api import reduce_norm2

# Up to this many ids are quicker to compare in pairs than to sort.
_FEW_IDS = 256
_LARGE = 2**18  # elements


class Tokens(NamedTuple):
    """One factor, as a power of two for each token times a finite vector near 1."""

    sizes: Array  # zero for a token of zeros, and inf for one that is not finite
    vectors: Array

    @classmethod
    def of(cls, x: Array, dtype: np.dtype) -> Self:
        wide = x.astype(dtype)
        peaks = jnp.where(jnp.isnan(wide), jnp.inf, jnp.abs(lax.stop_gradient(wide))).max(-1)
        scales = scale_of(peaks, dtype)
        vectors = jnp.where(jnp.isfinite(wide), wide * along(1 / scales, x), 0)
        # Derivatives pass through a token of zeros, so there it keeps a size.
        is_plain = jnp.isfinite(peaks) & ((peaks > 0) | current_target().is_differentiated)
        if x.dtype == jnp.bfloat16 and not current_target().is_differentiated:
            vectors = vectors.astype(x.dtype)  # which a power of two has not rounded
        return cls(jnp.where(is_plain, scales, peaks), vectors)


class Products(NamedTuple):
    """Sums over tokens of outer products, as `(matrices, examples, tokens, size)`."""

    left: Array
    right: Array
    weights: Array | None = None  # of each token, once the factors have been normalised

    def normalised(self, dtype: np.dtype) -> "Products":
        """A copy whose squares and scaled values stay in range, whatever the factors hold."""
        left, right = Tokens.of(self.left, dtype), Tokens.of(self.right, dtype)
        return Products(left.vectors, right.vectors, left.sizes * right.sizes)

    @property
    def wide_side(self) -> str:
        return "right" if self.left.shape[-1] <= self.right.shape[-1] else "left"

    def matmul(self, dtype: np.dtype) -> BatchSum:
        narrow, wide = sorted([self.left, self.right], key=lambda x: x.shape[-1])
        return BatchSum(dtype, wide.dtype, narrow.shape, wide.shape[-1])

    def sum(self, scaling: Scaling) -> Array:
        """Only the narrower factor is scaled. On a CPU, the wider must be finite throughout."""
        dtype = scaling.first.dtype

        def scaled(x: Array) -> Array:
            if self.weights is None:
                return scaling.apply(x, 1)
            return x.astype(dtype) * scaling.apply(self.weights, 1)[..., None]

        def finite(x: Array) -> Array:  # an accelerator does this in the pass that makes its pieces
            is_finite = self.weights is not None or current_target().platform == "cpu"
            return x if is_finite else scaling.kept(x, 1)

        if self.wide_side == "right":
            return self.matmul(dtype)(scaled(self.left), finite(self.right))
        return self.matmul(dtype)(finite(self.left), scaled(self.right))


class Rows(NamedTuple):
    """Each example's ids and rows. Of several with one id, one has their sum and the rest zeros."""

    ids: Array  # (1, examples, tokens)
    rows: Array

    @classmethod
    def of(cls, ids: Array, rows: Array) -> Self:
        def merged(ids: Array, rows: Array) -> tuple[Array, Array]:
            if len(ids) > _FEW_IDS:
                ids, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=0)
            else:
                numbers = lax.iota(np.int32, len(ids))
                places = jnp.where(ids[:, None] == ids[None], numbers[None], 0).max(1)
            return ids, jnp.zeros_like(rows).at[places].add(rows)

        ids, rows = jax.vmap(merged)(ids, rows) if ids.shape[1] > 1 else (ids, computed_once(rows))
        return cls(ids[None], rows[None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Formed:
    """Blocks whose gradient has been formed for each example."""

    gradients: Array  # (matrices, examples, size)
    may_cancel = False

    @classmethod
    def of(cls, blocks: Sequence[Block], dtype: np.dtype) -> Self:
        """Several small blocks are joined, so that one pass serves them all."""
        arrays = [block.terms[0].factors[0].array for block in blocks]
        if len(blocks) > 1:
            flat = [lax.collapse(x[..., None], 1).astype(dtype) for x in arrays]
            return cls(computed_once(jnp.concatenate(flat, 1)[None]))
        x = arrays[0].swapaxes(0, 1) if blocks[0].terms[0].is_stacked else arrays[0][None]
        x = lax.collapse(x[..., None], 2)
        if cls(x)._is_large_on_cpu and xla_may_be_before(0, 11, 2):
            return cls(computed_once_in_place(x))
        return cls(computed_once(x))

    def norms(self, dtype: np.dtype) -> Array:
        if self._is_large_on_cpu and self.gradients.dtype == dtype:  # its kernel is the quickest
            return norms_of(reduce_norm2(self.gradients, 2), axes=(0,))
        return norms_of(self.gradients.astype(dtype), axes=(0, 2))

    def sum(self, scaling: Scaling) -> Array:
        if not self._is_large_on_cpu:
            return scaling.apply(self.gradients, 1).sum(1).ravel()
        # XLA would write out a copy without the examples that are left out.
        finite = in_place_if(~scaling.are_finite, lambda x: scaling.kept(x, 1), self.gradients)
        return scaling.apply(finite, 1, are_finite=True).sum(1).ravel()

    @property
    def _is_large_on_cpu(self) -> bool:
        size, target = self.gradients.size, current_target()
        is_large = not jax.export.is_symbolic_dim(size) and size > _LARGE
        return is_large and target.platform == "cpu" and not target.is_differentiated


def laid_out(block: Block, flat: Array) -> Array:
    """What `Formed.sum` gave for a block, in the order of the block's elements."""
    term = block.terms[0]
    factor = replace(term.factors[0], array=flat.reshape(term.factors[0].array.shape[1:]))
    return factor.along(term.result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InFactors:
    """A block whose gradient is left in factors."""

    products: Products | None
    lookups: Rows | None
    matrix_shape: Shape = field(metadata=STATIC)
    pattern: Pattern = field(metadata=STATIC)

    @property
    def may_cancel(self) -> bool:
        """Whether several tokens add to one element. Rounding can then hide some of the norm."""
        return bool(self.products and (self.lookups or self.products.left.shape[2] > 1))

    @property
    def wide(self) -> Array:
        assert self.products
        return getattr(self.products, self.products.wide_side)

    def with_wide(self, factor: Array) -> Self:
        assert self.products
        return replace(self, products=self.products._replace(**{self.products.wide_side: factor}))

    def normalised(self, dtype: np.dtype) -> Self:
        return replace(self, products=self.products and self.products.normalised(dtype))

    def norms(self, dtype: np.dtype) -> Array:
        """For tokens that cannot cancel. `grams.py` measures the others."""
        if self.lookups:
            return norms_of(self.lookups.rows, axes=(0, 2, 3))
        assert self.products
        left, right, weights = self.products
        assert weights is not None
        lengths = norms_of(left.astype(dtype)) * norms_of(right.astype(dtype))
        return norms_of(lengths * weights, axes=(0, 2))

    def sum(self, scaling: Scaling) -> Array:
        if self.products:
            matrices = self.products.sum(scaling)
        else:
            matrices = jnp.zeros(self.matrix_shape, scaling.first.dtype)
        return self._with_lookups(matrices, lambda rows: scaling.apply(rows, 1))

    def formed(self, unit: Array) -> Array:
        """For a batch of one example: its gradient as matrices, over a power of two."""
        assert self.products
        left, right, weights = self.products.normalised(unit.dtype)
        assert weights is not None
        right = right.astype(unit.dtype) * (weights / unit)[..., None]
        matrices = exact_sum(left[:, 0], right[:, 0], unit.dtype)
        return self._with_lookups(matrices, lambda rows: rows / unit)

    def _with_lookups(self, matrices: Array, scale: Callable[[Array], Array]) -> Array:
        if self.lookups:
            return matrices[0].at[self.lookups.ids].add(scale(self.lookups.rows))[None]
        return matrices

    def laid_out(self, matrices: Array) -> Array:
        """An array of `matrix_shape`, in the order of the block's elements."""
        by_side = sorted(range(len(self.pattern)), key=lambda run: self.pattern[run][0])
        split = matrices.reshape([self.pattern[run][1] for run in by_side])
        return split.transpose(np.argsort(by_side).tolist())


@traced_once
def in_factors(block: Block, *, dtype: np.dtype) -> InFactors:
    def joined(arrays: Sequence[Array], axis: int) -> Array:
        common = promoted_dtype(*arrays)
        return jnp.concatenate([x.astype(common) for x in arrays], axis)

    def held(factor: Array) -> Array:
        # Flat, or XLA keeps a scan's order of axes, and copies the factor for each matmul.
        return computed_once(lax.collapse(factor, 1, 3)).reshape(factor.shape)

    dense = [jax.vmap(type(t).as_matrices, out_axes=1)(t) for t in block.terms if not t.ids]
    sparse = [jax.vmap(type(t).as_rows)(t) for t in block.terms if t.ids]
    products = lookups = None
    if dense:
        products = Products(*(held(joined(xs, 2)) for xs in zip(*dense, strict=True)))
    if sparse:
        ids, rows = (joined(xs, 1) for xs in zip(*sparse, strict=True))
        lookups = Rows.of(ids, rows.astype(dtype))
    part = InFactors(products, lookups, block.matrix_shape, block.pattern)
    # One token is small beside its gradient, so a copy costs little and spares a careful path.
    return part if part.may_cancel else part.normalised(dtype)
