"""The portable path of the segment ops. The arithmetic is in `_numerics/reducers.py`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.target import current_target
from jaxops._numerics.floats import gap_below, unshared, upcast
from jaxops._numerics.groups import Segments
from jaxops._numerics.reducers import LogSumExp
from jaxops._ops.segment.contract import SegmentOptions, SoftmaxOptions
from jaxops._ops.segment.fill import fill_gradient, filled

_LOGSUMEXP = LogSumExp()
_NO_ROW = np.iinfo(np.int32).max


def _grouped(num_segments: int, ids: Array, *arrays: Array) -> tuple[Any, ...]:
    """The segments, then each array as upcast rows."""
    row_shape = arrays[0].shape[ids.ndim :]
    segments = Segments(ids.ravel(), num_segments, 1 + len(row_shape))
    return segments, *(upcast(x).reshape(ids.size, *row_shape) for x in arrays)


class PortableSegmentReduction(Portable[SegmentOptions]):
    def forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Array | None
    ) -> Results:
        results = options.reducer.forward(*_grouped(options.num_segments, ids, data))
        return filled(options.reducer, results, fill, data.dtype), results

    def backward(
        self,
        options: SegmentOptions,
        grad: Array,
        residuals: Residuals,
        data: Array,
        ids: Array,
        fill: Array | None,
    ) -> Gradients:
        segments, rows = _grouped(options.num_segments, ids, data)
        drows = options.reducer.backward(segments, segments.keep(rows), upcast(grad), residuals)
        return segments.keep(drows).reshape(data.shape), None, fill_gradient(residuals, fill, grad)

    def tangent(
        self, options: SegmentOptions, tangents: Sequence[Any], data: Array, ids: Array, fill: Any
    ) -> Array | None:
        if options.reducer.tangent is None:
            return None
        return options.reducer.tangent(*_grouped(options.num_segments, ids, data, tangents[0]))


class PortableArgExtreme(Portable[SegmentOptions]):
    def forward(self, options: SegmentOptions, data: Array, ids: Array, fill: None) -> Results:
        segments, rows = _grouped(options.num_segments, ids, data)
        extreme = options.reducer.forward(segments, rows)["value"]
        is_extreme = (rows == segments.spread(extreme)) | jnp.isnan(rows)
        numbers = lax.broadcasted_iota(np.int32, rows.shape, 0)
        first = segments.min(jnp.where(is_extreme, numbers, _NO_ROW))
        return jnp.where(first == _NO_ROW, -1, first), {}


class PortableSoftmax(Portable[SoftmaxOptions]):
    def forward(self, options: SoftmaxOptions, data: Array, ids: Array) -> Results:
        segments, rows = _grouped(options.num_segments, ids, data)
        if options.log:
            total = _LOGSUMEXP.forward(segments, rows)
            gaps = gap_below(rows, segments.spread(unshared(total["peak"])))
            value = segments.keep(gaps - segments.spread(jnp.log1p(total["rest"])), -jnp.inf)
        else:
            value = segments.keep(_LOGSUMEXP.weights(segments, rows, segments.max(rows)))
        value = value.reshape(data.shape)
        return value, {"value": value}

    def backward(
        self, options: SoftmaxOptions, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        segments, rows, grad, value = _grouped(
            options.num_segments, ids, data, grad, residuals["value"]
        )
        grad, peak = segments.keep(grad), segments.max(lax.stop_gradient(rows))
        if current_target().is_differentiated:
            weights = _LOGSUMEXP.weights(segments, segments.keep(rows), peak)
        else:
            weights = jnp.exp(value) if options.log else value
        if options.log:
            drows = grad - weights * segments.spread_sum(grad)
            drows = jnp.where(segments.spread(peak) == -jnp.inf, 0, drows)
        else:
            drows = weights * (grad - segments.spread_sum(weights * grad))
        return segments.keep(drows).reshape(data.shape), None
