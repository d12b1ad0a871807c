"""Gives the forward and backward rules of a call the very same operands.

The two may run in different loops or programs, each with its own copy of what makes an operand.
So the operand is pinned before either reads it, and the pinned array is the one that is saved.
"""

import sys
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxops._core.batching import register_batcher
from jaxops._core.paths import Paths
from jaxops._core.primitives import lower_paths
from jaxops._core.recomputing import may_round_anew
from jaxops._core.taylor import register_taylor_series


def pinned(operands: Sequence[Array], is_differentiated: bool) -> Sequence[Array]:
    """Each, computed once. Unless the call `is_differentiated`, they stay fused until it is."""
    return _pin_p.bind(*operands, is_differentiated=is_differentiated) if operands else []


def _unchanged(*operands: Any, **_: Any) -> list[Any]:
    return list(operands)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, is_differentiated: bool) -> Any:
    if is_differentiated and any(may_round_anew(x, ctx.module_context) for x in operands):
        return lower_paths(ctx, *operands, paths=_COMPUTED_ONCE)
    return operands


def _jvp(args: Sequence[Array], tangents: Sequence[Any], **_: Any) -> Any:
    return _pin_p.bind(*args, is_differentiated=True), list(tangents)


_COMPUTED_ONCE = Paths(
    "pin",
    _unchanged,
    _unchanged,
    {},
    kernel_required=False,
    transparent=False,
    fusion=None,
    n_reread=sys.maxsize,
)

_pin_p = Primitive("jaxops_pin")
_pin_p.multiple_results = True
_pin_p.def_impl(_unchanged)
_pin_p.def_abstract_eval(_unchanged)
ad.primitive_jvps[_pin_p] = _jvp
register_batcher(_pin_p, lambda args, axes, **params: (_pin_p.bind(*args, **params), axes))
register_taylor_series(_pin_p)
mlir.register_lowering(_pin_p, _lower, cacheable=False)
