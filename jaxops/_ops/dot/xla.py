"""The portable path of the dot product and the dense layer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import compute_dtype, is_float, promoted_dtype, sum_dtype, upcast
from jaxops._core.producers import Fusion
from jaxops._core.sums import guarded_dot, product_rule
from jaxops._ops.dot.contract import DenseOptions, DotOptions


class PortableDot(Portable[DotOptions]):
    def fusion(self, options: DotOptions) -> Fusion:
        return Fusion.COMPUTED

    def forward(self, options: DotOptions, x: Array, y: Array) -> Results:
        dtype = promoted_dtype(x, y)
        dtype = compute_dtype(dtype) if is_float(x) else sum_dtype(dtype)
        return guarded_dot(options.slices(x.shape).sum, x.astype(dtype), y.astype(dtype)), {}

    def backward(
        self, options: DotOptions, grad: Array, residuals: Residuals, x: Array, y: Array
    ) -> Gradients:
        spread = options.slices(x.shape).spread(upcast(grad))
        return spread * y.astype(spread.dtype), spread * x.astype(spread.dtype)

    def tangent(self, options: DotOptions, tangents: Sequence[Any], x: Array, y: Array) -> Array:
        return product_rule(lambda *pair: self.forward(options, *pair)[0], (x, y), tangents)


def _matmul(
    options: DenseOptions, a: Array, b: Array, a_axes: list[int], b_axes: list[int]
) -> Array:
    numbers, dtype = ((a_axes, b_axes), ((), ())), promoted_dtype(a, b)
    return lax.dot_general(
        a.astype(dtype), b.astype(dtype), numbers, options.precision, compute_dtype(dtype)
    )


class PortableDense(Portable[DenseOptions]):
    transparent = True

    def forward(self, options: DenseOptions, x: Array, w: Array, b: Array | None) -> Results:
        inputs = [0 if options.transpose_a else x.ndim - 1]
        product = _matmul(options, x, w, inputs, [int(options.transpose_b)])
        return product if b is None else product + jnp.broadcast_to(upcast(b), product.shape), {}

    def backward(
        self,
        options: DenseOptions,
        grad: Array,
        residuals: Residuals,
        x: Array,
        w: Array,
        b: Array | None,
    ) -> Gradients:
        batch = list(range(grad.ndim - 1))
        dx = _matmul(options, grad, w, [grad.ndim - 1], [int(not options.transpose_b)])
        # In JAX's own order. With `x` first, a CPU computes it again, transposed and slowly.
        dw = _matmul(options, grad, x, batch, [1] if options.transpose_a else batch)
        db = None if b is None else upcast(grad).sum(batch)
        return dx.T if options.transpose_a else dx, dw if options.transpose_b else dw.T, db

    def tangent(
        self, options: DenseOptions, tangents: Sequence[Any], x: Array, w: Array, b: Array | None
    ) -> Array:
        dx, dw, db = tangents
        pairs = [pair for pair in [(dx, w), (x, dw)] if all(each is not None for each in pair)]
        terms = [self.forward(options, *pair, None)[0] for pair in pairs]
        if db is not None:
            batch, outputs = options.output_axes(x.shape, w.shape)
            terms.append(jnp.broadcast_to(upcast(db), (*batch, outputs)))
        return functools.reduce(jnp.add, terms)
