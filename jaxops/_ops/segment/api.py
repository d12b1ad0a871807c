"""The segment ops' public names."""

import dataclasses
from typing import Any, TypeVar

from jax import Array

from jaxops._core.arguments import Arguments, ArrayLike, as_int32_ids
from jaxops._core.backends import Definition
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._numerics import reducers
from jaxops._numerics.reducers import Reducer
from jaxops._ops.segment.contract import (
    ArgExtremeContract,
    SegmentContract,
    SegmentOptions,
    SoftmaxContract,
    SoftmaxOptions,
)
from jaxops._ops.segment.cpu import CpuSegmentReduction, CpuSoftmax
from jaxops._ops.segment.fill import checked_fill
from jaxops._ops.segment.xla import PortableArgExtreme, PortableSegmentReduction, PortableSoftmax


class _SegmentOp(Op[Any]):
    returns = "An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`."
    definition: Definition[Any] = Definition(
        SegmentContract(), PortableSegmentReduction(), {"cpu": CpuSegmentReduction()}
    )

    def __init__(self, name: str, reducer: Reducer, doc: str) -> None:
        super().__init__(name, doc)
        self.reducer, self.takes_complex = reducer, reducer.takes_complex

    def _request(
        self,
        check: Arguments,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None,
        indices_are_sorted: bool = False,
        fill_value: ArrayLike | None = None,
        **counts: Any,
    ) -> Request[Any]:
        read = check.data if self.reducer.is_extreme else check.terms
        rows = read("data", data, self.reducer.keeps_integers)
        ids = check.ids_for(rows, segment_ids)
        reducer = dataclasses.replace(self.reducer, **check.counts(counts))
        hint = check.flag("indices_are_sorted", indices_are_sorted)
        options = SegmentOptions(reducer, check.num_segments(num_segments, ids), hint)
        fill = checked_fill(check, fill_value, rows.dtype)
        return Request(options, (rows, as_int32_ids(ids), fill))


_SegmentOpType = TypeVar("_SegmentOpType", bound=_SegmentOp)


class SegmentReduction(_SegmentOp):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        """
        request = self._request(
            self.arguments(), data, segment_ids, num_segments, indices_are_sorted
        )
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """The gradient of `data`, with its shape."""
        request = self._request(
            self.arguments(bp=True), data, segment_ids, num_segments, indices_are_sorted
        )
        return self.run_bp(request, grad, implementation)[0]


class SegmentExtreme(_SegmentOp):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        fill_value: ArrayLike | None = None,
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        fill_value: A scalar for the empty segments. None is the dtype's lowest finite value for a
            maximum, and its highest for a minimum.
        """
        check = self.arguments()
        request = self._request(
            check, data, segment_ids, num_segments, indices_are_sorted, fill_value=fill_value
        )
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        fill_value: ArrayLike | None = None,
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """The gradient of `data`, with its shape."""
        check = self.arguments(bp=True)
        request = self._request(
            check, data, segment_ids, num_segments, indices_are_sorted, fill_value=fill_value
        )
        return self.run_bp(request, grad, implementation)[0]


class SegmentDispersion(_SegmentOp):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        ddof: int = 0,
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        ddof: The divisor is `n - ddof`. A segment of no more than `ddof` rows gives 0.
        """
        request = self._request(
            self.arguments(), data, segment_ids, num_segments, indices_are_sorted, ddof=ddof
        )
        return self.run(request, implementation)

    def bp(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        grad: ArrayLike,
        num_segments: int | None = None,
        *,
        ddof: int = 0,
        indices_are_sorted: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """The gradient of `data`, with its shape."""
        request = self._request(
            self.arguments(bp=True), data, segment_ids, num_segments, indices_are_sorted, ddof=ddof
        )
        return self.run_bp(request, grad, implementation)[0]


class SegmentSoftmax(SegmentReduction):
    returns = "An array with the shape of `data`."
    definition = Definition(SoftmaxContract(), PortableSoftmax(), {"cpu": CpuSoftmax()})

    def __init__(self, name: str, log: bool, doc: str) -> None:
        super().__init__(name, reducers.LogSumExp(), doc)
        self.log = log

    def _request(self, *args: Any, **kwargs: Any) -> Request[SoftmaxOptions]:
        options, (rows, ids, _) = super()._request(*args, **kwargs)
        return Request(SoftmaxOptions(self.log, *options[1:]), (rows, ids))


class SegmentArgExtreme(_SegmentOp):
    definition = Definition(ArgExtremeContract(), PortableArgExtreme())

    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        data, segment_ids, num_segments: As for `segment_sum`. Where the ids have several axes,
            rows are numbered in row-major order.
        """
        request = self._request(self.arguments(), data, segment_ids, num_segments)
        return self.run(request, implementation)


segment_sum = SegmentReduction(
    "segment_sum",
    reducers.Sum(),
    """Sums the rows of each segment. An empty segment gives 0.

    Long segments do not drift, and a sum may overflow on the way. Narrow integers are added as the
    default integer.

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

segment_softmax = SegmentSoftmax(
    "segment_softmax",
    False,
    """The softmax over the rows of each segment, for each column.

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

segment_argmax = SegmentArgExtreme(
    "segment_argmax",
    reducers.Max(),
    """The int32 row of each segment's first maximum, or first NaN; -1 for an empty segment.

    Example:
        >>> jaxops.segment_argmax([2.0, 5.0, 5.0], [0, 0, 0], 2)
        Array([ 1, -1], dtype=int32)
    """,
)

segment_argmin = SegmentArgExtreme(
    "segment_argmin",
    reducers.Min(),
    """The int32 row of each segment's first minimum, or first NaN; -1 for an empty segment.

    Example:
        >>> jaxops.segment_argmin([2.0, 5.0, 1.0], [0, 0, 1])
        Array([0, 2], dtype=int32)
    """,
)


def _unsorted(op: _SegmentOpType) -> _SegmentOpType:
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
