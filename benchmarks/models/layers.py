"""Layers that gather and scatter rows, at the sizes of a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from benchmarks import plain_jax
from benchmarks.models import graphs
from benchmarks.models.parts import Model, Step

_TOKENS, _CHOICES, _WIDTH = 16_384, 2, 1024
_NODES, _EDGES, _FEATURES = 50_000, 900_000, 128


def _dispatch_and_combine(ops: Any, params: Any, tokens: Array) -> Array:
    """The barrier stands for the experts, whose matmuls would hide the rest."""
    x, gates = params
    outputs = lax.optimization_barrier(ops.gather(x, tokens))
    return ops.segment_sum(outputs * gates[:, None], tokens, len(x))


def _message_passing(ops: Any, params: Any, sources: Array, targets: Array) -> Array:
    """A layer of Gilmer et al. (2017): each message is a function of both its ends."""
    h, of_edges, of_nodes = params
    ends = jnp.concatenate([ops.gather(h, sources), ops.gather(h, targets)], 1)
    heard = ops.segment_sum(jax.nn.relu(ends @ of_edges), targets, len(h))
    return h + jax.nn.relu(heard @ of_nodes)


def _weighted_neighbours(ops: Any, params: Any, sources: Array, targets: Array) -> Array:
    """It has no array of edges by features, so the sums are most of its work."""
    h, w, weights = params
    sums = ops.gather_segment_reduce(
        h @ w, sources, targets, len(h), reduction="sum", weights=weights
    )
    return jax.nn.relu(sums)


def _convolutions(ops: Any, params: Any, *edges: Array) -> Array:
    h, *layers = params
    for w in layers:
        h = graphs.convolution(ops, {"values": w}, h, *edges)
    return h


def _attention(ops: Any, params: Any, *edges: Array) -> Array:
    layer = dict(zip(["values", "source", "target"], params[1:], strict=True))
    return graphs.additive_attention(ops, layer, params[0], *edges)


def _layer(
    name: str,
    sizes: str,
    layer: Step,
    shapes: list[tuple[int, ...]],
    make_ids: Callable[[np.random.Generator], Any],
    dtype: str = "bfloat16",
) -> Model:
    def make(rng: np.random.Generator) -> list[Any]:
        params = [(rng.standard_normal(s, np.float32) / 8).astype(jnp.dtype(dtype)) for s in shapes]
        return [params, *make_ids(rng).astype(np.int32)]

    def loss(ops: Any, *arrays: Any) -> Array:
        return jnp.square(layer(ops, *arrays).astype(np.float32)).sum()

    ours, plain = (jax.grad(partial(loss, ops)) for ops in (jaxops, plain_jax))
    return Model(name, f"{sizes}, {dtype}", make, ours, [plain])


def models() -> list[Model]:
    def edges(rng: np.random.Generator) -> Any:
        return rng.integers(_NODES, size=(2, _EDGES))

    nodes, square = (_NODES, _FEATURES), (_FEATURES, _FEATURES)
    graph = f"50k nodes of width {_FEATURES}, 900k edges"
    return [
        _layer(
            "Dispatch and combine",
            f"{_TOKENS:,} tokens of width {_WIDTH}, to {_CHOICES} experts each",
            _dispatch_and_combine,
            [(_TOKENS, _WIDTH), (_TOKENS * _CHOICES,)],
            lambda rng: rng.permutation(_TOKENS * _CHOICES)[None] // _CHOICES,
        ),
        _layer(
            "Message passing",
            graph,
            _message_passing,
            [nodes, (2 * _FEATURES, _FEATURES), square],
            edges,
        ),
        _layer(
            "Weighted neighbours", graph, _weighted_neighbours, [nodes, square, (_EDGES,)], edges
        ),
        *(
            _layer("Three convolutions", graph, _convolutions, [nodes, *[square] * 3], edges, dtype)
            for dtype in ("float32", "bfloat16")
        ),
        _layer(
            "Attention layer",
            graph,
            _attention,
            [nodes, square, (8, 16), (8, 16)],
            edges,
            "float32",
        ),
    ]
