"""The table that says how each parameter's gradient is held."""

import math
from typing import Any

import jax

from jaxops._ops.per_example.factoring.layouts import Block, Layout, blocks_of


def _in_units(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} GB"


def _bytes(layouts: Any, examples: int) -> int:
    return examples * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(layouts))


def _row(layout: Layout, examples: int) -> tuple[str, str, str]:
    blocks, memory = blocks_of(layout), _in_units(_bytes(layout, examples))
    formed = [block for block in blocks if block.terms[0].is_formed]
    if not formed:
        return "factored" if blocks else "zero", memory, ""
    reason = max(formed, key=lambda block: _elements([block])).terms[0].reason
    if 2 * _elements(formed) < _elements(blocks):
        return "factored", memory, f"but for {len(formed)} of its {len(blocks)} pieces: {reason}"
    return "formed", memory, reason


def _elements(blocks: list[Block]) -> int:
    return sum(math.prod(block.shape) for block in blocks)


def table(paths: list[str], layouts: list[Layout], examples: int) -> str:
    """`layouts` holds the types of one example's arrays."""
    rows = [(path, *_row(x, examples)) for path, x in zip(paths, layouts, strict=True)]
    rows.append(("In all", "", _in_units(_bytes(layouts, examples)), ""))
    width = max(len(row[0]) for row in rows)
    lines = (f"{a:{width}}  {b:8}  {c:>8}  {d}".rstrip() for a, b, c, d in rows)
    return "\n".join(lines) + f"  with microbatch_size={examples}"
