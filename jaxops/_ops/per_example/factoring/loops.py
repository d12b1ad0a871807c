"""Takes factors out of the backward pass of a `lax.scan`.

A weight that is stacked has its gradient among the scan's outputs, so the steps become matrices.
One that the steps share has its gradient added up in a carry, so the steps become more tokens.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._core.dtypes import is_float
from jaxops._ops.per_example.factoring.layouts import Tiles, blocks_of, plus, settled
from jaxops._ops.per_example.factoring.primitives import Value
from jaxops._ops.per_example.factoring.terms import FormedError, are_known


def _count_whole(inside: list[Any], outside: list[Any]) -> int:
    """JAX's versions name a scan's counts differently. But what is scanned has one more axis."""
    return sum(aval.ndim == var.aval.ndim for aval, var in zip(inside, outside, strict=True))


def run_scan(
    eqn: JaxprEqn, operands: list[Value], run_body: Callable[[list[Value]], list[Value]]
) -> list[Value]:
    """A new scan, which also stacks the factors of each output and of each sum that it carries."""
    body, steps = eqn.params["jaxpr"], eqn.params["length"]
    n_carried = _count_whole(body.out_avals, eqn.outvars)
    n_whole = _count_whole(body.in_avals, eqn.invars)
    plain = [x._replace(layout=None, carry=None) for x in operands]
    starts, scanned = operands[n_whole - n_carried : n_whole], plain[n_whole:]
    noted: dict[str, Any] = {}

    def step(carried: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        given = plain[: n_whole - n_carried] + [
            Value(x, start.layout and Tiles.zeros(x.shape), is_cotangent=True, carry=index)
            for index, (x, start) in enumerate(zip(carried, starts, strict=True))
        ]
        given += [value._replace(array=x) for x, value in zip(slices, scanned, strict=True)]
        results = run_body(given)
        added = [_added(x, index, steps) for index, x in enumerate(results[:n_carried])]
        stacked = list(map(_stacked, results[n_carried:]))
        factors, noted["layouts"] = jax.tree.flatten([x.layout for x in added + stacked])
        noted["results"] = added + stacked
        # Layers may share a factor, as the queries, keys and values of attention share their input.
        outputs = [*(x.array for x in stacked), *factors]
        distinct = {id(x): x for x in outputs}
        noted["places"] = [list(distinct).index(id(x)) for x in outputs]
        return [x.array for x in added], list(distinct.values())

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    ends, outputs = lax.scan(step, [x.array for x in starts], [x.array for x in scanned], **options)
    arrays = [*ends, *(outputs[place] for place in noted["places"])]
    layouts = noted["layouts"].unflatten(arrays[len(eqn.outvars) :])
    results = [
        value._replace(array=arrays[i], layout=layout and layout.stepped(steps, i < n_carried))
        for i, (value, layout) in enumerate(zip(noted["results"], layouts, strict=True))
    ]
    return [*map(_on_top_of, starts, results), *results[n_carried:]]


def _added(value: Value, carry: int, steps: int) -> Value:
    """What a step adds to a carry, if the factors of all the steps are worth keeping."""
    if value.layout is None or value.carry != carry:
        return value._replace(layout=None, carry=None)
    reason = next(filter(None, (block.why_formed(steps) for block in blocks_of(value.layout))), "")
    return value._replace(layout=None if reason else value.layout, reason=reason, carry=None)


def _stacked(value: Value) -> Value:
    aval = jax.typeof(value.array)
    if not (value.is_zero or (value.is_cotangent and is_float(aval) and are_known(aval.shape))):
        return Value(value.array, is_cotangent=value.is_cotangent)
    return value._replace(layout=settled(value.laid_out(), aval.dtype), carry=None)


def _on_top_of(start: Value, added: Value) -> Value:
    if start.layout is None or added.layout is None:
        return added._replace(layout=None, reason=start.reason or added.reason)
    try:
        layout, history = plus(start.layout, added.layout), {**start.history, **added.history}
        return added._replace(layout=layout, carry=start.carry, history=history)
    except FormedError as refusal:
        return added._replace(layout=None, reason=str(refusal))
