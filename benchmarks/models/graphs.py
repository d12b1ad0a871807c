"""Node classification with two layers of message passing."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import plain_jax
from benchmarks.models.parts import Model, Step, cross_entropy, dense_layers, perceptron

_HEADS = 8


def additive_attention(ops: Any, layer: Any, x: Array, sources: Array, targets: Array) -> Array:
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


def convolution(ops: Any, layer: Any, x: Array, sources: Array, targets: Array) -> Array:
    """A layer of Kipf and Welling (2017)."""
    h, nodes = x @ layer["values"], len(x)
    scales = jax.lax.rsqrt(1 + jax.ops.segment_sum(jnp.ones(len(targets)), targets, nodes))
    scales = scales[:, None].astype(h.dtype)
    heard = ops.gather_segment_reduce(h * scales, sources, targets, nodes, reduction="sum")
    return jax.nn.relu((heard + h * scales) * scales)


def _attend(ops: Any, values: Array, scores: Array, sources: Array, targets: Array) -> Array:
    nodes = len(values)
    weights = ops.segment_softmax(scores, targets, nodes)
    heard = ops.gather_segment_reduce(
        values, sources, targets, nodes, reduction="sum", weights=weights
    )
    return jax.nn.elu(heard.reshape(nodes, -1))


def _graph_model(
    nodes: int,
    edges: int,
    name: str,
    width: str,
    convolve: Step,
    shapes: dict[str, tuple[int, int]],
) -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        layers = [{key: rng.standard_normal(s) / 8 for key, s in shapes.items()} for _ in range(2)]
        data = rng.standard_normal((nodes, 64)), rng.integers(10, size=nodes)
        return [(layers, dense_layers(rng, 64, 10)), *data, *rng.integers(nodes, size=(2, edges))]

    def loss(ops: Any, params: Any, x: Array, labels: Array, *edges: Array) -> Array:
        for layer in params[0]:
            x = convolve(ops, layer, x, *edges)
        return jax.vmap(cross_entropy)(perceptron(params[1], x), labels).mean()

    ours, plain = (jax.grad(partial(loss, ops)) for ops in (jaxops, plain_jax))
    sizes = f"two layers of {width}, {nodes:,} nodes, {edges:,} edges"
    return Model(name, sizes, make, ours, [plain])


def models(nodes: int, edges: int) -> Iterator[Model]:
    model = partial(_graph_model, nodes, edges)
    dense, each_head = (64, 64), (_HEADS, 8)
    shapes = {"values": dense, "source": each_head, "target": each_head}
    yield model("Graph attention", "8 heads of 8", additive_attention, shapes)
    shapes = dict.fromkeys(["queries", "keys", "values"], dense)
    yield model("Graph transformer", "8 heads of 8", _dot_attention, shapes)
    yield model("Graph convolution", "64", convolution, {"values": dense})
