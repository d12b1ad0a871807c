"""The registers and memory of one block, and the operands by which instructions name them."""

import collections
import functools
import re

import numpy as np

from benchmarks.h200.launches import Launch
from benchmarks.h200.machine_code import PARAMETERS_AT

U32, I32, U64, I64, F32, F64 = np.uint32, np.int32, np.uint64, np.int64, np.float32, np.float64
WARP = 32

Lanes = np.ndarray  # an entry for each thread


@functools.cache
def is_predicate(text: str) -> bool:
    return bool(re.fullmatch(r"!?U?P[\dT]", text))


@functools.cache
def _register(text: str, word: int) -> str:
    """The one that comes `word` after the register `text`."""
    if not (found := re.fullmatch(r"(U?R)(\d+)", text)):
        raise NotImplementedError(f"the operand {text}")
    return f"{found[1]}{int(found[2]) + word}"


def in_any_lane(flags: Lanes) -> Lanes:
    return flags.reshape(-1, WARP).any(1).repeat(WARP)


def in_all_lanes(flags: Lanes) -> Lanes:
    return ~in_any_lane(~flags)


class Registers:
    """What has not been written yet is NaN."""

    def __init__(self, launch: Launch, block: int) -> None:
        self.count = count = launch.threads
        self.arrays = [x.reshape(-1).view(np.uint8) for x in launch.arrays]
        self.shared = np.full(launch.function.shared_bytes + 2048, 0xFF, np.uint8)
        self.constants = np.zeros(8192, np.uint8)
        self.constants[:24] = np.array([count, 1, 1, launch.blocks, 1, 1], U32).view(np.uint8)
        self.constants[PARAMETERS_AT:][: len(launch.parameters)] = list(launch.parameters)
        self.thread = np.arange(count, dtype=U32)
        self.active = np.ones(count, bool)  # the threads that the instruction at hand changes
        self.all_active = True
        self.touched: tuple[Lanes, int] | None = None  # its addresses, and the bytes at each
        self._words: dict[str, Lanes] = collections.defaultdict(lambda: self.same(0x7FC0DEAD))
        self._flags: dict[str, Lanes] = collections.defaultdict(lambda: np.zeros(count, bool))
        self._flags |= {"PT": self.active, "UPT": self.active}
        self._fixed = {"SR_TID.X": self.thread, "SR_LANEID": self.thread % WARP}
        self._fixed["SR_CTAID.X"] = self.same(block)
        self._fixed |= dict.fromkeys(["RZ", "URZ", "SRZ", "SR_CgaCtaId"], self.same(0))

    def same(self, bits: int) -> Lanes:
        return np.full(self.count, bits, U32)

    def activate(self, active: Lanes) -> None:
        self.active, self.all_active = active, bool(active.all())

    def bits(self, text: str, word: int = 0) -> Lanes:
        if text in self._fixed:
            return self._fixed[text]
        if text[0] in "~-":
            return ~self.bits(text[1:]) if text[0] == "~" else -self.bits(text[1:])
        if text[0] == "c":
            return self.read(self.constants, self.address(text) + 4 * word, 4)[0]
        if text[0] == "0":
            return self._fixed.setdefault(text, self.same(int(text, 16)))
        return self._words[_register(text, word)]

    def wide(self, text: str) -> Lanes:
        if text.lstrip("-")[0] == "0":
            return np.full(self.count, int(text, 16), I64).view(U64)
        return self.bits(text).astype(U64) | self.bits(text, 1).astype(U64) << U64(32)

    def addend(self, text: str) -> Lanes:
        """A negation carries, as `~x + 1` does."""
        if text[0] == "-" and text[1] != "0":
            return (~self.bits(text[1:])).astype(U64) + U64(1)
        return self.bits(text).astype(U64)

    def real(self, text: str, dtype: type = F32) -> Lanes:
        if text[0] in "-+":
            return -self.real(text[1:], dtype) if text[0] == "-" else self.real(text[1:], dtype)
        if text[0] == "|":
            return np.abs(self.real(text.strip("|"), dtype))
        if text[0] in "RUc" or text[:2] == "0x":
            return self.bits(text).view(F32) if dtype == F32 else self.wide(text).view(F64)
        return np.full(self.count, float(text.replace("QNAN", "nan")), dtype)

    def half(self, text: str) -> Lanes:
        """The bits of one of a register's two halves."""
        return (self.bits(text.partition(".")[0]) >> 16 * ("H1" in text)).astype(np.uint16)

    def flag(self, text: str) -> Lanes:
        return ~self._flags[text[1:]] if text[0] == "!" else self._flags[text]

    def address(self, text: str) -> Lanes:
        def term(text: str) -> Lanes:
            if text.endswith(".64"):
                return self.wide(text[:-3]).view(I64)
            return self.bits(text.removesuffix(".U32")).view(I32).astype(I64)

        return functools.reduce(np.add, map(term, text[text.rindex("[") + 1 : -1].split("+")))

    def put(self, text: str, value: Lanes, word: int = 0) -> None:
        if text[-1] in "TZ":
            return
        if is_predicate(text):
            file = self._flags
        else:
            file, text = self._words, _register(text, word)
            value = value.view(U32) if value.dtype == F32 else value.astype(U32)
        file[text] = value if self.all_active else np.where(self.active, value, file[text])

    def put_wide(self, text: str, value: Lanes) -> None:
        self.put(text, value.view(U64))
        self.put(text, value.view(U64) >> U64(32), 1)

    def read(self, memory: np.ndarray, at: Lanes, size: int) -> np.ndarray:
        """A row for each word."""
        raw = memory[np.where(self.active, at, 0)[:, None] + np.arange(size)]
        return raw.view(U32).T.copy() if size >= 4 else raw.view(f"u{size}").T.astype(U32)
