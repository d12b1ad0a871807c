"""The recurrence's operands are the gates, the inputs, and the initial state or None."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import Dtypes
from jaxops._core.sharding import Spec, are_whole, broadcast_spec, reduced_spec, spec_of


class RecurrenceOptions(NamedTuple):
    axis: int
    reverse: bool
    dtypes: Dtypes


class RecurrenceContract(Contract[RecurrenceOptions]):
    def output_type(
        self, options: RecurrenceOptions, a: ArrayType, b: ArrayType, initial: ArrayType | None
    ) -> ArrayType:
        return ArrayType(b.shape, options.dtypes.promoted)

    def linear_operands(self, options: RecurrenceOptions) -> Sequence[Collection[int]]:
        return [{1, 2}]

    def output_spec(self, options: RecurrenceOptions, a: Spec, b: Spec, initial: Any) -> Spec:
        return a if len(a) == len(b) and not any(b) else b

    def shard_specs(
        self, options: RecurrenceOptions, a: Array, b: Array, initial: Array | None
    ) -> list[Spec] | None:
        spec = self.output_spec(options, spec_of(a), spec_of(b), None)
        if not are_whole(spec, [options.axis]):
            return None
        step = reduced_spec(spec, [options.axis], keepdims=False)
        return [broadcast_spec(spec, a), spec, broadcast_spec(step, initial)]
