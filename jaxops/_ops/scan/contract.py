"""The scans' operands are the data, and None or an id for each row."""

from typing import NamedTuple

from jax import Array

from jaxops._core.backends import Contract
from jaxops._core.sharding import Spec, are_whole, spec_of
from jaxops._ops.scan.monoids import Monoid


class ScanOptions(NamedTuple):
    monoid: Monoid
    axes: tuple[int, ...]
    exclusive: bool
    reverse: bool


class ScanContract(Contract[ScanOptions]):
    def shard_specs(self, options: ScanOptions, x: Array, ids: Array | None) -> list[Spec] | None:
        spec = spec_of(x)
        of_ids = () if ids is None else spec[: ids.ndim]
        return [spec, of_ids] if are_whole(spec, options.axes) else None

    def is_linear(self, options: ScanOptions) -> bool:
        return options.monoid.is_linear
