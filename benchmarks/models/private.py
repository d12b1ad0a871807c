"""Models to train with per-example clipping."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.models import resnet
from benchmarks.models.gpt2 import GPT2
from benchmarks.models.parts import Step, cross_entropy, dense_layers, perceptron


@dataclasses.dataclass(frozen=True)
class PrivateModel:
    title: str
    loss: Step  # of one example
    make: Callable[[np.random.Generator], list[Any]]  # the parameters, and then the batch
    twin: str = ""  # in `benchmarks/ghost_clipping.py`, if Opacus takes the model
    has_frozen_weights: bool = False  # which then come between the parameters and the batch

    def in_axes(self, *arguments: Any) -> tuple[int | None, ...]:
        """For those after the parameters."""
        return (None,) * self.has_frozen_weights + (0,) * (len(arguments) - self.has_frozen_weights)


def _ranking_loss(layers: Any, pair: Array) -> Array:
    """The gradients of the two sequences nearly cancel."""
    rewards = perceptron(layers, pair, jax.nn.gelu).mean(1).sum(-1)
    return -jax.nn.log_sigmoid(rewards[0] - rewards[1])


def _recurrent_loss(w: Array, inputs: Array) -> Array:
    """With a stack of weights, each step goes through all of them."""

    def step(state: Array, x: Array) -> tuple[Array, None]:
        def layer(state: Array, w: Array) -> tuple[Array, None]:
            return jnp.tanh(state @ w + x), None

        return layer(state, w) if w.ndim == 2 else lax.scan(layer, state, w)

    return lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[0].sum()


def _fields_loss(params: Any, ids: Array, label: Array) -> Array:
    tables, layers = params
    return cross_entropy(perceptron(layers, tables[jnp.arange(len(ids)), ids].ravel()), label)


def _gpt2(title: str, model: GPT2) -> PrivateModel:
    def make(rng: np.random.Generator) -> list[Any]:
        return [model.parameters(rng), rng.zipf(1.2, (8, 101)) % model.words]

    return PrivateModel(f"GPT-2, {title}", model.loss, make, "" if model.is_tied else "gpt2")


def language_model(model: GPT2, examples: int, tokens: int, is_lora: bool) -> PrivateModel:
    model = dataclasses.replace(model, places=tokens, chunks_loss=True)

    def make(rng: np.random.Generator) -> list[Any]:
        ids = rng.zipf(1.2, (examples, tokens + 1)) % model.words
        return [*[model.adapters(rng)] * is_lora, model.parameters(rng), ids]

    layers = "`scan` and `checkpoint`" if model.loop == "scan" else model.loop
    title = f"{'LoRA' if is_lora else 'Every weight'}, {examples} x {tokens} tokens, {layers}"
    twin = "" if model.is_tied else "lora" if is_lora else "gpt2"
    return PrivateModel(title, model.lora_loss if is_lora else model.loss, make, twin, is_lora)


def private_models() -> Iterator[PrivateModel]:
    yield _gpt2("unrolled", GPT2())
    yield _gpt2("unrolled, with an output layer of its own", GPT2(is_tied=False))
    yield _gpt2("indexed and split weights", GPT2("indexed", splits_weights=True))
    yield _gpt2("`checkpoint`", GPT2(has_checkpoints=True))
    yield _gpt2("`scan`", GPT2("scan"))
    yield _gpt2("`scan` and `checkpoint`", GPT2("scan", has_checkpoints=True))
    small = functools.partial(GPT2, width=256, layers=4, words=8192)
    for is_lora in (True, False):
        yield language_model(small(is_tied=False), 8, 512, is_lora)
        for tokens in (512, 2048):
            yield language_model(small("scan", has_checkpoints=True), 8, tokens, is_lora)
    yield PrivateModel(
        "ResNet-18, 32 images of 32 x 32",
        resnet.loss,
        lambda rng: [
            resnet.parameters(rng),
            rng.random((32, 32, 32, 3)),
            rng.integers(10, size=32),
        ],
    )
    yield PrivateModel(
        "RNN of 512, 64 x 16 steps",
        _recurrent_loss,
        lambda rng: [rng.standard_normal((512, 512)) / 23, rng.standard_normal((64, 16, 512))],
    )
    yield PrivateModel(
        "Nested scans: 3 layers of 256, 64 x 16 steps",
        _recurrent_loss,
        lambda rng: [rng.standard_normal((3, 256, 256)) / 16, rng.standard_normal((64, 16, 256))],
    )
    yield PrivateModel(
        "Three concatenated weights of 512 x 512, 32 x 16 tokens",
        lambda ws, x: jnp.square(jnp.tanh(x @ jnp.concatenate(ws, 1))).sum(),
        lambda rng: [list(rng.standard_normal((3, 512, 512)) / 23), rng.random((32, 16, 512))],
    )
    yield PrivateModel(
        "`tables[field, ids]`: 8 of 10,000 x 32, batch 128",
        _fields_loss,
        lambda rng: [
            (rng.standard_normal((8, 10_000, 32)), dense_layers(rng, 256, 64, 2)),
            rng.integers(10_000, size=(128, 8)),
            rng.integers(2, size=128),
        ],
    )
    yield PrivateModel(
        "MLP: 512-512-512-10, batch 128",
        lambda layers, x, label: cross_entropy(perceptron(layers, x), label),
        lambda rng: [
            dense_layers(rng, 512, 512, 512, 10),
            rng.standard_normal((128, 512)),
            rng.integers(10, size=128),
        ],
        "mlp",
    )
    yield PrivateModel(
        "The mean of 40 embeddings from 20,000 x 64, batch 48",
        lambda p, ids, label: cross_entropy(perceptron(p[1], p[0][ids].mean(0)), label),
        lambda rng: [
            (rng.standard_normal((20_000, 64)), dense_layers(rng, 64, 10)),
            rng.zipf(1.2, (48, 40)) % 20_000,  # as words are
            rng.integers(10, size=48),
        ],
        "embeddings",
    )
    yield PrivateModel(
        "Feed-forward block: 512-2048-512, 16 x 64 tokens",
        lambda layers, x, y: jnp.square(x + perceptron(layers, x, jax.nn.gelu) - y).sum(1).mean(),
        lambda rng: [dense_layers(rng, 512, 2048, 512), *rng.standard_normal((2, 16, 64, 512))],
        "feed_forward",
    )
    yield PrivateModel(
        "Ranking: the same block, on 16 pairs of 32 tokens that are 1% apart",
        _ranking_loss,
        lambda rng: [
            dense_layers(rng, 512, 2048, 512),
            rng.standard_normal((16, 1, 32, 512)) + rng.standard_normal((16, 2, 32, 512)) / 100,
        ],
        "ranking",
    )
