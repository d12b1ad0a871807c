"""The portable path of message passing."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import promoted_dtype
from jaxops._numerics.floats import unshared, upcast
from jaxops._numerics.groups import Segments
from jaxops._ops.graph.contract import in_compute_dtype
from jaxops._ops.segment.contract import SegmentOptions
from jaxops._ops.segment.fill import fill_gradient, filled


class _Graph:
    """The operands in one dtype, with the edges grouped by source and by target."""

    def __init__(
        self, num_segments: int, data: Array, sources: Array, targets: Array, weights: Array | None
    ) -> None:
        self.data, self.weights = in_compute_dtype(data, weights)
        sources, targets = sources.ravel(), targets.ravel()
        kept = (sources >= 0) & (sources < data.shape[0])
        kept &= (targets >= 0) & (targets < num_segments)
        self.sources = Segments(jnp.where(kept, sources, -1), data.shape[0], data.ndim)
        self.targets = Segments(jnp.where(kept, targets, -1), num_segments, data.ndim)

    def weighted(self, per_edge: Array) -> Array:
        if self.weights is None:
            return per_edge
        return per_edge * self.targets.keep(jnp.expand_dims(self.weights, range(1, per_edge.ndim)))

    def messages(self) -> Array:
        return self.weighted(self.sources.spread(self.data))


class PortableGraph(Portable[SegmentOptions]):
    def forward(
        self,
        options: SegmentOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Results:
        graph = _Graph(options.num_segments, data, sources, targets, weights)
        results = options.reducer.forward(graph.targets, graph.messages())
        return filled(options.reducer, results, fill, promoted_dtype(data, weights)), results

    def backward(
        self,
        options: SegmentOptions,
        grad: Array,
        residuals: Residuals,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Gradients:
        graph = _Graph(options.num_segments, data, sources, targets, weights)
        reducer, messages = options.reducer, graph.messages()
        # Each pass finds the extremes for itself, so that no flag is stored for each message.
        own = unshared(residuals) if reducer.is_extreme else residuals
        dmessages = reducer.backward(graph.targets, messages, upcast(grad), own)
        ddata, dweights = graph.sources.sum(graph.weighted(dmessages)), None
        if weights is not None:
            own = unshared(own) if reducer.is_extreme else own
            dmessages = reducer.backward(graph.targets, messages, upcast(grad), own)
            # A row that falls short of an extreme may be infinite, and 0 * inf is NaN.
            contributes = reducer.contributes(graph.targets, messages, own)
            rows = jnp.where(contributes, graph.sources.spread(graph.data), 0)
            dweights = (dmessages * rows).sum(range(1, rows.ndim)).reshape(weights.shape)
        return ddata, None, None, dweights, fill_gradient(residuals, fill, grad)
