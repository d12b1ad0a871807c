"""Runs a traced gradient, and notes which of its results can be left as factors.

Every equation runs, and JAX drops those whose results go unused. An array has a layout only if the
rule of its own equation gives one, so whatever is not understood is simply formed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from jaxops._core.dtypes import is_complex, is_float
from jaxops._core.paths import Paths
from jaxops._ops.per_example.factoring.collectives import refuse_collectives
from jaxops._ops.per_example.factoring.convolutions import convolved
from jaxops._ops.per_example.factoring.layouts import VECTOR, Layout, Tiles, blocks_of, too_many
from jaxops._ops.per_example.factoring.loops import run_scan
from jaxops._ops.per_example.factoring.primitives import MOVES, RULES, SUMS, Value
from jaxops._ops.per_example.factoring.terms import FormedError, are_known

_TERMS_PER_EQUATION = 4
_CALLS = {"jit", "closed_call", "core_call", "call", "eval_jaxpr"}
# These calls still run as they are, and their bodies only show the factors.
_PLACED_CALLS = {"compute_on", "xla_metadata_call"}
_CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call", "composite"}
_COMPLEX = "its gradient passes through complex numbers, whose factors jaxops has no rule to find"
_CONVOLUTION = "conv_general_dilated"
_OUTPUT_LAYER = "linear_cross_entropy_bp"
_OPENED = {"gather_bp", "gather_dot_bp", "gather_segment_reduce_bp"}


class Program(NamedTuple):
    """`function(cotangent, weights, example)`, traced once for any number of runs."""

    closed: ClosedJaxpr
    roles: list[str]  # of each argument
    results: Any  # their structure

    @classmethod
    def of(cls, function: Callable[..., Any], cotangent: Any, weights: Any, example: Any) -> Self:
        arguments = {"cotangent": cotangent, "weight": weights, "example": example}
        closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments.values())
        refuse_collectives(closed, *jax.tree.leaves(list(arguments.values())))
        roles = [role for role, tree in arguments.items() for _ in jax.tree.leaves(tree)]
        return cls(closed, roles, jax.tree.structure(results))

    def with_layouts(self, *arguments: Any) -> Any:
        """Its results, with a `Value` for each array."""
        given = [
            Value(x, is_cotangent=role == "cotangent", is_weight=role == "weight")
            for x, role in zip(jax.tree.leaves(arguments), self.roles, strict=True)
        ]
        return jax.tree.unflatten(self.results, _run(self.closed, given))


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
    name, is_backward = eqn.primitive.name, any(x.is_cotangent for x in operands)
    if name in _CALLS and (is_backward or _CONVOLUTION in _names_in(_body(eqn))):
        return _run(_body(eqn), operands)
    if is_backward and name == "remat2":
        return _run(eqn.params["jaxpr"], _behind_barrier(eqn, operands))
    if is_backward and name == "scan" and are_known([eqn.params["length"]]):
        return run_scan(eqn, operands, functools.partial(_run, eqn.params["jaxpr"]))
    if is_backward and _is_output_layer_with_factors(eqn):
        return _run(_portable_form(eqn, operands), operands)  # one set of logits serves all
    arrays = _bind(jaxpr, eqn, operands)
    if is_backward and (body := _shown_body(eqn, operands)):
        # Whatever is formed still comes from the equation itself, which may have a kernel.
        return [
            value._replace(array=x) for value, x in zip(_run(body, operands), arrays, strict=True)
        ]
    if not (is_backward or (name in MOVES and operands[0].is_zero)):
        is_weight = bool(operands) and all(x.is_weight for x in operands)
        return [Value(x, is_weight=is_weight) for x in arrays]
    return [_result(eqn, operands, *each) for each in enumerate(arrays)]


def _body(call: JaxprEqn) -> Any:
    return call.params.get("call_jaxpr") or call.params["jaxpr"]


def _names_in(program: Any) -> set[str]:
    """Of its primitives, at any depth."""
    eqns = getattr(program, "jaxpr", program).eqns
    nested = (_names_in(body) for eqn in eqns for body in jaxprs_in_params(eqn.params))
    return {eqn.primitive.name for eqn in eqns}.union(*nested)


def _portable_form(eqn: JaxprEqn, operands: Sequence[Value]) -> ClosedJaxpr:
    return jax.make_jaxpr(eqn.params["paths"].portable)(*(x.array for x in operands))


def _shown_body(eqn: JaxprEqn, operands: Sequence[Value]) -> Any:
    """A program with the same results as `eqn`, in which factors may be seen. Or None."""
    name, paths = eqn.primitive.name, eqn.params.get("paths")
    if isinstance(paths, Paths) and (paths.transparent or paths.name in _OPENED):
        return _portable_form(eqn, operands)
    if eqn.effects or name not in _PLACED_CALLS | _CUSTOM_CALLS:
        return None
    # Derivatives of the factors bypass a custom rule, so its body must be one that needs none.
    is_plain = _names_in(_body(eqn)) <= {*RULES, *_CALLS, *_CUSTOM_CALLS}
    return _body(eqn) if is_plain or name in _PLACED_CALLS else None


def _is_output_layer_with_factors(eqn: JaxprEqn) -> bool:
    """Its factors include all the logits' gradient. Without them, it keeps to its own chunks."""
    if getattr(eqn.params.get("paths"), "name", "") != _OUTPUT_LAYER:
        return False
    w, x = (typed.aval for typed in list[Any](eqn.invars[:2]))
    if not (
        eqn.params["form"].slots[eqn.params["form"].open].live[0] and are_known(w.shape + x.shape)
    ):
        return False
    return not too_many(math.prod(x.shape[:-1]), *w.shape[-2:])


def _bind(jaxpr: Jaxpr, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Array]:
    if eqn.primitive.name == _CONVOLUTION:
        return [convolved(eqn, *operands)]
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
        return result._replace(reason=_COMPLEX if is_complex(aval) else "")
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
            raise FormedError(_unknown(eqn, operands, aval.shape))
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


def _unknown(eqn: JaxprEqn, operands: Sequence[Value], shape: tuple[int, ...]) -> str:
    """Why a primitive with no rule forms its result. Nothing if it is plain arithmetic."""
    name = getattr(eqn.params.get("paths"), "name", eqn.primitive.name)
    if name == "cond":
        return "it is used under lax.cond: compute both branches, and choose with jnp.where"
    if name == "select_n" and any(x.has_factors for x in operands):
        return "it is masked first, as by jnp.where or jnp.triu: mask the summed gradient instead"
    if name == "shard_map" or any(x.has_factors for x in operands):
        return f"it passes through `{name}` before it is used: move that out of the loss"
    shapes = [jnp.shape(x.array) for x in operands]
    if name == _OUTPUT_LAYER and shape == shapes[0] and len(shape) == 2:
        return too_many(math.prod(shapes[1][:-1]), *shape)
    if shape in shapes and not (
        eqn.primitive.multiple_results or any(jaxprs_in_params(eqn.params))
    ):
        return _inherited([x for x, own in zip(operands, shapes, strict=True) if own == shape])
    return f"its gradient passes through `{name}`, whose factors jaxops has no rule to find"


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
