"""Runs a traced gradient, and notes which of its results can be left as factors.

Every equation runs, and JAX drops those whose results go unused. An array has a layout only if the
rule of its own equation gives one, so whatever is not understood is simply formed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxops._core.dtypes import is_float
from jaxops._core.paths import Paths
from jaxops._ops.per_example.collectives import refuse_collectives
from jaxops._ops.per_example.layouts import VECTOR, Layout, Tiles, blocks_of
from jaxops._ops.per_example.loops import run_scan
from jaxops._ops.per_example.rules import MOVES, RULES, SUMS, Value
from jaxops._ops.per_example.terms import FormedError, are_known

_TERMS_PER_EQUATION = 4
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_OUTPUT_LAYER = "linear_cross_entropy_bp"
_OPENED = {"gather_bp", "gather_dot_bp", "gather_segment_reduce_bp", _OUTPUT_LAYER}


def with_layouts(function: Callable[..., Any], cotangent: Any, weights: Any, example: Any) -> Any:
    """`function(cotangent, weights, example)`, with a `Value` for each array."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(cotangent, weights, example)
    refuse_collectives(closed, *jax.tree.leaves((cotangent, weights, example)))
    given = [Value(x, is_cotangent=True) for x in jax.tree.leaves(cotangent)]
    given += [Value(x, is_weight=True) for x in jax.tree.leaves(weights)]
    values = _run(closed, [*given, *map(Value, jax.tree.leaves(example))])
    return jax.tree.unflatten(jax.tree.structure(results), values)


def _run(program: ClosedJaxpr | Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    jaxpr: Any = getattr(program, "jaxpr", program)
    given = [*map(Value, getattr(program, "consts", ())), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        is_zero = not jnp.ndim(atom.val) and is_float(atom.aval) and atom.val == 0
        return Value(atom.val, Tiles.zeros(()) if is_zero else None)

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            results = _run_equation(jaxpr, eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _run_equation(jaxpr: Jaxpr, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, paths = eqn.primitive.name, eqn.params.get("paths")
    is_backward = any(x.is_cotangent for x in operands)
    if name in _CALLS and is_backward:
        return _run(eqn.params[_CALLS[name]], operands)
    if is_backward and name == "remat2":
        return _run(eqn.params["jaxpr"], _behind_barrier(eqn, operands))
    if is_backward and name == "scan" and are_known([eqn.params["length"]]):
        return run_scan(eqn, operands, functools.partial(_run, eqn.params["jaxpr"]))
    arrays = _bind(jaxpr, eqn, operands)
    if is_backward and isinstance(paths, Paths) and (paths.transparent or paths.name in _OPENED):
        # Its portable form shows the factors. Whatever is formed still comes from any kernel.
        inside = _run(jax.make_jaxpr(paths.portable)(*(x.array for x in operands)), operands)
        if paths.name == _OUTPUT_LAYER:  # all its gradients then come from one set of logits
            return inside
        return [value._replace(array=x) for value, x in zip(inside, arrays, strict=True)]
    if not (is_backward or (name in MOVES and operands[0].is_zero)):
        is_weight = bool(operands) and all(x.is_weight for x in operands)
        return [Value(x, is_weight=is_weight) for x in arrays]
    return [_result(eqn, operands, *each) for each in enumerate(arrays)]


def _bind(jaxpr: Jaxpr, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Array]:
    given = {
        v: x.array for v, x in zip(eqn.invars, operands, strict=True) if not isinstance(v, Literal)
    }
    alone = jaxpr.replace(
        constvars=[], invars=list(given), outvars=eqn.outvars, eqns=[eqn], effects=eqn.effects
    )
    return jaxpr_as_fun(ClosedJaxpr(alone, []))(*given.values())


def _result(eqn: JaxprEqn, operands: list[Value], output: int, array: Array) -> Value:
    name, aval = eqn.primitive.name, jax.typeof(array)
    result = Value(array, is_cotangent=any(x.is_cotangent for x in operands))
    if not is_float(aval):
        return result
    if not all(map(are_known, [aval.shape, *(jnp.shape(x.array) for x in operands)])):
        return result._replace(reason="a size is zero or symbolic")
    carries = [i for i, x in enumerate(operands) if x.carry is not None]
    is_added_to = name in SUMS and (carries == [0] or (carries == [1] and name.startswith("add")))
    carry = operands[carries[0]].carry if is_added_to else None
    operands = [
        x._replace(carry=None, layout=x.layout if is_added_to or x.carry is None else None)
        for x in operands
    ]
    more = {"output": output} if eqn.primitive.multiple_results else {}
    try:
        if name not in RULES:
            raise FormedError(_unknown(name, operands))
        if layout := RULES[name](aval.shape, *operands, **eqn.params, **more):
            return result._replace(layout=layout, carry=carry, history=_history(layout, operands))
        reason = "" if name not in (*MOVES, *SUMS, "mul", "div") else _inherited(operands)
    except FormedError as refusal:
        reason = str(refusal)
    is_vector = aval.size == max(aval.shape, default=1) and name != "scatter-add"
    return result._replace(reason=VECTOR if is_vector else reason)


def _history(layout: Layout, operands: Sequence[Value]) -> dict[object, int]:
    """Keeps the work on a layout in proportion to the equations behind it.

    Its terms double whenever a value is used twice, and each equation then changes them all.
    """
    given = [x for x in operands if x.layout]
    old = {id(term) for x in given for block in blocks_of(x.layout) for term in block.terms}
    terms = [term for block in blocks_of(layout) for term in block.terms]
    history = {key: count for x in given for key, count in x.history.items()}
    history[object()] = sum(id(term) not in old for term in terms)
    if len(terms) + sum(history.values()) > _TERMS_PER_EQUATION * (len(history) + len(operands)):
        raise FormedError("it is mixed with itself in many steps: move those out of the loss")
    return history


def _inherited(operands: Sequence[Value]) -> str:
    return next((x.reason for x in operands if x.reason not in ("", VECTOR)), "")


def _unknown(name: str, operands: Sequence[Value]) -> str:
    if name == "cond":
        return "it is used under lax.cond: compute both branches, and choose with jnp.where"
    if name == "select_n" and any(x.has_factors for x in operands):
        return "it is masked first, as by jnp.where or jnp.triu: mask the summed gradient instead"
    if name == "shard_map" or any(x.has_factors for x in operands):
        return f"it passes through `{name}` before it is used: move that out of the loss"
    return ""


def _behind_barrier(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    """The operands of a `jax.checkpoint`, such that XLA recomputes what the forward pass did."""
    flags = eqn.params["prevent_cse"] if eqn.params["differentiated"] else False
    flags = flags if isinstance(flags, tuple) else [flags] * len(operands)
    # A barrier would make its operands vary alike under `shard_map`, and keep a product formed.
    groups: dict[Any, dict[int, Array]] = {}
    for index, (x, flag) in enumerate(zip(operands, flags, strict=True)):
        if flag and not x.has_factors:
            groups.setdefault(jax.typeof(x.array).manual_axis_type, {})[index] = x.array
    held = {i: x for group in groups.values() for i, x in lax.optimization_barrier(group).items()}
    return [x._replace(array=held.get(i, x.array)) for i, x in enumerate(operands)]
