"""Finds the collectives by which a traced loss would reach beyond its own device."""

from collections.abc import Hashable
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params


def collective_axes(jaxpr: Jaxpr) -> set[Hashable]:
    """The named axes that `jaxpr` exchanges values over, but for those that it binds itself."""
    found: set[Hashable] = set()
    for eqn in jaxpr.eqns:
        # JAX marks each use of an outer axis so, but does not export the class.
        effects: set[Any] = set(eqn.effects)
        named = {effect.name for effect in effects if type(effect).__name__ == "NamedAxisEffect"}
        if named and (bodies := list(jaxprs_in_params(eqn.params))):
            named &= set().union(*map(collective_axes, bodies))
        if eqn.primitive.name != "axis_index":
            found |= named
    return found
