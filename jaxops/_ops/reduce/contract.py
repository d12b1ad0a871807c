"""The reductions' operands are the data, and a mask or None."""

from typing import NamedTuple

from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import sum_dtype
from jaxops._core.sharding import Spec, are_whole, broadcast_spec, reduced_spec, spec_of
from jaxops._numerics.groups import Slices
from jaxops._numerics.reducers import Reducer


class ReductionOptions(NamedTuple):
    reducer: Reducer
    axes: tuple[int, ...]
    keepdims: bool

    def slices(self, x: Array | ArrayType, mask: Array | None = None) -> Slices:
        return Slices(x.shape, self.axes, self.keepdims, mask)


class ReductionContract(Contract[ReductionOptions]):
    def output_type(
        self, options: ReductionOptions, x: ArrayType, mask: ArrayType | None
    ) -> ArrayType:
        dtype = x.dtype if options.reducer.is_extreme else sum_dtype(x.dtype)
        return ArrayType(options.slices(x).result_shape, dtype)

    def residual_types(
        self, options: ReductionOptions, x: ArrayType, mask: ArrayType | None
    ) -> dict[str, ArrayType]:
        return options.reducer.residual_types(self.output_type(options, x, mask))

    def output_spec(self, options: ReductionOptions, x: Spec, mask: Spec | None) -> Spec:
        return reduced_spec(x, options.axes, options.keepdims)

    def shard_specs(
        self, options: ReductionOptions, x: Array, mask: Array | None
    ) -> list[Spec] | None:
        spec = spec_of(x)
        return [spec, broadcast_spec(spec, mask)] if are_whole(spec, options.axes) else None

    def compares_with_residuals(self, options: ReductionOptions) -> bool:
        return options.reducer.compares

    def is_linear(self, options: ReductionOptions) -> bool:
        return options.reducer.is_linear
