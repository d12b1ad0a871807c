"""Complex data as pairs of real numbers, along a new last axis. Real data passes as it is."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import is_complex


def to_pairs(x: Array) -> Array:
    return jnp.stack([lax.real(x), lax.imag(x)], -1) if is_complex(x) else x


def from_pairs(pairs: Array, like: Array) -> Array:
    return lax.complex(pairs[..., 0], pairs[..., 1]) if is_complex(like) else pairs
