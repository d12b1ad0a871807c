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
from benchmarks import plain_jax

Step = Callable[..., Any]
Layer = tuple[Any, Any]  # weights and biases
_HEADS = 8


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


def _additive_attention(ops: Any, layer: Any, x: Array, sources: Array, targets: Array) -> Array:
    """A layer of Velickovic et al. (2018)."""
    h = (x @ layer["values"]).reshape(len(x), _HEADS, -1)
    sending, receiving = ((h * layer[end]).sum(-1) for end in ("source", "target"))
    scores = jax.nn.leaky_relu(ops.gather(sending, sources) + ops.gather(receiving, targets))
    return _attend(ops, h, scores, sources, targets)


def _dot_attention(ops: Any, layer: Any, x: Array, sources: Array, targets: Array) -> Array:
    """A layer of a graph transformer."""
    q, k, v = (
        (x @ layer[key]).reshape(len(x), _HEADS, -1) for key in ("queries", "keys", "values")
    )
    scores = ops.gather_dot(k, q, sources, targets) / np.sqrt(q.shape[-1])
    return _attend(ops, v, scores, sources, targets)


def _attend(ops: Any, values: Array, scores: Array, sources: Array, targets: Array) -> Array:
    nodes = len(values)
    weights = ops.segment_softmax(scores, targets, nodes)
    heard = ops.gather_segment_reduce(
        values, sources, targets, nodes, reduction="sum", weights=weights
    )
    return jax.nn.elu(heard.reshape(nodes, -1))


def _graph_model(title: str, attention: Step, shapes: dict[str, tuple[int, int]]) -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        layers = [{key: rng.standard_normal(s) / 8 for key, s in shapes.items()} for _ in range(2)]
        nodes = rng.standard_normal((20_000, 64)), rng.integers(10, size=20_000)
        return [(layers, _layers(rng, 64, 10)), *nodes, *rng.integers(20_000, size=(2, 200_000))]

    def loss(ops: Any, params: Any, x: Array, labels: Array, *edges: Array) -> Array:
        for layer in params[0]:
            x = attention(ops, layer, x, *edges)
        return jax.vmap(_cross_entropy)(_perceptron(params[1], x), labels).mean()

    ours, plain = (jax.grad(partial(loss, ops)) for ops in (jaxops, plain_jax))
    return Model(f"{title}, two layers of 8 heads of 8, 20k nodes, 200k edges", make, ours, [plain])


def _mamba_block(scan: Step, weights: Any, x: Array) -> Array:
    """The block of Gu and Dao (2023)."""
    normed = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
    u, gate = jnp.split(normed @ weights["in"], 2, -1)
    padded = jnp.pad(u, [(0, 0), (3, 0), (0, 0)])
    u = jax.nn.silu(sum(padded[:, k : k + x.shape[1]] * weights["filter"][k] for k in range(4)))
    low_rank, b, c = jnp.split(u @ weights["select"], [8, 24], -1)
    delta = jax.nn.softplus(low_rank @ weights["delta"] - 4)
    y = scan(u, delta, -jnp.exp(weights["log_rates"]), b, c) + u * weights["skip"]
    return x + (y * jax.nn.silu(gate)) @ weights["out"]


def _mamba_model() -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        shapes = {"in": (128, 512), "filter": (4, 256), "select": (256, 40), "delta": (8, 256)}
        shapes["out"] = 256, 128
        weights = {key: rng.standard_normal(s) / np.sqrt(s[0]) for key, s in shapes.items()}
        weights |= {"skip": np.ones(256), "log_rates": np.tile(np.log(range(1, 17)), (256, 1))}
        return [weights, *rng.standard_normal((2, 4, 512, 128))]

    def step(scan: Step) -> Step:
        return jax.grad(lambda weights, x, y: jnp.square(_mamba_block(scan, weights, x) - y).mean())

    title = "Mamba block, batch 4, 512 steps, 256 channels, 16 states"
    baselines = list(map(step, plain_jax.BASELINES["selective_scan"]))
    return Model(title, make, step(jaxops.selective_scan), baselines)


def models() -> Iterator[Model]:
    dense, each_head = (64, 64), (_HEADS, 8)
    shapes = {"values": dense, "source": each_head, "target": each_head}
    yield _graph_model("Graph attention", _additive_attention, shapes)
    shapes = dict.fromkeys(["queries", "keys", "values"], dense)
    yield _graph_model("Graph transformer", _dot_attention, shapes)
    yield _mamba_model()
    yield from _private_models()
