"""Clipping's operands are the data, or a list of leaves, and the bound in the compute dtype."""

from typing import NamedTuple

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import compute_dtype, promoted_dtype
from jaxops._core.sharding import Spec


class ClipOptions(NamedTuple):
    axes: tuple[int, ...]
    averages: bool  # whether the bound is on the norm divided by the slice's size


class GlobalNormContract(Contract[None]):
    def output_type(self, options: None, leaves: list[ArrayType]) -> ArrayType:
        return ArrayType((), promoted_dtype(*leaves))

    def residual_types(self, options: None, leaves: list[ArrayType]) -> dict[str, ArrayType]:
        scalar = ArrayType((), compute_dtype(promoted_dtype(*leaves)))
        return {"scale": scalar, "root": scalar}

    def output_spec(self, options: None, leaves: list[Spec]) -> Spec:
        return ()
