"""Runs one block of a launch. It cannot show a race between blocks."""

from collections.abc import Callable

import numpy as np

from benchmarks.h200.launches import Launch
from benchmarks.h200.machine_code import Instruction
from benchmarks.h200.opcodes import MEANINGS
from benchmarks.h200.registers import (
    WARP,
    Lanes,
    Registers,
    in_all_lanes,
    in_any_lane,
    is_predicate,
)

# It is told of each instruction, and of the warps that issued it.
Watch = Callable[[Instruction, np.ndarray, Registers], None]

_BARRIERS = "BAR", "WARPSYNC", "BSYNC"
_JUMPS = "BRA", "CALL", "EXIT", "BREAK", "RET", "BSSY"
_IDLE = *_BARRIERS, "NOP", "YIELD", "ENDCOLLECTIVE"
_INSTRUCTION_BYTES = 16


class _Block:
    """The threads at the lowest address go first, unless they wait for others."""

    def __init__(self, launch: Launch, block: int) -> None:
        self.code, self.registers = launch.function.code, Registers(launch, block)
        self.end = len(self.code)
        self.places, self.waits = np.zeros(launch.threads, int), np.zeros(launch.threads, bool)
        self.members: dict[str, Lanes] = {}  # the threads that are to meet again at each label

    def run(self, watch: Watch | None) -> None:
        r = self.registers
        while (place := self.places[~self.waits].min(initial=self.end)) < self.end:
            i, here = self.code[place], self.places == place
            if i.opcode in _BARRIERS:
                here = self._released(i, here)
            self.places[here] += 1
            r.activate(here & r.flag(i.guard) if i.guard else here)
            r.touched = None
            if i.opcode in _JUMPS:
                self._jump(i)
            elif i.opcode not in _IDLE and (r.all_active or r.active.any()):
                if i.is_uniform:
                    r.activate(in_any_lane(r.active))
                MEANINGS[i.opcode](r, i)
            if watch:
                watch(i, here.reshape(-1, WARP).any(1), r)
        if (self.places < self.end).any():
            raise RuntimeError("the block's threads wait for each other")

    def _released(self, i: Instruction, here: Lanes) -> Lanes:
        arrived = here | (self.places == self.end)
        if i.opcode == "BSYNC":
            arrived |= ~self.members[i.operands[0]]
        released = here & (arrived.all() if i.opcode == "BAR" else in_all_lanes(arrived))
        self.waits[here] = ~released[here]
        return released

    def _jump(self, i: Instruction) -> None:
        r = self.registers
        if i.operands and is_predicate(i.operands[0]):
            r.activate(r.active & r.flag(i.operands[0]))
        active = r.active
        match i.opcode:
            case "BRA" | "CALL" if "DIV" not in i.modifiers:
                self.places[active] = int(i.operands[-1], 16) // _INSTRUCTION_BYTES
            case "RET":
                self.places[active] = r.bits(i.operands[0].split()[0])[active] // _INSTRUCTION_BYTES
            case "EXIT":
                self.places[active], self.waits[:] = self.end, False
            case "BSSY":
                before = self.members.get(i.operands[0], active)
                self.members[i.operands[0]] = np.where(in_any_lane(active), active, before)
            case "BREAK":
                self.members[i.operands[-1]] = self.members[i.operands[-1]] & ~active
                self.waits[:] = False


def run_block(launch: Launch, block: int, watch: Watch | None = None) -> None:
    with np.errstate(all="ignore"):
        _Block(launch, block).run(watch)
