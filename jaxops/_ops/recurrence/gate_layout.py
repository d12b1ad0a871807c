"""Lays out gates that broadcast, for the kernel that reads them where they lie."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

Shape = tuple[int, ...]


class GateLayout(NamedTuple):
    """The inputs' axes, merged into `(outer, length, middle, inner)`.

    The gates have each of the four whole, or at size 1. So where they have only a part of one, such
    as the heads of `(batch, heads)`, they are broadcast over the rest of it.
    """

    sizes: Shape
    gate_sizes: Shape
    gate_shape: Shape  # with the inputs' rank

    @staticmethod
    def of(gates: Shape, inputs: Shape, axis: int) -> "GateLayout":
        gates = (1,) * (len(inputs) - len(gates)) + gates

        def is_mixed(start: int) -> bool:
            return math.prod(gates[start:]) not in (1, math.prod(inputs[start:]))

        split = next(start for start in range(axis + 1, len(inputs) + 1) if not is_mixed(start))
        if gates[axis] == 1 and math.prod(inputs[split:]) < _WIDE_ENOUGH:
            split = axis + 1  # one step's gates cost less than narrow rows do
        groups = slice(axis), slice(axis, axis + 1), slice(axis + 1, split), slice(split, None)
        kept = [gates[each] if math.prod(gates[each]) == 1 else inputs[each] for each in groups]
        sizes = tuple(math.prod(inputs[each]) for each in groups)
        return GateLayout(sizes, tuple(map(math.prod, kept)), sum(kept, ()))

    @property
    def is_shared(self) -> bool:
        return self.gate_sizes != self.sizes

    @property
    def fills_vectors(self) -> bool:
        """A few sequences of one column do not. Only the scans' kernel can cut those up in time."""
        outer, _, middle, inner = self.sizes
        return middle * inner > 1 or outer >= _LANES

    @property
    def options(self) -> dict[str, int]:
        _, _, middle, inner = self.sizes
        shares = {"shares_middle": self.gate_sizes[2] == 1, "shares_inner": self.gate_sizes[3] == 1}
        return {"middle": middle, "inner": inner, **shares}

    def inputs(self, x: Array) -> Array:
        return x.reshape(*self.sizes[:2], -1)

    def gates(self, a: Array) -> Array:
        return jnp.broadcast_to(a, self.gate_shape).reshape(*self.gate_sizes[:2], -1)


_WIDE_ENOUGH = 32
_LANES = 8
