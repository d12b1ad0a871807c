"""The portable path of the graph ops."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import Dtypes, compute_dtype, upcast
from jaxops._core.sums import guarded_dot, guarded_sum
from jaxops._core.target import current_target
from jaxops._numerics.floats import computed_once, unshared
from jaxops._numerics.groups import Segments
from jaxops._numerics.reducers import Sum
from jaxops._ops.graph.contract import GraphOptions, as_messages
from jaxops._ops.segment.fill import fill_gradient, filled


def _by_edge(array: Array, edge_rank: int) -> Array:
    """With one axis for the edges."""
    return array.reshape(math.prod(array.shape[:edge_rank]), *array.shape[edge_rank:])


class PortableGather(Portable[None]):
    def forward(self, options: None, data: Array, ids: Array) -> Results:
        rows = Segments(ids.ravel(), data.shape[0], data.ndim).spread(data)
        return rows.reshape(ids.shape + data.shape[1:]), {}

    def backward(
        self, options: None, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        segments = Segments(ids.ravel(), data.shape[0], data.ndim)
        return guarded_sum(segments.sum, _by_edge(upcast(grad), ids.ndim)), None

    def shared_gradient(self, options: None, rank: int, *arrays: Any) -> Array:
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
        self.sources = Segments(jnp.where(kept, sources, -1), data.shape[0], data.ndim)
        self.targets = Segments(jnp.where(kept, targets, -1), num_segments, data.ndim)
        if not options.reducer.is_extreme:
            rows = self.sources.spread(data)
        elif current_target().platform == "cpu":  # it writes out the rows in any case
            rows = computed_once(self.sources.spread(data))
        else:
            rows = self.sources.spread(computed_once(data))
        self.rows, self.weights = options.reducer.upcast(rows).astype(dtype), None
        if weights is not None:
            weights = computed_once(weights) if options.reducer.is_extreme else weights
            weights = _by_edge(options.reducer.upcast(weights).astype(dtype), edge_rank)
            self.weights = jnp.expand_dims(weights, range(weights.ndim, data.ndim))
            if current_target().is_differentiated:  # otherwise the scatters drop those edges
                self.weights = self.targets.keep(self.weights)

    def messages(self) -> Array:
        return self.rows if self.weights is None else self.rows * self.weights


class PortableGraph(Portable[GraphOptions]):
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
        ddata, dweights = guarded_dot(graph.sources.sum, dmessages, graph.weights), None
        if weights is not None:
            own = unshared(own) if reducer.is_extreme else own
            dmessages = reducer.backward(graph.targets, messages, upcast(grad), own)
            # A row that falls short of an extreme may be infinite, and 0 * inf is NaN.
            contributes = reducer.contributes(graph.targets, messages, own)
            rows = jnp.where(contributes, graph.rows, 0)
            of_one_head = range(1 + weights.ndim - sources.ndim, data.ndim)
            dweights = guarded_dot(lambda x: x.sum(of_one_head), dmessages, rows)
            dweights = dweights.reshape(weights.shape)
        return ddata, None, None, dweights, fill_gradient(residuals, fill, grad)

    def shared_gradient(
        self,
        options: GraphOptions,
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
        return guarded_dot(Segments(ids, data.shape[0], data.ndim).sum, dmessages, weights)

    def tangent(
        self, options: GraphOptions, tangents: Sequence[Any], *operands: Any
    ) -> Array | None:
        if not isinstance(reducer := options.reducer, Sum):
            return None
        (data, sources, targets, weights, _), (ddata, _, _, dweights, _) = operands, tangents
        pairs = [(ddata, weights)] * (ddata is not None) + [(data, dweights)] * (
            dweights is not None
        )
        graphs = (_Graph(options, x, sources, targets, w) for x, w in pairs)
        terms = (reducer.forward(g.targets, g.rows, g.weights)["value"] for g in graphs)
        return functools.reduce(jnp.add, terms)


class PortableGatherDot(Portable[Dtypes]):
    def forward(self, options: Dtypes, x: Array, y: Array, x_ids: Array, y_ids: Array) -> Results:
        graph = _Graph(GraphOptions(Sum(), y.shape[0], options), x, x_ids, y_ids, None)
        others = graph.targets.spread(y).astype(graph.rows.dtype)
        dots = guarded_dot(lambda products: products.sum(-1), graph.rows, others)
        return dots.reshape(x_ids.shape + x.shape[1:-1]), {}

    def backward(
        self,
        options: Dtypes,
        grad: Array,
        residuals: Residuals,
        x: Array,
        y: Array,
        x_ids: Array,
        y_ids: Array,
    ) -> Gradients:
        def gradient(table: Array, ids: Array, other: Array, other_ids: Array) -> Array:
            graph = _Graph(as_messages(table, other, grad), other, other_ids, ids, grad)
            return guarded_dot(graph.targets.sum, graph.rows, graph.weights)

        return gradient(x, x_ids, y, y_ids), gradient(y, y_ids, x, x_ids), None, None

    def tangent(self, options: Dtypes, tangents: Sequence[Any], *operands: Any) -> Array:
        (x, y, *ids), (dx, dy, *_) = operands, tangents
        pairs = [(a, b) for a, b in [(dx, y), (x, dy)] if a is not None and b is not None]
        return functools.reduce(jnp.add, (self.forward(options, *p, *ids)[0] for p in pairs))
