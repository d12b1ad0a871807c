"""The portable path of the graph ops."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results, Rule
from jaxops._core.dtypes import Dtypes, compute_dtype, real_dtype, upcast
from jaxops._core.sums import guarded_dot, product_rule
from jaxops._core.target import current_target
from jaxops._numerics.floats import unshared
from jaxops._numerics.groups import Segments
from jaxops._numerics.reducers import Sum
from jaxops._numerics.scan_axis import run_starts
from jaxops._numerics.segment_sums import Order, Rounding
from jaxops._numerics.views import to_rank
from jaxops._ops.graph.contract import GraphOptions, as_messages
from jaxops._ops.graph.tables import (
    GatherDotGradients,
    gradient_of_few_rows,
    reads_few_rows,
    rows_of,
)
from jaxops._ops.segment.fill import fill_gradient, filled


def _by_edge(array: Array, edge_rank: int) -> Array:
    """With one axis for the edges."""
    return array.reshape(math.prod(array.shape[:edge_rank]), *array.shape[edge_rank:])


def _first_places(ids: Array, count: int) -> Array:
    """For each id, the first place that has the same one, or -1 if it is not below `count`."""
    places = lax.iota(np.int32, ids.size)
    in_order, order = lax.sort_key_val(ids, places)
    firsts = order[lax.cummax(jnp.where(run_starts(in_order, 0), places, 0))]
    return jnp.where((ids >= 0) & (ids < count), places.at[order].set(firsts), -1)


def _sum_into(
    table: Array,
    ids: Array,
    rows: Array,
    weights: Array | None,
    dtype: np.dtype,
    keys: Array | None = None,
) -> Array:
    """The gradient of a `table` that was read at `ids`: a sum of the weighted rows that met it.

    `dtype` is that of the op's output, and the `keys` are those of an `Order`.
    """
    rounding = Rounding(real_dtype(dtype), is_next=dtype == table.dtype)

    def gradient(table: Array, ids: Array, keys: Array | None = None) -> Array:
        segments = Segments(ids, table.shape[0], table.ndim, rounding, Order(keys=keys))
        return guarded_dot(segments.sum, rows, weights)

    # A sort would gather sharded ids.
    target = current_target()
    if target.is_differentiated or target.devices > 1 or not reads_few_rows(table, ids):
        return gradient(table, ids, keys)
    return gradient_of_few_rows(gradient, table, ids, _first_places(ids, len(table)))


class PortableGather(Portable[None]):
    def forward(self, options: None, data: Array, ids: Array) -> Results:
        return rows_of(data, ids).reshape(ids.shape + data.shape[1:]), {}

    def backward(
        self, options: None, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        rows = _by_edge(upcast(grad), ids.ndim)
        return _sum_into(data, ids.ravel(), rows, None, grad.dtype), None

    def shared_gradient(self, options: None, table: int, rank: int, *arrays: Any) -> Array:
        return self.backward(options, *arrays)[0]  # ids may have any shape

    def tangent(self, options: None, tangents: Sequence[Any], data: Array, ids: Array) -> Array:
        return self.forward(options, tangents[0], ids)[0]


class _Graph:
    """The operands in one dtype, with the edges grouped by source and by target."""

    def __init__(
        self,
        options: GraphOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
    ) -> None:
        num_segments, dtype = options.num_segments, compute_dtype(options.dtypes.promoted)
        edge_rank, sources, targets = sources.ndim, sources.ravel(), targets.ravel()
        kept = (sources >= 0) & (sources < data.shape[0])
        kept &= (targets >= 0) & (targets < num_segments)
        self.sources = Segments(
            jnp.where(kept, sources, -1), data.shape[0], data.ndim, order=Order(keys=sources)
        )
        rounding = options.reducer.rounding(options.dtypes.promoted)
        self.targets = Segments(
            jnp.where(kept, targets, -1),
            num_segments,
            data.ndim,
            rounding,
            Order(options.may_be_sorted, targets),
        )
        rows = self.sources.spread(data)
        self.rows, self.weights = options.reducer.upcast(rows).astype(dtype), None
        if weights is not None:
            weights = _by_edge(options.reducer.upcast(weights).astype(dtype), edge_rank)
            self.weights = to_rank(weights, data.ndim)
            if current_target().is_differentiated:  # otherwise the scatters drop those edges
                self.weights = self.targets.keep(self.weights)

    def messages(self) -> Array:
        return self.rows if self.weights is None else self.rows * self.weights


class PortableGraph(Portable[GraphOptions]):
    def rereading_rules(self, options: GraphOptions) -> Collection[Rule]:
        return ["forward"] if options.reducer.compares else []

    def forward(
        self,
        options: GraphOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Results:
        graph = _Graph(options, data, sources, targets, weights)
        if isinstance(options.reducer, Sum):  # a message may overflow where their sum does not
            results = options.reducer.forward(graph.targets, graph.rows, graph.weights)
        else:
            results = options.reducer.forward(graph.targets, graph.messages())
        return filled(options.reducer, results, fill, options.dtypes.promoted), results

    def backward(
        self,
        options: GraphOptions,
        grad: Array,
        residuals: Residuals,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Gradients:
        graph = _Graph(options, data, sources, targets, weights)
        reducer, messages = options.reducer, graph.messages()
        # Each pass finds the extremes for itself, so that no flag is stored for each message.
        own = unshared(residuals) if reducer.is_extreme else residuals
        dmessages = reducer.backward(graph.targets, messages, upcast(grad), own)
        ddata = _sum_into(
            data,
            graph.sources.ids,
            dmessages,
            graph.weights,
            options.dtypes.promoted,
            sources.ravel(),
        )
        dweights = None
        if weights is not None:
            own = unshared(own) if reducer.is_extreme else own
            dmessages = reducer.backward(graph.targets, messages, upcast(grad), own)
            # A row that falls short of an extreme may be infinite, and 0 * inf is NaN.
            contributes = reducer.contributes(graph.targets, messages, own)
            rows = jnp.where(contributes, graph.rows, 0)
            own_row = to_rank(_by_edge(weights, sources.ndim), data.ndim).shape
            shared = [axis for axis in range(1, data.ndim) if own_row[axis] != data.shape[axis]]
            dweights = guarded_dot(lambda x: x.sum(shared), dmessages, rows)
            dweights = dweights.reshape(weights.shape)
        return ddata, None, None, dweights, fill_gradient(residuals, fill, grad)

    def shared_gradient(
        self,
        options: GraphOptions,
        table: int,
        rank: int,
        grad: Array,
        residuals: Residuals,
        data: Array,
        *edges: Any,
    ) -> Array:
        """What the edges of all the examples send back goes into one table."""

        def sent_back(grad: Array, residuals: Residuals, *edges: Any) -> tuple[Any, ...]:
            graph = _Graph(options, data, *edges)
            pulled = options.reducer.backward(
                graph.targets, graph.messages(), upcast(grad), residuals
            )
            return graph.sources.ids, pulled, graph.weights

        for _ in range(rank):
            sent_back = jax.vmap(sent_back)
        ids, dmessages, weights = jax.tree.map(
            lambda x: lax.collapse(x, 0, rank + 1), sent_back(grad, residuals, *edges[:3])
        )
        return _sum_into(data, ids, dmessages, weights, options.dtypes.promoted)

    def tangent(
        self, options: GraphOptions, tangents: Sequence[Any], *operands: Any
    ) -> Array | None:
        if not isinstance(reducer := options.reducer, Sum):
            return None
        (data, sources, targets, weights, _), (ddata, _, _, dweights, _) = operands, tangents

        def product(data: Array, weights: Array | None) -> Array:
            graph = _Graph(options, data, sources, targets, weights)
            rounding = Rounding(options.dtypes.promoted, is_next=False)  # the terms may cancel
            segments = dataclasses.replace(graph.targets, rounding=rounding)
            return reducer.forward(segments, graph.rows, graph.weights)["value"]

        return product_rule(product, (data, weights), (ddata, dweights))


class PortableGatherDot(GatherDotGradients, Portable[Dtypes]):
    def forward(self, options: Dtypes, x: Array, y: Array, x_ids: Array, y_ids: Array) -> Results:
        graph = _Graph(GraphOptions(Sum(), y.shape[0], options), x, x_ids, y_ids, None)
        others = graph.targets.spread(y).astype(graph.rows.dtype)
        dots = guarded_dot(lambda products: products.sum(-1), graph.rows, others)
        return dots.reshape(x_ids.shape + x.shape[1:-1]), {}

    def gradient(
        self, name: str, table: Array, ids: Array, other: Array, other_ids: Array, grad: Array
    ) -> Array:
        graph = _Graph(as_messages(table, other, grad), other, other_ids, ids, grad)
        return _sum_into(
            table, graph.targets.ids, graph.rows, graph.weights, grad.dtype, ids.ravel()
        )

    def tangent(self, options: Dtypes, tangents: Sequence[Any], *operands: Any) -> Array:
        def product(x: Array, y: Array) -> Array:
            return self.forward(options, x, y, *operands[2:])[0]

        return product_rule(product, operands[:2], tangents[:2])
