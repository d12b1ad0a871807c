"""Parts of models, in which an op meets the code around it or a transform other than `grad`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from benchmarks import plain_jax
from benchmarks.models.parts import Model, Step, dense_layers, perceptron

Maker = Callable[[np.random.Generator], list[Any]]


def _normals(*shapes: tuple[int, ...]) -> Maker:
    return lambda rng: [rng.standard_normal(shape) for shape in shapes]


def _lookups(rows: int, *shapes: tuple[int, ...]) -> Maker:
    """A table of width 64, and ids into it."""
    return lambda rng: [
        rng.standard_normal((rows, 64)),
        *(rng.integers(rows, size=shape) for shape in shapes),
    ]


def _on_each_library(name: str, sizes: str, make: Maker, step: Step) -> Model:
    return Model(name, sizes, make, partial(step, jaxops), [partial(step, plain_jax)])


def _fused() -> Iterator[Model]:
    def distances(norm: Step) -> Step:
        return jax.value_and_grad(lambda a, b: norm(a[:, None] - b[None], -1).sum(), (0, 1))

    def errors(mean: Step) -> Step:
        return jax.value_and_grad(lambda a, b: mean((a - b) ** 2, None))

    for name, sizes, shape, step, op in [
        ("Pairwise distances", "512 x 512 of width 128", (512, 128), distances, "reduce_norm2"),
        ("Mean squared error", "4096 x 1024", (4096, 1024), errors, "reduce_mean"),
    ]:
        plain = list(map(step, plain_jax.BASELINES[op]))
        yield Model(name, sizes, _normals(shape, shape), step(getattr(jaxops, op)), plain)

    def update(ops: Any, params: Any, grads: Any) -> Any:
        return jax.tree.map(lambda p, g: p - g, params, ops.clip_by_global_norm(grads, 1.0))

    def trees(rng: np.random.Generator) -> list[Any]:
        return [dense_layers(rng, *[128, 384] * 75, 128) for _ in range(2)]

    yield _on_each_library("A clipped update", "300 leaves, 7 million numbers", trees, update)


def _tables() -> Iterator[Model]:
    def embed(ops: Any, table: Array, ids: Array) -> Array:
        return ops.gather(table.astype(jnp.bfloat16), ids)

    def in_a_loop(ops: Any, table: Array, ids: Array) -> Array:
        def loss(table: Array) -> Array:
            def step(h: Array, ids: Array) -> tuple[Array, None]:
                return jnp.tanh(h + ops.gather(table, ids)), None

            return lax.scan(step, jnp.zeros((ids.shape[1], 64)), ids)[0].sum()

        return jax.grad(loss)(table)

    def scores(ops: Any, table: Array, *ids: Array) -> Array:
        each = jax.vmap(ops.gather_dot, (None, None, 0, 0))
        return jax.grad(lambda table: (each(table, table, *ids) ** 2).sum())(table)

    yield _on_each_library(
        "A table that is cast", "10,000 of 500,000 rows", _lookups(500_000, (10_000,)), embed
    )
    yield _on_each_library(
        "Lookups in a loop",
        "64 steps of 50 of 100,000 rows",
        _lookups(100_000, (64, 50)),
        in_a_loop,
    )
    pairs = _lookups(100_000, (64, 50), (64, 50))
    yield _on_each_library("`vmap(gather_dot)`", "64 x 50 pairs of 100,000 rows", pairs, scores)


def _tangents() -> Iterator[Model]:
    def tangent(function: Step, *arrays: Array) -> Array:
        half = len(arrays) // 2
        return jax.jvp(partial(function, axis=1), arrays[:half], arrays[half:])[1]

    def make(count: int, low: float, high: float, rng: np.random.Generator) -> list[Any]:
        """The factors, any other operand, and a tangent for each."""
        shape = 8, 1024, 128
        return [rng.uniform(low, high, shape), *rng.standard_normal((2 * count - 1, *shape))]

    for op, data in [
        ("linear_recurrence", partial(make, 2, 0.5, 1)),
        ("cumprod", partial(make, 1, 0.99, 1.01)),
    ]:
        ours, *plain = (
            partial(tangent, f) for f in [getattr(jaxops, op), *plain_jax.BASELINES[op]]
        )
        yield Model(f"Tangent of `{op}`", "8 x 1024 x 128", data, ours, plain)


def _forces(heads: int) -> Model:
    """An interatomic potential, trained on the gradient of its energy."""
    atoms, edges = 5_000, 100_000

    def make(rng: np.random.Generator) -> list[Any]:
        params = dense_layers(rng, 3, 64), dense_layers(rng, 64, 64, 1), rng.standard_normal(heads)
        return [params, *rng.standard_normal((2, atoms, 3)), *rng.integers(atoms, size=(2, edges))]

    def energy(ops: Any, params: Any, places: Array, sources: Array, targets: Array) -> Array:
        squares = ((ops.gather(places, sources) - ops.gather(places, targets)) ** 2).sum(-1)
        weights = jnp.exp(-squares[:, None] * params[2] ** 2)
        h = jnp.tanh(perceptron(params[0], places))
        for _ in range(2):
            heard = ops.gather_segment_reduce(
                h.reshape(atoms, heads, -1),
                sources,
                targets,
                atoms,
                reduction="sum",
                weights=weights,
            )
            h = jnp.tanh(h + heard.reshape(atoms, 64) / 20)
        return perceptron(params[1], h, jnp.tanh).sum()

    def step(ops: Any, params: Any, places: Array, forces: Array, *ids: Array) -> Any:
        def loss(params: Any) -> Array:
            pulls = jax.grad(partial(energy, ops), 1)(params, places, *ids)
            return ((pulls + forces) ** 2).mean()

        return jax.grad(loss)(params)

    return _on_each_library(
        "Training on forces", f"5,000 atoms, 100,000 edges, {heads} weights each", make, step
    )


def programs() -> list[Model]:
    return [*_fused(), *_tables(), *_tangents(), _forces(8), _forces(64)]
