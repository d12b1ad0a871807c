"""Estimates what each launch of a compiled program would cost an H100.

A launch takes as long as the slowest of its bytes, its matmuls, its other arithmetic and its
atomic additions. That sees no caches, gives all plain arithmetic one price, and takes ids to be
even. A scatter under `jax.named_scope("redo")` is taken to drop every row, as on ordinary data.
A loop that ends by its data takes as many trips as a scope such as `trips_8` says, or else one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.hlo import Computation, Instruction, integers

# NVIDIA's peak rates for the SXM model, a second. Any other type multiplies at the last one.
_BYTES = 3.35e12
_MATMULS = {"bf16": 989e12, "f16": 989e12, "tf32": 495e12}
_WITHOUT_TENSOR_CORES = 67e12
_ARITHMETIC = 25e12  # a mix of float32, integers and float64
_SHORTEST_LAUNCH = 2e-6
# Fitted to an H200's scatters: sectors of 32 bytes a second, and how much longer a half type takes.
_ATOMIC_SECTORS, _HALF_ATOMICS = 95e9, 3.2
_SORT, _SORTED_ROW = 30e-6, 55e-12  # a guess

# These name or regroup buffers, and launch nothing.
_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_COPIES = {"broadcast", "concatenate", "copy", "iota", "pad", "reshape", "reverse", "transpose"}
_READS_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_PART = {"dynamic-update-slice": 1, "scatter": 2}  # which operand holds the new part
_NO_ARITHMETIC = {*_BOOKKEEPING, *_COPIES, *_READS_PART, "dynamic-update-slice"}


class Launch(NamedTuple):
    instruction: Instruction
    bytes: int
    seconds: float


class Run(NamedTuple):
    """A computation's launches, for each trip of a loop and the cheapest side of a branch."""

    launches: list[Launch]
    branches: int  # conditionals and loops

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)


def run_of(computation: Computation) -> Run:
    launches, branches = [], 0
    for op in computation.instructions:
        if op.opcode in ("call", "conditional", "while"):
            inner = min(map(run_of, op.calls), key=lambda run: run.seconds)
            trips = op.find(r"known_trip_count\D+(\d+)") or op.find(r'trips_(\d+)\)*/while"')
            launches += inner.launches * int(trips or 1)
            branches += inner.branches + (op.opcode != "call")
        elif op.opcode not in _BOOKKEEPING and not op.opcode.endswith("-done"):
            moved, matmuls = _bytes(op), sum(map(_matmul_seconds, _steps(op)))
            arithmetic = sum(map(_operations, _steps(op))) / _ARITHMETIC
            by_id = sum(map(_scatter_or_sort_seconds, _steps(op)))
            seconds = max(moved / _BYTES, matmuls, arithmetic, by_id, _SHORTEST_LAUNCH)
            launches.append(Launch(op, moved, seconds))
    return Run(launches, branches)


def _steps(op: Instruction) -> Iterator[Instruction]:
    if op.opcode != "fusion":
        yield op
        return
    for inner in op.calls[0].instructions:
        yield from _steps(inner)


def _contracted_axes(op: Instruction) -> str | None:
    """Of the left operand, as a `dot` or a call to cuBLAS gives them."""
    return op.find(r"lhs_contracting_dim\w+\W+?[{\[](.*?)[}\]]")


def _matmul_seconds(op: Instruction) -> float:
    if (axes := _contracted_axes(op)) is None:
        return 0
    left = op.operands[0].results[0]
    if not (dtype := op.find(r"(?i)dot_([a-z]+\d+)_[a-z]+\d+_f\d+")):
        is_rounded = left.dtype == "f32" and not op.find(r"(?i)(highest)")
        dtype = "tf32" if is_rounded else left.dtype
    passes = int(op.find(r"(?i)dot_\w+_x(\d)") or 1)
    products = passes * op.size * math.prod(left.shape[axis] for axis in integers(axes))
    return 2 * products / _MATMULS.get(dtype.lower(), _WITHOUT_TENSOR_CORES)


def _operations(op: Instruction) -> int:
    if op.opcode in {*_NO_ARITHMETIC, "dot", "custom-call", "fusion-start"}:
        return 0
    if not op.calls:
        return op.size
    if window := op.find(r"window=\{size=(\S+)"):
        combined = op.size * math.prod(integers(window))
    else:
        combined = op.operands[-1 if op.opcode == "scatter" else 0].size
    return combined * sum(step.opcode not in _NO_ARITHMETIC for step in op.calls[0].instructions)


def _is_redo(op: Instruction) -> bool:
    return op.opcode == "scatter" and "/redo/" in op.attributes


def _scatter_or_sort_seconds(op: Instruction) -> float:
    if op.opcode == "sort":
        return _SORT + _SORTED_ROW * op.size
    if op.opcode != "scatter" or "unique_indices=true" in op.attributes or _is_redo(op):
        return 0
    if all(step.opcode != "add" for step in op.calls[0].instructions):
        return 0  # an extreme looks first, and seldom needs its atomic
    updates = op.operands[2].results[0]
    rows = updates.shape[0]
    width, sectors = updates.size // rows, math.ceil(updates.bytes / rows / 32)
    if "indices_are_sorted=true" in op.attributes:  # a run of one id is added in registers
        rows = min(rows, op.size // width + rows // 32)
    # A thread takes four neighbouring elements. Only float32 adds them in one instruction.
    passes = 1 if width % 4 or updates.dtype == "f32" else 4
    slowness = _HALF_ATOMICS if updates.dtype in ("bf16", "f16") else 1
    return rows * sectors * passes * slowness / _ATOMIC_SECTORS


def _bytes(op: Instruction) -> int:
    if redo := next(filter(_is_redo, _steps(op)), None):
        return redo.operands[2].bytes // 8  # its threads still start, and read their ids
    if op.opcode == "fusion":
        instructions, root = op.calls[0]
        return _written(root) + sum(_read(x, root) for x in instructions if x.opcode == "parameter")
    if op.opcode in ("slice", "dynamic-slice"):
        return 2 * op.bytes
    if op.opcode == "dynamic-update-slice":
        return 2 * op.operands[1].bytes
    if op.opcode == "fusion-start":  # it copies a slice, which is the smallest array that it names
        return 2 * min((each.bytes for each in op.results if each.shape), default=1)
    # cuBLAS also returns its workspace.
    written = op.bytes if _contracted_axes(op) is None else op.results[0].bytes
    return written + sum(operand.bytes for operand in set(op.operands))


def _read(array: Instruction, root: Instruction) -> int:
    """How many of its bytes a fusion reads."""

    def by(user: Instruction) -> int:
        if user.opcode in ("bitcast", "convert") and user is not root:
            return array.bytes * _read(user, root) // max(user.bytes, 1)
        if user.operands[0] is not array:
            return array.bytes
        if user.opcode in _WRITES_PART:  # a scatter reads what it adds to
            return user.operands[2].bytes if user.opcode == "scatter" else 0
        return user.bytes if user.opcode in _READS_PART else array.bytes

    return min(array.bytes, sum(map(by, array.users)))


def _written(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _WRITES_PART:
        return min(result.bytes, result.operands[_WRITES_PART[result.opcode]].bytes)
    return result.bytes
