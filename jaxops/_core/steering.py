"""Forms that compute nothing new, and steer XLA away from a copy or a second rounding.

`recomputing.py` has `computed_once`, and `sums.py` those that guard a sum.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def overlapping_block(x: Array, index: Array, size: int) -> tuple[Array, Array]:
    """The start of a block of the last axis, and the block, with no padded copy of `x`.

    The last block overlaps the one before, and has zeros where it does.
    """
    first = index.astype(np.int32) * size  # under `vmap`, JAX cannot lower an update at an int64
    start = jnp.minimum(first, x.shape[-1] - size)
    block = lax.dynamic_slice_in_dim(x, start, size, -1)
    places = start + lax.broadcasted_iota(start.dtype, block.shape, block.ndim - 1)
    return start, jnp.where(places >= first, block, 0)
