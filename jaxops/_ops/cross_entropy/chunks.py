"""Takes the real tokens a chunk at a time, and spends nothing on the padding."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core.backends import ArrayType
from jaxops._core.sharding import lacking_axes, vary_alike
from jaxops._core.target import current_target
from jaxops._numerics.by_shard import ByShard, Shape

# Each chunk reads `w` and adds to its gradient. With this many tokens, the matmuls outweigh that.
_TOKENS, _TOKENS_ON_ACCELERATOR = 416, 2048
# With few classes, a chunk has more tokens, so that it still has this many logits.
_LOGITS, _LOGITS_ON_ACCELERATOR = 2**20, 2**25

Arrays = dict[str, Array]
# (labels, other arrays by token, each shard's sums so far) -> arrays by token, and the new sums.
# Where one chunk has all the tokens, its arrays are as they were given, and there are no sums yet.
Step = Callable[[Array, Any, Arrays], tuple[Arrays, Arrays]]


class Sharding(NamedTuple):
    """What an Explicit mesh says. An Auto mesh says nothing before the program is compiled."""

    shards: Shape  # of each axis of the tokens
    devices: int
    splits_features: bool  # of `w`, over devices that have the same tokens

    @classmethod
    def of(cls, x: Any, w: Any) -> Self:
        mesh, spec = jax.typeof(x).sharding.mesh, jax.typeof(x).sharding.spec

        def count(names: Any) -> int:
            return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))

        tokens, features = spec.partitions[:-1], jax.typeof(w).sharding.spec.partitions[:1]
        is_split = bool(lacking_axes(tokens, [features]))
        return cls(tuple(map(count, tokens)), count(mesh.explicit_axes), is_split)

    def guess(self, shape: Shape) -> Shape:
        """The shards along each axis. The other devices are taken to split the first that they can.

        A wrong guess costs only time and memory.
        """
        devices, rank = current_target().devices, len(shape) - len(self.shards)
        spare, shards = max(devices // math.prod(self.shards), 1), []
        for axis, (size, known) in enumerate(zip(shape, (1,) * rank + self.shards, strict=True)):
            spare = math.gcd(spare, max(devices // self.devices, 1)) if axis == rank else spare
            more = 1 if jax.export.is_symbolic_dim(size) else math.gcd(size // known, spare)
            shards.append(known * more)
            spare //= more
        return tuple(shards)


def most_tokens(classes: int) -> int:
    """In a chunk."""
    is_cpu = current_target().platform == "cpu"
    tokens, logits = (
        (_TOKENS, _LOGITS) if is_cpu else (_TOKENS_ON_ACCELERATOR, _LOGITS_ON_ACCELERATOR)
    )
    return tokens if jax.export.is_symbolic_dim(classes) else max(tokens, logits // max(classes, 1))


@dataclasses.dataclass(frozen=True)
class Chunks:
    """A chunk has the shape `(*shards.axes, size)`. Each device takes its own real tokens."""

    shards: ByShard
    size: int | None  # or None for all the tokens at once

    @classmethod
    def of(cls, shape: Shape, most: int, sharding: Sharding) -> Self:
        shards = ByShard(shape, sharding.guess(shape))
        # `clipped_grad` reads the rules before they are lowered, and keeps every token's factors.
        if current_target().is_before_lowering:
            return cls(shards, None)
        if jax.export.is_symbolic_dim(shards.length):
            return cls(shards, most)
        count = -(-shards.length // most)
        # As few as that many chunks need, so that the last is nearly full.
        return cls(shards, _aligned(-(-shards.length // count)) if count > 1 else None)

    def run(
        self,
        step: Step,
        labels: Array,
        tokens: Any,
        each: Mapping[str, ArrayType],
        sums: Mapping[str, ArrayType],
    ) -> Arrays:
        """`step` over the real tokens. Each device keeps its own sums, so they are combined once.

        `each` has the type of one token's results. What the padding gets for them is arbitrary.
        """
        if self.size is None:
            results, totals = step(labels, tokens, {})
            return results | totals
        shards = self.shards
        labels, tokens = jax.tree.map(shards.split, (labels, tokens))
        places, count = self._real_first(labels)

        def loop(state: Any, first: Array | int, trips: Array, size: int) -> Any:
            def trip(index: Array, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
                at = lax.dynamic_slice_in_dim(places, first + index * size, size, -1)
                own, chunk = jax.tree.map(lambda x: shards.take(x, at), (labels, tokens))
                new, totals = step(jnp.where(at < shards.length, own, -1), chunk, state[1])
                return {name: shards.put(x, at, new[name]) for name, x in state[0].items()}, totals

            return lax.fori_loop(jnp.zeros_like(trips), trips, trip, state)

        state = _zeros(labels, each, labels.shape), _zeros(labels, sums, shards.axes)
        # What is left for the last chunk goes in thirds, if two of those hold it.
        third = _aligned(-(-self.size // 3))
        left_over = 2 * third * (2 * third < self.size and not current_target().is_differentiated)
        trips = (count - left_over + self.size - 1) // self.size
        # The names tell a reader of the compiled program how many trips there are with no padding.
        with jax.named_scope(f"trips_{(shards.length - left_over + self.size - 1) // self.size}"):
            state = loop(state, 0, trips, self.size)
        if left_over:
            done = trips * self.size
            with jax.named_scope(f"trips_{_thirds(shards.length, self.size, third)}"):
                state = loop(state, done, (count - done + third - 1) // third, third)
        totals = {name: x.sum(range(len(shards.axes))) for name, x in state[1].items()}
        return jax.tree.map(shards.joined, state[0]) | totals

    def _real_first(self, labels: Array) -> tuple[Array, Array]:
        """The places of each shard's real tokens, then places past its end. And their most."""
        assert self.size
        is_real, length = labels >= 0, self.shards.length
        counts = lax.cumsum(is_real.astype(np.int32), labels.ndim - 1)
        own, beyond = (
            lax.broadcasted_iota(np.int32, (*self.shards.axes, size), labels.ndim - 1)
            for size in (length, length + self.size)
        )
        numbers = jnp.where(is_real, counts - 1, own + length + self.size)
        return self.shards.put(beyond + length, numbers, own), _most(counts[..., -1].max())


def _thirds(tokens: int, size: int, third: int) -> int:
    if jax.export.is_symbolic_dim(tokens) or tokens % size > 2 * third:
        return 0
    return -(-(tokens % size) // third)


def _aligned(size: int) -> int:
    """Tensor cores take rows in eights."""
    return size if size < 64 else -(-size // 8) * 8


def _zeros(labels: Array, types: Mapping[str, ArrayType], leading: Shape) -> Arrays:
    zeros = [jnp.zeros(leading + x.shape, x.dtype) for x in types.values()]
    return dict(zip(types, vary_alike(zeros, [labels]), strict=True))


@custom_vmap
def _most(count: Array) -> Array:
    """`count`, or under `vmap` the largest. A loop whose examples end apart copies its state."""
    return count


@_most.def_vmap
def _most_of_all(size: int, is_batched: Any, counts: Array) -> tuple[Array, bool]:
    return _most(counts.max(initial=0)), False
