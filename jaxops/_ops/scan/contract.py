"""The scans' operands are the data, and None or an id for each row."""

from typing import NamedTuple

from jaxops._core.backends import Contract
from jaxops._ops.scan.monoids import Monoid


class ScanOptions(NamedTuple):
    monoid: Monoid
    axes: tuple[int, ...]
    exclusive: bool
    reverse: bool


class ScanContract(Contract[ScanOptions]):
    def is_linear(self, options: ScanOptions) -> bool:
        return options.monoid.is_linear
