"""The operands are the data, int32 source and segment ids, and weights and a fill or None."""

from typing import Any

from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import compute_dtype, promoted_dtype
from jaxops._core.sharding import Spec
from jaxops._ops.segment.contract import SegmentOptions


class GraphContract(Contract[SegmentOptions]):
    def output_type(
        self,
        options: SegmentOptions,
        data: ArrayType,
        sources: ArrayType,
        targets: ArrayType,
        weights: ArrayType | None,
        fill: Any,
    ) -> ArrayType:
        return ArrayType((options.num_segments, *data.shape[1:]), promoted_dtype(data, weights))

    def residual_types(self, options: SegmentOptions, *operands: Any) -> dict[str, ArrayType]:
        return options.reducer.residual_types(self.output_type(options, *operands))

    def output_spec(self, options: SegmentOptions, data: Spec, *others: Any) -> Spec:
        return (None, *data[1:])


def in_compute_dtype(data: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """The data, and the weights as a vector."""
    dtype = compute_dtype(promoted_dtype(data, weights))
    return data.astype(dtype), None if weights is None else weights.astype(dtype).ravel()
