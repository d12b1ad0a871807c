"""The recurrence's operands are the gates, the inputs, and the initial state or None."""

from typing import Any, NamedTuple

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import promoted_dtype
from jaxops._core.sharding import Spec


class RecurrenceOptions(NamedTuple):
    axis: int
    reverse: bool


class RecurrenceContract(Contract[RecurrenceOptions]):
    def output_type(
        self, options: RecurrenceOptions, a: ArrayType, b: ArrayType, initial: ArrayType | None
    ) -> ArrayType:
        return ArrayType(b.shape, promoted_dtype(a, b, initial))

    def output_spec(self, options: RecurrenceOptions, a: Spec, b: Spec, initial: Any) -> Spec:
        return a if len(a) == len(b) and not any(b) else b
