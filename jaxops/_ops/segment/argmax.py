"""Which row holds each segment's extreme."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arguments import ArrayLike
from jaxops._core.binding import Results
from jaxops._core.op import Implementation
from jaxops._numerics import reducers
from jaxops._ops.segment.xla import SegmentOp, SegmentOptions, grouped

_NO_ROW = np.iinfo(np.int32).max


class SegmentWinner(SegmentOp):
    rules: reducers.Max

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
        request = self.request(self.arguments(), data, segment_ids, num_segments)
        return self.run(request, implementation)

    def forward(self, options: SegmentOptions, data: Array, ids: Array, fill: Any) -> Results:
        segments, rows = grouped(options, ids, data)
        wins = (rows == segments.spread(self.rules.extreme(segments, rows))) | jnp.isnan(rows)
        first = segments.min(
            jnp.where(wins, lax.broadcasted_iota(np.int32, rows.shape, 0), _NO_ROW)
        )
        return [jnp.where(first == _NO_ROW, -1, first)]

    def has_kernel(self, options: SegmentOptions, data: Array, ids: Array, fill: Any) -> bool:
        return False


segment_argmax = SegmentWinner(
    "segment_argmax",
    reducers.Max(),
    """The int32 row of each segment's first maximum, or first NaN; -1 for an empty segment.

    Example:
        >>> jaxops.segment_argmax([2.0, 5.0, 5.0], [0, 0, 0], 2)
        Array([ 1, -1], dtype=int32)
    """,
)

segment_argmin = SegmentWinner(
    "segment_argmin",
    reducers.Min(),
    """The int32 row of each segment's first minimum, or first NaN; -1 for an empty segment.

    Example:
        >>> jaxops.segment_argmin([2.0, 5.0, 1.0], [0, 0, 1])
        Array([0, 2], dtype=int32)
    """,
)
