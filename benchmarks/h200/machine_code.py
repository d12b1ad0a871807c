"""Reads the sm_90 machine code of a compiled kernel."""

import functools
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

PARAMETERS_AT = 0x210  # in the bank of constants

_LINE = re.compile(
    r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) )?(\S+) ?(.*?) ?;\s+/\* (0x\w+) \*/\s+/\* (0x\w+) \*/"
)
_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) .*SHARED:(\d+) .*CONSTANT\[0\]:(\d+)")


class Instruction(NamedTuple):
    guard: str
    opcode: str  # without the U of the uniform pipe
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    is_uniform: bool
    control: int  # the compiler's stall count and scoreboards


class Function(NamedTuple):
    code: list[Instruction]
    registers: int
    shared_bytes: int
    parameter_bytes: int


def _instruction(guard: str, name: str, operands: str, low: str, high: str) -> Instruction:
    opcode, *modifiers = name.split(".")
    if opcode == "FSEL":  # it may move half of a float64, whose bits the listing shows as NaN
        operands = re.sub(r"[-+][QS]NAN", low[:10], operands)
    texts = filter(None, map(str.strip, operands.replace(".reuse", "").split(",")))
    is_uniform = opcode[0] == "U" or "2UR" in opcode
    plain = opcode.removeprefix("U")
    return Instruction(
        guard, plain, tuple(modifiers), tuple(texts), is_uniform, int(high, 16) >> 41
    )


@functools.cache
def functions_in(library: Path) -> dict[str, Function]:
    """By mangled name."""
    path = library.with_suffix(".sass")
    if not path.exists():
        path.write_bytes(subprocess.check_output(["cuobjdump", "-sass", "-res-usage", library]))
    listing = path.read_text()
    texts = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    return {
        name: Function(
            [_instruction(*parts) for parts in _LINE.findall(texts[name])],
            int(registers),
            int(shared),
            int(constants) - PARAMETERS_AT,
        )
        for name, registers, shared, constants in _USAGE.findall(listing)
    }
