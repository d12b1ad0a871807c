"""GPT-2 (Radford et al., 2019), in each of the ways that people write its layers."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops

HEAD_WIDTH, _RANK = 64, 8


@dataclasses.dataclass(frozen=True)
class GPT2:
    """By default, it has the sizes of distilgpt2."""

    loop: str = "unrolled"  # or "indexed" or "scan", over stacked weights
    has_checkpoints: bool = False
    splits_weights: bool = False  # for queries, keys and values, in place of their product
    is_tied: bool = True
    width: int = 768
    layers: int = 6
    words: int = 50_257
    places: int = 1024
    chunks_loss: bool = False  # with `linear_cross_entropy`

    def parameters(self, rng: np.random.Generator) -> dict[str, Any]:
        def matrix(*shape: int) -> Any:
            return 0.02 * rng.standard_normal(shape, np.float32)

        def dense(inputs: int, outputs: int) -> tuple[Any, Any]:
            return matrix(inputs * self.width, outputs * self.width), np.zeros(outputs * self.width)

        norm = np.ones(self.width), np.zeros(self.width)
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        blocks: Any = [
            {"norm_1": norm, "norm_2": norm} | {name: dense(*x) for name, x in shapes.items()}
            for _ in range(self.layers)
        ]
        if self.loop != "unrolled":
            blocks = jax.tree.map(lambda *xs: np.stack(xs), *blocks)
        tables = {
            "words": matrix(self.words, self.width),
            "places": matrix(self.places, self.width),
        }
        head = {} if self.is_tied else {"head": matrix(self.width, self.words)}
        return {"blocks": blocks, "norm": norm, **tables, **head}

    def adapters(self, rng: np.random.Generator) -> Any:
        """For LoRA (Hu et al., 2021) on the queries, keys and values."""
        shapes = {"lora_a": (self.width, _RANK), "lora_b": (_RANK, 3 * self.width)}
        blocks = [
            {name: 0.02 * rng.standard_normal(x) for name, x in shapes.items()}
            for _ in range(self.layers)
        ]
        return (
            blocks if self.loop == "unrolled" else jax.tree.map(lambda *xs: np.stack(xs), *blocks)
        )

    def lora_loss(self, adapters: Any, frozen: Any, tokens: Array) -> Array:
        return self.loss(with_adapters(frozen, adapters), tokens)

    def _block(self, x: Array, weights: Any) -> Array:
        def dense(name: str, x: Array) -> Array:
            y = x @ weights[name][0] + weights[name][1]
            is_adapted = name == "qkv" and "lora_a" in weights
            return y + x @ weights["lora_a"] @ weights["lora_b"] if is_adapted else y

        hidden = _normalize(x, *weights["norm_1"])
        if self.splits_weights:
            pieces = zip(*(jnp.split(each, 3, -1) for each in weights["qkv"]), strict=True)
            qkv = [hidden @ w + b for w, b in pieces]
        else:
            qkv = jnp.split(dense("qkv", hidden), 3, -1)
        query, key, value = (each.reshape(len(x), -1, HEAD_WIDTH) for each in qkv)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense("out", attended.reshape(x.shape))
        return x + dense("down", jax.nn.gelu(dense("up", _normalize(x, *weights["norm_2"]))))

    def loss(self, params: Any, tokens: Array) -> Array:
        block = jax.checkpoint(self._block) if self.has_checkpoints else self._block
        x, blocks = params["words"][tokens[:-1]], params["blocks"]
        x += params["places"][: len(x)]
        if self.loop == "scan":
            x, _ = lax.scan(lambda x, weights: (block(x, weights), None), x, blocks)
        elif self.loop == "indexed":
            for layer in range(self.layers):
                x = block(x, jax.tree.map(lambda w, layer=layer: w[layer], blocks))
        else:
            for weights in blocks:
                x = block(x, weights)
        head = params["words"].T if self.is_tied else params["head"]
        x = _normalize(x, *params["norm"])
        if self.chunks_loss:
            return jaxops.linear_cross_entropy(x, head, tokens[1:])
        logits = (x @ head).astype(np.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], axis=1).mean()


def with_adapters(frozen: Any, adapters: Any) -> Any:
    blocks = frozen["blocks"]
    return frozen | {
        "blocks": list(map(operator.or_, blocks, adapters))
        if isinstance(blocks, list)
        else blocks | adapters
    }


def _normalize(x: Array, scale: Array, shift: Array) -> Array:
    wide = x.astype(np.float32)
    standard = jax.nn.standardize(wide, variance=wide.var(-1, keepdims=True))
    return standard.astype(x.dtype) * scale + shift
