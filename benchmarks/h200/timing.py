"""Turns the run of one block into the time of its launch.

A scheduler's warps are the customers of a closed queue. They share its busiest pipe and their part
of the memory's bandwidth, and otherwise wait as long as they would alone.
"""

import collections
import functools
from typing import NamedTuple

import numpy as np

from benchmarks.h200.blocks import run_block
from benchmarks.h200.launches import Launch
from benchmarks.h200.machine_code import Instruction
from benchmarks.h200.registers import WARP, Registers

# The only fitted figure: what an H200 took over the raw estimates, for the kernels in
# `calibration.py`. It must never be fitted to a kernel that has not been timed.
CALIBRATION = 1.33

BANDWIDTH, LAUNCH_SECONDS = 4.3e12, 2e-6
_MULTIPROCESSORS, _SCHEDULERS, _HERTZ, _L2_BYTES = 132, 4, 1.98e9, 25e6
_REGISTERS, _SHARED_BYTES, _MOST_WARPS, _MOST_BLOCKS = 65536, 233472, 64, 32
_SECTOR, _LINE, _BANKS = 32, 128, 32
# In cycles: a load from memory, one from L1, anything else of no fixed latency, and a jump.
_MISS, _HIT, _OTHER, _JUMP = 700, 40, 28, 10
# The cycles for which a warp's instruction holds each pipe of its scheduler.
_PIPES = {
    "fp32": (1, "FADD FMUL FFMA HFMA2 HADD2"),
    "imad": (2, "IMAD"),
    "alu": (
        2,
        "IADD3 VIADD LEA LOP3 PLOP3 SHF SEL FSEL ISETP FSETP FSET FMNMX VIMNMX VIADDMNMX PRMT MOV "
        "IABS P2R R2P I2FP F2FP CS2R",
    ),
    "fp64": (2, "DADD DMUL DFMA DSETP"),
    "mufu": (8, "MUFU F2F F2I I2F FCHK BREV"),
}
_CYCLES_OF_PASS = 4  # over the banks of shared memory, or a line of global memory
_PIPE_OF = {opcode: name for name, (_, opcodes) in _PIPES.items() for opcode in opcodes.split()}


class Estimate(NamedTuple):
    seconds: float  # calibrated
    bounds: dict[str, float]  # the raw seconds, if nothing else held it back
    instructions: int  # of all its threads


@functools.lru_cache(maxsize=4096)
def _shared_passes(addresses: bytes, active: bytes, size: int) -> int:
    passes = 0
    warps = np.frombuffer(addresses, np.int64), np.frombuffer(active, bool)
    for at, is_on in zip(*(x.reshape(-1, WARP) for x in warps), strict=True):
        if is_on.any():
            words = np.unique(at[is_on, None] // 4 + np.arange(-(-size // 4)))
            passes += max(np.bincount(words % _BANKS).max(), size // 8)
    return passes


class _Watch:
    """Counts what a block does, and keeps the clock of each warp as if the block ran alone."""

    def __init__(self, warps: int, cache_bytes: float) -> None:
        self.counts = collections.Counter[str]()
        self.passes = self.bytes = 0
        self.clocks, self._boards = np.zeros(warps), np.zeros((8, warps))
        self._cache_bytes = cache_bytes
        self._last_used: dict[int, int] = {}  # by sector, in bytes moved

    def __call__(self, i: Instruction, warps: np.ndarray, r: Registers) -> None:
        count, latency = int(np.count_nonzero(warps)), _OTHER
        self.counts["issue"] += count
        self.counts["" if i.is_uniform else _PIPE_OF.get(i.opcode, "")] += count
        if i.opcode == "SHFL":
            self.passes += count
        elif r.touched and i.opcode[2] == "S":
            self.passes += _shared_passes(r.touched[0].tobytes(), r.active.tobytes(), r.touched[1])
        elif r.touched and i.opcode[2] == "G":
            latency = self._access(r.touched[0][r.active], r.thread[r.active] // WARP)

        start = self.clocks
        for board in range(6):
            if i.control >> 11 + board & 1:
                start = np.maximum(start, self._boards[board])
        if i.opcode == "BAR" and count:
            start = np.full_like(start, start.max() + _OTHER)
        awaited = self._boards[i.control >> 5 & 7]
        np.maximum(awaited, start + latency, out=awaited, where=warps)
        stall = max(1, i.control & 15) + _JUMP * (i.opcode == "BRA" and r.active.any())
        self.clocks = np.where(warps, start + stall, self.clocks)

    def _access(self, at: np.ndarray, warps: np.ndarray) -> int:
        self.passes += len(set((at // _LINE * _MOST_WARPS + warps).tolist()))
        before = self.bytes
        for sector in set((at // _SECTOR).tolist()):
            self.bytes += _SECTOR * (
                before - self._last_used.get(sector, -np.inf) > self._cache_bytes
            )
            self._last_used[sector] = before
        return _MISS if self.bytes > before else _HIT


def _cycles_in_queue(customers: float, demands: np.ndarray, waiting: float) -> float:
    """By mean value analysis."""
    queues, total = np.zeros_like(demands), 0.0
    for count in np.arange(customers % 1 or 1, customers + 0.1):
        stays = demands * (1 + queues)
        total = waiting + stays.sum()
        queues = count * stays / total
    return total


def estimate(launch: Launch) -> Estimate:
    """From the launch's middle block."""
    function, warps, blocks = launch.function, launch.threads // WARP, launch.blocks
    resident = min(
        _REGISTERS // (-(-function.registers // 8) * 8 * launch.threads),
        _SHARED_BYTES // (function.shared_bytes + 1024),
        _MOST_WARPS // warps,
        _MOST_BLOCKS,
    )
    watch = _Watch(warps, _L2_BYTES / min(blocks, resident * _MULTIPROCESSORS))
    run_block(launch, blocks // 2, watch)

    pipes = {name: cost * watch.counts[name] / warps for name, (cost, _) in _PIPES.items()}
    pipes |= {"issue": watch.counts["issue"] / warps, "lsu": _CYCLES_OF_PASS * watch.passes / warps}
    busiest, alone = max(pipes.values()), watch.clocks.max()
    memory = watch.bytes / BANDWIDTH * _HERTZ / warps * _SCHEDULERS * min(_MULTIPROCESSORS, blocks)

    def wave(count: int) -> float:
        demands = np.array([busiest, memory])
        return _cycles_in_queue(count * warps / _SCHEDULERS, demands, max(alone - busiest, 0))

    queue = -(-blocks // _MULTIPROCESSORS)  # on the busiest
    cycles = queue // resident * wave(resident) + wave(queue % resident)
    bounds = {name: each * queue * warps / _SCHEDULERS / _HERTZ for name, each in pipes.items()}
    bounds["memory"] = watch.bytes * blocks / BANDWIDTH
    bounds["latency"] = alone * -(-queue // resident) / _HERTZ
    seconds = CALIBRATION * (LAUNCH_SECONDS + cycles / _HERTZ)
    return Estimate(seconds, bounds, watch.counts["issue"] * WARP * blocks)


def of_xla_launch(moved_bytes: int) -> Estimate:
    """XLA's own sums and casts count as bound by memory."""
    seconds = moved_bytes / BANDWIDTH
    return Estimate(CALIBRATION * (LAUNCH_SECONDS + seconds), {"memory": seconds}, 0)
