"""Message passing: a gather and a segment reduction, in one op."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.arguments import Arguments, ArrayLike, as_int32_ids, compute_dtype, promoted_dtype
from jaxops._core.binding import Gradients, Results
from jaxops._core.kernels import can_count, run_kernel
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sharding import Spec
from jaxops._numerics import reducers
from jaxops._numerics.floats import upcast
from jaxops._numerics.groups import Segments
from jaxops._ops.segment.xla import SegmentOptions, as_matrix, checked_fill, fill_gradient, finished

ReductionName = Literal["sum", "mean", "max", "min"]
_REDUCERS = {
    "sum": reducers.Sum(),
    "mean": reducers.Mean(),
    "max": reducers.Max(),
    "min": reducers.Min(),
}


class _Graph:
    """The operands in one dtype, with the edges grouped by source and by target."""

    def __init__(
        self,
        options: SegmentOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> None:
        self.reducer, self.fill, self.edge_shape = options.reducer, fill, sources.shape
        self.result_dtype = promoted_dtype(*jax.tree.leaves((data, weights)))
        self.data = data.astype(compute_dtype(self.result_dtype))
        self.weights = None if weights is None else weights.astype(self.data.dtype).ravel()
        sources, targets = sources.ravel(), targets.ravel()
        self.kernel_ids = [sources, targets]
        kept = (sources >= 0) & (sources < data.shape[0])
        kept &= (targets >= 0) & (targets < options.num_segments)
        self.sources = Segments(jnp.where(kept, sources, -1), data.shape[0], data.ndim)
        self.targets = Segments(jnp.where(kept, targets, -1), options.num_segments, data.ndim)

    def weighted(self, per_edge: Array) -> Array:
        if self.weights is None:
            return per_edge
        return per_edge * self.targets.keep(jnp.expand_dims(self.weights, range(1, per_edge.ndim)))

    def messages(self) -> Array:
        return self.weighted(self.sources.spread(self.data))

    def results(self, measured: Sequence[Array], by_kernel: bool = False) -> Results:
        return finished(self.reducer, measured, self.fill, self.result_dtype, by_kernel)

    def gradients(
        self, ddata: Array, dweights: Array | None, grad: Array, saved: Sequence[Array]
    ) -> Gradients:
        dweights = None if dweights is None else dweights.reshape(self.edge_shape)
        dfill = fill_gradient(saved, self.fill, grad)
        return ddata.reshape(self.data.shape), None, None, dweights, dfill

    def run_kernel(
        self, suffix: str, given: Sequence[Array], shapes: Sequence[tuple[int, ...]]
    ) -> list[Array]:
        weights = [] if self.weights is None else [self.weights]
        inputs = [as_matrix(self.data), *map(as_matrix, given), *self.kernel_ids, *weights]
        name = f"gather_segment_{self.reducer.kernel}{suffix}"
        return run_kernel(name, inputs, shapes, self.targets.num_segments, len(weights))


class GatherSegmentReduce(Op[SegmentOptions]):
    def __call__(
        self,
        data: ArrayLike,
        source_ids: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        reduction: ReductionName = "sum",
        weights: ArrayLike | None = None,
        fill_value: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data: A row for each node, along axis 0.
        source_ids: The row of `data` that each edge reads.
        segment_ids: The segment that each edge writes to. An edge with either id out of range is
            dropped, whatever its weight.
        num_segments: None for the largest of `segment_ids` plus one, which needs concrete ids.
        reduction: "sum", "mean", "max" or "min", each as the segment op of that name.
        weights: A factor for each edge. It has a gradient.
        fill_value: For "max" and "min", a scalar for the empty segments, as in `segment_max`.
        """
        edges = source_ids, segment_ids, num_segments
        request = self._request(self.arguments(), data, *edges, reduction, weights, fill_value)
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        source_ids: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        reduction: ReductionName = "sum",
        weights: ArrayLike | None = None,
        fill_value: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Any:
        """Returns the gradient of `data`, or if `weights` is given, the pair of their gradients."""
        check, edges = self.arguments(bp=True), (source_ids, segment_ids, num_segments)
        request = self._request(check, data, *edges, reduction, weights, fill_value)
        ddata, _, _, dweights, _ = self.run_bp(request, grad, implementation)
        return ddata if weights is None else (ddata, dweights)

    def _request(
        self,
        check: Arguments,
        data: ArrayLike,
        source_ids: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None,
        reduction: str,
        weights: ArrayLike | None,
        fill_value: ArrayLike | None,
    ) -> Request[SegmentOptions]:
        if not isinstance(reduction, str) or reduction not in _REDUCERS:
            raise ValueError(
                f"{check.op}: reduction must be one of {list(_REDUCERS)}, got {reduction!r}"
            )
        reducer = _REDUCERS[reduction]
        if fill_value is not None and not isinstance(reducer, reducers.Max):
            raise ValueError(
                f"{check.op}: fill_value needs reduction 'max' or 'min', got {reduction!r}"
            )
        sources, targets = (
            check.ids("source_ids", source_ids),
            check.ids("segment_ids", segment_ids),
        )
        check.require_shape("segment_ids", targets, sources.shape, "source_ids")
        if weights is None:
            rows = (check.numbers if reducer.keeps_integers else check.floats)("data", data)
            factors = None
        else:
            rows, factors = check.floats_together(data=data, weights=weights)
            check.require_shape("weights", factors, sources.shape, "source_ids")
        if not rows.ndim:
            raise ValueError(f"{check.op}: data must have a row for each node, got a scalar")
        fill = checked_fill(check, fill_value, promoted_dtype(*jax.tree.leaves((rows, factors))))
        options = SegmentOptions(reducer, check.num_segments(num_segments, targets))
        return Request(options, (rows, as_int32_ids(sources), as_int32_ids(targets), factors, fill))

    def forward(self, options: SegmentOptions, *operands: Any) -> Results:
        graph = _Graph(options, *operands)
        return graph.results(graph.reducer.measure(graph.targets, graph.messages()))

    def backward(
        self, options: SegmentOptions, grad: Array, saved: Sequence[Array], *operands: Any
    ) -> Gradients:
        graph, reducer = _Graph(options, *operands), options.reducer
        messages, rows = graph.messages(), graph.sources.spread(graph.data)
        dmessages = reducer.gradient(graph.targets, messages, upcast(grad), saved)
        dweights = None
        if graph.weights is not None:
            if isinstance(reducer, reducers.Max):  # a loser may be infinite, and 0 * inf is NaN
                rows = jnp.where(
                    reducer.is_extreme_element(graph.targets, messages, saved), rows, 0
                )
            dweights = (dmessages * rows).sum(range(1, rows.ndim))
        return graph.gradients(graph.sources.sum(graph.weighted(dmessages)), dweights, grad, saved)

    def has_kernel(self, options: SegmentOptions, data: Array, sources: Array, *_: Any) -> bool:
        return can_count(sources.size)

    def native_forward(self, options: SegmentOptions, *operands: Any) -> Results:
        graph, count = _Graph(options, *operands), options.num_segments
        shapes = [(count, as_matrix(graph.data).shape[1])] * options.reducer.n_results
        measured = graph.run_kernel("", [], shapes)
        measured = [x.reshape(count, *graph.data.shape[1:]) for x in measured]
        return graph.results(measured, by_kernel=True)

    def native_backward(
        self, options: SegmentOptions, grad: Array, saved: Sequence[Array], *operands: Any
    ) -> Gradients:
        graph, given = _Graph(options, *operands), [grad, *saved]
        # Two calls, so that XLA can drop the one whose gradient is not wanted.
        (ddata,) = graph.run_kernel("_bp", given, [as_matrix(graph.data).shape])
        dweights = None
        if graph.weights is not None:
            (dweights,) = graph.run_kernel("_weights_bp", given, [graph.weights.shape])
        return graph.gradients(ddata, dweights, grad, saved)

    def output_spec(self, options: SegmentOptions, data: Spec, *others: Any) -> Spec:
        return (None, *data[1:])


gather_segment_reduce = GatherSegmentReduce(
    "gather_segment_reduce",
    """Message passing: the segment sum, mean, max or min of `data[source_ids] * weights`.

    The native kernels never hold an array of edges by features, in either direction. Edges that
    tie for an extreme share its gradient.

    Example:
        >>> jaxops.gather_segment_reduce([1.0, 10.0], [0, 1, 1], [0, 0, 1], weights=[1.0, 2.0, 3.0])
        Array([21., 30.], dtype=float32)
    """,
)
gather_segment_reduce_bp = public_bp(gather_segment_reduce.bp)
