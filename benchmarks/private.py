"""`clipped_grad` beside an ordinary gradient, `vmap(grad)`, jax_privacy and Opacus."""

import importlib
import importlib.util
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks.measure import OURS, PLAIN, Figures, compile_and_run, require_agreement, seconds
from benchmarks.models.parts import Step
from benchmarks.models.private import PrivateModel
from benchmarks.report import table

ORDINARY, JAX_PRIVACY, OPACUS = "ordinary", "jax_privacy", "Opacus"
_BOUND = 1.0


def steps_for(model: PrivateModel) -> list[tuple[str, Step]]:
    """Of a contender's spellings, the faster counts. Microbatches speed jax_privacy up on a CPU."""
    loss = model.loss

    def each(function: Step, params: Any, *batch: Array) -> Any:
        return jax.vmap(partial(function, params), model.in_axes(*batch))(*batch)

    def by_vmap(scaled_sum: Step, params: Any, *batch: Array) -> Any:
        grads = each(jax.grad(loss), params, *batch)
        squares = sum(jnp.sum(g * g, range(1, g.ndim)) for g in jax.tree.leaves(grads))
        scales = _BOUND / jnp.maximum(jnp.sqrt(squares), _BOUND)
        return jax.tree.map(partial(scaled_sum, scales), grads)

    def broadcast_sum(scales: Array, grads: Array) -> Array:
        return (jnp.expand_dims(scales, range(1, grads.ndim)) * grads).sum(0)

    def by_jax_privacy(size: int, params: Any, *batch: Array) -> Any:
        mapped = tuple(range(1 + model.has_frozen_weights, 1 + len(batch)))
        options = {"batch_argnums": mapped, "keep_batch_dim": False}
        clipped_grad = importlib.import_module("jax_privacy").clipped_grad
        return clipped_grad(loss, l2_clip_norm=_BOUND, microbatch_size=size, **options)(
            params, *batch
        )

    def ours(params: Any, *batch: Array) -> Any:
        return jaxops.clipped_grad(loss, _BOUND, in_axes=model.in_axes(*batch))(
            params, *batch
        ).grads

    sizes = (1, 4) if importlib.util.find_spec("jax_privacy") else ()
    return [
        (OURS, ours),
        (ORDINARY, jax.grad(lambda *arrays: each(loss, *arrays).sum())),
        (PLAIN, partial(by_vmap, partial(jnp.tensordot, axes=1))),
        (PLAIN, partial(by_vmap, broadcast_sum)),
        *((JAX_PRIVACY, partial(by_jax_privacy, size)) for size in sizes),
    ]


def measure_private(model: PrivateModel, rounds: int) -> dict[str, Figures]:
    arrays = jax.tree.map(jnp.asarray, model.make(np.random.default_rng(0)))
    jax.clear_caches()
    contenders = [(name, *compile_and_run(step, *arrays)) for name, step in steps_for(model)]
    if model.twin and importlib.util.find_spec("opacus"):
        from benchmarks.ghost_clipping import clipped_sum

        contenders.append((OPACUS, clipped_sum(model.twin, _BOUND, *arrays), Figures()))
    ours = jax.tree.leaves(contenders[0][1]())
    for name, run, _ in contenders[2:]:
        # As one vector, since a gradient that should be zero holds only rounding.
        pair = (
            [np.concatenate([np.ravel(x) for x in xs])] for xs in (ours, jax.tree.leaves(run()))
        )
        require_agreement(model.title, name, *pair)
    for turn in range(rounds):
        best = {name: figures.both for name, _, figures in _slowest_first(contenders)}
        for name, run, figures in contenders:
            if turn and figures.both > 1.5 * best[name]:  # a spelling that has clearly lost
                continue
            time.sleep(0.02)  # the last contender's threads spin for a while
            figures.both = min(figures.both, seconds(run, 1))
            if figures.both < 0.5:  # the first run finds the caches as another left them
                figures.both = min(figures.both, seconds(run, 1))
    return {name: figures for name, _, figures in _slowest_first(contenders)}


def _slowest_first(contenders: list[Any]) -> list[Any]:
    return sorted(contenders, key=lambda contender: -contender[2].both)


def report(results: list[tuple[PrivateModel, dict[str, Figures]]]) -> str:
    rows = []
    for model, figures in results:
        ordinary, names = figures[ORDINARY], (OURS, PLAIN, JAX_PRIVACY, OPACUS)
        three = [figures[name] for name in (ORDINARY, OURS, PLAIN)]
        rows.append(
            [
                model.title,
                f"{ordinary.both * 1e3:.4g}",
                *(f"{figures[x].both / ordinary.both:.2f}" if x in figures else "" for x in names),
                " / ".join(f"{each.temporary / 1e6:.1f}" for each in three),
                " / ".join(f"{each.compile:.1f}" for each in three),
            ]
        )
    headings = ["Model", "Ordinary (ms)", OURS, "`vmap(grad)`", JAX_PRIVACY, OPACUS]
    legend = "Times are over the ordinary gradient's. Triples are ordinary / jaxops / vmap(grad)."
    return f"{legend}\n\n{table([*headings, 'Temporary (MB)', 'Compile (s)'], rows)}"
