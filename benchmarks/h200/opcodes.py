"""What each instruction does. Only those that the kernels use are known.

`exp2`, `log2` and reciprocals are rounded correctly, which a GPU's are not.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.h200.launches import ADDRESS_BITS
from benchmarks.h200.machine_code import Instruction
from benchmarks.h200.registers import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    WARP,
    Lanes,
    Registers,
    in_all_lanes,
    in_any_lane,
    is_predicate,
)

Meaning = Callable[[Registers, Instruction], None]
MEANINGS: dict[str, Meaning] = {}

_ORDERS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": lambda a, b: (a < b) | (a > b),
    "NAN": lambda a, b: (a != a) | (b != b),
    "NUM": lambda a, b: (a == a) & (b == b),
    "MIN": lambda a, b: (a < b) | (b != b),
    "MAX": lambda a, b: (a > b) | (b != b),
}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_WORD = U64(32)


def _meaning_of(names: str) -> Callable[[Meaning], Meaning]:
    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(names.split(), meaning))
        return meaning

    return register


def _integer(r: Registers, i: Instruction, text: str) -> Lanes:
    return (r.bits(text) if "U32" in i.modifiers else r.bits(text).view(I32)).astype(I64)


def _logic(i: Instruction) -> Callable[[Lanes, Lanes], Lanes]:
    return next(_LOGIC[name] for name in i.modifiers if name in _LOGIC)


def _compare(order: str, a: Lanes, b: Lanes) -> Lanes:
    holds = _ORDERS[order.removesuffix("U")](a, b)
    return holds | _ORDERS["NAN"](a, b) if order[-1] == "U" else holds


def _truth_table(table: str, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    rows = (row for row in range(8) if int(table, 16) >> row & 1)
    terms = ((a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) for k in rows)
    return functools.reduce(operator.or_, terms, a & ~a)


def _shifted_addend(r: Registers, i: Instruction, values: Sequence[str]) -> Lanes:
    low = r.bits(values[0].lstrip("-"))
    x = low.view(I32).astype(I64).view(U64) if "SX32" in i.modifiers else low.astype(U64)
    if len(values) == 4:
        x |= r.bits(values[2]).astype(U64) << _WORD
    word = (x << U64(int(values[-1], 16)) >> U64(32 * ("HI" in i.modifiers))).astype(U32)
    return (~word).astype(U64) + U64(1) if values[0][0] == "-" else word.astype(U64)


@_meaning_of("IADD3 IMAD LEA VIADD")
def _add_integers(r: Registers, i: Instruction) -> None:
    result, *rest = i.operands
    carries, values = filter(is_predicate, rest[:2]), [x for x in rest if not is_predicate(x)]
    total = sum((r.flag(x).astype(U64) for x in rest[2:] if is_predicate(x)), U64(0))
    if i.opcode == "IMAD":
        product = (_integer(r, i, values[0]) * _integer(r, i, values[1])).view(U64)
        if {"WIDE", "HI"} & {*i.modifiers}:
            total = total + product + r.wide(values[2])
            r.put_wide(result, total) if "WIDE" in i.modifiers else r.put(result, total >> _WORD)
            return r.put(next(carries, "PT"), total < product)
        terms = [product & U64(0xFFFFFFFF), r.addend(values[2])]
    elif i.opcode == "LEA":
        terms = [_shifted_addend(r, i, values), r.addend(values[1])]
    else:
        terms = list(map(r.addend, values))
    total = sum(terms, total)
    r.put(result, np.asarray(total))
    for count, carry in enumerate(carries):
        r.put(carry, np.asarray(total >> _WORD > count))


def _rounded(exact: Lanes, modifiers: Sequence[str]) -> Lanes:
    nearest = exact.astype(F32)
    if not (way := {"RM", "RP", "RZ"} & {*modifiers}):
        return nearest
    goal = -np.inf * np.sign(exact) if "RZ" in way else np.inf if "RP" in way else -np.inf
    return np.where((exact - nearest) * goal > 0, np.nextafter(nearest, F32(goal)), nearest)


@_meaning_of("FADD FMUL FFMA DADD DMUL DFMA")
def _arithmetic(r: Registers, i: Instruction) -> None:
    own, wider = (F32, F64) if i.opcode[0] == "F" else (F64, np.longdouble)
    terms: list[Lanes] = [r.real(text, own).astype(wider) for text in i.operands[1:]]
    a, b, *more = terms
    exact = a + b if "ADD" in i.opcode else sum(more, a * b)
    if own == F64:
        return r.put_wide(i.operands[0], exact.astype(F64))
    for scale in filter(re.compile(r"[MD]\d").fullmatch, i.modifiers):
        exact = exact * int(scale[1]) if scale[0] == "M" else exact / int(scale[1])
    result = _rounded(exact, i.modifiers)
    r.put(i.operands[0], np.clip(np.nan_to_num(result), 0, 1) if "SAT" in i.modifiers else result)


@_meaning_of("MOV S2R S2UR R2UR")
def _move(r: Registers, i: Instruction) -> None:
    r.put(i.operands[0], r.bits(i.operands[1]))


@_meaning_of("CS2R")
def _move_pair(r: Registers, i: Instruction) -> None:
    r.put_wide(i.operands[0], r.wide(i.operands[1]))


@_meaning_of("HFMA2")
def _constant(r: Registers, i: Instruction) -> None:
    """It serves only as the compiler's other way to load a constant."""
    result, *zeros, high, low = i.operands
    assert zeros == ["-RZ", "RZ"], i
    halves = np.array([float(text.replace("QNAN", "nan")) for text in (low, high)], np.float16)
    r.put(result, halves.view(U32).repeat(r.count))


@_meaning_of("SEL FSEL")
def _select(r: Registers, i: Instruction) -> None:
    result, a, b, flag = i.operands
    read = r.bits if i.opcode == "SEL" else r.real
    r.put(result, np.where(r.flag(flag), read(a), read(b)))


@_meaning_of("ISETP FSETP DSETP")
def _set_predicates(r: Registers, i: Instruction) -> None:
    result, opposite, *sides, other = i.operands[:5]
    dtype = F32 if i.opcode[0] == "F" else F64
    a, b = (_integer(r, i, x) if i.opcode[0] == "I" else r.real(x, dtype) for x in sides)
    holds, flag = _compare(i.modifiers[0], a, b), r.flag(other)
    if "EX" in i.modifiers:  # these are high words, so the low ones break a tie
        holds = np.where(a == b, r.flag(i.operands[5]), holds)
    is_extreme = i.modifiers[0] in ("MIN", "MAX")
    r.put(result, _logic(i)(holds, flag))
    r.put(opposite, _logic(i)((a != a) & (b != b) if is_extreme else ~holds, flag))


@_meaning_of("FSET")
def _set_float(r: Registers, i: Instruction) -> None:
    result, a, b, flag = i.operands
    holds = _compare(i.modifiers[1], r.real(a), r.real(b))
    r.put(result, _logic(i)(holds, r.flag(flag)).astype(F32))


@_meaning_of("LOP3")
def _bitwise(r: Registers, i: Instruction) -> None:
    is_nonzero, result, *sources, table, flag = ("PT", *i.operands)[-7:]
    value = _truth_table(table, *map(r.bits, sources))
    r.put(is_nonzero, (value != 0) | r.flag(flag))
    r.put(result, value)


@_meaning_of("PLOP3")
def _logical(r: Registers, i: Instruction) -> None:
    sources = [
        r.bits(text[:-5]).view(I32) < 0 if text.endswith(".SIGN") else r.flag(text)
        for text in i.operands[2:5]
    ]
    for result, table in zip(i.operands[:2], i.operands[5:], strict=True):
        r.put(result, _truth_table(table, *sources))


@_meaning_of("SHF")
def _funnel_shift(r: Registers, i: Instruction) -> None:
    low, by, high = map(r.bits, i.operands[1:])
    x = low.astype(U64) | high.astype(U64) << _WORD
    most = 32 if {"U32", "S32"} & {*i.modifiers} else 64
    by = (by % most if "W" in i.modifiers else np.minimum(by, most)).astype(U64)
    if "L" in i.modifiers:
        x = x << by
    else:
        x = (x.view(I64) >> by.view(I64)).view(U64) if {"S32", "S64"} & {*i.modifiers} else x >> by
    r.put(i.operands[0], x >> U64(32 * ("HI" in i.modifiers)))


@_meaning_of("FMNMX VIMNMX VIADDMNMX")
def _extreme(r: Registers, i: Instruction) -> None:
    result, *sources, takes_least = i.operands
    a, *more, b = (r.real(x) if i.opcode == "FMNMX" else _integer(r, i, x) for x in sources)
    if more:
        a = (a + more[0]).astype(U32 if "U32" in i.modifiers else I32)
    least, most = (np.minimum, np.maximum) if "NAN" in i.modifiers else (np.fmin, np.fmax)
    chosen = np.where(r.flag(takes_least), least(a, b), most(a, b))
    r.put(result, np.maximum(chosen, 0) if "RELU" in i.modifiers else chosen)


@_meaning_of("PRMT")
def _permute_bytes(r: Registers, i: Instruction) -> None:
    low, choices, high = map(r.bits, i.operands[1:])
    picks = choices[:, None] >> np.arange(0, 16, 4) & 15
    taken = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), picks & 7, 1)
    signed = np.where(picks & 8, (taken >> 7) * 255, taken)
    r.put(i.operands[0], signed.astype(np.uint8).view(U32)[:, 0])


@_meaning_of("IABS")
def _magnitude(r: Registers, i: Instruction) -> None:
    r.put(i.operands[0], np.abs(_integer(r, i, i.operands[1])))


@_meaning_of("BREV")
def _reverse_bits(r: Registers, i: Instruction) -> None:
    bits = np.unpackbits(r.bits(i.operands[1]).view(np.uint8), bitorder="little")
    r.put(i.operands[0], np.packbits(bits).view(">u4"))


@_meaning_of("P2R")
def _pack_predicates(r: Registers, i: Instruction) -> None:
    result, _, others, mask = i.operands
    packed = sum(r.flag(f"P{k}").astype(U32) << k for k in range(7))
    r.put(result, r.bits(others) & ~r.bits(mask) | packed & r.bits(mask))


@_meaning_of("R2P")
def _unpack_predicates(r: Registers, i: Instruction) -> None:
    source, _, byte = i.operands[1].partition(".B")
    for k in range(7):
        if int(i.operands[2], 16) >> k & 1:
            r.put(f"P{k}", r.bits(source) >> k + 8 * int(byte or 0) & 1 == 1)


@_meaning_of("MUFU")
def _special_function(r: Registers, i: Instruction) -> None:
    result, source = i.operands
    if i.modifiers[0] == "RCP64H":  # from a high word to a high word
        x = (r.bits(source).astype(U64) << _WORD).view(F64)
        return r.put(result, np.reciprocal(x).view(U64) >> _WORD)
    function = {"EX2": np.exp2, "LG2": np.log2, "RCP": np.reciprocal}[i.modifiers[0]]
    y = function(r.real(source).astype(F64))
    r.put(result, np.where(np.abs(y) < 2.0**-126, 0, y).astype(F32))


@_meaning_of("FCHK")
def _check_division(r: Registers, i: Instruction) -> None:
    r.put(i.operands[0], ~r.flag("PT"))  # as if none needed its slow path


@_meaning_of("I2F I2FP")
def _integer_to_float(r: Registers, i: Instruction) -> None:
    result, source = i.operands
    x = r.wide(source) if "U64" in i.modifiers else _integer(r, i, source)
    if "F64" in i.modifiers:
        return r.put_wide(result, x.astype(F64))
    r.put(result, _rounded(x.astype(np.longdouble), i.modifiers))


@_meaning_of("F2I")
def _float_to_integer(r: Registers, i: Instruction) -> None:
    result, x = i.operands[0], r.real(i.operands[1]).astype(F64)
    r.put_wide(result, x.astype(U64)) if "U64" in i.modifiers else r.put(result, x.astype(I64))


@_meaning_of("F2F")
def _convert(r: Registers, i: Instruction) -> None:
    result, source = i.operands
    match i.modifiers:
        case ("F64", "BF16"):
            r.put_wide(result, (r.half(source).astype(U32) << 16).view(F32).astype(F64))
        case ("F64", "F32"):
            r.put_wide(result, r.real(source).astype(F64))
        case ("F32", "F64"):
            r.put(result, r.real(source, F64).astype(F32))
        case _:
            raise NotImplementedError(i)


@_meaning_of("F2FP")
def _pack_halves(r: Registers, i: Instruction) -> None:
    def half(x: Lanes) -> Lanes:
        if "F16" in i.modifiers:
            return x.astype(np.float16).view(np.uint16).astype(U32)
        return np.where(x != x, 0x7FFF, x.view(U32) + 0x7FFF + (x.view(U32) >> 16 & 1) >> 16)

    result, high, low = i.operands
    r.put(result, half(r.real(high)) << 16 | half(r.real(low)))


@_meaning_of("HADD2")
def _unpack_half(r: Registers, i: Instruction) -> None:
    assert i.modifiers == ("F32",), i
    r.put(i.operands[0], r.half(i.operands[2]).view(np.float16).astype(F32))


@_meaning_of("SHFL")
def _shuffle(r: Registers, i: Instruction) -> None:
    unused, result, value, lane, clamp = i.operands
    assert (unused, clamp) == ("PT", "0x1f"), i
    own, other = r.thread % WARP, r.bits(lane) % WARP
    source = {"IDX": other, "BFLY": own ^ other}[i.modifiers[0]]
    r.put(result, r.bits(value)[r.thread - own + source])


@_meaning_of("VOTE VOTEU")
def _vote(r: Registers, i: Instruction) -> None:
    result, flag = i.operands[-2], r.flag(i.operands[-1])
    is_any = "ANY" in i.modifiers
    r.put(result, in_any_lane(flag & r.active) if is_any else in_all_lanes(flag | ~r.active))


@_meaning_of("LDG LDS LDC STG STS")
def _access_memory(r: Registers, i: Instruction) -> None:
    is_load = i.opcode[0] == "L"
    register, place = i.operands if is_load else i.operands[::-1]
    size = next((_BYTES[name] for name in i.modifiers if name in _BYTES), 4)
    at, active = r.address(place), r.active
    if (at[active] % size).any():
        raise ValueError(f"a misaligned address in {i}")
    arrays, offsets = at >> ADDRESS_BITS, at & (1 << ADDRESS_BITS) - 1
    for array in set(arrays[active].tolist()):
        memory = {"S": r.shared, "C": r.constants}.get(i.opcode[2], r.arrays[array - 1])
        r.activate(active & (arrays == array))
        if is_load:
            is_signed = {"S8", "S16"} & {*i.modifiers}
            for k, word in enumerate(r.read(memory, offsets, size)):
                r.put(register, word.astype(f"i{size}") if is_signed else word, k)
        else:
            words = np.stack([r.bits(register, k) for k in range(-(-size // 4))], 1).view(np.uint8)
            memory[offsets[r.active, None] + np.arange(size)] = words[r.active, :size]
    r.activate(active)
    r.touched = at, size
