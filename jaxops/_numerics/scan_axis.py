"""Parallel scans along an axis, for the portable path."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.extended import Number

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class ScanAxis:
    """The sequences along one axis of an array, in one direction."""

    axis: int
    reverse: bool = False
    # Cuts the sequences: True at the lowest index of each piece. It has the arrays' rank.
    boundaries: Array | None = None

    def backwards(self) -> "ScanAxis":
        return dataclasses.replace(self, reverse=not self.reverse)

    def steps(self, x: Array) -> int:
        """How many times a scan of `x` combines two values."""
        return math.prod(size - (axis == self.axis) for axis, size in enumerate(x.shape))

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
        padding = [edges if axis == self.axis else (0, 0, 0) for axis in range(x.ndim)]
        return lax.pad(x, np.array(fill, x.dtype), padding)

    def _scan(self, combine: Callable[[Any, Any], Any], values: Any, identity: Any) -> Any:
        first = jax.tree.leaves(values)[0]
        length = first.shape[self.axis]
        if not jax.export.is_symbolic_dim(length):
            return lax.associative_scan(jax.jit(combine), values, self.reverse, self.axis)

        # A tree's depth must be known, so an exported length doubles its reach, up to 2**31.
        shape = [length if axis == self.axis else 1 for axis in range(first.ndim)]
        index = lax.broadcasted_iota(np.int32, shape, self.axis)
        rank = jnp.flip(index, self.axis) if self.reverse else index

        def double(values: Any, reach: Array) -> tuple[Any, None]:
            def step() -> Any:
                offset = -reach if self.reverse else reach
                earlier = jax.tree.map(lambda x: jnp.roll(x, offset, self.axis), values)
                return combine(_replace(rank < reach, identity, earlier), values)

            return lax.cond(reach < jnp.asarray(length, np.int32), step, lambda: values), None

        return lax.scan(double, values, 1 << jnp.arange(31, dtype=np.int32))[0]


def run_starts(ids: Array) -> Array:
    """Where each id differs from the one before. The first starts a run whatever this says."""
    return ids != jnp.roll(ids, 1)


def _multiply(earlier: Number, later: Number) -> Number:
    return later.times(earlier)


def _compose(earlier: tuple[Number, Number], later: tuple[Number, Number]) -> tuple[Number, Number]:
    return later[0].times(earlier[0]), later[0].times(earlier[1]).plus(later[1])


def _replace(chosen: Array, fill: Any, values: Tree) -> Tree:
    return jax.tree.map(lambda x, f: jnp.where(chosen, np.array(f, x.dtype), x), values, fill)
