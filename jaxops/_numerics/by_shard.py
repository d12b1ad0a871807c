"""Lets a loop take a few rows of a batch at a time, each from the device that already holds it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ByShard:
    """Views arrays that start with `shape` as `(*axes, length, ...)`: the rows of each device.

    With `shape=(8, 6)` and `shards=(2, 1)`, `axes` is `(2,)` and `length` is 24.
    """

    shape: Shape
    shards: Shape  # along each axis

    @property
    def axes(self) -> Shape:
        return tuple(count for count in self.shards if count > 1)

    @property
    def length(self) -> int:
        return math.prod(self._local_shape)

    @property
    def _local_shape(self) -> list[int]:
        return [size // count for size, count in zip(self.shape, self.shards, strict=True)]

    @property
    def _order(self) -> list[int]:
        """With each axis split in two, the shards come first."""
        return [*range(0, 2 * len(self.shape), 2), *range(1, 2 * len(self.shape), 2)]

    def split(self, x: Array) -> Array:
        rest = x.shape[len(self.shape) :]
        pairs = zip(self.shards, self._local_shape, strict=True)
        x = x.reshape((*itertools.chain(*pairs), *rest))
        x = x.transpose((*self._order, *range(len(self._order), x.ndim)))
        return x.reshape(*self.axes, self.length, *rest)

    def joined(self, x: Array) -> Array:
        """The inverse of `split`."""
        rest = x.shape[len(self.axes) + 1 :]
        x = x.reshape((*self.shards, *self._local_shape, *rest))
        order = [*np.argsort(self._order).tolist(), *range(len(self._order), x.ndim)]
        return x.transpose(order).reshape((*self.shape, *rest))

    def on_each(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return functools.reduce(lambda inner, _: jax.vmap(inner), self.axes, function)

    def take(self, x: Array, places: Array) -> Array:
        """Some rows of each shard. A place past the end repeats the last row."""
        return self.on_each(functools.partial(jnp.take, axis=0, mode="clip"))(x, places)

    def put(self, x: Array, places: Array, rows: Array) -> Array:
        """The places of a shard must differ. One past the end is dropped."""

        def put(x: Array, at: Array, rows: Array) -> Array:
            return x.at[at].set(rows, mode="drop", unique_indices=True)

        return self.on_each(put)(x, places, lax.convert_element_type(rows, x.dtype))
