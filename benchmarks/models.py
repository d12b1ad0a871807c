"""Whole models. A step gives the gradients of the parameters, with jaxops and in plain JAX."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops

Step = Callable[..., Any]
Layer = tuple[Any, Any]  # weights and biases


@dataclasses.dataclass(frozen=True)
class Model:
    title: str
    make: Callable[[np.random.Generator], list[Any]]  # the parameters, and then the data
    ours: Step
    plain: Sequence[Step]  # the fastest counts
    unclipped: Step | None = None  # for private training, the ordinary gradient


def _layers(rng: np.random.Generator, *widths: int) -> list[Layer]:
    pairs = itertools.pairwise(widths)
    return [(rng.standard_normal((m, n)) / np.sqrt(m), np.zeros(n)) for m, n in pairs]


def _perceptron(layers: Sequence[Layer], x: Array, activation: Step = jax.nn.relu) -> Array:
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def _cross_entropy(logits: Array, label: Array) -> Array:
    return -jax.nn.log_softmax(logits)[label]


def _private(title: str, loss: Step, make: Callable[[np.random.Generator], list[Any]]) -> Model:
    def each(function: Step, params: Any, *batch: Array) -> Any:
        return jax.vmap(partial(function, params))(*batch)

    def by_vmap(scaled_sum: Step, params: Any, *batch: Array) -> Any:
        grads = each(jax.grad(loss), params, *batch)
        squares = sum(jnp.sum(g * g, range(1, g.ndim)) for g in jax.tree.leaves(grads))
        return jax.tree.map(partial(scaled_sum, 1 / jnp.maximum(jnp.sqrt(squares), 1)), grads)

    def broadcast_sum(scales: Array, grads: Array) -> Array:
        return (jnp.expand_dims(scales, range(1, grads.ndim)) * grads).sum(0)

    return Model(
        f"Private {title}",
        make,
        lambda *arrays: jaxops.clipped_grad(loss, 1.0)(*arrays).grads,
        [partial(by_vmap, partial(jnp.tensordot, axes=1)), partial(by_vmap, broadcast_sum)],
        jax.grad(lambda *arrays: each(loss, *arrays).sum()),
    )


def _private_models() -> Iterator[Model]:
    yield _private(
        "MLP, 512-512-512-10, batch 128",
        lambda layers, x, label: _cross_entropy(_perceptron(layers, x), label),
        lambda rng: [
            _layers(rng, 512, 512, 512, 10),
            rng.standard_normal((128, 512)),
            rng.integers(10, size=128),
        ],
    )
    yield _private(
        "mean of 40 embeddings from 20,000 x 64, batch 48",
        lambda p, ids, label: _cross_entropy(_perceptron(p[1], p[0][ids].mean(0)), label),
        lambda rng: [
            (rng.standard_normal((20_000, 64)), _layers(rng, 64, 10)),
            rng.zipf(1.2, (48, 40)) % 20_000,  # as words are
            rng.integers(10, size=48),
        ],
    )
    yield _private(
        "512-2048-512 block, 16 sequences of 64",
        lambda layers, x, y: jnp.square(x + _perceptron(layers, x, jax.nn.gelu) - y).sum(1).mean(),
        lambda rng: [_layers(rng, 512, 2048, 512), *rng.standard_normal((2, 16, 64, 512))],
    )


def models() -> Iterator[Model]:
    yield from _private_models()
