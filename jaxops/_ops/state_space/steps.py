"""What the ids of a selective scan say of each step. A negative id is padding."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arguments import Operand

# As in `csrc/runtime/step_kind.h`.
CONTINUES, RESTARTS, SKIPPED = np.uint8(0), np.uint8(1), np.uint8(2)


def as_step_ids(ids: Operand) -> Operand:
    """Ids that are equal or negative where these are. Cut to 32 bits, host ids might not be."""
    if not isinstance(ids, np.ndarray):
        return ids
    ranks = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    return np.where(ids < 0, -1, ranks).astype(np.int32)


def step_kinds(ids: Array) -> Array:
    """A real step restarts where its id differs from the last real one's. The first does not."""
    if 0 in ids.shape:
        return jnp.zeros(ids.shape, np.uint8)
    axis = ids.ndim - 1
    places = jnp.where(ids < 0, -1, lax.broadcasted_iota(np.int32, ids.shape, axis))
    last_real = lax.pad(lax.cummax(places, axis), np.int32(-1), [(0, 0, 0)] * axis + [(1, -1, 0)])
    differs = (last_real >= 0) & (ids != jnp.take_along_axis(ids, last_real, axis, mode="clip"))
    return jnp.where(ids < 0, SKIPPED, jnp.where(differs, RESTARTS, CONTINUES))
