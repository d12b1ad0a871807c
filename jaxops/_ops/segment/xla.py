"""What all the ops on segments share."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxops._core.arguments import Arguments, ArrayLike, Operand, as_int32_ids, cast, is_float
from jaxops._core.binding import Gradients, Results
from jaxops._core.kernels import can_count, run_kernel
from jaxops._core.op import Request
from jaxops._core.ruled import RuledOp
from jaxops._core.sharding import Spec
from jaxops._numerics import reducers
from jaxops._numerics.floats import upcast
from jaxops._numerics.groups import Segments
from jaxops._numerics.reducers import Reducer


class SegmentOptions(NamedTuple):
    reducer: Reducer
    num_segments: int


class SegmentOp(RuledOp[SegmentOptions, Reducer]):
    """The rules of a segment reduction. Its operands are the data, the ids, and a fill or None."""

    def request(
        self,
        check: Arguments,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None,
        *,
        ddof: int = 0,
        fill_value: ArrayLike | None = None,
    ) -> Request[SegmentOptions]:
        rows = self.checked_data(check, "data", data)
        ids = check.ids_for(rows, segment_ids)
        reducer = dataclasses.replace(self.rules, ddof=check.count("ddof", ddof))
        options = SegmentOptions(reducer, check.num_segments(num_segments, ids))
        return Request(
            options, (rows, as_int32_ids(ids), checked_fill(check, fill_value, rows.dtype))
        )

    def forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Array | None
    ) -> Results:
        segments, rows = grouped(options, ids, data)
        results = options.reducer.measure(segments, rows)
        return finished(options.reducer, results, fill, data.dtype)

    def backward(
        self,
        options: SegmentOptions,
        grad: Array,
        saved: Sequence[Array],
        data: Array,
        ids: Array,
        fill: Array | None,
    ) -> Gradients:
        segments, rows = grouped(options, ids, data)
        drows = options.reducer.gradient(segments, segments.keep(rows), upcast(grad), saved)
        return segments.keep(drows).reshape(data.shape), None, fill_gradient(saved, fill, grad)

    def push(
        self, rule: Callable[..., Array], options: SegmentOptions, moved: Array, *operands: Any
    ) -> Array:
        data, ids, _ = operands
        return rule(*grouped(options, ids, data, moved))

    def has_kernel(self, options: SegmentOptions, data: Array, ids: Array, fill: Any) -> bool:
        return self.rules.kernel is not None and can_count(ids.size)

    def native_forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Array | None
    ) -> Results:
        reducer, rows = options.reducer, as_matrix(data, ids.ndim)
        shapes = [(options.num_segments, rows.shape[1])] * reducer.n_results
        name, inputs = f"segment_{reducer.kernel}", [rows, ids.ravel()]
        results = run_kernel(name, inputs, shapes, options.num_segments, reducer.ddof)
        results = [r.reshape(options.num_segments, *data.shape[ids.ndim :]) for r in results]
        return finished(reducer, results, fill, data.dtype, by_kernel=True)

    def native_backward(
        self,
        options: SegmentOptions,
        grad: Array,
        saved: Sequence[Array],
        data: Array,
        ids: Array,
        fill: Array | None,
    ) -> Gradients:
        rows = as_matrix(data, ids.ndim)
        given = [as_matrix(array) for array in (grad, *saved)]
        inputs = [*([] if self.forgets_data else [rows]), *given, ids.ravel()]
        name = f"segment_{self.rules.kernel}_bp"
        (drows,) = run_kernel(name, inputs, [rows.shape], options.num_segments)
        return drows.reshape(data.shape), None, fill_gradient(saved, fill, grad)

    def output_spec(self, options: SegmentOptions, data: Spec, ids: Spec, fill: Any) -> Spec:
        return (None, *data[len(ids) :])


def grouped(options: SegmentOptions, ids: Array, *arrays: Array) -> tuple[Any, ...]:
    """The segments, then each array as widened rows."""
    row_shape = arrays[0].shape[ids.ndim :]
    segments = Segments(ids.ravel(), options.num_segments, 1 + len(row_shape))
    return segments, *(upcast(x).reshape(ids.size, *row_shape) for x in arrays)


def as_matrix(array: Array, row_axes: int = 1) -> Array:
    """`array` widened, in the kernels' `(rows, width)` layout."""
    return upcast(array).reshape(
        math.prod(array.shape[:row_axes]), math.prod(array.shape[row_axes:])
    )


def checked_fill(check: Arguments, value: ArrayLike | None, dtype: np.dtype) -> Operand | None:
    if value is None:
        return None
    fill = check.scalar("fill_value", value)
    if jnp.issubdtype(dtype, jnp.integer):
        if isinstance(fill, Tracer):
            fits = not is_float(fill)
        else:
            number = fill.item()
            fits = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)
        if not fits:
            raise ValueError(
                f"{check.op}: fill_value must be an integer that fits the data's {dtype}, "
                f"got {value}"
            )
    return cast(fill, dtype)


def _is_empty(results: Sequence[Array]) -> Array:
    extreme, ties = results
    return (ties == 0) & ~jnp.isnan(extreme)


def finished(
    reducer: Reducer,
    results: Sequence[Array],
    fill: Array | None,
    dtype: np.dtype,
    by_kernel: bool = False,
) -> Results:
    """The output in `dtype`, with `fill` for the extreme of an empty segment, and what is saved."""
    output = results[0].astype(dtype)
    is_filled = by_kernel and fill is None and results[0].dtype == dtype
    if is_filled or not isinstance(reducer, reducers.Max):
        return output, *reducer.saved(results)
    limits: Any = np.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    default = np.array(limits.max if isinstance(reducer, reducers.Min) else limits.min, dtype)
    return jnp.where(_is_empty(results), default if fill is None else fill, output), *results


def fill_gradient(results: Sequence[Array], fill: Array | None, grad: Array) -> Array | None:
    return None if fill is None else jnp.where(_is_empty(results), upcast(grad), 0).sum()
