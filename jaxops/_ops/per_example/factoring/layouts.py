"""Where in one example's gradient its terms lie.

A `Block` is a sum of terms that each cover all of it. `Tiles` are blocks that do not overlap, with
zeros between them, so their squared norms add. `Rearranged` reorders the elements of either.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import compute_dtype, promoted_dtype
from jaxops._ops.per_example.factoring.terms import (
    MASKED,
    STATIC,
    FormedError,
    Shape,
    Term,
    on_any_mesh,
)

Box = tuple[range, ...]
Pattern = tuple[tuple[int, int], ...]  # in the order of memory, runs of (index in `Sides`, size)

VECTOR = "it is a vector such as a bias, which has no smaller factors: nothing to change"
_OVERLAP = "its uses overlap, and slice or reshape it in different ways"
# Beyond this many tokens, Gram matrices take longer than forming, so they must save more memory.
_FEW_TOKENS = 128


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def too_many(tokens: int, rows: int, columns: int) -> str:
    """Why the factors of such a product are not worth keeping, or nothing if they are."""
    if min(rows, columns) == 1:
        return VECTOR
    cost = (tokens * (rows + columns) + 2 * tokens**2) * min(max(tokens / _FEW_TOKENS, 1), 2)
    if cost < rows * columns:
        return ""
    return (
        f"with {tokens} token{'s' * (tokens > 1)} for each example, factors would cost more than "
        f"{rows} x {columns} numbers, so microbatches bound its memory"
    )


def too_many_lookups(tokens: int, rows: int) -> str:
    if rows > np.iinfo(np.int32).max:
        return f"it is looked up in {rows} places, which int32 cannot number: split the table"
    if 2 * tokens < rows:
        return ""
    return (
        f"each example looks up {tokens} of only {rows} rows: if that is a stack of layers, index "
        f"it with Python integers, or give it to lax.scan as xs"
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    terms: tuple[Term, ...]
    shape: Shape = field(metadata=STATIC)

    def _each(self, change: Callable[[Term], Term], shape: Sequence[int]) -> "Block":
        return Block(tuple(map(change, self.terms)), tuple(shape))

    def reshaped(self, shape: Shape) -> "Layout":
        return replace(self, shape=shape)

    def transposed(self, order: Shape) -> "Layout":
        shape = [self.shape[axis] for axis in order]
        try:
            return self._each(lambda term: term.transposed(self.shape, order), shape)
        except FormedError:
            return Rearranged(self, self.shape, order)

    def sliced(self, box: Box) -> "Layout":
        block = self
        for axis, kept in enumerate(box):
            if len(kept) != self.shape[axis]:
                shape = (*block.shape[:axis], len(kept), *block.shape[axis + 1 :])
                block = Block(tuple(t.sliced(block.shape, axis, kept) for t in block.terms), shape)
        return block

    def flipped(self, axes: Shape) -> "Layout":
        return self._each(lambda term: term.flipped(self.shape, axes), self.shape)

    def summed(self, axes: Shape) -> "Layout":
        return self._each(lambda term: term.summed(self.shape, axes), _with_ones(self.shape, axes))

    def times(self, weights: Array) -> "Layout":
        return self._each(lambda term: term.times(self.shape, weights), self.shape)

    def stepped(self, steps: int, is_summed: bool) -> "Layout":
        shape = self.shape if is_summed else (steps, *self.shape)
        return self._each(lambda term: term.stepped(steps, is_summed), shape)

    def assembled(self, arrays: Iterator[Array]) -> Array:
        return next(arrays).reshape(self.shape)

    def oriented(self) -> "Block":
        """With each product turned, if it can be, to have the rows and columns of the others."""
        first = self.terms[0]
        # With the rows first in memory, the sum needs no transpose.
        wanted = min(_pattern(first), _pattern(first.swapped()))
        wanted = next((_pattern(term) for term in self.terms if term.ids), wanted)
        return self._each(lambda t: t if _pattern(t) == wanted else t.swapped(), self.shape)

    @property
    def pattern(self) -> Pattern:
        return _pattern(self.terms[0])

    @property
    def matrix_shape(self) -> Shape:
        """The gradient as matrices: their number, their rows and their columns."""
        return tuple(map(self.terms[0].size_of, self.terms[0].sides))

    def why_formed(self, repeats: int = 1) -> str:
        """Nothing if it is better left in factors, even with its terms repeated."""
        for term in self.terms:
            if term.is_formed or len(term.factors) > 2:
                return (term.reason or MASKED) if term.is_formed else MASKED
        block = self.oriented()
        if len(set(map(_pattern, block.terms))) > 1:
            return "its uses take different axes as its rows: give each a parameter of its own"
        _, rows, columns = block.matrix_shape
        tokens = repeats * sum(term.size_of(term.tokens) for term in self.terms)
        if all(term.ids for term in self.terms):
            return too_many_lookups(tokens, rows)
        return too_many(tokens, rows, columns)

    def settled(self, dtype: np.dtype) -> "Block":
        """Either terms that are oriented and worth keeping, or one formed term."""
        if not (reason := self.why_formed()):
            return self.oriented()
        first = self.terms[0]
        if len(self.terms) == 1 and first.is_formed and first.size_of(first.tokens) == 1:
            return jax.tree.map(
                lambda x: x.astype(dtype) if x.itemsize > dtype.itemsize else x, self
            )
        # A sum in a half type would stall.
        parts = (t.multiplied_out(compute_dtype(dtype)).reshape(self.shape) for t in self.terms)
        total = functools.reduce(jnp.add, parts).astype(dtype)
        return Block((Term.formed(total, reason),), self.shape)


def _pattern(term: Term) -> Pattern:
    runs: list[tuple[int, int]] = []
    sides = term.sides
    for label in term.result:
        side = next(index for index, labels in enumerate(sides) if label in labels)
        before = runs.pop()[1] if runs and runs[-1][0] == side else 1
        runs.append((side, before * term.sizes[label]))
    return tuple(runs)


def _with_ones(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


Tile = tuple[Box, "Layout"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    parts: tuple["Layout", ...]
    boxes: tuple[Box, ...] = field(metadata=STATIC)
    shape: Shape = field(metadata=STATIC)

    @classmethod
    def zeros(cls, shape: Shape) -> Self:
        return cls((), (), shape)

    @property
    def tiles(self) -> list[Tile]:
        return list(zip(self.boxes, self.parts, strict=True))

    def reshaped(self, shape: Shape) -> "Layout":
        if not self.parts:
            return Tiles.zeros(shape)
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            return Rearranged(self, shape, tuple(range(len(shape))))

        def moved(box: Box, part: Layout) -> Tile:
            ranges = (each for each, size in zip(box, self.shape, strict=True) if size != 1)
            box = tuple(range(1) if size == 1 else next(ranges) for size in shape)
            return box, part.reshaped(tuple(map(len, box)))

        return tiled(shape, [moved(*tile) for tile in self.tiles])

    def transposed(self, order: Shape) -> "Layout":
        tiles = [(tuple(box[i] for i in order), part.transposed(order)) for box, part in self.tiles]
        return tiled(tuple(self.shape[i] for i in order), tiles)

    def sliced(self, box: Box) -> "Layout":
        tiles = []
        for own, part in self.tiles:
            if not _are_apart(own, box):
                inside, placed = zip(*map(_meeting, own, box), strict=True) if box else ((), ())
                if all(inside):
                    tiles.append((placed, part.sliced(inside)))
        return tiled(tuple(map(len, box)), tiles)

    def flipped(self, axes: Shape) -> "Layout":
        def mirrored(axis: int, own: range) -> range:
            size = self.shape[axis]
            return range(size - 1 - own[-1], size - own[0], own.step) if axis in axes else own

        boxes = tuple(tuple(itertools.starmap(mirrored, enumerate(box))) for box in self.boxes)
        return replace(self, parts=tuple(part.flipped(axes) for part in self.parts), boxes=boxes)

    def summed(self, axes: Shape) -> "Layout":
        tiles: list[Tile] = []
        for box, part in self.tiles:
            flat = tuple(range(1) if axis in axes else each for axis, each in enumerate(box))
            tiles = _with_tile(tiles, flat, part.summed(axes))
        return tiled(_with_ones(self.shape, axes), tiles)

    def times(self, weights: Array) -> "Layout":
        def within(box: Box) -> Array:
            pairs = zip(box, weights.shape, strict=False)
            index = tuple(slice(None) if size == 1 else _as_slice(each) for each, size in pairs)
            return on_any_mesh(lambda x: x[index], weights)

        return replace(self, parts=tuple(part.times(within(box)) for box, part in self.tiles))

    def stepped(self, steps: int, is_summed: bool) -> "Layout":
        parts = tuple(part.stepped(steps, is_summed) for part in self.parts)
        if is_summed:
            return replace(self, parts=parts)
        return Tiles(parts, tuple((range(steps), *box) for box in self.boxes), (steps, *self.shape))

    def assembled(self, arrays: Iterator[Array]) -> Array:
        parts = [part.assembled(arrays) for part in self.parts]
        total = jnp.zeros(self.shape, promoted_dtype(np.zeros(0, np.float32), *parts))
        for box, part in zip(self.boxes, parts, strict=True):
            if all(each.step == 1 for each in box):
                starts = [np.int32(each.start) for each in box]  # under `vmap`, int64 would fail
                total = lax.dynamic_update_slice(total, part, starts, allow_negative_indices=False)
            else:
                pairs = zip(box, self.shape, strict=True)
                padding = [(each[0], size - 1 - each[-1], each.step - 1) for each, size in pairs]
                total += lax.pad(part, np.zeros((), part.dtype), padding)
        return total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rearranged:
    inner: "Layout"
    view: Shape = field(metadata=STATIC)  # to reshape to first
    order: Shape = field(metadata=STATIC)  # to transpose by

    @property
    def shape(self) -> Shape:
        return tuple(self.view[axis] for axis in self.order)

    def reshaped(self, shape: Shape) -> "Layout":
        if self.order != tuple(range(len(self.order))):
            return Rearranged(self, shape, tuple(range(len(shape))))
        return self.inner.reshaped(shape)

    def transposed(self, order: Shape) -> "Layout":
        return replace(self, order=tuple(self.order[axis] for axis in order))

    def sliced(self, box: Box) -> "Layout":
        if box != whole(self.shape):
            raise FormedError(_OVERLAP)
        return self

    def flipped(self, axes: Shape) -> "Layout":
        raise FormedError("it is flipped, and then reshaped across the axes that a matmul takes")

    def summed(self, axes: Shape) -> "Layout":
        raise FormedError("it is broadcast, and then reshaped and sliced")

    def times(self, weights: Array) -> "Layout":
        if weights.size != 1:
            raise FormedError(MASKED)
        return replace(self, inner=self.inner.times(weights.reshape(())))

    def stepped(self, steps: int, is_summed: bool) -> "Layout":
        inner = self.inner.stepped(steps, is_summed)
        if is_summed:
            return replace(self, inner=inner)
        return Rearranged(inner, (steps, *self.view), (0, *(axis + 1 for axis in self.order)))

    def assembled(self, arrays: Iterator[Array]) -> Array:
        return self.inner.assembled(arrays).reshape(self.view).transpose(self.order)


Layout = Block | Tiles | Rearranged


def _is_block(node: Any) -> bool:
    return isinstance(node, Block)


def blocks_of(layouts: Any) -> list[Block]:
    """In the order that `assembled` takes their arrays."""
    return jax.tree.leaves(layouts, is_leaf=_is_block)


def settled(layout: Layout, dtype: np.dtype) -> Layout:
    return jax.tree.map(lambda block: block.settled(dtype), layout, is_leaf=_is_block)


def tiled(shape: Shape, tiles: Sequence[Tile]) -> Layout:
    """Parts in boxes that do not overlap."""
    flat = [
        (tuple(outer[_as_slice(each)] for outer, each in zip(box, inner, strict=True)), part)
        for box, layout in tiles
        for inner, part in _tiles_of(layout)
    ]
    if len(flat) == 1 and flat[0][0] == whole(shape):
        return flat[0][1]
    return Tiles(tuple(part for _, part in flat), tuple(box for box, _ in flat), shape)


def plus(first: Layout, second: Layout) -> Layout:
    if isinstance(first, Tiles) or isinstance(second, Tiles):
        tiles = _tiles_of(first)
        for box, part in _tiles_of(second):
            tiles = _with_tile(tiles, box, part)
        return tiled(first.shape, tiles)
    if isinstance(first, Block) and isinstance(second, Block):
        return Block(first.terms + second.terms, first.shape)
    turned, other = (first, second) if isinstance(first, Rearranged) else (second, first)
    assert isinstance(turned, Rearranged)
    if isinstance(other, Block):  # it can be turned back to match
        back = other.transposed(tuple(map(int, np.argsort(turned.order))))
        if isinstance(back, Block):
            return replace(turned, inner=plus(turned.inner, back.reshaped(turned.inner.shape)))
    elif isinstance(other, Rearranged) and _steps(other) == _steps(turned):
        return replace(turned, inner=plus(turned.inner, other.inner))
    raise FormedError(_OVERLAP)


def _steps(layout: Rearranged) -> tuple[Shape, ...]:
    return layout.inner.shape, layout.view, layout.order


def _tiles_of(layout: Layout) -> list[Tile]:
    return layout.tiles if isinstance(layout, Tiles) else [(whole(layout.shape), layout)]


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _count_below(indices: range, edge: int) -> int:
    return len(range(indices.start, min(edge, indices.stop), indices.step))


def _are_apart(first: Box, second: Box) -> bool:
    return any(
        a[-1] < b[0] or b[-1] < a[0] or (a[0] - b[0]) % math.gcd(a.step, b.step)
        for a, b in zip(first, second, strict=True)
    )


def _meeting(own: range, kept: range) -> tuple[range, range]:
    """The indices that are in both, by their places in `own` and in `kept`."""
    if own.step % kept.step:
        raise FormedError(_OVERLAP)
    inside = range(_count_below(own, kept[0]), _count_below(own, kept[-1] + 1))
    first, step = (own.start + inside.start * own.step - kept.start), own.step // kept.step
    return inside, range(first // kept.step, first // kept.step + len(inside) * step, step)


def _halves(box: Box, part: Layout, other: Box) -> list[Tile]:
    """The tile, cut in two at an edge of `other`. Nothing if no edge passes through it."""
    for axis, (own, theirs) in enumerate(zip(box, other, strict=True)):
        for edge in (theirs[0], theirs[-1] + 1):
            if 0 < (count := _count_below(own, edge)) < len(own):
                cuts = [
                    (slice(None),) * axis + (each,) for each in (slice(count), slice(count, None))
                ]
                return [(_cut(box, cut), part.sliced(_cut(whole(part.shape), cut))) for cut in cuts]
    return []


def _cut(box: Box, cut: Sequence[slice]) -> Box:
    return (*(each[index] for each, index in zip(box, cut, strict=False)), *box[len(cut) :])


def _with_tile(tiles: list[Tile], box: Box, part: Layout) -> list[Tile]:
    """Tiles are cut until any two lie apart, or have one box and are added."""
    index = next((i for i, (other, _) in enumerate(tiles) if not _are_apart(box, other)), None)
    if index is None:
        return [*tiles, (box, part)]
    (other_box, other), rest = tiles[index], tiles[:index] + tiles[index + 1 :]
    if box == other_box:
        return [*rest, (box, plus(other, part))]
    if halves := _halves(other_box, other, box):
        return _with_tile(rest + halves, box, part)
    if halves := _halves(box, part, other_box):
        return _with_tile(_with_tile(tiles, *halves[0]), *halves[1])
    raise FormedError(_OVERLAP)
