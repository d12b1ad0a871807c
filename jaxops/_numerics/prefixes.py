"""Exclusive scans in few ops, for short sequences and for the totals of a long one's blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import current_target


def step_along(x: Array, fill: Any, axis: int, reverse: bool) -> Array:
    """Each element's predecessor, and `fill` for the first."""
    edges = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(x, np.array(fill, x.dtype), _on_axis(x.ndim, axis, edges, (0, 0, 0)))


def padded_to(x: Array, fill: Any, axis: int, length: int) -> Array:
    padding = _on_axis(x.ndim, axis, (0, length - x.shape[axis], 0), (0, 0, 0))
    return lax.pad(x, np.array(fill, x.dtype), padding)


def in_blocks(x: Array, fill: Any, axis: int, size: int) -> Array:
    """With `axis` as two: the blocks, and the places in each. The last block is filled up."""
    count = -(-x.shape[axis] // size)
    padded = padded_to(x, fill, axis, count * size)
    return padded.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def in_line(blocks: Array, axis: int, length: int) -> Array:
    """The inverse of `in_blocks`."""
    return lax.slice_in_dim(lax.collapse(blocks, axis, axis + 2), 0, length, axis=axis)


def replaced(chosen: Array, fill: Any, values: Any) -> Any:
    return jax.tree.map(lambda x, f: jnp.where(chosen, np.array(f, x.dtype), x), values, fill)


@dataclasses.dataclass(frozen=True)
class Prefixes:
    combine: Callable[[Any, Any], Any]  # (earlier, later)
    identity: Any
    axis: int
    reverse: bool

    def before(self, values: Any) -> Any:
        """For each element, all those before it, combined."""
        target, length = current_target(), jax.tree.leaves(values)[0].shape[self.axis]
        if jax.export.is_symbolic_dim(length):
            return self._step(self._by_doubling(values))
        if target.is_differentiated or not target.is_cpu_or_gpu:
            return self._step(lax.associative_scan(self.combine, values, self.reverse, self.axis))
        leaves, tree = jax.tree.flatten(values)
        return self._by_windows(jax.tree.unflatten(tree, jnp.broadcast_arrays(*leaves)))

    def _step(self, values: Any) -> Any:
        return self._map(lambda x, fill: step_along(x, fill, self.axis, self.reverse), values)

    def _map(self, function: Callable[..., Any], *trees: Any) -> Any:
        """`function` of each leaf, and last of the identity's."""
        return jax.tree.map(function, *trees, self.identity)

    def _by_windows(self, values: Any) -> Any:
        axis, length = self.axis, jax.tree.leaves(values)[0].shape[self.axis]
        # A window repeats work, which costs a CPU more than another level does.
        size = 8 if current_target().is_gpu else 4
        if length <= size:
            return self.windows(self._step(values), axis, is_running=True)

        def after_carry(carry: Array, block: Array, _: Any) -> Array:
            rest = lax.slice_in_dim(
                block, int(self.reverse), size - (not self.reverse), axis=axis + 1
            )
            parts = [jnp.expand_dims(carry, axis + 1), rest]
            return lax.concatenate(parts[::-1] if self.reverse else parts, axis + 1)

        blocks = self._map(lambda x, fill: in_blocks(x, fill, axis, size), values)
        totals = self.windows(blocks, axis + 1, is_running=False)
        carries = self._by_windows(jax.tree.map(lambda x: x.squeeze(axis + 1), totals))
        within = self.windows(self._map(after_carry, carries, blocks), axis + 1, is_running=True)
        return jax.tree.map(lambda x: in_line(x, axis, length), within)

    def windows(self, values: Any, axis: int, is_running: bool) -> Any:
        """The total of all of `axis`, or each running total."""
        first, combine = jax.tree.leaves(values)[0], self.combine
        if first.shape[axis] <= 1:
            return values
        reach = (first.shape[axis] - 1) * is_running
        return lax.reduce_window(
            values,
            self._map(lambda x, fill: np.array(fill, x.dtype), values),
            (lambda later, earlier: combine(earlier, later)) if self.reverse else combine,
            _on_axis(first.ndim, axis, first.shape[axis], 1),
            (1,) * first.ndim,
            _on_axis(first.ndim, axis, (0, reach) if self.reverse else (reach, 0), (0, 0)),
        )

    def _by_doubling(self, values: Any) -> Any:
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
                return self.combine(replaced(rank < reach, self.identity, earlier), values)

            return lax.cond(reach < jnp.asarray(length, np.int32), step, lambda: values), None

        return lax.scan(double, values, 1 << jnp.arange(31, dtype=np.int32))[0]


def _on_axis(ndim: int, axis: int, value: Any, elsewhere: Any) -> list[Any]:
    return [value if index == axis else elsewhere for index in range(ndim)]
