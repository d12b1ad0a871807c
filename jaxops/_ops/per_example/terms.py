"""One example's gradient, held as the factors of the operations that would form it.

Each term is a sum over tokens of outer products. `factors()` gives its two sides with the tokens
first, then any axes that both sides have, then each side's own.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arguments import as_int32_ids

Axes = tuple[int, ...]

_STATIC = {"static": True}


def _size(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


class Sides(NamedTuple):
    """Which axes of the gradient a term's factors have, in the order that they have them."""

    shared: Axes
    left: Axes
    right: Axes

    def swapped(self) -> "Sides":
        return Sides(self.shared, self.right, self.left)

    def in_order(self) -> "Sides":
        return Sides(*(tuple(sorted(axes)) for axes in self))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """A `dot_general`. Its tokens are what it contracts."""

    left: Array
    right: Array
    contracted: tuple[Axes, Axes] = field(metadata=_STATIC)
    shared: tuple[Axes, Axes] = field(metadata=_STATIC)

    @property
    def tokens(self) -> int:
        return _size(self.left.shape, self.contracted[0])

    def sides(self, rank: int) -> Sides:
        shared, axes = len(self.shared[0]), tuple(range(rank))
        left_end = self.left.ndim - len(self.contracted[0])
        return Sides(axes[:shared], axes[shared:left_end], axes[left_end:])

    def factors(self) -> tuple[Array, Array]:
        def tokens_first(x: Array, contracted: Axes, shared: Axes) -> Array:
            x = jnp.moveaxis(x, contracted + shared, range(len(contracted + shared)))
            return x.reshape(self.tokens, *x.shape[len(contracted) :])

        left, right = map(tokens_first, (self.left, self.right), self.contracted, self.shared)
        return left, right


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Convolution:
    """The convolution that gives a filter's gradient. Its tokens are the places of the filter."""

    image: Array
    grad: Array
    numbers: lax.ConvDimensionNumbers = field(metadata=_STATIC)
    padding: tuple[tuple[int, int, int], ...] = field(metadata=_STATIC)  # as `lax.pad` takes it
    strides: Axes = field(metadata=_STATIC)
    grad_dilations: Axes = field(metadata=_STATIC)

    @property
    def tokens(self) -> int:
        return _size(self.grad.shape, self.numbers.rhs_spec[1:])

    def sides(self, rank: int) -> Sides:
        inputs, outputs, *filter_axes = self.numbers.out_spec
        return Sides((), (inputs, *filter_axes), (outputs,))

    def factors(self) -> tuple[Array, Array]:
        grad = self.grad.transpose(self.numbers.rhs_spec)
        image = self.image.transpose(self.numbers.lhs_spec).swapaxes(0, 1)
        patches = lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0)] * 2 + list(self.padding))
        steps = zip(grad.shape[2:], self.grad_dilations, self.strides, strict=True)
        for done, (places, dilation, stride) in enumerate(steps):
            axis = 2 + 2 * done
            taps = np.arange(0, patches.shape[axis] - (places - 1) * dilation, stride)
            read = np.arange(places)[:, None] * dilation + taps
            patches = jnp.moveaxis(jnp.take(patches, read, axis, mode="clip"), axis, 1 + done)
        own = patches.shape[grad.ndim - 1 :]
        return patches.reshape(self.tokens, *own), grad.reshape(len(grad), self.tokens).T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """Whole rows that are added into a table. Its left factor is their ids."""

    indices: Array  # as `lax.scatter_add` takes them
    rows: Array
    axis: int = field(metadata=_STATIC)  # of the table
    table_shape: Axes = field(metadata=_STATIC)
    indexed_axes: Axes = field(metadata=_STATIC)
    row_axes: Axes = field(metadata=_STATIC)  # of `rows`
    clamps: bool = field(metadata=_STATIC)  # an index out of range, which otherwise drops its row

    @property
    def tokens(self) -> int:
        return math.prod(self.indices.shape[:-1])

    def sides(self, rank: int) -> Sides:
        return Sides((), (self.axis,), tuple(axis for axis in range(rank) if axis != self.axis))

    def factors(self) -> tuple[Array, Array]:
        row_shape = [size for axis, size in enumerate(self.table_shape) if axis != self.axis]
        rows = jnp.moveaxis(self.rows, self.row_axes, range(-len(self.row_axes), 0))
        indices = self.indices.reshape(self.tokens, len(self.indexed_axes))
        highest = [
            self.table_shape[self.axis] - 1 if a == self.axis else 0 for a in self.indexed_axes
        ]
        limits = np.minimum([highest], np.iinfo(indices.dtype).max, dtype=object)
        clamped = jnp.clip(indices, 0, limits.astype(indices.dtype))
        rows = rows.reshape(self.tokens, *row_shape)
        if not self.clamps:
            is_kept = (clamped == indices).all(axis=1)
            rows = jnp.where(jnp.expand_dims(is_kept, range(1, rows.ndim)), rows, 0)
        return jnp.asarray(as_int32_ids(clamped[:, self.indexed_axes.index(self.axis)])), rows


Term = Product | Convolution | Lookup


class Rearrangement(NamedTuple):
    shape: Axes  # to reshape to first
    order: Axes  # to transpose by


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """A sum of terms of one `shape`, whose elements may then be rearranged."""

    terms: tuple[Term, ...]
    sides: tuple[Sides, ...] = field(metadata=_STATIC)  # of each term
    shape: Axes = field(metadata=_STATIC)
    rearrangements: tuple[Rearrangement, ...] = field(metadata=_STATIC)

    @classmethod
    def of(cls, shape: Axes, *terms: Term) -> Self:
        return cls(terms, tuple(term.sides(len(shape)) for term in terms), shape, ())

    def rearranged(self, shape: Axes, order: Axes) -> Self:
        if self.rearrangements or shape != self.shape:
            steps = (*self.rearrangements, Rearrangement(shape, order))
            return dataclasses.replace(self, rearrangements=steps)
        sides = (Sides(*(tuple(map(order.index, axes)) for axes in each)) for each in self.sides)
        return dataclasses.replace(self, sides=tuple(sides), shape=tuple(shape[i] for i in order))

    def plus(self, other: Self) -> Self | None:
        """The sum, if all its terms can be stacked as the tokens of one."""
        if not (self.terms and other.terms):
            return self if self.terms else other
        if (self.shape, self.rearrangements) != (other.shape, other.rearrangements):
            return None
        both = dataclasses.replace(
            self, terms=self.terms + other.terms, sides=self.sides + other.sides
        )
        common = both.common_sides
        for term, sides in zip(both.terms, both.sides, strict=True):
            allowed = [common] if isinstance(term, Lookup) else [common, common.swapped()]
            if sides.in_order() not in allowed:
                return None
        return both

    @property
    def common_sides(self) -> Sides:
        """With a lookup's ids on the left, and otherwise in the order of memory."""
        for term, sides in zip(self.terms, self.sides, strict=True):
            if isinstance(term, Lookup):
                return sides.in_order()
        first = self.sides[0].in_order()
        return min(first, first.swapped())

    @property
    def matrix_shape(self) -> Axes:
        """The gradient as matrices: their number, their rows and their columns."""
        return tuple(_size(self.shape, axes) for axes in self.common_sides)

    def is_cheaper(self) -> bool:
        """Whether its norm takes less memory, and so less time, than forming the gradient."""
        tokens = sum(term.tokens for term in self.terms)
        sizes = tokens, *self.shape
        if any(map(jax.export.is_symbolic_dim, sizes)) or 0 in sizes:
            return False
        _, rows, columns = self.matrix_shape
        dense = sum(term.tokens for term in self.terms if not isinstance(term, Lookup))
        grams = tokens * tokens if dense else 0
        return 2 * (grams + dense * rows + tokens * columns) < rows * columns

    def products(self, dtype: np.dtype) -> tuple[Array, Array] | None:
        """The factors of all terms but lookups, as `(matrices, tokens, size)`."""
        count, rows, columns = self.matrix_shape

        def flat(factor: Array, shared: Axes, own: Axes, size: int) -> Array:
            order = [*(1 + np.argsort(shared)), 0, *(1 + len(shared) + np.argsort(own))]
            return factor.astype(dtype).transpose(order).reshape(count, len(factor), size)

        lefts, rights = [], []
        for term, sides in zip(self.terms, self.sides, strict=True):
            if not isinstance(term, Lookup):
                left, right = term.factors()
                if sides.in_order() != self.common_sides:
                    left, right, sides = right, left, sides.swapped()
                lefts.append(flat(left, sides.shared, sides.left, rows))
                rights.append(flat(right, sides.shared, sides.right, columns))
        return (jnp.concatenate(lefts, 1), jnp.concatenate(rights, 1)) if lefts else None

    def lookups(self, dtype: np.dtype) -> tuple[Array, Array] | None:
        """The ids of all lookups, and a row for each."""
        all_ids, all_rows = [], []
        for term, sides in zip(self.terms, self.sides, strict=True):
            if isinstance(term, Lookup):
                ids, rows = term.factors()
                rows = rows.astype(dtype).transpose([0, *(1 + np.argsort(sides.right))])
                all_ids.append(ids)
                all_rows.append(rows.reshape(len(ids), -1))
        return (jnp.concatenate(all_ids), jnp.concatenate(all_rows)) if all_ids else None

    def from_matrices(self, matrices: Array) -> Array:
        """An array of `matrix_shape`, laid out as the gradient."""
        axes = sum(self.common_sides, ())
        gradient = matrices.reshape([self.shape[axis] for axis in axes])
        gradient = gradient.transpose([axes.index(axis) for axis in range(len(axes))])
        for shape, order in self.rearrangements:
            gradient = gradient.reshape(shape).transpose(order)
        return gradient
