"""Lays out weights that broadcast over a row, for the kernels that read them where they lie."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

Shape = tuple[int, ...]


class WeightLayout(NamedTuple):
    """A row as `(repeats, heads, columns)`, with a weight for each head.

    Weights that lack an axis between two of their own are broadcast over that one.
    """

    repeats: int
    heads: int
    columns: int
    shape: Shape  # of the weights as the kernels take them, with the rank that they were given

    @classmethod
    def of(cls, weights: Array, edge_rank: int, row: Shape) -> Self:
        edges, own = weights.shape[:edge_rank], weights.shape[edge_rank:]
        axes = [axis for axis, size in enumerate(own) if size != 1]
        first, end = (axes[0], axes[-1] + 1) if axes else (0, 0)
        repeats, heads, columns = map(math.prod, (row[:first], row[first:end], row[end:]))
        return cls(repeats, heads, columns, edges + own[:first] + row[first:end] + own[end:])

    def matrix(self, weights: Array, edges: int) -> Array:
        return jnp.broadcast_to(weights, self.shape).reshape(edges, self.heads)

    def by_head(self, table: Array) -> Array:
        """As `(rows, heads, all of a head's columns)`."""
        split = table.reshape(len(table), self.repeats, self.heads, self.columns)
        return split.swapaxes(1, 2).reshape(len(table), self.heads, self.repeats * self.columns)
