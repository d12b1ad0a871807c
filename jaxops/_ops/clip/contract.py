"""Clipping's operands are the data, or a list of leaves, and the bound in the compute dtype."""

from typing import NamedTuple

from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import compute_dtype, promoted_dtype
from jaxops._core.sharding import Spec, are_whole, spec_of


class ClipOptions(NamedTuple):
    axes: tuple[int, ...]
    averages: bool  # whether the bound is on the norm divided by the slice's size


class ClipContract(Contract[ClipOptions]):
    def shard_specs(self, options: ClipOptions, x: Array, bound: Array) -> list[Spec] | None:
        return [spec_of(x), ()] if are_whole(spec_of(x), options.axes) else None


class GlobalNormContract(Contract[None]):
    def output_type(self, options: None, leaves: list[ArrayType]) -> ArrayType:
        return ArrayType((), promoted_dtype(*leaves))

    def residual_types(self, options: None, leaves: list[ArrayType]) -> dict[str, ArrayType]:
        scalar = ArrayType((), compute_dtype(promoted_dtype(*leaves)))
        return {"scale": scalar, "root": scalar}

    def output_spec(self, options: None, leaves: list[Spec]) -> Spec:
        return ()
