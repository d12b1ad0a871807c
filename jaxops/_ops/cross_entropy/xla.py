"""The portable path: what each rule asks of a sweep, and the sum of the tokens' losses."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.forms import pick, put
from jaxops._core.spares import with_spare
from jaxops._core.sums import guarded_dot, guarded_sum
from jaxops._core.target import current_target, differentiating
from jaxops._numerics.floats import reciprocal_or_zero
from jaxops._ops.cross_entropy.chunks import Arrays
from jaxops._ops.cross_entropy.contract import DIGIT, B, CrossEntropyOptions, W, saved_gradients
from jaxops._ops.cross_entropy.logits import Cotangents, Summary
from jaxops._ops.cross_entropy.sweep import Sweep, Tokens, as_stored, is_void


@dataclasses.dataclass(frozen=True)
class _Reduction:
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
        return self.real(jnp.where(is_void(self._weights, losses), 0, losses))

    def result(self, summary: Summary) -> Array:
        if self.options.reduction == "none":
            return self._weights * self._losses(summary)
        return self._over_total(guarded_dot(jnp.sum, self._weights, self._losses(summary)))

    def output(self, results: Arrays) -> Any:
        summary = _summary(results)
        if not self.options.has_stats:
            return self.result(summary)
        stats = -summary.surprise, results["entropy"], self.options.loss.logsumexp(summary)
        high, low = jnp.divmod(jnp.where(self.labels >= 0, results["prediction"], -1), DIGIT)
        digits = [digit.astype(self.options.dtype) for digit in (high, low)]
        return [self.result(summary), *map(self.real, stats), *digits]

    def cotangents(self, grad: Array, *of_stats: Array | None) -> Cotangents:
        scales = self.real(grad) * self._over_total(self._weights)
        return Cotangents(scales, *jax.tree.map(self.real, of_stats))

    def weights_gradient(self, grad: Array, summary: Summary) -> Array:
        mean = self.result(summary) if self.options.reduction == "mean" else 0
        return self.real(grad * self._over_total(self._losses(summary) - self._signs * mean))


def _summary(results: Residuals) -> Summary:
    return Summary(*(results[name] for name in Summary._fields))


def _saved_summary(residuals: Residuals) -> Summary | None:
    return None if current_target().is_differentiated else _summary(residuals)


def _grads(options: CrossEntropyOptions, grad: Any, batch: tuple[int, ...] = ()) -> list[Any]:
    """That of the loss, and then those of any statistics, which may be None."""
    of_loss, *of_stats = grad[:4] if options.has_stats else [grad]
    of_loss = jnp.zeros(batch) if of_loss is None else of_loss
    return [of_loss.astype(options.dtype), *of_stats]


def _over(rank: int, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), function)


class PortableCrossEntropy(Portable[CrossEntropyOptions]):
    follows_producers = True

    def forward(self, options: CrossEntropyOptions, *operands: Any) -> Results:
        w, x, labels, b, weights = operands
        reduction, wanted = (
            _Reduction(options, labels, weights),
            saved_gradients(options, w, labels, b),
        )
        sweep = Sweep.of(options, weights, "summary", *wanted)
        has_spare = "dlogits" in wanted and sweep.examples == 1 and sweep.loops(w, labels)
        sweep = sweep.wanting(*sweep.wanted, "dw") if has_spare else sweep
        results = sweep(w, b, labels, Tokens(x, reduction.cotangents(jnp.ones(()))))
        if has_spare:
            results["dlogits"] = with_spare(results["dlogits"], results["dw"])
        return reduction.output(results), results

    def backward(
        self, options: CrossEntropyOptions, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        w, x, labels, b, weights = operands
        reduction, (grad, *of_stats) = _Reduction(options, labels, weights), _grads(options, grad)
        tokens = Tokens(x, reduction.cotangents(grad, *of_stats), _saved_summary(residuals))
        if not tokens.summary or jax.tree.leaves(of_stats) or options.reduction == "none":
            sweep = Sweep.of(options, weights, "summary", "dx", "dw", *["db"] * (b is not None))
            results = sweep(w, b, labels, tokens)
        else:
            results = {name: residuals[name] * grad for name in ("dx", "db") if name in residuals}
            saved = residuals["dw" if "dw" in residuals else "dlogits"]
            if saved.shape == w.shape:
                results["dw"] = as_stored(as_stored(saved) * grad)
            else:
                sweep = Sweep.of(options, weights, "dw")
                results |= sweep(w, b, labels, tokens._replace(dlogits=saved), grad)
        of_weights = None
        if weights is not None:
            of_weights = reduction.weights_gradient(grad, tokens.summary or _summary(results))
        return results["dw"], results["dx"], None, results.get("db"), of_weights

    def shared_gradients(
        self, options: CrossEntropyOptions, tables: Sequence[int], rank: int, *arrays: Any
    ) -> list[Array]:
        grad, residuals, w, x, labels, b, weights = arrays
        batch, names = labels.shape[:rank], [{W: "dw", B: "db"}[table] for table in tables]

        def cotangents(grads: list[Any], labels: Array, weights: Array | None) -> Cotangents:
            return _Reduction(options, labels, weights).cotangents(*grads)

        of_each = _over(rank, cotangents)(_grads(options, grad, batch), labels, weights)
        sweep, tokens = (
            Sweep.of(options, weights, *names),
            Tokens(x, of_each, _saved_summary(residuals)),
        )
        if W not in tables and math.prod(w.shape[:rank]) != 1:  # each example has its own
            w, b = (jnp.broadcast_to(y, batch + y.shape[-axes:]) for y, axes in ((w, 2), (b, 1)))
            return [_over(rank, sweep)(w, b, labels, tokens)["db"].sum(range(rank))]
        if b is not None and math.prod(b.shape[:-1]) != 1:
            owners = lax.iota(np.int32, math.prod(b.shape[:-1])).reshape(b.shape[:-1])
            owners = lax.broadcast_in_dim(owners, labels.shape, range(rank))
            b, tokens = lax.collapse(b, 0, rank), tokens._replace(row_of_b=owners)
        elif b is not None:
            b = b.reshape(b.shape[-1:])
        results = sweep(w.reshape(w.shape[-2:]), b, labels, tokens)
        return [results[name] for name in names]

    def tangent(self, options: CrossEntropyOptions, tangents: Sequence[Any], *operands: Any) -> Any:
        def output(*moved: Array) -> Any:
            w, x, labels, b, weights = put(operands, moves, moved)
            results = Sweep.of(options, weights, "summary")(w, b, labels, Tokens(x))
            return _Reduction(options, labels, weights).output(results)

        moves = [tangent is not None for tangent in tangents]
        with differentiating():
            return jax.jvp(output, pick(operands, moves), pick(tangents, moves))[1]
