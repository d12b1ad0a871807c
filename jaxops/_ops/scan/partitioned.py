"""Calls a scan's kernel so that XLA can split the call over the devices of an Auto mesh."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import ArrayType
from jaxops._core.kernel_call import Partitioning, call_kernel


def call_partitioned(
    name: str,
    axis: int,
    operands: Mapping[str, Array],
    results: Mapping[str, ArrayType],
    **options: bool | int,
) -> dict[str, Array]:
    """The arrays differ only along `axis`. The kernel sees them as `(outer, length, inner)`."""
    # The other axes stay apart, since any may be sharded. An operand's layout undoes its move.
    moved = {key: jnp.moveaxis(x, axis, -1) for key, x in operands.items()}
    other_sizes = next(iter(moved.values())).shape[:-1]
    types = {key: ArrayType((*other_sizes, t.shape[axis]), t.dtype) for key, t in results.items()}
    partitioning = Partitioning(len(other_sizes), len(other_sizes) - axis)

    # With an axis of size 1 along, a result takes one straight copy. Without it, XLA moves the
    # transpose past the next op, and transposes the data there and back.
    def moved_back(y: Array) -> Array:
        y = jnp.moveaxis(y[..., None], (-2, -1), (axis, axis + 1))
        return lax.index_in_dim(y, 0, axis + 1, keepdims=False)

    computed = call_kernel(name, moved, types, partitioning, **options)
    return {key: moved_back(y) for key, y in computed.items()}
