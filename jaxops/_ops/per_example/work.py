"""Estimates from its shapes how much one example's forward pass computes."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jaxops._ops.per_example.factoring.interpreter import Program

_PER_ELEMENT = 32  # writing one takes about as long as this many multiplications in a matmul


class Work(NamedTuple):
    multiplications: int
    weights: int  # the elements that all the examples share, trained or frozen

    @classmethod
    def of(cls, program: Program) -> Self | None:
        """None if a size is symbolic."""
        jaxpr = program.closed.jaxpr
        inputs = list(zip(jaxpr.invars, program.roles, strict=True))
        weights = [*jaxpr.constvars, *(var for var, role in inputs if role == "weight")]
        seeds = {var for var, role in inputs if role == "cotangent"}
        work = cls(_multiplications(jaxpr, weights, seeds), sum(map(_size, weights)))
        return None if any(map(jax.export.is_symbolic_dim, work)) else work


def _size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _multiplications(jaxpr: Any, weights: Collection[Any], seeds: Collection[Any] = ()) -> int:
    """Without what only the `weights` make, or what follows from the `seeds` of a backward pass."""
    shared, backward, total = {*weights, *jaxpr.constvars}, set(seeds), 0
    for eqn in jaxpr.eqns:
        operands = {var for var in eqn.invars if isinstance(var, Var)}
        if operands & backward:
            backward.update(eqn.outvars)
        elif operands <= shared:
            shared.update(eqn.outvars)
        elif bodies := list(jaxprs_in_params(eqn.params)):
            for body in bodies:
                pairs = zip(body.invars[::-1], eqn.invars[::-1], strict=False)
                own = [
                    inner for inner, outer in pairs if isinstance(outer, Var) and outer in shared
                ]
                trips = eqn.params.get("length", 1)
                total += trips * _multiplications(body, _without_carries(eqn, body, own))
        elif eqn.outvars:
            total += _products(eqn) + _PER_ELEMENT * _size(eqn.outvars[0])
    return total


def _without_carries(eqn: JaxprEqn, body: Any, shared: list[Any]) -> list[Any]:
    """A loop's state may start the same for every example, and still be its own."""
    is_loop = eqn.primitive.name in ("scan", "while")
    ends = [
        var.aval
        for var, outer in zip(body.outvars, eqn.outvars, strict=False)
        if is_loop and var.aval == outer.aval
    ]
    return [var for var in shared if var.aval not in ends]


def _products(eqn: JaxprEqn) -> int:
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return _size(eqn.outvars[0]) * math.prod(shapes[0][axis] for axis in summed)
    if eqn.primitive.name == "conv_general_dilated":
        outputs, *window = (shapes[1][axis] for axis in eqn.params["dimension_numbers"].rhs_spec)
        products = _size(eqn.outvars[0]) * math.prod(window)
        return products + _PER_ELEMENT * products // jax.core.max_dim(outputs, 1)  # and its patches
    if getattr(eqn.params.get("paths"), "name", "") == "linear_cross_entropy":
        return math.prod(shapes[1]) * shapes[0][-1]
    return 0
