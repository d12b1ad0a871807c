"""Properties of molecules, in padded batches. Their atoms and bonds are random."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import plain_jax
from benchmarks.models.parts import Model, Step, dense_layers, perceptron

_MOLECULES, _WIDTH, _LAYERS, _HEADS, _BASES = 256, 64, 3, 8, 16
_ATOMS = 20 * _MOLECULES  # with room for padding, as there is for the edges


def _schnet(ops: Any, layer: Any, x: Array, lengths: Array, *ends: Array) -> Array:
    """A layer of Schutt et al. (2017): each edge has a filter, with a weight for each feature."""
    bases = jnp.exp(-jnp.square(lengths[:, None] - jnp.linspace(0, 5, _BASES)))
    filters = perceptron(layer["filter"], bases, jnp.tanh)
    sent = perceptron(layer["source"], x)
    heard = ops.gather_segment_reduce(sent, *ends, len(x), reduction="sum", weights=filters)
    return x + perceptron(layer["update"], heard, jnp.tanh)


def _gatv2(ops: Any, layer: Any, x: Array, lengths: Array, sources: Array, targets: Array) -> Array:
    """A layer of Brody et al. (2022): each score is a function of both ends' features."""
    sent, own = (
        perceptron(layer[end], x).reshape(len(x), _HEADS, -1) for end in ("source", "target")
    )
    pairs = jax.nn.leaky_relu(ops.gather(sent, sources) + ops.gather(own, targets))
    weights = ops.segment_softmax((pairs * layer["score"]).sum(-1), targets, len(x))
    heard = ops.gather_segment_reduce(
        sent, sources, targets, len(x), reduction="sum", weights=weights
    )
    return x + jax.nn.elu(heard.reshape(x.shape))


def _model(name: str, layer_of: Step, neighbours: int) -> Model:
    edges = _ATOMS * neighbours

    def make(rng: np.random.Generator) -> list[Any]:
        def layer() -> dict[str, Any]:
            return {
                "source": dense_layers(rng, _WIDTH, _WIDTH),
                "target": dense_layers(rng, _WIDTH, _WIDTH),
                "filter": dense_layers(rng, _BASES, _WIDTH, _WIDTH),
                "update": dense_layers(rng, _WIDTH, _WIDTH, _WIDTH),
                "score": rng.standard_normal((_HEADS, _WIDTH // _HEADS)),
            }

        sizes = rng.integers(9, 28, _MOLECULES)
        owners = np.repeat(np.arange(_MOLECULES), sizes)
        targets = np.repeat(np.arange(len(owners)), neighbours)
        sources = (sizes.cumsum() - sizes)[owners[targets]] + rng.integers(sizes[owners[targets]])
        # As in jraph, the padding is one more molecule, whose last atom has all the spare edges.
        ends = [
            np.pad(x, (0, edges - len(x)), constant_values=_ATOMS - 1) for x in (sources, targets)
        ]
        owners = np.pad(owners, (0, _ATOMS - len(owners)), constant_values=_MOLECULES)
        params = [layer() for _ in range(_LAYERS)], dense_layers(rng, _WIDTH, 1)
        return [
            params,
            rng.standard_normal((_ATOMS, _WIDTH)),
            owners,
            rng.uniform(1, 5, edges),
            *ends,
        ]

    def loss(ops: Any, params: Any, x: Array, owners: Array, *bonds: Array) -> Array:
        for layer in params[0]:
            x = layer_of(ops, layer, x, *bonds)
        return jnp.square(
            ops.segment_sum(perceptron(params[1], x), owners, _MOLECULES + 1)[:-1]
        ).mean()

    ours, plain = (jax.grad(partial(loss, ops)) for ops in (jaxops, plain_jax))
    sizes = f"three layers of {_WIDTH}, {_MOLECULES} molecules, {edges:,} edges"
    return Model(name, sizes, make, ours, [plain])


def models() -> Iterator[Model]:
    yield _model("SchNet", _schnet, 16)
    yield _model("GATv2", _gatv2, 2)
