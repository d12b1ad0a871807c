"""Finds the collectives by which a traced loss would reach beyond its own device."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, jaxprs_in_params

# These name an axis, but move no value along it. Any other primitive that names one may.
_LOCAL = {"axis_index", "pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast"}


def refuse_collectives(program: ClosedJaxpr, *arguments: Any) -> None:
    jaxpr: Any = program.jaxpr
    if jaxpr.is_high:  # then a primitive may hold its body as a function, until it is expanded
        traced: Any = jax.jit(jaxpr_as_fun(program)).trace(*arguments)
        jaxpr = traced.lojax.jaxpr.jaxpr
    if axes := _collective_axes(jaxpr):
        raise ValueError(
            f"clipped_grad: the loss or its gradient has a collective over the axis "
            f"{', '.join(sorted(map(repr, axes)))}, which mixes the examples of several devices or "
            f"splits one's gradient among them, so the bound would not hold. Shard under jax.jit "
            f"in place of shard_map, or move the collective out of the loss"
        )


def _collective_axes(jaxpr: Jaxpr) -> set[Hashable]:
    """The named axes that `jaxpr` exchanges values over, but for those that it binds itself."""
    found: set[Hashable] = set()
    for eqn in jaxpr.eqns:
        nested = jax.tree.leaves(list(eqn.params.values()))  # such as a solver's, in a named tuple
        named = set().union(*map(_collective_axes, jaxprs_in_params(dict(enumerate(nested)))))
        if eqn.primitive.name == "shard_map":
            outer = jax.sharding.get_abstract_mesh().manual_axes
            named -= set(eqn.params["mesh"].axis_names) - set(outer)
        elif eqn.primitive.name not in _LOCAL:
            axes = jax.tree.leaves([eqn.params.get("axes"), eqn.params.get("axis_name")])
            named |= {axis for axis in axes if not hasattr(axis, "__index__")}
        found |= named
    return found
