"""Arithmetic on arrays that have the examples along axis 0."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._core.target import traced_once
from jaxops._numerics.floats import scale_of
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import scaled_norm


@traced_once
def norms_of(x: Array, *, rank: int = 1) -> Array:
    """The L2 norms over all but the first `rank` axes."""
    scale, root = scaled_norm([(Slices(x.shape, tuple(range(rank, x.ndim))), x)])
    return scale * root


def joint_norms(norms: Sequence[Array]) -> Array:
    """Each example's norm over several parameters, from its norm over each."""
    return norms_of(jnp.stack(norms, axis=1))


def along(values: Array, x: Array) -> Array:
    """`values`, to broadcast against the leading axes of `x`."""
    return jnp.expand_dims(values, range(values.ndim, x.ndim))


class Scaling:
    """What each example is multiplied by, in two steps because `bound / norm` may underflow."""

    def __init__(self, ceilings: Array, bound: Array, where: Array) -> None:
        self.is_added = where & jnp.isfinite(ceilings)
        is_clipped = self.is_added & (ceilings > bound)
        ceilings = jnp.where(is_clipped, ceilings, 1)
        self.first = 1 / scale_of(ceilings, ceilings.dtype)
        second = jnp.where(is_clipped, bound, 1) / (ceilings * self.first)
        self.second = jnp.where(bound >= 0, second, jnp.nan)  # a traced bound cannot be refused

    def apply(self, x: Array) -> Array:
        kept = jnp.where(along(self.is_added, x), x, 0)
        return kept * along(self.first, x) * along(self.second, x)
