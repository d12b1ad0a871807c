"""Keeps XLA from rounding one operand in two ways.

XLA repeats a cheap producer in each pass that reads its result, and may round `a * b + c` once in
one pass and twice in another. No element need then equal the peak that an earlier pass found.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxops._core.dtypes import is_inexact
from jaxops._core.producers import MOST_STEPS, callee_of, name_of
from jaxops._core.target import current_target, xla_may_be_before

_EXACT = frozenset(
    """
    abs and broadcast_in_dim clamp compare concatenate constant dynamic_slice gather iota maximum
    minimum negate not optimization_barrier or pad reshape reverse select sharding_constraint slice
    transpose
    """.split()  # noqa: SIM905
)
_SUMS, _PRODUCTS = ("add", "subtract"), ("multiply", "square", "dot_general")


def computed_once(x: Array) -> Array:
    """`x`, the same in every pass that reads it."""
    if not is_inexact(x):
        return x
    if current_target().platform == "cpu" and xla_may_be_before(0, 11, 2):
        # It fuses across a barrier, but never repeats a division.
        if jnp.iscomplexobj(x):
            return lax.complex(computed_once(x.real), computed_once(x.imag))
        x = lax.div(x, lax.stop_gradient(lax.select(jnp.isnan(x), x, jnp.ones_like(x))))
    return lax.optimization_barrier(x)


class _Use(NamedTuple):
    value: Any  # of MLIR
    reader: str  # the nearest arithmetic that reads it, or ""
    calls: tuple[Any, ...]  # those within which it lies, innermost last


def may_round_anew(operand: Any, module: Any) -> bool:
    """Whether two passes may see different numbers in this MLIR value. In doubt, they may."""
    pending, seen = [_Use(operand, "", ())], set[_Use]()
    while pending and len(seen) < MOST_STEPS:
        if (use := pending.pop()) in seen or _is_index(use.value):
            continue
        seen.add(use)
        for source in _sources(use, module):
            if source is None:
                return True
            pending.append(source)
    return bool(pending)


def _is_index(value: Any) -> bool:
    element = value.type.element_type
    return isinstance(element, ir.IntegerType) and element.width > 1


def _sources(use: _Use, module: Any) -> Iterator[_Use | None]:
    """What `use` is computed from, or None if that step may be rounded in several ways."""
    value, reader, calls = use
    op, name = value.owner, name_of(value.owner)
    if isinstance(op, ir.Block):
        yield from _arguments(use, module)
    elif name == "call":
        returned = callee_of(op, module).regions[0].blocks[0].operations[-1]
        yield _Use(returned.operands[list(op.results).index(value)], reader, (*calls, op))
    elif _is_stored(op):
        return
    elif name in _EXACT:
        is_paired = name == "optimization_barrier"
        sources = [op.operands[list(op.results).index(value)]] if is_paired else op.operands
        yield from (_Use(source, reader, calls) for source in sources)
    elif name in (*_SUMS, *_PRODUCTS, "convert") and not _merges(name, value, reader):
        reader = reader if name == "convert" and reader else name
        yield from (_Use(source, reader, calls) for source in op.operands)
    else:
        yield None


def _arguments(use: _Use, module: Any) -> Iterator[_Use | None]:
    block = use.value.owner
    parent, place = block.owner, list(block.arguments).index(use.value)
    if use.calls:
        yield _Use(use.calls[-1].operands[place], use.reader, use.calls[:-1])
    elif name_of(parent) == "manual_computation":  # a `shard_map`
        yield use._replace(value=parent.operands[place])
    else:
        # An exported function is called within another, and a loop of one trip is inlined.
        is_main = name_of(parent) == "func" and parent.attributes["sym_name"].value == "main"
        if not is_main or module.lowering_parameters.for_export:
            yield None


def _is_stored(op: Any) -> bool:
    """Whether its results are written to memory."""
    if name_of(op) == "dot_general":  # unless it is an outer product, which XLA multiplies out
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        return any(op.operands[0].type.shape[i] > 1 for i in numbers.lhs_contracting_dimensions)
    if name_of(op) == "divide":  # as in `computed_once`
        return name_of(op.operands[1].owner) == "select" and any(
            name_of(use.owner) == "optimization_barrier" for use in op.results[0].uses
        )
    return name_of(op) == "custom_call" and "jaxops" in op.attributes["call_target_name"].value


def _merges(name: str, value: Any, reader: str) -> bool:
    """Whether XLA may skip the rounding of `value` on its way to the arithmetic that reads it."""
    is_half = isinstance(value.type.element_type, ir.BF16Type | ir.F16Type)
    return bool(reader) and (is_half or (name in _PRODUCTS and reader in _SUMS))
