"""The rule for `jax.experimental.jet`, which any primitive with a JVP can use."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxops._core.dtypes import is_inexact


def register_taylor_series(primitive: Primitive) -> None:
    with contextlib.suppress(ImportError):  # it is experimental, so a later JAX may lack it
        from jax.experimental import jet

        jet.jet_rules[primitive] = functools.partial(_taylor_series, primitive)


def _taylor_series(
    primitive: Primitive, args: Sequence[Array], series: Sequence[Sequence[Array]], **params: Any
) -> tuple[list[Array], list[list[Array]]]:
    """The results, and their Taylor coefficients along the curve that has those of `series`."""

    def on_curve(x: Array, terms: Sequence[Array], t: Array) -> Array:
        offset = jnp.zeros_like(x)
        for term in reversed(terms):
            offset = (offset + term) * t.astype(x.dtype)
        return x + offset

    def coefficients(t: Array, order: int) -> list[list[Array]]:
        if order == 0:
            pairs = zip(args, series, strict=True)
            moved = [on_curve(x, terms, t) if is_inexact(x) else x for x, terms in pairs]
            return [primitive.bind(*moved, **params)]
        lower, slopes = jax.jvp(lambda t: coefficients(t, order - 1), [t], [jnp.ones_like(t)])
        highest = zip(lower[-1], slopes[-1], strict=True)
        return [*lower, [dy / order if is_inexact(y) else jnp.zeros_like(y) for y, dy in highest]]

    results, *terms = coefficients(jnp.zeros((), jnp.float32), len(series[0]))
    return results, [list(of_result) for of_result in zip(*terms, strict=True)]
