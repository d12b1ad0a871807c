"""The portable path: three matmuls for each chunk of tokens, and the sum of the tokens' losses."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import ArrayType, Gradients, Portable, Residuals, Results
from jaxops._core.forms import pick, put
from jaxops._core.sums import guarded_dot, guarded_sum
from jaxops._core.target import current_target, differentiating
from jaxops._numerics.floats import reciprocal_or_zero, scale_of
from jaxops._ops.cross_entropy.chunks import Chunks
from jaxops._ops.cross_entropy.contract import CrossEntropyOptions, saved_gradients
from jaxops._ops.cross_entropy.logits import Logits, Slopes, Summary

_BLOCK = 2048  # classes


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """What the reduction needs."""

    options: CrossEntropyOptions
    labels: Array
    given_weights: Array | None

    def real(self, x: Array) -> Array:
        return jnp.where(self.labels >= 0, x.astype(self.options.dtype), 0)

    @functools.cached_property
    def _weights(self) -> Array:
        return self.real(jnp.ones(()) if self.given_weights is None else self.given_weights)

    @functools.cached_property
    def _signs(self) -> Array:
        """A weight of zero has the derivative of those above it."""
        return jnp.where(self._weights < 0, -1, jnp.ones_like(self._weights))

    def _over_total(self, x: Array) -> Array:
        if self.options.reduction != "mean":
            return x
        inverse = reciprocal_or_zero(guarded_sum(jnp.sum, self._signs * self._weights))
        return (x.astype(inverse.dtype) * inverse).astype(self.options.dtype)

    def _losses(self, summary: Summary) -> Array:
        losses = self.options.loss.of(summary)
        return self.real(jnp.where(_is_void(self._weights, losses), 0, losses))

    def result(self, summary: Summary) -> Array:
        if self.options.reduction == "none":
            return self._weights * self._losses(summary)
        return self._over_total(guarded_dot(jnp.sum, self._weights, self._losses(summary)))

    def scales(self, grad: Array) -> Array:
        """The gradient of each token's loss."""
        return self.real(grad) * self._over_total(self._weights)

    def weights_gradient(self, grad: Array, summary: Summary) -> Array:
        mean = self.result(summary) if self.options.reduction == "mean" else 0
        return self.real(grad * self._over_total(self._losses(summary) - self._signs * mean))


def _is_void(weights: Array, losses: Array) -> Array:
    """Where a weight of zero must erase a loss. A finite one stays, as that weight's gradient."""
    return (weights == 0) & ~jnp.isfinite(losses)


def _sweep(
    options: CrossEntropyOptions,
    operands: Sequence[Any],
    scales: Array | None = None,
    wanted: Collection[str] = (),
    residuals: Residuals | None = None,
) -> tuple[Summary, dict[str, Array]]:
    """The summary, and the `wanted` gradients of the sum of the losses times `scales`."""
    w, x, labels, b, weights = operands
    target, saved = current_target(), None
    is_higher_order = target.is_differentiated and not target.is_before_lowering
    w = w.astype(options.dtype if is_higher_order else options.matmul_dtype)
    b = None if b is None else b.astype(options.dtype)
    if residuals and not target.is_differentiated:
        saved = Summary(*(residuals[name] for name in Summary._fields))

    def step(chunk: Any, b: Array | None, totals: dict[str, Any]) -> tuple[Any, dict[str, Array]]:
        x, labels, scales, summary = chunk
        x = jnp.where(labels[..., None] >= 0, x, 0).astype(w.dtype)
        logits = Logits(options.loss, _dot(options, x, w, ([labels.ndim], [0])), b, labels)
        summary, each, sums = summary or logits.summary(), dict[str, Array](), dict[str, Array]()
        if not wanted:
            return (summary, each), sums
        slopes = options.loss.slopes(summary, scales)
        counts = labels >= 0
        if weights is not None:
            counts &= ~_is_void(scales, options.loss.of(summary))
        slopes = Slopes(*(jnp.where(counts, part, 0) for part in slopes))
        unit = _unit(slopes, w.dtype)
        gradient = logits.gradient(summary.peak, Slopes(*(part / unit for part in slopes)))
        if weights is not None:
            x, gradient = (jnp.where(counts[..., None], y, 0) for y in (x, gradient))
        rounded = gradient.astype(w.dtype)
        if "dx" in wanted:
            each["dx"] = _dot(options, rounded, w, ([labels.ndim], [1])) * unit
        if "dw" in wanted:
            sums["dw"] = _with_products(options, totals["dw"], x, rounded, unit)
        if "db" in wanted:
            total = jnp.zeros(w.shape[1:], options.dtype) if totals["db"] is None else totals["db"]
            sums["db"] = total + gradient.sum(range(total.ndim - 1, labels.ndim)) * unit
        return (summary, each), sums

    shapes = {"dw": w.shape, "db": w.shape[1:]}
    types = {name: ArrayType(shapes[name], options.dtype) for name in shapes if name in wanted}
    chunks = Chunks.of(labels.shape, w.shape[1], options.sharding)
    (summary, each), sums = chunks.run(step, (x, labels, scales, saved), b, types)
    return saved or summary, each | sums


def _dot(options: CrossEntropyOptions, a: Array, b: Array, axes: Any, shared: Any = ()) -> Array:
    return lax.dot_general(a, b, (axes, (shared, shared)), options.precision, options.dtype)


def _with_products(
    options: CrossEntropyOptions, total: Array | None, x: Array, gradient: Array, unit: Array | int
) -> Array:
    """`total`, plus these tokens' part of the gradient of `w`."""
    shards, classes = 0 if total is None else total.ndim - 2, gradient.shape[-1]
    summed, target = list(range(shards, x.ndim - 1)), current_target()

    def product(columns: Array) -> Array:
        return _dot(options, x, columns, (summed, summed), list(range(shards))) * unit

    def add_block(index: Array, total: Array) -> Array:
        index = index.astype(np.int32)  # under `vmap`, JAX cannot lower an update at an int64
        start = jnp.minimum(index * _BLOCK, classes - _BLOCK)  # so the last overlaps the one before
        old, columns = (lax.dynamic_slice_in_dim(y, start, _BLOCK, -1) for y in (total, gradient))
        places = start + lax.broadcasted_iota(start.dtype, columns.shape, columns.ndim - 1)
        new = old + product(jnp.where(places >= index * _BLOCK, columns, 0))
        return lax.dynamic_update_slice_in_dim(total, new, start, -1)

    if total is None:
        return product(gradient)
    # On a CPU, XLA writes out the whole product before it adds it. That may outgrow the logits.
    is_alone_on_cpu = (target.platform, target.devices, target.examples) == ("cpu", 1, 1)
    is_known = not any(map(jax.export.is_symbolic_dim, gradient.shape))
    if is_alone_on_cpu and is_known and classes > _BLOCK and 2 * total.size > 3 * gradient.size:
        return lax.fori_loop(0, -(-classes // _BLOCK), add_block, total)
    return total + product(gradient)


def _unit(slopes: Slopes, dtype: np.dtype) -> Array | int:
    """A power of two in which the logits' gradient fills the short range of float16."""
    if dtype != np.float16:
        return 1
    sizes = jnp.abs(lax.stop_gradient(jnp.stack(slopes)))
    largest = sizes.max(initial=2.0**-100, where=jnp.isfinite(sizes).all(0))
    return scale_of(largest, largest.dtype) / 2**13


class PortableCrossEntropy(Portable[CrossEntropyOptions]):
    def forward(self, options: CrossEntropyOptions, *operands: Any) -> Results:
        _, _, labels, b, weights = operands
        tokens, wanted = (
            _Tokens(options, labels, weights),
            saved_gradients(options, labels.shape, b),
        )
        summary, gradients = _sweep(options, operands, tokens.scales(jnp.ones(())), wanted)
        return tokens.result(summary), summary._asdict() | gradients

    def backward(
        self, options: CrossEntropyOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        _, _, labels, b, weights = operands
        tokens, grad = _Tokens(options, labels, weights), grad.astype(options.dtype)
        saved = (
            [] if current_target().is_differentiated else saved_gradients(options, labels.shape, b)
        )
        wanted = {"dx", "dw", *["db"] * (b is not None)} - set(saved)
        summary, gradients = _sweep(options, operands, tokens.scales(grad), wanted, residuals)
        gradients |= {name: residuals[name] * grad for name in saved}
        of_weights = None if weights is None else tokens.weights_gradient(grad, summary)
        return gradients["dw"], gradients["dx"], None, gradients.get("db"), of_weights

    def shared_gradient(
        self,
        options: CrossEntropyOptions,
        table: int,
        rank: int,
        grad: Array,
        residuals: Residuals,
        *operands: Any,
    ) -> Array:
        def scales(grad: Array, labels: Array, weights: Array | None) -> Array:
            return _Tokens(options, labels, weights).scales(grad)

        of_each = functools.reduce(lambda function, _: jax.vmap(function), range(rank), scales)
        _, _, labels, _, weights = operands
        return _sweep(options, operands, of_each(grad, labels, weights), ["dw"], residuals)[1]["dw"]

    def tangent(
        self, options: CrossEntropyOptions, tangents: Sequence[Any], *operands: Any
    ) -> Array:
        def result(*moved: Array) -> Array:
            arrays = put(operands, moves, moved)
            return _Tokens(options, arrays[2], arrays[4]).result(_sweep(options, arrays)[0])

        moves = [tangent is not None for tangent in tangents]
        with differentiating():
            return jax.jvp(result, pick(operands, moves), pick(tangents, moves))[1]
