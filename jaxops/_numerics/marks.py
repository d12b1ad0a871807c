"""Packs what is known of each step into words, so that a CUDA thread needs only one load."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.cuda_library import WORD_STEPS


def as_words(marks: Array, axis: int) -> Array:
    """An int32 for every `WORD_STEPS` steps, in which the bits of step k are shifted up by k."""
    before, (length, *after) = marks.shape[:axis], marks.shape[axis:]
    widths = [(0, -length % WORD_STEPS * (each == axis)) for each in range(marks.ndim)]
    shape = *before, -(-length // WORD_STEPS), WORD_STEPS, *after
    steps = jnp.pad(marks.astype(np.int32), widths).reshape(shape)
    return lax.reduce_or(steps << lax.broadcasted_iota(np.int32, shape, axis + 1), [axis + 1])
