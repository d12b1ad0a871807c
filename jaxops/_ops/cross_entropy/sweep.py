"""One pass over the tokens, with up to three matmuls for each chunk: the logits, `dx` and `dw`."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core.backends import ArrayType
from jaxops._core.steering import overlapping_block, unsharded_along, written_once
from jaxops._core.target import current_target, tracing_for
from jaxops._numerics.floats import scale_of
from jaxops._ops.cross_entropy.chunks import Arrays, Chunks, most_tokens
from jaxops._ops.cross_entropy.contract import CrossEntropyOptions, logits_gradient_dtype
from jaxops._ops.cross_entropy.logits import Cotangents, Logits, Slopes, Summary

_BLOCK = 2048  # classes
_SUMS = frozenset({"dw", "db"})


class Tokens(NamedTuple):
    """What is known of each token, beside its label."""

    x: Array
    cotangents: Cotangents | None = None
    summary: Summary | None = None
    dlogits: Array | None = None  # for a `grad` of 1
    row_of_b: Array | None = None  # where each example has a bias of its own


def is_void(weights: Array, losses: Array) -> Array:
    """Where a weight of zero must erase a loss. A finite one stays, as that weight's gradient."""
    return (weights == 0) & ~jnp.isfinite(losses)


def as_stored(w: Array) -> Array:
    """Turns `table.T` back, or the other way. XLA cancels two transposes, and would copy one."""
    return w.T if current_target().is_transposed else w


@dataclasses.dataclass(frozen=True)
class Sweep:
    options: CrossEntropyOptions
    has_weights: bool
    wanted: frozenset[str]  # of "summary", "dx", "dlogits", "dw" and "db"
    examples: int  # of the `vmap`s around it

    @classmethod
    def of(cls, options: CrossEntropyOptions, weights: Array | None, *wanted: str) -> Self:
        return cls(options, weights is not None, frozenset(wanted), current_target().examples)

    def wanting(self, *wanted: str) -> Self:
        return dataclasses.replace(self, wanted=frozenset(wanted))

    def loops(self, w: Array, labels: Array) -> bool:
        return self._chunks(w, labels).size is not None

    def __call__(
        self, w: Array, b: Array | None, labels: Array, tokens: Tokens, grad: Array | None = None
    ) -> Arrays:
        """The `wanted` arrays. `grad` multiplies the tokens' `dlogits`."""
        target = current_target()
        if target.is_differentiated or self.wanted <= _SUMS:
            return self._run(w, b, labels, tokens, grad)

        def batched(size: int, is_batched: Any, *arrays: Any) -> tuple[Arrays, dict[str, bool]]:
            with tracing_for(target):
                results = self._batched(size, is_batched, *arrays)
            return results, dict.fromkeys(results, True)

        run = custom_vmap(lambda w, b, labels, tokens: self._run(w, b, labels, tokens, None))
        run.def_vmap(batched)
        return run(w, b, labels, tokens)

    def _batched(self, size: int, is_batched: Any, *arrays: Any) -> Arrays:
        """Examples that share `w` and `b` are so many more tokens, and fill the chunks together."""
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        if any(jax.tree.leaves(is_batched[:2])):
            return jax.vmap(functools.partial(self._run, grad=None), axes)(*arrays)
        w, b, *own = arrays
        labels, tokens = jax.vmap(lambda *xs: xs, axes[2:], axis_size=size)(*own)
        others = self.examples // (1 if jax.export.is_symbolic_dim(size) else max(size, 1))
        together = dataclasses.replace(self, wanted=self.wanted - _SUMS, examples=max(others, 1))
        results = together(w, b, labels, tokens)
        if sums := self.wanted & _SUMS:  # which XLA drops, unless each example's own are read
            tokens = tokens._replace(summary=Summary(*(results[k] for k in Summary._fields)))
            results |= jax.vmap(functools.partial(self.wanting(*sums), w, b))(labels, tokens)
        return results

    def _chunks(self, w: Array, labels: Array) -> Chunks:
        most = most_tokens(w.shape[1])
        # The logits of as many tokens as features are no larger than an example's gradient of `w`.
        is_small = "dw" in self.wanted and not jax.export.is_symbolic_dim(w.shape[0])
        most = max(most // self.examples, min(most, w.shape[0]) if is_small else 1, 1)
        return Chunks.of(labels.shape, most, self.options.sharding)

    def _run(
        self, w: Array, b: Array | None, labels: Array, tokens: Tokens, grad: Array | None
    ) -> Arrays:
        options, target, chunks = self.options, current_target(), self._chunks(w, labels)
        is_higher_order = target.is_differentiated and not target.is_before_lowering
        table = as_stored(w).astype(options.dtype if is_higher_order else options.matmul_dtype)
        layer = _Layer(options, table, target.is_transposed)
        if chunks.size is not None:
            layer = layer._replace(table=layer.with_whole_features(table))
        b = None if b is None else b.astype(options.dtype)
        each = {
            "dx": ArrayType(w.shape[:1], options.dtype),
            "dlogits": ArrayType(w.shape[1:], logits_gradient_dtype(options)),
        }
        each = {name: each[name] for name in each if name in self.wanted}
        if "summary" in self.wanted:
            each |= dict.fromkeys(Summary._fields, ArrayType((), options.dtype))
            if options.has_stats and not tokens.summary:
                each |= {"entropy": each["peak"], "prediction": ArrayType((), np.int32)}
        shapes = {"dw": table.shape, "db": w.shape[1:]}
        sums = {
            k: ArrayType(shape, options.dtype) for k, shape in shapes.items() if k in self.wanted
        }
        step = functools.partial(self._step, layer, b, grad)
        results = chunks.run(step, labels, tokens, each, sums)
        results = {name: results[name] for name in (*each, *sums)}
        return results | ({"dw": as_stored(results["dw"])} if "dw" in results else {})

    def _step(
        self,
        layer: "_Layer",
        b: Array | None,
        grad: Array | None,
        labels: Array,
        tokens: Tokens,
        totals: Arrays,
    ) -> tuple[Arrays, Arrays]:
        options, dtype = self.options, layer.table.dtype
        x = jnp.where(labels[..., None] >= 0, tokens.x, 0).astype(dtype)
        if b is not None:
            is_shared = tokens.row_of_b is None
            b = jnp.expand_dims(b, range(labels.ndim)) if is_shared else b[tokens.row_of_b]
        logits = Logits(options.loss, layer.logits(x), b, labels)
        summary = tokens.summary or logits.summary()
        each, sums = summary._asdict(), dict[str, Array]()
        if options.has_stats and not tokens.summary:
            each |= _statistics(logits, summary.peak)
            summary = summary._replace(expected_gap=each["expected_gap"])
        if self.wanted == {"summary"}:
            return each, sums
        assert tokens.cotangents
        counts = labels >= 0
        if self.has_weights:
            is_used = functools.reduce(jnp.add, map(jnp.abs, jax.tree.leaves(tokens.cotangents)))
            counts &= ~is_void(is_used, options.loss.of(summary))
        slopes = options.loss.slopes(summary, tokens.cotangents)
        slopes = jax.tree.map(lambda part: jnp.where(counts, part, 0), slopes)
        unit = _unit(slopes, dtype)
        if tokens.dlogits is None:
            gradient = logits.gradient(summary.peak, jax.tree.map(lambda part: part / unit, slopes))
        else:
            gradient = tokens.dlogits.astype(options.dtype) * (grad / unit)  # type: ignore[operator]
        if self.has_weights or tokens.dlogits is not None:
            x, gradient = (jnp.where(counts[..., None], y, 0) for y in (x, gradient))
        if "db" in self.wanted and not totals:
            gradient = written_once(gradient)
        rounded = gradient.astype(dtype)
        each["dlogits"] = gradient * unit if dtype == np.float16 else rounded
        if "dx" in self.wanted:
            each["dx"] = layer.input_gradient(rounded) * unit
        if "dw" in self.wanted:
            sums["dw"] = layer.with_products(totals.get("dw"), x, rounded, unit)
            sums["dw"] = layer.with_whole_features(sums["dw"]) if totals else sums["dw"]
        if "db" in self.wanted:
            total = totals.get("db", jnp.zeros(gradient.shape[-1:], options.dtype))
            sums["db"] = total + gradient.sum(range(total.ndim - 1, labels.ndim)) * unit
        return each, sums


class _Layer(NamedTuple):
    """The three matmuls."""

    options: CrossEntropyOptions
    table: Array  # `w`, or its transpose
    is_transposed: bool

    def _dot(self, a: Array, b: Array, axes: Any, shared: Any = ()) -> Array:
        numbers = axes, (shared, shared)
        return lax.dot_general(a, b, numbers, self.options.precision, self.options.dtype)

    def with_whole_features(self, x: Array) -> Array:
        """Gathers a sharded table once, where XLA would gather each chunk's gradient of logits."""
        axis = -1 if self.is_transposed else -2
        return x if self.options.sharding.splits_features else unsharded_along(x, axis)

    def logits(self, x: Array) -> Array:
        return self._dot(x, self.table, ([x.ndim - 1], [int(self.is_transposed)]))

    def input_gradient(self, gradient: Array) -> Array:
        return self._dot(gradient, self.table, ([gradient.ndim - 1], [int(not self.is_transposed)]))

    def with_products(
        self, total: Array | None, x: Array, gradient: Array, unit: Array | int
    ) -> Array:
        """`total`, plus these tokens' part of the gradient of the table."""
        shards, classes = 0 if total is None else total.ndim - 2, gradient.shape[-1]
        summed, axis = list(range(shards, x.ndim - 1)), -2 if self.is_transposed else -1

        def product(columns: Array) -> Array:
            pair = (columns, x) if self.is_transposed else (x, columns)
            return self._dot(*pair, (summed, summed), list(range(shards))) * unit

        def add_block(index: Array, total: Array) -> Array:
            start, columns = overlapping_block(gradient, index, _BLOCK)
            new = lax.dynamic_slice_in_dim(total, start, _BLOCK, axis) + product(columns)
            return lax.dynamic_update_slice_in_dim(total, new, start, axis)

        if total is None:
            return product(gradient)
        # On a CPU, XLA writes out the whole product before it adds it. That may outgrow the logits.
        if (
            _is_wide_on_one_cpu(gradient)
            and current_target().examples == 1
            and 2 * total.size > 3 * gradient.size
        ):
            return lax.fori_loop(0, -(-classes // _BLOCK), add_block, total)
        return total + product(gradient)


def _is_wide_on_one_cpu(logits: Array) -> bool:
    is_known = not any(map(jax.export.is_symbolic_dim, logits.shape))
    return current_target().is_one_cpu and is_known and logits.shape[-1] > _BLOCK


def _statistics(logits: Logits, peak: Array) -> Arrays:
    """On a CPU, XLA writes out the terms of each sum. One token's at a time stay in the cache."""
    if not _is_wide_on_one_cpu(logits.product) or (
        logits.b is not None and logits.b.size > logits.product.shape[-1]
    ):
        return logits.statistics(peak)

    def of_token(arrays: tuple[Array, Array, Array]) -> Arrays:
        b = None if logits.b is None else logits.b.ravel()
        return Logits(logits.loss, arrays[0], b, arrays[1]).statistics(arrays[2])

    rows = logits.product.reshape(peak.size, logits.product.shape[-1])
    results = lax.map(of_token, (rows, logits.labels.ravel(), peak.ravel()))
    return {name: x.reshape(peak.shape) for name, x in results.items()}


def _unit(slopes: Slopes, dtype: np.dtype) -> Array | int:
    """A power of two in which the logits' gradient fills the short range of float16."""
    if dtype != np.float16:
        return 1
    sizes = jnp.abs(lax.stop_gradient(jnp.stack(jax.tree.leaves(slopes))))
    largest = sizes.max(initial=2.0**-100, where=jnp.isfinite(sizes).all(0))
    return scale_of(largest, largest.dtype) / 2**13
