"""The types and sharding of the graph ops. Their ids are int32."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import Dtypes, promoted_dtype
from jaxops._core.sharding import Spec, are_whole, broadcast_spec, spec_of
from jaxops._numerics.reducers import Reducer, Sum


class GraphOptions(NamedTuple):
    reducer: Reducer
    num_segments: int
    dtypes: Dtypes  # of the data, and of the weights if there are any
    may_be_sorted: bool = False  # the segment ids


def as_messages(table: Array, rows: Array, weights: Array | None) -> GraphOptions:
    """The options of the sum of weighted `rows` that is the gradient of `table`."""
    dtype = promoted_dtype(table, rows, weights)
    return GraphOptions(Sum(), table.shape[0], Dtypes((dtype,)))


def _without(spec: Spec, taken: Spec) -> Spec:
    """An array can be sharded over a mesh axis only once."""
    names = set(jax.tree.leaves(taken))
    return tuple(None if names & set(jax.tree.leaves(own)) else own for own in spec)


class GatherContract(Contract[None]):
    tables = (0,)

    def output_type(self, options: None, data: ArrayType, ids: ArrayType) -> ArrayType:
        return ArrayType(ids.shape + data.shape[1:], data.dtype)

    def is_linear(self, options: None) -> bool:
        return True

    def output_spec(self, options: None, data: Spec, ids: Spec) -> Spec:
        return ids + _without(data[1:], ids)

    def shard_specs(self, options: None, data: Array, ids: Array) -> list[Spec] | None:
        if spec_of(data)[0]:
            return None
        return [_without(spec_of(data), spec_of(ids)), spec_of(ids)]


class GatherDotContract(Contract[Dtypes]):
    tables = (0, 1)

    def output_type(
        self, options: Dtypes, x: ArrayType, y: Any, ids: ArrayType, _: Any
    ) -> ArrayType:
        return ArrayType(ids.shape + x.shape[1:-1], options.promoted)

    def linear_operands(self, options: Dtypes) -> Sequence[Collection[int]]:
        return [{0}, {1}]

    def output_spec(self, options: Dtypes, x: Spec, y: Spec, ids: Spec, _: Spec) -> Spec:
        return ids + _without(x[1:-1], ids)

    def shard_specs(
        self, options: Dtypes, x: Array, y: Array, ids: Array, _: Any
    ) -> list[Spec] | None:
        if not all(are_whole(spec_of(table), (0, -1)) for table in (x, y)):
            return None
        return [_without(spec_of(x), spec_of(ids))] * 2 + [spec_of(ids)] * 2


class GraphContract(Contract[GraphOptions]):
    """The operands are the data, source and segment ids, and weights and a fill or None."""

    tables = (0,)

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

    def compares_with_residuals(self, options: GraphOptions) -> bool:
        return options.reducer.compares

    def linear_operands(self, options: GraphOptions) -> Sequence[Collection[int]]:
        return [{0}, {3}] if options.reducer.is_linear else [{4}]

    def residual_types(self, options: GraphOptions, *operands: Any) -> dict[str, ArrayType]:
        return options.reducer.residual_types(self.output_type(options, *operands))

    def output_spec(self, options: GraphOptions, data: Spec, *others: Any) -> Spec:
        return (None, *data[1:])

    def shard_specs(
        self,
        options: GraphOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Any,
    ) -> list[Spec] | None:
        of_edges = [
            spec_of(x)[: sources.ndim] for x in (sources, targets, weights) if x is not None
        ]
        if spec_of(data)[0] or any(map(any, of_edges)):
            return None
        of_messages = of_edges[0] + spec_of(data)[1:]
        of_weights = () if weights is None else broadcast_spec(of_messages[: weights.ndim], weights)
        return [spec_of(data), (), (), of_weights, ()]
