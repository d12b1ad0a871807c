"""Complex data as pairs of real and imaginary parts, along a new last axis. Real data stays.

Most rules never see a complex number: `Op.on_complex` runs the real op on pairs. JAX differentiates
the splitting and the joining, so the gradients follow its convention. Only the recurrence
multiplies complex numbers, and takes them as they are. So does `gather`, which would otherwise copy
its table.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import is_complex


def to_pairs(x: Array) -> Array:
    return jnp.stack([lax.real(x), lax.imag(x)], -1) if is_complex(x) else x


def from_pairs(pairs: Array, like: Array) -> Array:
    return lax.complex(pairs[..., 0], pairs[..., 1]) if is_complex(like) else pairs
