"""The segment ops' operands are the data and int32 ids, then for reductions a fill or None."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import compute_dtype
from jaxops._core.sharding import Spec, are_whole, spec_of
from jaxops._numerics.reducers import Reducer


class SegmentOptions(NamedTuple):
    reducer: Reducer
    num_segments: int
    may_be_sorted: bool


class SoftmaxOptions(NamedTuple):
    log: bool
    num_segments: int
    may_be_sorted: bool


class SegmentContract(Contract[SegmentOptions]):
    def output_type(
        self, options: SegmentOptions, data: ArrayType, ids: ArrayType, fill: Any
    ) -> ArrayType:
        return ArrayType((options.num_segments, *data.shape[ids.ndim :]), data.dtype)

    def residual_types(self, options: SegmentOptions, *operands: Any) -> dict[str, ArrayType]:
        return options.reducer.residual_types(self.output_type(options, *operands))

    def output_spec(self, options: SegmentOptions, data: Spec, ids: Spec, fill: Any) -> Spec:
        return (None, *data[len(ids) :])

    def shard_specs(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Any
    ) -> list[Spec] | None:
        return [spec_of(data), (), ()] if are_whole(spec_of(data), range(ids.ndim)) else None

    def compares_with_residuals(self, options: SegmentOptions) -> bool:
        return options.reducer.compares

    def is_linear(self, options: SegmentOptions) -> bool:
        return options.reducer.is_linear

    def linear_operands(self, options: SegmentOptions) -> Sequence[Collection[int]]:
        return [{0}] if options.reducer.is_linear else [{2}]


class ArgExtremeContract(SegmentContract):
    def output_type(self, options: SegmentOptions, *operands: Any) -> ArrayType:
        return ArrayType(super().output_type(options, *operands).shape, np.int32)


class SoftmaxContract(Contract[SoftmaxOptions]):
    def residual_types(
        self, options: SoftmaxOptions, data: ArrayType, ids: ArrayType
    ) -> dict[str, ArrayType]:
        """The output, before it is rounded to a half type."""
        return {"value": ArrayType(data.shape, compute_dtype(data.dtype))}

    def shard_specs(self, options: SoftmaxOptions, data: Array, ids: Array) -> list[Spec] | None:
        return [spec_of(data), ()] if are_whole(spec_of(data), range(ids.ndim)) else None
