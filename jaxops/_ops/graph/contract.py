"""The operands are the data, int32 source and segment ids, and weights and a fill or None."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import Dtypes
from jaxops._core.sharding import Spec, spec_of
from jaxops._numerics.reducers import Reducer


class GraphOptions(NamedTuple):
    reducer: Reducer
    num_segments: int
    dtypes: Dtypes  # of the data, and of the weights if there are any


class GraphContract(Contract[GraphOptions]):
    def output_type(
        self,
        options: GraphOptions,
        data: ArrayType,
        sources: ArrayType,
        targets: ArrayType,
        weights: ArrayType | None,
        fill: Any,
    ) -> ArrayType:
        return ArrayType((options.num_segments, *data.shape[1:]), options.dtypes.promoted)

    def linear_operands(self, options: GraphOptions) -> Sequence[Collection[int]]:
        return [{0}, {3}] if options.reducer.is_linear else [{4}]

    def residual_types(self, options: GraphOptions, *operands: Any) -> dict[str, ArrayType]:
        return options.reducer.residual_types(self.output_type(options, *operands))

    def output_spec(self, options: GraphOptions, data: Spec, *others: Any) -> Spec:
        return (None, *data[1:])

    def shard_specs(self, options: GraphOptions, data: Array, *others: Any) -> list[Spec] | None:
        of_edges = [spec_of(array) for array in others if array is not None]
        if spec_of(data)[0] or any(map(any, of_edges)):
            return None
        return [spec_of(data), *[()] * len(others)]
