"""Parallel scans along an axis, for the portable path."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import current_target
from jaxops._numerics.extended import Number
from jaxops._numerics.views import View

Tree = TypeVar("Tree")
Combine = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class ScanAxis:
    """The sequences along one axis of an array, in one direction."""

    axis: int
    reverse: bool = False
    # Cuts the sequences: True at the lowest index of each piece. It has the arrays' rank.
    boundaries: Array | None = None

    def backwards(self) -> "ScanAxis":
        return dataclasses.replace(self, reverse=not self.reverse)

    def shift(self, values: Tree, fill: Any) -> Tree:
        """Each element's predecessor, and `fill` for those that have none."""
        shifted = jax.tree.map(lambda x, f: self._step(x, f, self.reverse), values, fill)
        return (
            shifted
            if self.boundaries is None
            else _replace(self._starts(self.boundaries), fill, shifted)
        )

    def scan(self, combine: Callable[[Tree, Tree], Tree], values: Tree, identity: Any) -> Tree:
        """The inclusive scan of an associative `combine(earlier, later)`."""
        if self.boundaries is None:
            return self._scan(combine, values, identity)

        def restarting(earlier: Any, later: Any) -> Any:
            # Masking the input, not the result, keeps inf and NaN out of derivatives too.
            return earlier[0] | later[0], combine(
                _replace(later[0], identity, earlier[1]), later[1]
            )

        return self._scan(restarting, (self._starts(self.boundaries), values), (False, identity))[1]

    def sums(self, x: Array) -> Array:
        if self.boundaries is None:
            return lax.cumsum(x, self.axis, self.reverse)
        return self.scan(lax.add, x, 0)

    def products(self, x: Number) -> Number:
        return self.scan(_multiply, x, x.one())

    def products_before(self, x: Number) -> Number:
        return self.shift(self.products(x), x.one())

    def recurrence(self, gates: Number, inputs: Number) -> tuple[Number, Number]:
        """The gates' running product, and `h[t] = gates[t] * h[t-1] + inputs[t]` from zero."""
        return self.scan(_compose, (gates, inputs), (gates.one(), gates.zero()))

    def adjoint(self, gates: Number, grad: Number) -> Number:
        """The gradient of `recurrence`'s inputs: the same recurrence, run backwards."""
        backwards = self.backwards()
        return backwards.recurrence(backwards.shift(gates, gates.one()), grad)[1]

    def _starts(self, boundaries: Array) -> Array:
        return self._step(boundaries, True, toward_lower=True) if self.reverse else boundaries

    def _step(self, x: Array, fill: Any, toward_lower: bool) -> Array:
        edges = (-1, 1, 0) if toward_lower else (1, -1, 0)
        padding = _on_axis(x.ndim, self.axis, edges, (0, 0, 0))
        return lax.pad(x, np.array(fill, x.dtype), padding)

    def _scan(self, combine: Combine, values: Any, identity: Any) -> Any:
        target = current_target()
        if jax.export.is_symbolic_dim(jax.tree.leaves(values)[0].shape[self.axis]):
            return self._scan_by_doubling(combine, values, identity)
        if target.is_differentiated or not target.is_cpu_or_gpu:
            return lax.associative_scan(jax.jit(combine), values, self.reverse, self.axis)
        leaves, tree = jax.tree.flatten(values)
        identity = jax.tree.map(lambda x, fill: np.array(fill, x.dtype), values, identity)
        return self._scan_by_blocks(
            jax.jit(combine), jax.tree.unflatten(tree, jnp.broadcast_arrays(*leaves)), identity
        )

    def _scan_by_blocks(self, combine: Combine, values: Any, identity: Any) -> Any:
        """Scans within blocks, then their totals, and carries those into the blocks."""
        axis, shape = self.axis, jax.tree.leaves(values)[0].shape
        # A window repeats work, which costs a CPU more than another level does.
        size = 8 if current_target().is_gpu else 4
        length, count = shape[axis], -(-shape[axis] // size)
        if length <= size:
            return self._scan_by_window(combine, values, identity, axis)

        def in_blocks(x: Array, fill: np.ndarray) -> Array:
            padding = _on_axis(x.ndim, axis, (0, count * size - length, 0), (0, 0, 0))
            return lax.pad(x, fill, padding).reshape(*shape[:axis], count, size, *shape[axis + 1 :])

        def in_line(x: Array) -> Array:
            line = x.reshape(*shape[:axis], count * size, *shape[axis + 1 :])
            return lax.slice_in_dim(line, 0, length, axis=axis)

        blocks = jax.tree.map(in_blocks, values, identity)
        within = self._scan_by_window(combine, blocks, identity, axis + 1)
        last = 0 if self.reverse else size - 1
        totals = jax.tree.map(lambda x: lax.index_in_dim(x, last, axis + 1, keepdims=False), within)
        carries = jax.tree.map(
            lambda x, fill: jnp.expand_dims(self._step(x, fill, self.reverse), axis + 1),
            self._scan_by_blocks(combine, totals, identity),
            identity,
        )
        return jax.tree.map(in_line, combine(carries, within))

    def _scan_by_window(self, combine: Combine, values: Any, identity: Any, axis: int) -> Any:
        first = jax.tree.leaves(values)[0]
        reach = first.shape[axis] - 1
        if reach <= 0:
            return values
        return lax.reduce_window(
            values,
            identity,
            (lambda later, earlier: combine(earlier, later)) if self.reverse else combine,
            _on_axis(first.ndim, axis, reach + 1, 1),
            (1,) * first.ndim,
            _on_axis(first.ndim, axis, (0, reach) if self.reverse else (reach, 0), (0, 0)),
        )

    def _scan_by_doubling(self, combine: Combine, values: Any, identity: Any) -> Any:
        """A tree's depth must be known, so an exported length doubles its reach, up to 2**31."""
        first = jax.tree.leaves(values)[0]
        length = first.shape[self.axis]
        shape = _on_axis(first.ndim, self.axis, length, 1)
        index = lax.broadcasted_iota(np.int32, shape, self.axis)
        rank = jnp.flip(index, self.axis) if self.reverse else index

        def double(values: Any, reach: Array) -> tuple[Any, None]:
            def step() -> Any:
                offset = -reach if self.reverse else reach
                earlier = jax.tree.map(lambda x: jnp.roll(x, offset, self.axis), values)
                return combine(_replace(rank < reach, identity, earlier), values)

            return lax.cond(reach < jnp.asarray(length, np.int32), step, lambda: values), None

        return lax.scan(double, values, 1 << jnp.arange(31, dtype=np.int32))[0]


def run_starts(ids: Array, axis: int) -> Array:
    """Where each id differs from the one before. The first starts a run whatever this says."""
    return ids != jnp.roll(ids, 1, axis)


def run_boundaries(ids: Array, view: View) -> Array:
    """`run_starts` of the ids of the leading axes of `view`, to broadcast against the data."""
    starts = run_starts(ids, view.axis)
    return jnp.expand_dims(starts, range(ids.ndim, len(view.shape)))


def _on_axis(ndim: int, axis: int, value: Any, elsewhere: Any) -> list[Any]:
    return [value if index == axis else elsewhere for index in range(ndim)]


def _multiply(earlier: Number, later: Number) -> Number:
    return later.times(earlier)


def _compose(earlier: tuple[Number, Number], later: tuple[Number, Number]) -> tuple[Number, Number]:
    return later[0].times(earlier[0]), later[0].times(earlier[1]).plus(later[1])


def _replace(chosen: Array, fill: Any, values: Tree) -> Tree:
    return jax.tree.map(lambda x, f: jnp.where(chosen, np.array(f, x.dtype), x), values, fill)
