"""Models of sequences."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import plain_jax
from benchmarks.models.parts import Model, Step, cross_entropy, dense_layers, perceptron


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

    sizes = "batch 4, 512 steps, 256 channels, 16 states"
    baselines = list(map(step, plain_jax.BASELINES["selective_scan"]))
    return Model("Mamba block", sizes, make, step(jaxops.selective_scan), baselines)


def _gated_rnn() -> Model:
    """The minGRU of Feng et al. (2024), whose gates depend on the input alone."""

    def make(rng: np.random.Generator) -> list[Any]:
        layers = [dense_layers(rng, 128, 256) for _ in range(2)]
        return [layers, *rng.standard_normal((2, 16, 1024, 128))]

    def loss(recurrence: Step, layers: Any, x: Array, y: Array) -> Array:
        for layer in layers:
            logits, candidates = jnp.split(perceptron(layer, x), 2, -1)
            update = jax.nn.sigmoid(logits)
            x += recurrence(1 - update, update * candidates, axis=1)
        return jnp.square(x - y).mean()

    recurrences: list[Step] = [jaxops.linear_recurrence, *plain_jax.BASELINES["linear_recurrence"]]
    ours, *plain = (jax.grad(partial(loss, recurrence)) for recurrence in recurrences)
    return Model("Gated RNN", "two layers of 128, batch 16, 1024 steps", make, ours, plain)


def _mean_cross_entropy(logsumexp: Step, logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (logsumexp(logits, -1) - chosen).mean()


def _transformer() -> Model:
    """Nearly all of its time goes to matmuls, so jaxops has little to gain."""

    def make(rng: np.random.Generator) -> list[Any]:
        widths = [(128, 384), (128, 128), (128, 512), (512, 128)]
        blocks = [[dense_layers(rng, *pair)[0] for pair in widths] for _ in range(2)]
        params = rng.standard_normal((1024, 128)), blocks, dense_layers(rng, 128, 1024)[0]
        return [params, rng.zipf(1.2, (8, 129)) % 1024]

    def loss(dense: Step, logsumexp: Step, params: Any, tokens: Array) -> Array:
        table, blocks, head = params
        x = table[tokens[:, :-1]]
        for project, mix, widen, narrow in blocks:
            heads = dense(jax.nn.standardize(x), *project).reshape(*x.shape[:2], 12, 32)
            attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
            x += dense(attended.reshape(x.shape), *mix)
            x += dense(jax.nn.gelu(dense(jax.nn.standardize(x), *widen)), *narrow)
        return _mean_cross_entropy(logsumexp, dense(jax.nn.standardize(x), *head), tokens[:, 1:])

    def step(dense: Step, logsumexp: Step, clip: Step) -> Step:
        return lambda *arrays: clip(jax.grad(partial(loss, dense, logsumexp))(*arrays), 1.0)

    names = "xw_plus_b", "reduce_logsumexp", "clip_by_global_norm"
    ours = step(*(getattr(jaxops, name) for name in names))
    plain = step(*(plain_jax.BASELINES[name][0] for name in names))
    sizes = "two layers of 128, 8 sequences of 128, 1024 words"
    return Model("Transformer", sizes, make, ours, [plain])


def _output_layer() -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        hidden, words = rng.standard_normal((1024, 64)), rng.zipf(1.2, 1024) % 16_384
        return [(dense_layers(rng, 64, 16_384), hidden), words]

    def loss(logsumexp: Step, params: Any, words: Array) -> Array:
        return _mean_cross_entropy(logsumexp, perceptron(*params), words)

    def by_log_softmax(params: Any, words: Array) -> Array:
        return jax.vmap(cross_entropy)(perceptron(*params), words).mean()

    ours, plain = (jax.grad(partial(loss, f)) for f in (jaxops.reduce_logsumexp, jax.nn.logsumexp))
    sizes = "cross-entropy of 1024 tokens over 16,384 words, width 64"
    return Model("Output layer", sizes, make, ours, [plain, jax.grad(by_log_softmax)])


def models() -> list[Model]:
    return [_mamba_model(), _gated_rnn(), _transformer(), _output_layer()]
