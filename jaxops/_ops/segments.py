"""Reductions over the rows that share an id."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxops._core.arguments import Arguments, ArrayLike, Operand, as_int32_ids, cast, is_float
from jaxops._core.binding import Gradients, Results
from jaxops._core.kernels import run_kernel
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sharding import Spec
from jaxops._ops import reducers
from jaxops._ops.floats import widen
from jaxops._ops.groups import Segments
from jaxops._ops.reducers import Reducer

_Family = TypeVar("_Family", bound="SegmentOp")


class SegmentOptions(NamedTuple):
    reducer: Reducer
    num_segments: int


class SegmentOp(Op[SegmentOptions]):
    """What the segment ops share. Their operands are the data, the ids, and a fill or None."""

    def __init__(self, name: str, reducer: Reducer, doc: str) -> None:
        super().__init__(name, doc)
        self.reducer = reducer
        self.forgets_data = reducer.is_linear
        self.tangent = self._tangent if reducer.tangent else None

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
        rows = (check.numbers if self.reducer.keeps_integers else check.floats)("data", data)
        ids = check.ids_for(rows, segment_ids)
        reducer = dataclasses.replace(self.reducer, ddof=check.count("ddof", ddof))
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
        drows = options.reducer.gradient(segments, segments.keep(rows), widen(grad), saved)
        return segments.keep(drows).reshape(data.shape), None, fill_gradient(saved, fill, grad)

    def _tangent(
        self, options: SegmentOptions, tangents: Sequence[Any], data: Array, ids: Array, fill: None
    ) -> Array:
        assert options.reducer.tangent is not None
        return options.reducer.tangent(*grouped(options, ids, data, tangents[0]))

    def has_kernel(self, options: SegmentOptions, *operands: Any) -> bool:
        return self.reducer.kernel is not None

    def native_forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Array | None
    ) -> Results:
        reducer, rows = options.reducer, as_matrix(data, ids.ndim)
        shapes = [(options.num_segments, rows.shape[1])] * reducer.n_results
        name, inputs = f"segment_{reducer.kernel}", [rows, ids.ravel()]
        results = run_kernel(name, inputs, shapes, options.num_segments, reducer.ddof)
        results = [r.reshape(options.num_segments, *data.shape[ids.ndim :]) for r in results]
        return finished(reducer, results, fill, data.dtype)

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
        name = f"segment_{self.reducer.kernel}_bp"
        (drows,) = run_kernel(name, inputs, [rows.shape], options.num_segments)
        return drows.reshape(data.shape), None, fill_gradient(saved, fill, grad)

    def output_spec(self, options: SegmentOptions, data: Spec, ids: Spec, fill: Any) -> Spec:
        return (None, *data[len(ids) :])


def grouped(options: SegmentOptions, ids: Array, *arrays: Array) -> tuple[Any, ...]:
    """The segments, then each array as widened rows."""
    row_shape = arrays[0].shape[ids.ndim :]
    segments = Segments(ids.ravel(), options.num_segments, 1 + len(row_shape))
    return segments, *(widen(x).reshape(ids.size, *row_shape) for x in arrays)


def as_matrix(array: Array, row_axes: int = 1) -> Array:
    """`array` widened, in the kernels' `(rows, width)` layout."""
    return widen(array).reshape(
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
    reducer: Reducer, results: Sequence[Array], fill: Array | None, dtype: np.dtype
) -> Results:
    """The output in `dtype`, with `fill` for the extreme of an empty segment, and what is saved."""
    output = results[0].astype(dtype)
    if not isinstance(reducer, reducers.Max):
        return output, *reducer.saved(results)
    limits: Any = np.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    default = np.array(limits.max if isinstance(reducer, reducers.Min) else limits.min, dtype)
    return jnp.where(_is_empty(results), default if fill is None else fill, output), *results


def fill_gradient(results: Sequence[Array], fill: Array | None, grad: Array) -> Array | None:
    return None if fill is None else jnp.where(_is_empty(results), widen(grad), 0).sum()


class SegmentReduction(SegmentOp):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        """
        request = self.request(self.arguments(), data, segment_ids, num_segments)
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """Returns the gradient of `data`."""
        request = self.request(self.arguments(bp=True), data, segment_ids, num_segments)
        return self.run_bp(request, grad, implementation)[0]


class SegmentExtreme(SegmentOp):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        fill_value: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data, segment_ids, num_segments: As for `segment_sum`.
        fill_value: A scalar for the empty segments. None is the dtype's lowest finite value for a
            maximum, and its highest for a minimum.
        """
        check = self.arguments()
        request = self.request(check, data, segment_ids, num_segments, fill_value=fill_value)
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        fill_value: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """Returns the gradient of `data`."""
        check = self.arguments(bp=True)
        request = self.request(check, data, segment_ids, num_segments, fill_value=fill_value)
        return self.run_bp(request, grad, implementation)[0]


class SegmentDispersion(SegmentOp):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        ddof: int = 0,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data, segment_ids, num_segments: As for `segment_sum`.
        ddof: The divisor is `n - ddof`. A segment of no more than `ddof` rows gives 0.
        """
        request = self.request(self.arguments(), data, segment_ids, num_segments, ddof=ddof)
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        ddof: int = 0,
        implementation: Implementation = None,
    ) -> Array:
        """Returns the gradient of `data`."""
        request = self.request(self.arguments(bp=True), data, segment_ids, num_segments, ddof=ddof)
        return self.run_bp(request, grad, implementation)[0]


segment_sum = SegmentReduction(
    "segment_sum",
    reducers.Sum(),
    """Sums the rows of each segment. An empty segment gives 0.

    The native kernel adds in float64, so long segments do not drift. Integers stay integers.

    Example:
        >>> jaxops.segment_sum([1.0, 2.0, jnp.nan, 4.0], [1, 0, -1, 1], 3)
        Array([2., 5., 0.], dtype=float32)
    """,
)
segment_sum_bp = public_bp(segment_sum.bp)

segment_mean = SegmentReduction(
    "segment_mean",
    reducers.Mean(),
    """Averages the rows of each segment. An empty segment gives 0.

    Example:
        >>> jaxops.segment_mean([1.0, 2.0, 4.0], [1, 0, 1], 3)
        Array([2. , 2.5, 0. ], dtype=float32)
    """,
)
segment_mean_bp = public_bp(segment_mean.bp)

unsorted_segment_sqrt_n = SegmentReduction(
    "unsorted_segment_sqrt_n",
    reducers.SqrtN(),
    """Each segment's sum over the square root of its size. An empty segment gives 0.

    Example:
        >>> jaxops.unsorted_segment_sqrt_n([1.0, 1.0, 1.0, 1.0], [0, 0, 0, 0])
        Array([2.], dtype=float32)
    """,
)
unsorted_segment_sqrt_n_bp = public_bp(unsorted_segment_sqrt_n.bp)

segment_prod = SegmentReduction(
    "segment_prod",
    reducers.Product(),
    """Multiplies the rows of each segment, as `reduce_prod` does. An empty segment gives 1.

    Example:
        >>> jaxops.segment_prod_bp([0.0, 2.0, 3.0], [0, 0, 0], [1.0])
        Array([6., 0., 0.], dtype=float32)
    """,
)
segment_prod_bp = public_bp(segment_prod.bp)

segment_max = SegmentExtreme(
    "segment_max",
    reducers.Max(),
    """The largest of each segment. Exact ties share the gradient.

    A segment of -inf is not empty. A segment that holds NaN gives NaN, in its gradient too.

    Example:
        >>> jaxops.segment_max([4.0, -1.0, 5.0], [0, 2, 0], fill_value=0.0)
        Array([ 5.,  0., -1.], dtype=float32)
    """,
)
segment_max_bp = public_bp(segment_max.bp)

segment_min = SegmentExtreme(
    "segment_min",
    reducers.Min(),
    """The smallest of each segment. Exact ties share the gradient.

    A segment of +inf is not empty. A segment that holds NaN gives NaN, in its gradient too.

    Example:
        >>> jaxops.segment_min_bp([4.0, 4.0, 5.0], [0, 0, 0], [1.0])
        Array([0.5, 0.5, 0. ], dtype=float32)
    """,
)
segment_min_bp = public_bp(segment_min.bp)

segment_logsumexp = SegmentReduction(
    "segment_logsumexp",
    reducers.LogSumExp(),
    """`log(sum(exp(rows)))` of each segment.

    A segment that is empty or all -inf gives -inf and zero gradient.

    Example:
        >>> jaxops.segment_logsumexp([-jnp.inf, 200.0, -200.0], [0, 2, 2])
        Array([-inf, -inf, 200.], dtype=float32)
    """,
)
segment_logsumexp_bp = public_bp(segment_logsumexp.bp)

segment_variance = SegmentDispersion(
    "segment_variance",
    reducers.Variance(),
    """The variance of each segment, without cancellation.

    Example:
        >>> jaxops.segment_variance([4096.0, 4097.0, 7.0], [0, 0, 1])
        Array([0.25, 0.  ], dtype=float32)
    """,
)
segment_variance_bp = public_bp(segment_variance.bp)

segment_stdev = SegmentDispersion(
    "segment_stdev",
    reducers.Stdev(),
    """The standard deviation of each segment. Equal rows give exactly zero, and zero gradient.

    Example:
        >>> jaxops.segment_stdev_bp([7.0, 1.0, 3.0], [0, 1, 1], [1.0, 1.0])
        Array([ 0. , -0.5,  0.5], dtype=float32)
    """,
)
segment_stdev_bp = public_bp(segment_stdev.bp)


def _unsorted(op: _Family) -> _Family:
    """`op` under its name in ND4J and TensorFlow, which its refusals and profiles then use."""
    doc = f"`{op.name}`, under its ND4J and TensorFlow name.\n\n{op.description}"
    return type(op)(f"unsorted_{op.name}", op.reducer, doc)


unsorted_segment_sum = _unsorted(segment_sum)
unsorted_segment_sum_bp = public_bp(unsorted_segment_sum.bp)
unsorted_segment_mean = _unsorted(segment_mean)
unsorted_segment_mean_bp = public_bp(unsorted_segment_mean.bp)
unsorted_segment_prod = _unsorted(segment_prod)
unsorted_segment_prod_bp = public_bp(unsorted_segment_prod.bp)
unsorted_segment_max = _unsorted(segment_max)
unsorted_segment_max_bp = public_bp(unsorted_segment_max.bp)
unsorted_segment_min = _unsorted(segment_min)
unsorted_segment_min_bp = public_bp(unsorted_segment_min.bp)
