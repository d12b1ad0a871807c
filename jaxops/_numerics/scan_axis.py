"""Parallel scans along an axis, for the portable path.

A long sequence is cut into blocks. One pass takes each block's total, those are scanned, and
another pass steps through each block from what came before it. XLA would write out whatever two
passes share, so a rule only describes its sequences, and each pass computes them for itself.

A block has eight steps, or four on a CPU. A sequence of under 64 steps, or in a rule that is
differentiated, has blocks of one step, which compile faster. `prefixes.py` scans the totals.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.target import current_target
from jaxops._numerics.prefixes import Prefixes, in_blocks, in_line, replaced, step_along
from jaxops._numerics.views import View, to_rank

Tree = TypeVar("Tree")
Combine = Callable[[Tree, Tree], Tree]  # (earlier, later), and associative
# A sequence. Given the number of a pass, it has the elements at each place of a block.
Steps = Callable[[int], list[Tree]]

_SHORTEST_IN_BLOCKS = 64


def whole(x: Tree) -> Steps[Tree]:
    """The elements of `x`, in blocks of one."""
    return lambda _: [x]


def some(steps: Steps[Tree]) -> Tree:
    """Elements of `steps`, to learn their type from."""
    return steps(0)[0]


def each(function: Callable[..., Tree], *sequences: Steps[Any]) -> Steps[Tree]:
    """`function` of the elements of `sequences`."""
    traced_once = jax.jit(lambda *elements: function(*elements))

    @functools.cache
    def steps(turn: int) -> list[Tree]:
        places = [x(turn) for x in sequences]
        return list(map(traced_once if len(places[0]) > 1 else function, *places))

    return steps


def zipped(*sequences: Steps[Any]) -> Steps[Any]:
    return lambda turn: list(zip(*(x(turn) for x in sequences), strict=True))


class Passes:
    """Numbers a rule's passes. Pass `n` reads its operands behind `n + 1` barriers.

    XLA merges passes that have one number, and writes out what they share. A forward and a backward
    rule both start with pass 0, which finds the blocks' totals and should be merged. A pass that
    writes results gets an odd number, so it is never merged with one that finds totals.
    """

    def __init__(self) -> None:
        self._begun = 0

    def begin(self, writes: bool) -> int:
        self._begun += 1
        return 2 * (self._begun - 1) + (1 if writes else 0)


@dataclasses.dataclass(eq=False)
class ScanAxis:
    """The sequences along one axis of an array, in one direction. Its copies share its `passes`."""

    axis: int
    length: int
    reverse: bool = False
    # Cuts the sequences: True at the lowest index of each piece. It has the arrays' rank.
    boundaries: Array | None = None
    block: int = 1
    passes: Passes = dataclasses.field(default_factory=Passes)

    def in_blocks(self) -> "ScanAxis":
        """With blocks of the size that suits the target."""
        target = current_target()
        is_short = jax.export.is_symbolic_dim(self.length) or self.length < _SHORTEST_IN_BLOCKS
        if is_short or target.is_differentiated:  # whose steps would be slow to compile
            return self
        # A CPU's loops have one result, so each place takes the steps before it again.
        return dataclasses.replace(self, block=4 if target.platform == "cpu" else 8)

    def backwards(self) -> "ScanAxis":
        return dataclasses.replace(self, reverse=not self.reverse)

    def shift(self, x: Array, fill: Any) -> Array:
        """Each element's predecessor, and `fill` for those that have none."""
        shifted = step_along(x, fill, self.axis, self.reverse)
        return shifted if self.boundaries is None else replaced(self._starts(), fill, shifted)

    def running_sum(self, x: Array) -> Array:
        """Where there are no boundaries. XLA's own blocks serve a sum better than ours."""
        target = current_target()
        if not target.is_gpu or target.is_differentiated or jax.export.is_symbolic_dim(self.length):
            return lax.cumsum(x, self.axis, self.reverse)
        # `lax.cumsum` may become a library call, for which XLA writes out float64 arrays.
        return Prefixes(lax.add, 0, self.axis, self.reverse).windows(x, self.axis, is_running=True)

    def read(self, x: Any, fill: Any, prepare: Callable[[Any], Any] = lambda x: x) -> Steps[Any]:
        """The elements of `prepare(x)`. `fill` ends the last block, and must change no result."""

        @functools.cache
        def steps(turn: int) -> list[Any]:
            if self.block == 1:
                return [prepare(x)]
            cut = functools.partial(in_blocks, fill=fill, axis=self.axis, size=self.block)
            blocks = jax.tree.map(cut, prepare(self._own(x, turn)))
            at = functools.partial(lax.index_in_dim, axis=self.axis + 1, keepdims=False)
            return [jax.tree.map(functools.partial(at, index=i), blocks) for i in range(self.block)]

        return steps

    def write(self, steps: Steps[Array], dtype: DTypeLike) -> Array:
        return self.stacked([x.astype(dtype) for x in self.places(steps)])

    def places(self, steps: Steps[Tree]) -> list[Tree]:
        """The elements at each place of a block, from a pass of their own."""
        return steps(self._begin_pass(writes=True))

    def stacked(self, places: Sequence[Array]) -> Array:
        if len(places) == 1:
            return places[0]
        # Fused with the stack, each place would seem to take all the steps before it, and XLA
        # would write out every state to save that.
        stacked = jnp.stack(lax.optimization_barrier(places), self.axis + 1)
        return in_line(stacked, self.axis, self.length)

    def first(self, steps: Steps[Tree]) -> Steps[Tree]:
        """The element that a scan starts with, on an axis of size 1, or 0 if there is none."""
        count = jax.core.min_dim(self.length, 1)
        index = self.length - count if self.reverse else 0
        block, place = divmod(index, self.block) if self.block > 1 else (index, 0)

        def cut(x: Array) -> Array:
            return lax.slice_in_dim(x, block, block + count, axis=self.axis)

        return lambda turn: [jax.tree.map(cut, steps(turn)[place])]

    def predecessors(self, steps: Steps[Tree], fill: Any) -> Steps[Tree]:
        """As `shift`."""

        def shifted(turn: int) -> list[Tree]:
            *others, last = self._in_order(steps(turn))
            first = jax.tree.map(lambda x, f: step_along(x, f, self.axis, self.reverse), last, fill)
            return self._in_order([first, *others])

        return self._restarted(shifted, fill)

    def scan(
        self,
        combine: Combine[Tree],
        steps: Steps[Tree],
        identity: Any,
        exclusive: bool = False,
        start: Tree | None = None,
    ) -> Steps[Tree]:
        """The running totals. Only sequences with no boundaries may have a `start`."""
        if self.boundaries is None:
            carries, _ = self.carries(combine, steps, identity, start)
            return self.continued(combine, steps, carries, exclusive)

        def restarting(earlier: Any, later: Any) -> Any:
            # Masking the input, not the result, keeps inf and NaN out of derivatives too.
            kept = replaced(later[0], identity, earlier[1])
            return earlier[0] | later[0], combine(kept, later[1])

        flagged = zipped(self.read(self._starts(), False), steps)
        uncut = dataclasses.replace(self, boundaries=None)
        totals = second(uncut.scan(restarting, flagged, (False, identity), exclusive))
        return self._restarted(totals, identity) if exclusive else totals

    def carries(
        self, combine: Combine[Tree], steps: Steps[Tree], identity: Any, start: Tree | None
    ) -> tuple[Tree, Tree]:
        """The total of what comes before each block, and the block's own."""
        combine = jax.jit(combine)
        totals = functools.reduce(combine, self._in_order(steps(self._begin_pass(writes=False))))
        totals = self._own(totals, 0)
        carries = Prefixes(combine, identity, self.axis, self.reverse).before(totals)
        return carries if start is None else combine(start, carries), totals

    def continued(
        self,
        advance: Callable[[Tree, Any], Tree],
        steps: Steps[Any],
        carries: Tree,
        exclusive: bool,
    ) -> Steps[Tree]:
        """The state after each step of a block, or before it, from the block's carry."""
        advance = jax.jit(advance)

        @functools.cache
        def scanned(turn: int) -> list[Tree]:
            taken = self._in_order(steps(turn))[: self.block - exclusive]
            states = [*itertools.accumulate(taken, advance, initial=self._own(carries, turn))]
            return self._in_order(states[-self.block :])

        return scanned

    def _begin_pass(self, writes: bool) -> int:
        return self.passes.begin(writes) if self.block > 1 else 0

    def _own(self, arrays: Tree, turn: int) -> Tree:
        """`arrays`, behind a different number of barriers for each pass."""
        for _ in range(turn + 1 if self.block > 1 else 0):
            arrays = lax.optimization_barrier(arrays)
        return arrays

    def _in_order(self, places: list[Tree]) -> list[Tree]:
        return places[::-1] if self.reverse else places

    def _starts(self) -> Array:
        assert self.boundaries is not None
        if not self.reverse:
            return self.boundaries
        return step_along(self.boundaries, True, self.axis, reverse=True)

    def _restarted(self, steps: Steps[Tree], fill: Any) -> Steps[Tree]:
        if self.boundaries is None:
            return steps
        starts = self.read(self._starts(), False)
        return each(lambda chosen, x: replaced(chosen, fill, x), starts, steps)


def second(pairs: Steps[tuple[Any, Tree]]) -> Steps[Tree]:
    return lambda turn: [x for _, x in pairs(turn)]


def run_starts(ids: Array, axis: int) -> Array:
    """Where each id differs from the one before. The first starts a run whatever this says."""
    return ids != jnp.roll(ids, 1, axis)


def run_boundaries(ids: Array, view: View) -> Array:
    """`run_starts` of the ids of the leading axes of `view`, to broadcast against the data."""
    return to_rank(run_starts(ids, view.axis), len(view.shape))
