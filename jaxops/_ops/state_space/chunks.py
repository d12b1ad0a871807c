"""Cuts the time of a selective scan into blocks, and loops over chunks of those."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import current_target
from jaxops._numerics.prefixes import padded_to
from jaxops._numerics.scan_axis import ScanAxis

_FEWEST_CHUNKS = 8


@dataclasses.dataclass(frozen=True)
class Chunks:
    axis: int
    length: int
    block: int  # steps
    blocks: int  # in a chunk

    @staticmethod
    def of(axis: int, length: int, states_in_a_step: int) -> "Chunks":
        if any(map(jax.export.is_symbolic_dim, (length, states_in_a_step))):
            return Chunks(axis, length, 4, 4)
        # A chunk's states fit a CPU's cache. Elsewhere, they are enough to fill each device.
        target = current_target()
        longest, most = (8, 1 << 18) if target.platform == "cpu" else (16, 1 << 25)
        usual = min(longest, 1 << math.isqrt(max(length, 1)).bit_length() - 1)

        def cuts(block: int) -> list[Chunks]:
            blocks = max(1, -(-length // block))
            states = blocks * block * states_in_a_step * target.examples // target.devices
            wanted = -(-blocks // max(_FEWEST_CHUNKS, -(-states // most)))
            return [Chunks(axis, length, block, size) for size in range(wanted, wanted // 2, -1)]

        # Padding would copy every array, so a size that is near enough is better if it needs none.
        changes = sorted(range(-(usual // 4), usual // 4 + 1), key=abs)
        choices = [cut for change in changes for cut in cuts(usual + change)]
        return next((cut for cut in choices if length % cut.size == 0), choices[0])

    @property
    def size(self) -> int:
        return self.block * self.blocks

    @property
    def count(self) -> int:
        return jax.core.max_dim(-(-self.length // self.size), 1)

    @property
    def time(self) -> ScanAxis:
        """All the steps, with the padding that fills the last chunk."""
        return ScanAxis(self.axis, self.count * self.size, block=self.block)

    def padded(self, x: Array, fill: Any) -> Array:
        return padded_to(x, fill, self.axis, self.time.length)

    def loop(
        self,
        function: Callable[..., tuple[Sequence[Array], Any]],
        steps: Any,
        carries: Sequence[Array],
        results: Sequence[Array],
        total: Any = None,
    ) -> tuple[list[Array], Any]:
        """Fills in `results` and adds to `total`, from `function(time, steps, *carries)`.

        That is given one chunk: its part of the padded `steps`, and the carries of its blocks.
        """
        options: Any = {"axis": self.axis, "allow_negative_indices": False}

        def trip(so_far: Any, index: Array) -> tuple[Any, None]:
            def part(x: Array, size: int = self.size) -> Array:
                return lax.dynamic_slice_in_dim(x, index * size, size, **options)

            def put(result: Array, new: Array) -> Array:
                new = new.astype(result.dtype)
                return lax.dynamic_update_slice_in_dim(result, new, index * self.size, **options)

            time = ScanAxis(self.axis, self.size, block=self.block)
            own_carries = (part(x, self.blocks) for x in carries)
            parts, share = function(time, jax.tree.map(part, steps), *own_carries)
            return (list(map(put, so_far[0], parts)), jax.tree.map(jnp.add, so_far[1], share)), None

        start = [self.padded(x, 0) for x in results], total
        (filled, total), _ = lax.scan(trip, start, jnp.arange(self.count, dtype=np.int32))
        return [lax.slice_in_dim(x, 0, self.length, axis=self.axis) for x in filled], total
