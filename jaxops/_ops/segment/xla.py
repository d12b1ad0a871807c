"""The portable path of the segment ops. The arithmetic is in `_numerics/reducers.py`."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import RULES, Gradients, Portable, Residuals, Results, Rule
from jaxops._core.dtypes import upcast, upcast_as_stored
from jaxops._core.sums import guarded_sum
from jaxops._core.target import current_target
from jaxops._numerics.floats import gap_below
from jaxops._numerics.groups import Segments
from jaxops._numerics.reducers import LogSumExp
from jaxops._numerics.segment_sums import Order
from jaxops._ops.segment.contract import SegmentOptions, SoftmaxOptions
from jaxops._ops.segment.fill import fill_gradient, filled

_LOGSUMEXP = LogSumExp()
_NO_ROW = np.iinfo(np.int32).max


def _grouped(
    options: SegmentOptions | SoftmaxOptions, ids: Array, *arrays: Array
) -> tuple[Any, ...]:
    """The segments, then each array as upcast rows."""
    row_shape = arrays[0].shape[ids.ndim :]
    segments = Segments(
        ids.ravel(), options.num_segments, 1 + len(row_shape), None, Order(options.may_be_sorted)
    )
    return segments, *(upcast_as_stored(x).reshape(ids.size, *row_shape) for x in arrays)


def _rows(options: SegmentOptions, data: Array, ids: Array) -> tuple[Any, ...]:
    segments, rows = _grouped(options, ids, data)
    return dataclasses.replace(segments, rounding=options.reducer.rounding(data.dtype)), rows


class PortableSegmentReduction(Portable[SegmentOptions]):
    def rereading_rules(self, options: SegmentOptions) -> Collection[Rule]:
        if options.reducer.splits:
            return RULES
        return ["forward"] if options.reducer.compares else []

    def forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Array | None
    ) -> Results:
        segments, rows = _rows(options, data, ids)
        results = options.reducer.forward(segments, rows)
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
        segments, rows = _rows(options, data, ids)
        drows = options.reducer.backward(segments, segments.keep(rows), upcast(grad), residuals)
        return segments.keep(drows).reshape(data.shape), None, fill_gradient(residuals, fill, grad)

    def tangent(
        self, options: SegmentOptions, tangents: Sequence[Any], data: Array, ids: Array, fill: Any
    ) -> Array | None:
        if options.reducer.tangent is None:
            return None
        return options.reducer.tangent(*_grouped(options, ids, data, tangents[0]))


class PortableArgExtreme(Portable[SegmentOptions]):
    def rereading_rules(self, options: SegmentOptions) -> Collection[Rule]:
        return RULES

    def forward(self, options: SegmentOptions, data: Array, ids: Array, fill: None) -> Results:
        segments, rows = _rows(options, data, ids)
        extreme = options.reducer.forward(segments, rows)["value"]
        is_extreme = (rows == segments.spread(extreme)) | jnp.isnan(rows)
        numbers = lax.broadcasted_iota(np.int32, rows.shape, 0)
        first = segments.min(jnp.where(is_extreme, numbers, _NO_ROW))
        return jnp.where(first == _NO_ROW, -1, first), {}


class PortableSoftmax(Portable[SoftmaxOptions]):
    def rereading_rules(self, options: SoftmaxOptions) -> Collection[Rule]:
        return RULES

    def forward(self, options: SoftmaxOptions, data: Array, ids: Array) -> Results:
        segments, rows = _grouped(options, ids, data)
        if options.log:
            total = _LOGSUMEXP.forward(segments, rows)
            gaps = gap_below(rows, segments.spread(total["peak"]))
            value = segments.keep(gaps - segments.spread(jnp.log1p(total["rest"])), -jnp.inf)
        else:
            value = segments.keep(_LOGSUMEXP.weights(segments, rows, segments.max(rows)))
        value = value.reshape(data.shape)
        return value, {"value": value}

    def backward(
        self, options: SoftmaxOptions, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        segments, rows, grad, value = _grouped(options, ids, data, grad, residuals["value"])
        if current_target().is_differentiated:
            weights = _weights(segments, rows)
        else:
            weights = jnp.exp(value) if options.log else value
        grad = segments.keep(grad)
        if not options.log:
            drows = _weighted_deviations(segments, weights, grad, weights)
            return segments.keep(drows).reshape(data.shape), None

        # Where a weight is near 1, its whole cancels exactly, and the rest keeps its digits.
        is_near_one = (value > -0.5) & (not current_target().is_differentiated)
        part = jnp.where(is_near_one, jnp.expm1(value), weights)

        def pull(grad: Array) -> Array:
            total = segments.spread_sum(grad)
            return jnp.where(is_near_one, grad - total, grad) - part.astype(grad.dtype) * total

        drows = jnp.where(_has_no_weight(segments, rows), 0, guarded_sum(pull, grad))
        return segments.keep(drows).reshape(data.shape), None

    def tangent(
        self, options: SoftmaxOptions, tangents: Sequence[Any], data: Array, ids: Array
    ) -> Array:
        segments, rows, moved = _grouped(options, ids, data, tangents[0])
        weights = _weights(segments, rows)
        factors = jnp.ones_like(weights) if options.log else weights
        moved = _weighted_deviations(segments, weights, segments.keep(moved), factors)
        moved = jnp.where(_has_no_weight(segments, rows), 0, moved)
        return segments.keep(moved).reshape(data.shape)


def _weights(segments: Segments, rows: Array) -> Array:
    """The softmax, with its derivatives."""
    return _LOGSUMEXP.weights(segments, segments.keep(rows), segments.max(lax.stop_gradient(rows)))


def _has_no_weight(segments: Segments, rows: Array) -> Array:
    return segments.spread(segments.max(lax.stop_gradient(rows))) == -jnp.inf


def _weighted_deviations(segments: Segments, weights: Array, x: Array, factors: Array) -> Array:
    """`factors * (x - mean)`, for the mean of `x` by `weights`.

    That cancels for a row with nearly all the weight, so the mean is an offset from that row's `x`.
    """
    dominates = weights > 0.75
    others, half = jnp.where(dominates, 0, weights), x / 2  # so that no difference overflows
    weighted, weight, pivot = segments.sums(others * half, others, jnp.where(dominates, half, 0))
    pivot, offset = (y.astype(x.dtype) for y in (pivot, weighted - pivot * weight))
    return (factors + factors) * (half - segments.spread(pivot) - segments.spread(offset))
