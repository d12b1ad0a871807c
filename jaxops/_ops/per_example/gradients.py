"""One parameter's gradients for a batch of examples, in the form that is measured and added.

The bound holds because the very arrays that are measured are then added. XLA would compute a cheap
array again for each use, and might round it differently, so these go through `computed_once`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import current_target, traced_once
from jaxops._numerics.floats import computed_once, scale_of
from jaxops._ops.per_example.scaling import along, norms_of
from jaxops._ops.per_example.terms import Factored

# By default, GPUs and TPUs round a matmul's operands to about three digits.
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)

Scale = Callable[[Array], Array]  # multiplies each example of an array by a factor of its own


class Tokens(NamedTuple):
    """One factor, as a power of two for each token times a finite vector near 1."""

    sizes: Array  # zero for a token of zeros, and inf for one that is not finite
    vectors: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        peaks = jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(lax.stop_gradient(x))).max(-1)
        scales = scale_of(peaks, x.dtype)
        vectors = jnp.where(jnp.isfinite(x), x * along(1 / scales, x), 0)
        # Derivatives pass through a token of zeros, so there it keeps a size.
        is_plain = jnp.isfinite(peaks) & ((peaks > 0) | current_target().is_differentiated)
        return cls(jnp.where(is_plain, scales, peaks), vectors)


class Products(NamedTuple):
    """Sums over tokens of weighted outer products, as `(examples, matrices, tokens, size)`."""

    weights: Array  # these have no last axis
    left: Array
    right: Array

    @classmethod
    def of(cls, left_factor: Array, right_factor: Array) -> Self:
        left, right = Tokens.of(left_factor), Tokens.of(right_factor)
        return cls(*map(computed_once, (left.sizes * right.sizes, left.vectors, right.vectors)))

    def sum(self, scale: Scale) -> Array:
        weights = scale(self.weights)[..., None]
        if self.left.shape[-1] <= self.right.shape[-1]:
            return einsum("bgtm,bgtn->gmn", self.left * weights, self.right)
        return einsum("bgtn,bgtm->gnm", self.right * weights, self.left).mT


class Rows(NamedTuple):
    """Each example's distinct ids and the sum of each one's rows, padded with rows of zeros."""

    ids: Array
    rows: Array

    @classmethod
    def of(cls, ids: Array, rows: Array) -> Self:
        def merged(ids: Array, rows: Array) -> tuple[Array, Array]:
            distinct, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=0)
            return distinct, jnp.zeros_like(rows).at[places].add(rows)

        return cls(*jax.vmap(merged)(ids, rows))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Formed:
    """A parameter whose gradient has been formed for each example."""

    gradients: Array
    may_cancel = False

    def norms(self) -> Array:
        return norms_of(self.gradients)

    def sum(self, scale: Scale) -> Array:
        return scale(self.gradients).sum(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InFactors:
    """A parameter whose gradient is left in factors."""

    layout: Factored = dataclasses.field(metadata={"static": True})  # without its arrays
    products: Products | None
    lookups: Rows | None

    @property
    def may_cancel(self) -> bool:
        """Whether several tokens add to one element. Rounding can then hide some of the norm."""
        return bool(self.products and (self.lookups or self.products.weights.shape[-1] > 1))

    def norms(self) -> Array:
        """For tokens that cannot cancel. `grams.py` measures the others."""
        if self.lookups:
            return norms_of(self.lookups.rows)
        assert self.products
        weights, left, right = self.products
        return norms_of(norms_of(left, rank=3) * norms_of(right, rank=3) * weights)

    def sum(self, scale: Scale) -> Array:
        if self.products:
            return self._with_lookups(self.products.sum(scale), self.lookups, scale)
        assert self.lookups
        table = jnp.zeros(self.layout.matrix_shape, self.lookups.rows.dtype)
        return self._with_lookups(table, self.lookups, scale)

    def formed(self, pick: Callable[[Array], Array], unit: Array) -> Array:
        """The gradient of the one example that `pick` takes from an array, over a power of two."""
        (weights, left, right), lookups = jax.tree.map(pick, (self.products, self.lookups))
        # Unlike the batch's sum, it is larger than its factors, so it must need no transpose.
        matrices = einsum("bgtm,bgtn->gmn", left, right * (weights / unit[0])[..., None])
        return self._with_lookups(matrices, lookups, lambda rows: rows / unit[0])

    def _with_lookups(self, matrices: Array, lookups: Rows | None, scale: Scale) -> Array:
        if lookups:
            matrices = matrices[0].at[lookups.ids].add(scale(lookups.rows))
        return self.layout.from_matrices(matrices)


@traced_once
def gradients_of(given: Array | Factored, *, dtype: np.dtype) -> Formed | InFactors:
    if not isinstance(given, Factored):
        return Formed(computed_once(given.astype(dtype)))
    products = jax.vmap(lambda one: one.products(dtype))(given)
    lookups = jax.vmap(lambda one: one.lookups(dtype))(given)
    layout = jax.tree.map(lambda _: None, given)
    return InFactors(layout, products and Products.of(*products), lookups and Rows.of(*lookups))
