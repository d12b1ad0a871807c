"""The portable path of the dot product and the dense layer."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import compute_dtype, is_float, promoted_dtype, sum_dtype
from jaxops._numerics.floats import (
    has_accumulator,
    largest_exponent,
    opaque,
    to_accumulator,
    upcast,
)
from jaxops._numerics.groups import Slices
from jaxops._ops.dot.contract import DenseOptions, DotOptions


class PortableDot(Portable[DotOptions]):
    def forward(self, options: DotOptions, x: Array, y: Array) -> Results:
        slices, dtype = Slices(x.shape, *options), promoted_dtype(x, y)
        if not is_float(x):
            dtype = sum_dtype(dtype)
            return slices.sum(x.astype(dtype) * y.astype(dtype)), {}

        left, right = x.astype(compute_dtype(dtype)), y.astype(compute_dtype(dtype))
        total = slices.sum(to_accumulator(left) * to_accumulator(right))
        if has_accumulator(left):
            return total, {}
        # Leaves room for the largest products, and for any number of them.
        room = 2.0 ** (largest_exponent(left.dtype) // 2 + 17)
        shrink, grow = opaque(1 / room, left), opaque(room, left)
        # The select stops LLVM from multiplying the two scales first, which would underflow.
        left, right = (jnp.where(jnp.isfinite(v), v * shrink, v) for v in (left, right))
        rescaled = slices.sum(left * right) * grow * grow
        return jnp.where(jnp.isfinite(total), total, rescaled), {}

    def backward(
        self, options: DotOptions, grad: Array, residuals: Residuals, x: Array, y: Array
    ) -> Gradients:
        spread = Slices(x.shape, *options).spread(upcast(grad))
        return spread * y.astype(spread.dtype), spread * x.astype(spread.dtype)


def _matmul(
    options: DenseOptions, a: Array, b: Array, a_axes: list[int], b_axes: list[int]
) -> Array:
    numbers = (a_axes, b_axes), ((), ())
    return lax.dot_general(a, b, numbers, options.precision, compute_dtype(a.dtype))


class PortableDense(Portable[DenseOptions]):
    transparent = True

    def forward(self, options: DenseOptions, x: Array, w: Array, b: Array) -> Results:
        inputs = [0 if options.transpose_a else x.ndim - 1]
        product = _matmul(options, x, w, inputs, [int(options.transpose_b)])
        return product + jnp.broadcast_to(upcast(b), product.shape), {}

    def backward(
        self,
        options: DenseOptions,
        grad: Array,
        residuals: Residuals,
        x: Array,
        w: Array,
        b: Array,
    ) -> Gradients:
        batch = list(range(grad.ndim - 1))
        dx = _matmul(options, grad, w, [grad.ndim - 1], [int(not options.transpose_b)])
        dw = _matmul(options, x, grad, [1] if options.transpose_a else batch, batch)
        db = upcast(grad).sum(batch)
        return dx.T if options.transpose_a else dx, dw.T if options.transpose_b else dw, db
