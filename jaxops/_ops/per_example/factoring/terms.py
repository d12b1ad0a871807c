"""One term of an example's gradient, held as the operands of the `einsum` that would form it.

Each axis has a label. The labels of the result are kept in row-major order and apart from any
shape, so a reshape changes nothing here. Those that the result lacks are summed: they are *tokens*.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import compute_dtype, promoted_dtype, upcast
from jaxops._core.sharding import with_result_specs

Shape = tuple[int, ...]
Labels = tuple[int, ...]

STATIC = {"static": True}
MASKED = "it is multiplied by a mask or another array first: if you can, scale the layer's output"


class FormedError(Exception):
    """A gradient cannot stay in factors. The message tells the user why."""


def are_known(sizes: Sequence[int]) -> bool:
    return not any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes)


def on_any_mesh(function: Callable[..., Array], *arrays: Array) -> Array:
    """An Explicit mesh may refuse on a factor what it took on the gradient."""
    return with_result_specs(lambda *xs: [function(*xs)], [()])(*arrays)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    array: Array
    labels: Labels = field(metadata=STATIC)
    # For ids, which are all in range: the label along which they stand for one-hot vectors.
    hot: int | None = field(metadata=STATIC, default=None)

    def along(self, labels: Labels) -> Array:
        """The array, to broadcast against one with these `labels`."""
        own = [self.labels.index(label) for label in labels if label in self.labels]
        sizes = dict(zip(self.labels, self.array.shape, strict=True))
        units = [axis for axis in range(self.array.ndim) if axis not in own]
        return self.array.transpose(own + units).reshape([sizes.get(each, 1) for each in labels])

    def mapped(self, function: Callable[..., Array], *others: Array) -> Self:
        return replace(self, array=on_any_mesh(function, self.array, *others))

    def masked(self, is_kept: "Factor") -> Self:
        def mask(x: Array, flags: Array) -> Array:
            return jnp.where(replace(is_kept, array=flags).along(self.labels), x, 0)

        return self.mapped(mask, is_kept.array)


class Sides(NamedTuple):
    """The labels of the result that both factors have, and those that only one has."""

    shared: Labels
    left: Labels
    right: Labels


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """A *product* has two factors of numbers, and a *lookup* has one beside its ids.

    One factor alone has been *formed*. A third is a weight for each element, such as a mask.
    """

    factors: tuple[Factor, ...]
    ids: tuple[Factor, ...]
    result: Labels = field(metadata=STATIC)  # none of which has size 1
    sizes: Shape = field(metadata=STATIC)  # of each label
    precision: Any = field(metadata=STATIC, default=None)  # that the loss gave its matmul
    is_stacked: bool = field(metadata=STATIC, default=False)  # by a scan, along the first axis
    reason: str = field(metadata=STATIC, default="")  # why it was formed

    @classmethod
    def of(
        cls, factors: Sequence[Factor], result: Sequence[int], sizes: Sequence[int], **more: Any
    ) -> Self:
        numbers, ids = (tuple(f for f in factors if (f.hot is None) == k) for k in (True, False))
        return cls(numbers, ids, tuple(x for x in result if sizes[x] != 1), tuple(sizes), **more)

    @classmethod
    def formed(cls, array: Array, reason: str) -> Self:
        labels = tuple(range(array.ndim))
        return cls.of([Factor(array, labels)], labels, array.shape, reason=reason)

    @property
    def is_formed(self) -> bool:
        return len(self.factors) == 1 and not self.ids

    def size_of(self, labels: Sequence[int]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    @property
    def tokens(self) -> Labels:
        return tuple(label for label in self.factors[0].labels if label not in self.result)

    @property
    def sides(self) -> Sides:
        """For a product or a lookup, whose left side is its ids."""
        right = self.factors[-1].labels
        left = [ids.hot for ids in self.ids] if self.ids else self.factors[0].labels
        return Sides(
            tuple(label for label in self.result if label in left and label in right),
            tuple(label for label in self.result if label not in right),
            tuple(label for label in self.result if label not in left),
        )

    def swapped(self) -> Self:
        return replace(self, factors=self.factors[::-1])

    def multiplied_out(self, dtype: np.dtype) -> Array:
        """With an axis for each label of the result."""

        def multiply(*arrays: Array) -> Array:
            term = jax.tree.unflatten(jax.tree.structure(self), arrays)
            return term._scattered(dtype) if self.ids else term._contracted(dtype)

        return on_any_mesh(multiply, *jax.tree.leaves(self))

    def _contracted(self, dtype: np.dtype) -> Array:
        common = promoted_dtype(*(factor.array for factor in self.factors))
        operands: Any = [x for f in self.factors for x in (f.array.astype(common), f.labels)]
        wide = compute_dtype(common) if self.tokens else common
        options = {"precision": self.precision, "preferred_element_type": wide}
        return jnp.einsum(*operands, self.result, **options).astype(dtype)

    def _scattered(self, dtype: np.dtype) -> Array:
        (_, left, right), (ids, rows) = self.sides, self.as_rows()
        table = jnp.zeros((self.size_of(left), self.size_of(right)), dtype)
        table = table.at[ids].add(rows.astype(dtype))
        labels = left + right
        return Factor(table.reshape([self.sizes[x] for x in labels]), labels).along(self.result)

    def as_rows(self) -> tuple[Array, Array]:
        """A lookup's ids, as one number for each token, and its rows."""
        _, left, right = self.sides
        flat = jnp.zeros([self.sizes[label] for label in self.tokens], np.int32)
        for ids in self.ids:
            flat += ids.along(self.tokens) * self.size_of(left[left.index(ids.hot) + 1 :])
        return flat.ravel(), self.factors[0].along(self.tokens + right).reshape(flat.size, -1)

    def as_matrices(self) -> tuple[Array, Array]:
        """A product's factors, as `(matrices, tokens, size)`."""
        shared, *own = self.sides
        shape = self.size_of(shared), self.size_of(self.tokens), -1
        pairs = zip(self.factors, own, strict=True)
        left, right = (f.along(shared + self.tokens + labels).reshape(shape) for f, labels in pairs)
        return left, right

    def transposed(self, shape: Shape, order: Shape) -> Self:
        term, axes = self._aligned(shape)
        return replace(term, result=sum((axes[axis] for axis in order), ()))

    def flipped(self, shape: Shape, over: Shape) -> Self:
        term, axes = self._aligned(shape)
        labels = {label for axis in over for label in axes[axis]}

        def flip(factor: Factor) -> Factor:
            own = [axis for axis, label in enumerate(factor.labels) if label in labels]
            factor = factor.mapped(lambda x: lax.rev(x, own)) if own else factor
            if factor.hot is not None and factor.hot in labels:
                return replace(factor, array=term.sizes[factor.hot] - 1 - factor.array)
            return factor

        return replace(term, factors=tuple(map(flip, term.factors)), ids=tuple(map(flip, term.ids)))

    def summed(self, shape: Shape, over: Shape) -> Self:
        term, axes = self._aligned(shape)
        for label in (label for axis in over for label in axes[axis]):
            factors = term.factors
            if sum(label in factor.labels for factor in factors) == 1:  # so it is not a token
                factors = tuple(_sum(f, label) if label in f.labels else f for f in factors)
            ids = tuple(each for each in term.ids if each.hot != label)
            result = tuple(each for each in term.result if each != label)
            term = replace(term, factors=factors, ids=ids, result=result)
        return term

    def sliced(self, shape: Shape, axis: int, kept: range) -> Self:
        term, axes = self._aligned(shape)
        label, inner = axes[axis][0], term.size_of(axes[axis][1:])
        if inner > 1:
            if kept.step != 1 or kept.start % inner or len(kept) % inner:
                raise FormedError("it is concatenated and then reshaped across the join")
            kept = range(kept.start // inner, kept.stop // inner)

        def cut(factor: Factor) -> Factor:
            if label not in factor.labels:
                return factor
            limits = kept[0], kept[-1] + 1, kept.step, factor.labels.index(label)
            return factor.mapped(lambda x: lax.slice_in_dim(x, *limits))

        factors, all_ids = list(map(cut, term.factors)), []
        for ids in term.ids:
            if ids.hot == label:
                place, rest = jnp.divmod(ids.array - kept.start, kept.step)
                is_kept = (place >= 0) & (place < len(kept)) & (rest == 0)
                factors[0] = factors[0].masked(replace(ids, array=is_kept))
                ids = replace(ids, array=jnp.clip(place, 0, len(kept) - 1))
            all_ids.append(ids)
        sizes = (*term.sizes[:label], len(kept), *term.sizes[label + 1 :])
        result = tuple(each for each in term.result if sizes[each] != 1)
        all_ids = [ids for ids in all_ids if ids.hot in result]
        return replace(term, factors=tuple(factors), ids=tuple(all_ids), result=result, sizes=sizes)

    def times(self, shape: Shape, weights: Array) -> Self:
        """`weights` is a scalar, or has the rank of `shape` and broadcasts to it."""
        term, axes = self._aligned(shape) if weights.size > 1 else (self, [])
        labels = sum((axes[axis] for axis, size in enumerate(weights.shape) if size != 1), ())
        other = Factor(weights, labels).mapped(lambda x: x.reshape([term.sizes[i] for i in labels]))
        if (index := term._holder_of(labels)) is None:
            if len(term.factors) != 2:
                raise FormedError(MASKED)
            return replace(term, factors=(*term.factors, other))
        factor = term.factors[index]

        def multiply(x: Array, y: Array) -> Array:
            # Rounded to a half type, tokens that should cancel would not.
            dtype = promoted_dtype(x if term.is_formed else upcast(x), y)
            return x.astype(dtype) * replace(other, array=y).along(factor.labels).astype(dtype)

        return term._with_factor(index, factor.mapped(multiply, other.array))

    def contracted(self, shape: Shape, over: Shape, matrix: Array, own: Shape) -> Self:
        """`tensordot(term, matrix, (over, own))`, where one factor has all of those axes."""
        term, axes = self._aligned(shape)
        summed = sum((axes[axis] for axis in over), ())
        index = term._holder_of(summed)
        if index is None or not set(summed).isdisjoint(term.sides.shared) or len(term.factors) > 2:
            raise FormedError("it is multiplied by another matrix before it is used")
        factor = term.factors[index]
        free = tuple(size for axis, size in enumerate(matrix.shape) if axis not in own)
        new = tuple(range(len(term.sizes), len(term.sizes) + len(free)))

        def multiply(x: Array, y: Array) -> Array:
            y = jnp.moveaxis(y, own, range(len(own)))
            y = y.reshape([term.sizes[label] for label in summed] + list(free))
            dtype = promoted_dtype(x, y)
            pairs = [factor.labels.index(label) for label in summed], list(range(len(summed)))
            options = {"precision": term.precision, "preferred_element_type": compute_dtype(dtype)}
            return jnp.tensordot(x.astype(dtype), y.astype(dtype), pairs, **options)

        labels = tuple(label for label in factor.labels if label not in summed) + new
        term = term._with_factor(index, replace(factor.mapped(multiply, matrix), labels=labels))
        sizes = term.sizes + free
        result = tuple(x for x in term.result + new if x not in summed and sizes[x] != 1)
        return replace(term, result=result, sizes=sizes)

    def stepped(self, steps: int, is_summed: bool) -> Self:
        """For arrays that a scan has stacked. Its axis becomes tokens, or leads the result."""
        step = len(self.sizes)
        factors = [replace(f, labels=(step, *f.labels)) for f in self.factors + self.ids]
        sizes, result = (*self.sizes, steps), self.result if is_summed else (step, *self.result)
        if self.ids and not is_summed and steps > 1:  # each step has a table of its own
            factors.append(Factor(lax.iota(np.int32, steps), (step,), hot=step + 1))
            sizes, result = (*sizes, steps), (step + 1, *self.result)
        more = {"precision": self.precision, "reason": self.reason}
        return self.of(factors, result, sizes, is_stacked=True, **more)

    def _holder_of(self, labels: Labels) -> int | None:
        """Which factor has all these labels, and is the smallest to have them."""
        holders = [i for i, f in enumerate(self.factors) if set(labels) <= set(f.labels)]
        return min(holders, key=lambda i: self.factors[i].array.size, default=None)

    def _with_factor(self, index: int, factor: Factor) -> Self:
        return replace(self, factors=(*self.factors[:index], factor, *self.factors[index + 1 :]))

    def _aligned(self, shape: Shape) -> tuple[Self, list[Labels]]:
        """The same term with no label across two axes of `shape`, and the labels of each axis."""
        term, axes, done = self, [], 0
        for size in shape:
            first = done
            while (left := size // term.size_of(term.result[first:done])) > 1:
                own = term.sizes[term.result[done]]
                if left % own:
                    if own % left:
                        raise FormedError("it is reshaped across the axes that a matmul takes")
                    term = term._split(term.result[done], left)
                done += 1
            axes.append(term.result[first:done])
        return term, axes

    def _split(self, label: int, outer: int) -> Self:
        new, inner = len(self.sizes), self.sizes[label] // outer

        def with_new(labels: Labels) -> Labels:
            return sum(((each, new) if each == label else (each,) for each in labels), ())

        sizes = (*self.sizes[:label], outer, *self.sizes[label + 1 :], inner)

        def split(factor: Factor) -> Factor:
            labels = with_new(factor.labels)
            shape = [sizes[each] for each in labels]
            return replace(factor.mapped(lambda x: x.reshape(shape)), labels=labels)

        ids = [each for each in self.ids if each.hot != label]
        for each in self.ids:
            if each.hot == label:
                high, low = jnp.divmod(each.array, inner)
                ids += [replace(each, array=high), replace(each, array=low, hot=new)]
        factors = tuple(split(f) if label in f.labels else f for f in self.factors)
        result = with_new(self.result)
        return replace(self, factors=factors, ids=tuple(ids), result=result, sizes=sizes)


def _sum(factor: Factor, label: int) -> Factor:
    summed = factor.mapped(lambda x: upcast(x).sum(factor.labels.index(label)))
    return replace(summed, labels=tuple(each for each in factor.labels if each != label))
