"""Lets a forward rule offer two residuals, of which XLA computes only the one that is read.

The best thing to save can depend on how far it must travel. A gradient that the backward pass only
scales is free within one function, but a differentiated loop stacks it at every step. So the rule
saves something smaller, and offers the gradient as a *spare*. A backward rule that is lowered into
the same function is given the spare in that residual's place, and tells the two apart by shape.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxops._core.batching import register_batcher
from jaxops._core.producers import name_of

_ATTRIBUTES, _MARK = "mhlo.frontend_attributes", "has_spare"


def with_spare(saved: Array, spare: Array) -> Array:
    """`saved`. The `spare` has the shape of the op's first operand, and is float32 or float64."""
    return _spare_p.bind(saved, spare)[0]


def with_spares_taken(
    ctx: mlir.LoweringRuleContext, arguments: Sequence[Any]
) -> tuple[mlir.LoweringRuleContext, tuple[Any, ...]]:
    """The MLIR values of a rule's `arguments`, with any spare that is in sight, and their types."""
    values, types = list(arguments), list[Any](ctx.avals_in)
    for place, spare in enumerate(map(_spare_of, arguments)):
        if spare is not None:
            dtype = np.float64 if isinstance(spare.type.element_type, ir.F64Type) else np.float32
            values[place], types[place] = spare, types[0].update(dtype=np.dtype(dtype))
    return ctx.replace(avals_in=types), tuple(values)


def _spare_of(value: Any) -> Any:
    while name_of(value.owner) == "sharding_constraint":
        value = value.owner.operands[0]
    op = value.owner
    if name_of(op) != "optimization_barrier" or _ATTRIBUTES not in op.attributes:
        return None
    return op.operands[1] if _MARK in op.attributes[_ATTRIBUTES] else None


def _lower(ctx: mlir.LoweringRuleContext, saved: Any, spare: Any) -> list[Any]:
    # XLA removes the parts of a barrier that nothing reads.
    pair: Any = stablehlo.OptimizationBarrierOp([saved, spare])
    pair.attributes[_ATTRIBUTES] = ir.DictAttr.get({_MARK: ir.StringAttr.get("true")})
    return [pair.results[0]]


_spare_p = Primitive("jaxops_spare")  # it is bound only during lowering
_spare_p.multiple_results = True
_spare_p.def_abstract_eval(lambda saved, spare: [saved])
register_batcher(_spare_p, lambda args, axes: (args[:1], axes[:1]))
mlir.register_lowering(_spare_p, _lower)
