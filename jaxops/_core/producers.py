"""Tells, at lowering, whether a kernel would make XLA write out an array that it need not.

A kernel reads its operands from memory. XLA's own code can compute them as it goes, so for
`a[:, None] - b[None]` it holds only `a` and `b`.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

# The ops that XLA computes inside the one that reads them.
_FUSIBLE = frozenset(
    """
    abs add and atan2 bitcast_convert broadcast_in_dim cbrt ceil clamp compare complex constant
    convert cosine divide exponential exponential_minus_one floor imag iota is_finite log
    log_plus_one logistic maximum minimum multiply negate not or power real reduce_precision
    remainder reshape return reverse round_nearest_afz round_nearest_even rsqrt select
    sharding_constraint sign sine slice sqrt square subtract tan tanh transpose xor
    """.split()  # noqa: SIM905
)
_EXPANSION = 4
MOST_STEPS = 100  # of a walk back from one operand


class Fusion(enum.Enum):
    """The operands for which the portable path, which never writes them out, beats a kernel."""

    COMPUTED = enum.auto()  # any that XLA can compute as it goes
    EXPANDED = enum.auto()  # those with `_EXPANSION` times the elements of their sources


def would_fuse(fusion: Fusion, operands: Sequence[Any], module: Any) -> bool:
    """Whether a good part of the `operands`, which are MLIR values, is of that kind."""
    is_fused = _is_computed if fusion is Fusion.COMPUTED else _is_expanded
    fused = (_size(value) for value in operands if is_fused(value, module))
    return 4 * sum(fused) > sum(map(_size, operands))


def _size(value: Any) -> int:
    return math.prod(value.type.shape)


def name_of(op: Any) -> str:
    """Without its dialect. The owner of an argument is a block, which has none."""
    return "" if isinstance(op, ir.Block) else op.operation.name.partition(".")[2]


def callee_of(call: Any, module: Any) -> Any:
    return module.symbol_table[call.attributes["callee"].value]


def is_transposed_matrix(value: Any, module: Any) -> bool:
    """An inner `jit` hides what made its arguments, so any transpose of that type then counts."""
    while name_of(value.owner) in ("convert", "sharding_constraint"):
        value = value.owner.operands[0]
    if len(value.type.shape) != 2 or not isinstance(value.owner, ir.Block):
        return name_of(value.owner) == "transpose" and len(value.type.shape) == 2
    function: Any = value.owner.owner
    if name_of(function) != "func" or function.attributes["sym_name"].value == "main":
        return False
    functions = (each for each in module.module.body.operations if name_of(each) == "func")
    ops = (op for each in functions for block in each.regions[0].blocks for op in block.operations)
    return any(name_of(op) == "transpose" and op.results[0].type == value.type for op in ops)


def _is_computed(value: Any, module: Any) -> bool:
    while name_of(value.owner) in ("reshape", "sharding_constraint"):  # which move nothing
        value = value.owner.operands[0]
    if name_of(value.owner) == "transpose":  # a matmul can write its result either way round
        return name_of(value.owner.operands[0].owner) != "dot_general"
    return name_of(value.owner) != "constant" and _is_fusible(value.owner, module)


def _is_expanded(operand: Any, module: Any) -> bool:
    room, pending, seen = _size(operand) // _EXPANSION, [operand], {operand}
    while pending and room > 0 and len(seen) < MOST_STEPS:
        value = pending.pop()
        is_small = _size(value) * _EXPANSION < room  # so its own sources do not matter
        if is_small or name_of(value.owner) == "constant" or not _is_fusible(value.owner, module):
            room -= _size(value)
        else:
            new = [each for each in value.owner.operands if each not in seen]
            seen.update(new)
            pending += new
    return not pending and room > 0


def _is_fusible(op: Any, module: Any) -> bool:
    if name_of(op) == "call":  # as to `jnp.where`
        body = callee_of(op, module).regions[0].blocks[0]
        return all(_is_fusible(each, module) for each in body.operations)
    return name_of(op) in _FUSIBLE
