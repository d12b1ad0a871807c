"""Volume rendering of rays that have different numbers of samples, packed end to end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import plain_jax
from benchmarks.models.parts import Model, Step, dense_layers, perceptron

_RAYS, _SAMPLES = 8192, 500_000


def _by_packed_product(depths: Array, ids: Array) -> Array:
    before = jnp.where(ids == jnp.roll(ids, 1), jnp.exp(-jnp.roll(depths, 1)), 1)
    return plain_jax.packed_scan(jnp.multiply, before, ids)


def _by_one_long_sum(depths: Array, ids: Array) -> Array:
    """Quick, though the later rays lose digits."""
    before = jnp.cumsum(depths) - depths
    return jnp.exp(before[jnp.searchsorted(ids, jnp.arange(_RAYS))][ids] - before)


def _by_jaxops(depths: Array, ids: Array) -> Array:
    return jaxops.segment_cumprod(jnp.exp(-depths), ids, exclusive=True)


def _loss(
    transmittance: Step, segment_sum: Step, field: Any, points: Array, ids: Array, pixels: Array
) -> Array:
    samples = perceptron(field, points)
    depths, colours = jax.nn.softplus(samples[:, 0]) / 32, jax.nn.sigmoid(samples[:, 1:])
    weights = transmittance(depths, ids) * -jnp.expm1(-depths)
    return jnp.square(segment_sum(weights[:, None] * colours, ids, _RAYS) - pixels).mean()


def models() -> list[Model]:
    def make(rng: np.random.Generator) -> list[Any]:
        points, ids = rng.uniform(-1, 1, (_SAMPLES, 3)), rng.integers(_RAYS, size=_SAMPLES)
        return [dense_layers(rng, 3, 16, 4), points, np.sort(ids), rng.random((_RAYS, 3))]

    ours = jax.grad(partial(_loss, _by_jaxops, jaxops.segment_sum))
    sorted_sum = partial(jax.ops.segment_sum, indices_are_sorted=True)
    plain = [
        jax.grad(partial(_loss, f, sorted_sum)) for f in (_by_packed_product, _by_one_long_sum)
    ]
    return [Model("Packed rays", "8192 rays, 500k samples, a field of 3-16-4", make, ours, plain)]
