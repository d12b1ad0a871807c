"""Gives a primitive its rule for `jax.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching


def register_batcher(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(args, axes, **params)` is called only if an argument is batched."""

    def batch(_: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(args, axes, **params)
        results = primitive.bind(*args, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch
