"""The public op of message passing."""

from typing import Any, Literal

from jax import Array

from jaxops._core.arguments import Arguments, ArrayLike, as_int32_ids
from jaxops._core.backends import Definition
from jaxops._core.dtypes import Dtypes
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._numerics import reducers
from jaxops._ops.graph.contract import GraphContract, GraphOptions
from jaxops._ops.graph.cpu import CpuGraph
from jaxops._ops.graph.xla import PortableGraph
from jaxops._ops.segment.fill import checked_fill

ReductionName = Literal["sum", "mean", "max", "min"]
_REDUCERS = {
    "sum": reducers.Sum(),
    "mean": reducers.Mean(),
    "max": reducers.Max(),
    "min": reducers.Min(),
}


class GatherSegmentReduce(Op[GraphOptions]):
    definition = Definition(GraphContract(), PortableGraph(), {"cpu": CpuGraph()})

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
        return ddata if weights is None else request.options.dtypes.of_gradients([ddata, dweights])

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
    ) -> Request[GraphOptions]:
        if not isinstance(reduction, str) or reduction not in _REDUCERS:
            raise ValueError(
                f"{check.op}: reduction must be one of {list(_REDUCERS)}, got {reduction!r}"
            )
        reducer = _REDUCERS[reduction]
        if fill_value is not None and not reducer.is_extreme:
            raise ValueError(
                f"{check.op}: fill_value needs reduction 'max' or 'min', got {reduction!r}"
            )
        sources, targets = (
            check.ids("source_ids", source_ids),
            check.ids("segment_ids", segment_ids),
        )
        check.require_shape("segment_ids", targets, sources.shape, "source_ids")
        if weights is None:
            rows = check.data("data", data, reducer.keeps_integers)
            factors, dtypes = None, Dtypes.of(rows)
        else:
            (rows, factors), dtypes = check.floats_together(data=data, weights=weights)
            check.require_shape("weights", factors, sources.shape, "source_ids")
        if not rows.ndim:
            raise ValueError(f"{check.op}: data must have a row for each node, got a scalar")
        fill = checked_fill(check, fill_value, dtypes.promoted)
        options = GraphOptions(reducer, check.num_segments(num_segments, targets), dtypes)
        return Request(options, (rows, as_int32_ids(sources), as_int32_ids(targets), factors, fill))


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
