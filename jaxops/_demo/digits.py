"""The UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0), as sets of points."""

from importlib import resources
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

N_HELD_OUT = 397
_FULL_INK = 16


class Digits(NamedTuple):
    ink: Array  # (images, 8, 8), from 0 to 1
    labels: Array
    # Each inked pixel is a point. These say where it is.
    image: Array
    row: Array
    column: Array


def _as_points(images: np.ndarray, labels: np.ndarray) -> Digits:
    arrays = images / _FULL_INK, labels.astype(np.int32), *np.nonzero(images)
    return Digits(*map(jnp.asarray, arrays))


def load() -> tuple[Digits, Digits]:
    """The training images and the held-out ones. The split is random, and always the same."""
    with resources.files("jaxops._demo").joinpath("digits.npz").open("rb") as file:
        stored = dict(np.load(file))
    order = np.random.default_rng(0).permutation(len(stored["labels"]))
    training, held_out = (
        _as_points(stored["images"][chosen], stored["labels"][chosen])
        for chosen in (order[N_HELD_OUT:], order[:N_HELD_OUT])
    )
    return training, held_out
