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
    low_rank, b, c = jnp.split(u @ weights["select"], len(weights["delta"]) + np.array([0, 16]), -1)
    delta = jax.nn.softplus(low_rank @ weights["delta"] - 4)
    y = scan(u, delta, -jnp.exp(weights["log_rates"]), b, c) + u * weights["skip"]
    return x + (y * jax.nn.silu(gate)) @ weights["out"]


def _mamba_model(batch: int, length: int, width: int) -> Model:
    channels, rank = 2 * width, width // 16

    def make(rng: np.random.Generator) -> list[Any]:
        shapes = {"in": (width, 2 * channels), "filter": (4, channels), "out": (channels, width)}
        shapes |= {"select": (channels, rank + 32), "delta": (rank, channels)}
        weights = {key: rng.standard_normal(s) / np.sqrt(s[0]) for key, s in shapes.items()}
        weights["skip"] = np.ones(channels)
        weights["log_rates"] = np.tile(np.log(range(1, 17)), (channels, 1))
        return [weights, *rng.standard_normal((2, batch, length, width))]

    def step(scan: Step) -> Step:
        return jax.grad(lambda weights, x, y: jnp.square(_mamba_block(scan, weights, x) - y).mean())

    sizes = f"batch {batch}, {length} steps, {channels} channels, 16 states"
    baselines = list(map(step, plain_jax.BASELINES["selective_scan"]))
    return Model("Mamba block", sizes, make, step(jaxops.selective_scan), baselines)


def _gated_rnn(batch: int, length: int, width: int) -> Model:
    """The minGRU of Feng et al. (2024), whose gates depend on the input alone."""

    def make(rng: np.random.Generator) -> list[Any]:
        layers = [dense_layers(rng, width, 2 * width) for _ in range(2)]
        return [layers, *rng.standard_normal((2, batch, length, width))]

    def loss(recurrence: Step, layers: Any, x: Array, y: Array) -> Array:
        for layer in layers:
            logits, candidates = jnp.split(perceptron(layer, x), 2, -1)
            update = jax.nn.sigmoid(logits)
            x += recurrence(1 - update, update * candidates, axis=1)
        return jnp.square(x - y).mean()

    recurrences: list[Step] = [jaxops.linear_recurrence, *plain_jax.BASELINES["linear_recurrence"]]
    ours, *plain = (jax.grad(partial(loss, recurrence)) for recurrence in recurrences)
    sizes = f"two layers of {width}, batch {batch}, {length} steps"
    return Model("Gated RNN", sizes, make, ours, plain)


def _dense_loss(x: Array, w: Array, labels: Array, b: Array | None = None) -> Array:
    import optax

    logits = x @ w if b is None else x @ w + b
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _transformer() -> Model:
    """Nearly all of its time goes to matmuls, so jaxops has little to gain."""

    def make(rng: np.random.Generator) -> list[Any]:
        widths = [(128, 384), (128, 128), (128, 512), (512, 128)]
        blocks = [[dense_layers(rng, *pair)[0] for pair in widths] for _ in range(2)]
        params = rng.standard_normal((1024, 128)), blocks, dense_layers(rng, 128, 1024)[0]
        return [params, rng.zipf(1.2, (8, 129)) % 1024]

    def loss(dense: Step, output_layer: Step, params: Any, tokens: Array) -> Array:
        table, blocks, head = params
        x = table[tokens[:, :-1]]
        for project, mix, widen, narrow in blocks:
            heads = dense(jax.nn.standardize(x), *project).reshape(*x.shape[:2], 12, 32)
            attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
            x += dense(attended.reshape(x.shape), *mix)
            x += dense(jax.nn.gelu(dense(jax.nn.standardize(x), *widen)), *narrow)
        return output_layer(jax.nn.standardize(x), head[0], tokens[:, 1:], b=head[1])

    def step(dense: Step, output_layer: Step, clip: Step) -> Step:
        return lambda *arrays: clip(jax.grad(partial(loss, dense, output_layer))(*arrays), 1.0)

    ours = step(jaxops.xw_plus_b, jaxops.linear_cross_entropy, jaxops.clip_by_global_norm)
    dense, clip = (plain_jax.BASELINES[name][0] for name in ("xw_plus_b", "clip_by_global_norm"))
    plain = step(dense, _dense_loss, clip)
    sizes = "two layers of 128, 8 sequences of 128, 1024 words"
    return Model("Transformer", sizes, make, ours, [plain])


def _narrow_output_layer(tokens: int, width: int, words: int) -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        (w, b), x = dense_layers(rng, width, words)[0], rng.standard_normal((tokens, width))
        return [(x, w, b), rng.zipf(1.2, tokens) % words]

    def by_log_softmax(x: Array, w: Array, labels: Array, b: Array) -> Array:
        return jax.vmap(cross_entropy)(x @ w + b, labels).mean()

    def step(loss: Step) -> Step:
        return jax.value_and_grad(lambda xs, labels: loss(xs[0], xs[1], labels, b=xs[2]))

    sizes = f"{tokens} tokens of width {width}, {words:,} words"
    plain = [step(_dense_loss), step(by_log_softmax)]
    return Model("Narrow output layer", sizes, make, step(jaxops.linear_cross_entropy), plain)


def tied_output_layer(
    tokens: int, width: int, words: int, padding: float = 0, dtype: str = "float32"
) -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        table = rng.standard_normal((words, width), np.float32) / np.float32(np.sqrt(width))
        x = rng.standard_normal((tokens, width), np.float32)
        labels = np.where(rng.random(tokens) < padding, -100, rng.zipf(1.2, tokens) % words)
        return [
            (x.astype(jnp.dtype(dtype)), table.astype(jnp.dtype(dtype))),
            labels.astype(np.int32),
        ]

    def dense(x: Array, w: Array, labels: Array) -> Array:
        logits = jnp.matmul(x, w, preferred_element_type=np.float32)
        losses = (
            jax.nn.logsumexp(logits, 1)
            - jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
        )
        return losses.mean(where=labels >= 0)

    def by_log_softmax(x: Array, w: Array, labels: Array) -> Array:
        logits = jnp.matmul(x, w, preferred_element_type=np.float32)
        return jax.vmap(cross_entropy)(logits, jnp.maximum(labels, 0)).mean(where=labels >= 0)

    def step(loss: Step) -> Step:
        return jax.value_and_grad(lambda xs, labels: loss(xs[0], xs[1].T, labels))

    sizes = f"{tokens} tokens of width {width}, {words:,} words, {dtype}"
    name = "Tied output layer" + f", {padding:.0%} padding" * bool(padding)
    plain = [step(by_log_softmax), step(dense)]
    return Model(name, sizes, make, step(jaxops.linear_cross_entropy), plain)


def models() -> list[Model]:
    return [
        _mamba_model(4, 512, 128),
        _gated_rnn(16, 1024, 128),
        _transformer(),
        *(tied_output_layer(2048, 768, 50_257, padding) for padding in (0, 0.5, 0.8)),
        _narrow_output_layer(1024, 64, 16_384),
    ]


def large_models() -> list[Model]:
    return [
        _mamba_model(8, 2048, 768),
        _gated_rnn(16, 2048, 1024),
        tied_output_layer(16_384, 768, 50_304, dtype="bfloat16"),
    ]
