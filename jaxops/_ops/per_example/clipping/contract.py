"""The operands are the arrays of the examples' gradients, the bounds, and a flag for each example.

The output is the clipped sum for each parameter, and then the norms as `(examples, bounds)`.
"""

from typing import Any, NamedTuple

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.sharding import Spec


class ClippedSumOptions(NamedTuple):
    gradients: Any  # the structure of a list, with a settled `Layout` for each parameter
    groups: tuple[int, ...]  # which bound each parameter has
    parameter_types: tuple[ArrayType, ...]
    parameter_specs: tuple[Spec, ...]
    batch_spec: Spec


class ClippedSumContract(Contract[ClippedSumOptions]):
    def output_type(
        self, options: ClippedSumOptions, arrays: Any, bounds: ArrayType, where: ArrayType
    ) -> list[ArrayType]:
        return [*options.parameter_types, ArrayType(where.shape + bounds.shape, bounds.dtype)]

    def output_spec(self, options: ClippedSumOptions, *specs: Any) -> list[Spec]:
        return [*options.parameter_specs, (*options.batch_spec, None)]
