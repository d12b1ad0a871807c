"""The private models that Opacus takes, in PyTorch and with its ghost clipping.

It refuses tied weights, and has ghost clipping only for layers that are modules of its own list.
"""

import itertools
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.gpt2 import HEAD_WIDTH, with_adapters

warnings.filterwarnings("ignore", "Full backward hook is firing")  # as Opacus means it to


class _Twin(nn.Module):
    """Has a module for each layer of the JAX parameters. `forward` gives each example's loss."""

    def __init__(self, name: str, params: Any) -> None:
        super().__init__()
        self.losses = getattr(self, f"_{name}")
        nodes, structure = jax.tree.flatten_with_path(params, _is_layer)
        self.layers = nn.ModuleList(_module(path, node) for path, node in nodes)
        self.tree = [jax.tree.unflatten(structure, self.layers)]  # in a list, or it is registered

    def forward(self, *batch: Tensor) -> Tensor:
        return self.losses(self.tree[0], *batch)

    def gradients(self) -> list[Any]:
        """In the order and the layout of the JAX parameters."""
        pairs = (
            (layer, x.grad) for layer in self.layers for x in layer.parameters() if x.requires_grad
        )
        return [x.t() if isinstance(layer, nn.Linear) else x for layer, x in pairs]

    def _mlp(self, layers: Any, x: Tensor, labels: Tensor) -> Tensor:
        logits = _perceptron(layers, x, functional.relu)
        return functional.cross_entropy(logits, labels, reduction="none")

    def _embeddings(self, params: Any, ids: Tensor, labels: Tensor) -> Tensor:
        return self._mlp(params[1], params[0](ids).mean(1), labels)

    def _feed_forward(self, layers: Any, x: Tensor, y: Tensor) -> Tensor:
        return (x + _perceptron(layers, x, _gelu) - y).square().sum(2).mean(1)

    def _ranking(self, layers: Any, pairs: Tensor) -> Tensor:
        outputs = _perceptron(layers, pairs.flatten(1, 2), _gelu)
        rewards = outputs.unflatten(1, (2, -1)).mean(2).sum(-1)
        return -functional.logsigmoid(rewards[:, 0] - rewards[:, 1])

    def _lora(self, params: Any, tokens: Tensor) -> Tensor:
        return self._gpt2(with_adapters(params[1], params[0]), tokens)

    def _gpt2(self, params: Any, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1] - 1).repeat(len(tokens), 1)
        x = params["words"](tokens[:, :-1].contiguous()) + params["places"](places)
        for block in params["blocks"]:
            hidden = block["norm_1"](x)
            qkv = block["qkv"](hidden)
            qkv = qkv + block["lora_b"](block["lora_a"](hidden)) if "lora_a" in block else qkv
            heads = qkv.unflatten(2, (3, -1, HEAD_WIDTH))
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + block["out"](attended.transpose(1, 2).flatten(2))
            x = x + block["down"](_gelu(block["up"](block["norm_2"](x))))
        logits = params["head"](params["norm"](x)).flatten(0, 1)
        losses = functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return losses.unflatten(0, (len(tokens), -1)).mean(1)


def _is_layer(node: Any) -> bool:
    return isinstance(node, tuple) and all(isinstance(x, np.ndarray) for x in node)


def _module(path: Any, node: Any) -> nn.Module:
    weight, *bias = map(torch.from_numpy, jax.tree.leaves(node))
    module: nn.Module
    if weight.ndim == 1:
        module = nn.LayerNorm(len(weight))
    elif bias or re.search("head|lora", jax.tree_util.keystr(path)):
        module, weight = nn.Linear(*weight.shape, bias=bool(bias)), weight.t().contiguous()
    else:
        module = nn.Embedding(*weight.shape)
    for parameter, value in zip(module.parameters(), [weight, *bias], strict=True):
        parameter.data = value
    return module


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _perceptron(layers: Any, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    for layer in itertools.islice(layers, len(layers) - 1):
        x = activation(layer(x))
    return layers[-1](x)


def clipped_sum(name: str, bound: float, params: Any, *batch: Any) -> Callable[[], list[Any]]:
    """The two backward passes of Opacus' own training step, without its noise or its update."""
    if name == "lora":
        params, batch = [params, batch[0]], batch[1:]
    twin = _Twin(name, jax.tree.map(np.array, params))
    for frozen in jax.tree.leaves(twin.tree[0][1]) if name == "lora" else ():
        frozen.requires_grad_(False)
    model = GradSampleModuleFastGradientClipping(twin, loss_reduction="sum", max_grad_norm=bound)
    tensors = [
        torch.from_numpy(np.array(x, np.int64 if x.dtype.kind == "i" else None)) for x in batch
    ]

    def run() -> list[Any]:
        losses = model(*tensors)
        losses.sum().backward(retain_graph=True)
        twin.zero_grad()
        model.disable_hooks()
        (model.get_clipping_coef() * losses).sum().backward()
        model.enable_hooks()
        gradients = twin.gradients()
        twin.zero_grad()
        return gradients

    return run
