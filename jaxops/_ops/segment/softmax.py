"""Softmaxes over the rows that share an id."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.binding import Gradients, Results
from jaxops._core.kernels import run_kernel
from jaxops._core.op import public_bp
from jaxops._core.sharding import Spec
from jaxops._numerics.floats import gap_below
from jaxops._numerics.reducers import LogSumExp
from jaxops._ops.segment.api import SegmentReduction
from jaxops._ops.segment.xla import SegmentOptions, as_matrix, grouped

_LOGSUMEXP = LogSumExp()


class SegmentSoftmax(SegmentReduction):
    """It saves its result before that is rounded to a half type."""

    def __init__(self, name: str, log: bool, doc: str) -> None:
        super().__init__(name, _LOGSUMEXP, doc)
        self.log = log

    def forward(self, options: SegmentOptions, data: Array, ids: Array, fill: Any) -> Results:
        segments, rows = grouped(options, ids, data)
        if self.log:
            _, peak, rest = _LOGSUMEXP.measure(segments, rows)
            logs = gap_below(rows, segments.spread(peak)) - segments.spread(jnp.log1p(rest))
            result = segments.keep(logs, -jnp.inf)
        else:
            result = segments.keep(_LOGSUMEXP.weights(segments, rows, segments.max(rows)))
        result = result.reshape(data.shape)
        return result.astype(data.dtype), result

    def backward(
        self,
        options: SegmentOptions,
        grad: Array,
        saved: Sequence[Array],
        data: Array,
        ids: Array,
        fill: Any,
    ) -> Gradients:
        segments, rows, grad = grouped(options, ids, data, grad)
        rows, grad = segments.keep(rows), segments.keep(grad)
        peak = segments.max(lax.stop_gradient(rows))
        weights = _LOGSUMEXP.weights(segments, rows, peak)
        if self.log:
            drows = grad - weights * segments.spread(segments.sum(grad))
            drows = jnp.where(segments.spread(peak) == -jnp.inf, 0, drows)
        else:
            drows = weights * (grad - segments.spread(segments.sum(weights * grad)))
        return segments.keep(drows).reshape(data.shape), None, None

    def _run_kernel(
        self, suffix: str, options: SegmentOptions, ids: Array, *arrays: Array
    ) -> Array:
        inputs = [*(as_matrix(array, ids.ndim) for array in arrays), ids.ravel()]
        (result,) = run_kernel(self.name + suffix, inputs, [inputs[0].shape], options.num_segments)
        return result.reshape(arrays[0].shape)

    def native_forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Any
    ) -> Results:
        result = self._run_kernel("", options, ids, data)
        return result.astype(data.dtype), result

    def native_backward(
        self,
        options: SegmentOptions,
        grad: Array,
        saved: Sequence[Array],
        data: Array,
        ids: Array,
        fill: Any,
    ) -> Gradients:
        return self._run_kernel("_bp", options, ids, saved[0], grad), None, None

    def output_spec(self, options: SegmentOptions, data: Spec, ids: Spec, fill: Any) -> Spec:
        return data


segment_softmax = SegmentSoftmax(
    "segment_softmax",
    False,
    """The softmax over the rows of each segment, for each column. The result has `data`'s shape.

    A dropped row gives 0. A segment of only -inf gives zeros, and zero gradient.

    Example:
        >>> jaxops.segment_softmax([500.0, -500.0, 500.0, 9.0], [0, 1, 0, -1])
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """,
)
segment_softmax_bp = public_bp(segment_softmax.bp)

segment_log_softmax = SegmentSoftmax(
    "segment_log_softmax",
    True,
    """The logarithm of `segment_softmax`, even where that underflows.

    A dropped row gives -inf. So does a segment of only -inf, with zero gradient.

    Example:
        >>> jaxops.segment_log_softmax([0.0, -200.0, 5.0], [0, 0, 1])
        Array([   0., -200.,    0.], dtype=float32)
    """,
)
segment_log_softmax_bp = public_bp(segment_log_softmax.bp)
