"""The public ops on the edges of a graph."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxops._core.arguments import Arguments, ArrayLike, Operand, as_int32_ids
from jaxops._core.backends import Definition
from jaxops._core.dtypes import Dtypes, sum_dtype, upcast
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sums import summed_to
from jaxops._numerics import reducers
from jaxops._ops.graph.contract import (
    GatherContract,
    GatherDotContract,
    GraphContract,
    GraphOptions,
)
from jaxops._ops.graph.cpu import CpuGather, CpuGatherDot, CpuGraph
from jaxops._ops.graph.xla import PortableGather, PortableGatherDot, PortableGraph
from jaxops._ops.segment.fill import checked_fill

ReductionName = Literal["sum", "mean", "max", "min"]
_REDUCERS = {
    "sum": reducers.Sum(),
    "mean": reducers.Mean(),
    "max": reducers.Max(),
    "min": reducers.Min(),
}


def _require_rows(check: Arguments, data: Operand) -> None:
    if not data.ndim:
        raise ValueError(f"{check.op}: data must have a row for each node, got a scalar")


def _checked_weights(
    check: Arguments, weights: Operand, edges: tuple[int, ...], row: tuple[int, ...]
) -> Operand:
    """With a factor for each edge, at least."""
    messages = edges + row
    if weights.shape == messages[: max(weights.ndim, len(edges))]:
        return weights
    pairs = zip(weights.shape, messages, strict=False)
    if weights.ndim != len(messages) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"{check.op}: weights must have the shape of source_ids, {edges}, and may go on with "
            f"the first axes of a row, {row}, or broadcast to {messages} at that rank; got "
            f"{weights.shape}"
        )
    if weights.shape[: len(edges)] == edges:
        return weights
    return jnp.broadcast_to(upcast(jnp.asarray(weights)), edges + weights.shape[len(edges) :])


class Gather(Op[None]):
    returns = "An array of shape `(*ids.shape, *data.shape[1:])`."
    definition = Definition(GatherContract(), PortableGather(), {"cpu": CpuGather()})
    takes_complex = True

    def __call__(
        self, data: ArrayLike, ids: ArrayLike, *, implementation: Implementation = None
    ) -> Array:
        """Args:
        data: A row for each node, along axis 0.
        ids: Integers of any shape.
        """
        return self.run(self._request(self.arguments(), data, ids), implementation)

    def bp(
        self,
        data: ArrayLike,
        ids: ArrayLike,
        grad: ArrayLike,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """The gradient of `data`, with its shape."""
        request = self._request(self.arguments(bp=True), data, ids)
        return self.run_bp(request, grad, implementation)[0]

    def on_complex(self, run: Callable[..., Any], options: None, *operands: Any) -> Any:
        return run(options, *operands)  # as pairs, the whole table would be copied

    def _request(self, check: Arguments, data: ArrayLike, ids: ArrayLike) -> Request[None]:
        rows = check.numbers("data", data)
        _require_rows(check, rows)
        return Request(None, (rows, as_int32_ids(check.ids("ids", ids))))


class GatherDot(Op[Dtypes]):
    returns = "An array of shape `(*x_ids.shape, *x.shape[1:-1])`."
    definition = Definition(GatherDotContract(), PortableGatherDot(), {"cpu": CpuGatherDot()})

    def __call__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        x_ids: ArrayLike,
        y_ids: ArrayLike,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        x, y: Tables with rows of one shape, such as `(width,)` or `(heads, width)`. Their float
            types may differ, and the result is promoted.
        x_ids, y_ids: The row of each table that an edge reads. An edge with either id out of range
            gives 0.
        """
        return self.run(self._request(self.arguments(), x, y, x_ids, y_ids), implementation)

    def bp(
        self,
        x: ArrayLike,
        y: ArrayLike,
        x_ids: ArrayLike,
        y_ids: ArrayLike,
        grad: ArrayLike,
        *,
        implementation: Implementation = None,
    ) -> tuple[Array, Array]:
        """The gradients of `x` and `y`, each with the shape and the dtype of its input."""
        request = self._request(self.arguments(bp=True), x, y, x_ids, y_ids)
        dx, dy = request.options.of_gradients(self.run_bp(request, grad, implementation)[:2])
        return dx, dy

    def _request(
        self, check: Arguments, x: ArrayLike, y: ArrayLike, x_ids: ArrayLike, y_ids: ArrayLike
    ) -> Request[Dtypes]:
        (left, right), dtypes = check.floats_together(x=x, y=y)
        if left.ndim < 2 or left.shape[1:] != right.shape[1:]:
            raise ValueError(
                f"{check.op}: x and y must be tables whose rows have one shape, with at least one "
                f"axis, got shapes {left.shape} and {right.shape}"
            )
        ids = check.ids("x_ids", x_ids), check.ids("y_ids", y_ids)
        check.require_shape("y_ids", ids[1], ids[0].shape, "x_ids")
        return Request(dtypes, (left, right, *map(as_int32_ids, ids)))


class GatherSegmentReduce(Op[GraphOptions]):
    returns = "An array of shape `(num_segments, *data.shape[1:])`."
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
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data: A row for each node, along axis 0.
        source_ids: The row of `data` that each edge reads.
        segment_ids: The segment that each edge writes to. An edge with either id out of range is
            dropped, whatever its weight.
        num_segments: None for the largest of `segment_ids` plus one, which needs concrete ids.
        reduction: "sum", "mean", "max" or "min", each as the segment op of that name.
        weights: A factor for each edge, or for each edge and head: its shape is that of the ids,
            and may go on with the first axes of a row. Or it has the rank of the gathered rows, and
            broadcasts to them. It has a gradient.
        fill_value: For "max" and "min", a scalar for the empty segments, as in `segment_max`.
        indices_are_sorted: A hint about `segment_ids`, as for `segment_sum`.
        """
        edges = source_ids, segment_ids, num_segments
        request = self._request(
            self.arguments(), data, *edges, reduction, weights, fill_value, indices_are_sorted
        )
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
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Any:
        """The gradient of `data`, or if `weights` is given, the pair of their gradients. Each has
        the shape of its input.
        """
        check, edges = self.arguments(bp=True), (source_ids, segment_ids, num_segments)
        request = self._request(
            check, data, *edges, reduction, weights, fill_value, indices_are_sorted
        )
        ddata, _, _, dweights, _ = self.run_bp(request, grad, implementation)
        if weights is None:
            return ddata
        dweights = summed_to(dweights, check.floats("weights", weights).shape)
        return request.options.dtypes.of_gradients([ddata, dweights])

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
        indices_are_sorted: bool,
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
            dtype = rows.dtype if reducer.is_extreme else sum_dtype(rows.dtype)
            factors, dtypes = None, Dtypes((dtype,))
        else:
            (rows, factors), dtypes = check.floats_together(data=data, weights=weights)
            factors = _checked_weights(check, factors, sources.shape, rows.shape[1:])
        _require_rows(check, rows)
        fill = checked_fill(check, fill_value, dtypes.promoted)
        hint = check.flag("indices_are_sorted", indices_are_sorted)
        options = GraphOptions(reducer, check.num_segments(num_segments, targets), dtypes, hint)
        return Request(options, (rows, as_int32_ids(sources), as_int32_ids(targets), factors, fill))


gather = Gather(
    "gather",
    """`data[ids]`, with zeros for an id out of range, which a negative one is.

    Its gradient is `segment_sum`, so a row that is read many times does not stall in a half type.

    Example:
        >>> jaxops.gather([10.0, 20.0], [1, 1, -1, 0])
        Array([20., 20.,  0., 10.], dtype=float32)
    """,
)
gather_bp = public_bp(gather.bp)

gather_dot = GatherDot(
    "gather_dot",
    """A score for each edge and head: `sum(x[x_ids] * y[y_ids], axis=-1)`.

    The native kernels never hold an array of edges by features, in either direction. Products that
    overflow may still cancel.

    Example:
        >>> jaxops.gather_dot([[1.0, 2.0]], [[3.0, 4.0], [1.0, 0.0]], [0, 0, -1], [0, 1, 1])
        Array([11.,  1.,  0.], dtype=float32)
    """,
)
gather_dot_bp = public_bp(gather_dot.bp)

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
