"""Training with per-example clipping, against `vmap(grad)`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks.models.parts import Model, Step, cross_entropy, dense_layers, perceptron


def _private(
    name: str, sizes: str, loss: Step, make: Callable[[np.random.Generator], list[Any]]
) -> Model:
    def each(function: Step, params: Any, *batch: Array) -> Any:
        return jax.vmap(partial(function, params))(*batch)

    def by_vmap(scaled_sum: Step, params: Any, *batch: Array) -> Any:
        grads = each(jax.grad(loss), params, *batch)
        squares = sum(jnp.sum(g * g, range(1, g.ndim)) for g in jax.tree.leaves(grads))
        return jax.tree.map(partial(scaled_sum, 1 / jnp.maximum(jnp.sqrt(squares), 1)), grads)

    def broadcast_sum(scales: Array, grads: Array) -> Array:
        return (jnp.expand_dims(scales, range(1, grads.ndim)) * grads).sum(0)

    return Model(
        f"Private {name}",
        sizes,
        make,
        lambda *arrays: jaxops.clipped_grad(loss, 1.0)(*arrays).grads,
        [partial(by_vmap, partial(jnp.tensordot, axes=1)), partial(by_vmap, broadcast_sum)],
        jax.grad(lambda *arrays: each(loss, *arrays).sum()),
    )


def _ranking_loss(layers: Any, pair: Array) -> Array:
    """The gradients of the two sequences nearly cancel."""
    rewards = perceptron(layers, pair, jax.nn.gelu).mean(1).sum(-1)
    return -jax.nn.log_sigmoid(rewards[0] - rewards[1])


def models() -> Iterator[Model]:
    yield _private(
        "MLP",
        "512-512-512-10, batch 128",
        lambda layers, x, label: cross_entropy(perceptron(layers, x), label),
        lambda rng: [
            dense_layers(rng, 512, 512, 512, 10),
            rng.standard_normal((128, 512)),
            rng.integers(10, size=128),
        ],
    )
    yield _private(
        "embeddings",
        "the mean of 40 from 20,000 x 64, batch 48",
        lambda p, ids, label: cross_entropy(perceptron(p[1], p[0][ids].mean(0)), label),
        lambda rng: [
            (rng.standard_normal((20_000, 64)), dense_layers(rng, 64, 10)),
            rng.zipf(1.2, (48, 40)) % 20_000,  # as words are
            rng.integers(10, size=48),
        ],
    )
    yield _private(
        "feed-forward block",
        "512-2048-512, 16 sequences of 64",
        lambda layers, x, y: jnp.square(x + perceptron(layers, x, jax.nn.gelu) - y).sum(1).mean(),
        lambda rng: [dense_layers(rng, 512, 2048, 512), *rng.standard_normal((2, 16, 64, 512))],
    )
    yield _private(
        "ranking",
        "the same block, on 16 pairs of 32 tokens that are 1% apart",
        _ranking_loss,
        lambda rng: [
            dense_layers(rng, 512, 2048, 512),
            rng.standard_normal((16, 1, 32, 512)) + rng.standard_normal((16, 2, 32, 512)) / 100,
        ],
    )
