"""Takes a batch a few examples at a time, and chooses how many."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.sharding import spec_of, with_result_specs
from jaxops._numerics.by_shard import ByShard
from jaxops._ops.per_example.work import Work

# A microbatch reads all the weights and adds to all the sums. That costs little once each weight is
# multiplied this often, which is about once for each token.
_USES_ON_CPU, _USES_ON_ACCELERATOR = 1280, 10240
# Below this many multiplications, a microbatch would not keep the device busy.
_LEAST_ON_CPU, _LEAST_ON_ACCELERATOR = 2**32, 2**37


def examples_for_one_device(work: Work, platform: str) -> int:
    """A power of two, so that it divides most batches. It does not depend on the batch's size."""
    uses, least = (
        (_USES_ON_CPU, _LEAST_ON_CPU)
        if platform == "cpu"
        else (_USES_ON_ACCELERATOR, _LEAST_ON_ACCELERATOR)
    )
    most = max(uses * work.weights, least) // max(work.multiplications, 1)
    return 1 << max(most.bit_length() - 1, 0)


class Microbatches(NamedTuple):
    """Each takes some neighbouring examples from every shard, so that none changes device."""

    batch: ByShard
    each: int  # examples from one shard
    trips: int

    @classmethod
    def of(cls, arrays: list[Array], size: int | None, work: Work | None, platform: str) -> Self:
        """With no `size`, the `work` of one example chooses it. Without that, it takes them all."""
        examples = arrays[0].shape[0]
        is_symbolic = jax.export.is_symbolic_dim(examples)
        shards = 1 if is_symbolic else math.gcd(examples, max(map(_most_shards, arrays)))
        if size is None and work and not is_symbolic:
            size = shards * examples_for_one_device(work, platform)
        if size is None or (not is_symbolic and examples <= size):
            return cls(ByShard((examples,), (1,)), examples, 1)
        batch, each = ByShard((examples,), (shards,)), max(size // shards, 1)
        trips = (batch.length + each - 1) // each
        # As few as that many microbatches need, so that little is padding.
        return cls(batch, each if is_symbolic else -(-batch.length // trips), trips)

    @property
    def size(self) -> int:
        return self.batch.shards[0] * self.each

    def _take(self, x: Array, index: Array, pads_with_false: bool = False) -> Array:
        """The padding repeats an example, so that the loss can take it."""

        def run(x: Array, index: Array) -> list[Array]:
            axes = self.batch.axes
            places = index * self.each + lax.broadcasted_iota(
                np.int32, (*axes, self.each), len(axes)
            )
            rows = self.batch.take(self.batch.split(x), places)
            rows = rows & (places < self.batch.length) if pads_with_false else rows
            return [rows.reshape(self.size, *x.shape[1:])]

        return with_result_specs(run, [spec_of(x)])(x, index)[0]

    def _joined(self, x: Array) -> Array:
        """From `(trips, size, ...)` to the order of the batch."""

        def run(x: Array) -> list[Array]:
            (shards,), rest = self.batch.shards, x.shape[2:]
            x = x.reshape(self.trips, shards, self.each, *rest).swapaxes(0, 1)
            x = x.reshape(shards, self.trips * self.each, *rest)[:, : self.batch.length]
            return [x.reshape(*self.batch.shape, *rest)]

        return with_result_specs(run, [spec_of(x)[1:]])(x)[0]

    def run(
        self, step: Callable[[Any, Array], tuple[Any, Any]], zeros: Any, batch: Any, where: Array
    ) -> tuple[Any, Any]:
        """`step(batch, where)` gives sums like `zeros`, and then arrays with the examples first."""
        if self.trips == 1:
            return step(batch, where)

        def add(totals: Any, index: Array) -> tuple[Any, Any]:
            examples = jax.tree.map(lambda x: self._take(x, index), batch)
            sums, each = step(examples, self._take(where, index, pads_with_false=True))
            return jax.tree.map(jnp.add, totals, sums), each

        sums, each = lax.scan(add, zeros, lax.iota(np.int32, self.trips))
        return sums, jax.tree.map(self._joined, each)


def _most_shards(x: Array) -> int:
    """Into how many parts axis 0 may be sharded. An Auto axis does not say what it splits."""
    mesh = jax.typeof(x).sharding.mesh
    auto = [*(mesh.auto_axes or jax.sharding.get_abstract_mesh().auto_axes)]
    sizes = {**jax.sharding.get_abstract_mesh().shape, **mesh.shape}
    return math.prod(sizes[name] for name in (*jax.tree.leaves(spec_of(x)[0]), *auto))
