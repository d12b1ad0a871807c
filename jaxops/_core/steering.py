"""Forms that compute nothing new, and steer XLA away from a copy or a second rounding.

`recomputing.py` has `computed_once`, and `sums.py` those that guard a sum.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxops._core.target import current_target


def unsharded_along(x: Array, axis: int) -> Array:
    """`x`, whole along one axis on an Auto mesh. XLA still chooses for the others."""
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    mesh = next((mesh for mesh in meshes if mesh.auto_axes and not mesh.explicit_axes), None)
    if mesh is None or current_target().devices == 1:
        return x
    spec = [
        None if each == axis % x.ndim else PartitionSpec.UNCONSTRAINED for each in range(x.ndim)
    ]
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, PartitionSpec(*spec)))


def overlapping_block(x: Array, index: Array, size: int) -> tuple[Array, Array]:
    """The start of a block of the last axis, and the block, with no padded copy of `x`.

    The last block overlaps the one before, and has zeros where it does.
    """
    first = index.astype(np.int32) * size  # under `vmap`, JAX cannot lower an update at an int64
    start = jnp.minimum(first, x.shape[-1] - size)
    block = lax.dynamic_slice_in_dim(x, start, size, -1)
    places = start + lax.broadcasted_iota(start.dtype, block.shape, block.ndim - 1)
    return start, jnp.where(places >= first, block, 0)
