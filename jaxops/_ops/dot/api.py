"""Dot products over axes. XLA runs them near memory speed, so they have no kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.arguments import (
    Arguments,
    ArrayLike,
    Axis,
    compute_dtype,
    is_float,
    promoted_dtype,
)
from jaxops._core.binding import Gradients, Results
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sharding import Spec, reduced_spec
from jaxops._numerics.floats import largest_exponent, opaque, upcast
from jaxops._numerics.groups import Slices
from jaxops._numerics.rescue import quick_or_careful


class DotOptions(NamedTuple):
    axes: tuple[int, ...]
    keepdims: bool


class ReduceDot(Op[DotOptions]):
    def __call__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        x, y: Arrays of one shape. Their float types may differ, and the result is promoted.
        axis: The axes to sum over. None is all of them, and an empty sequence is none.
        keepdims: Keep the summed axes, with size 1.
        """
        return self.run(self._request(self.arguments(), x, y, axis, keepdims), implementation)

    def bp(
        self,
        x: ArrayLike,
        y: ArrayLike,
        grad: ArrayLike,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        implementation: Implementation = None,
    ) -> tuple[Array, Array]:
        """Returns the gradients of `x` and `y`, each in its own input's dtype."""
        request = self._request(self.arguments(bp=True), x, y, axis, keepdims)
        return self.run_bp(request, grad, implementation)

    def _request(
        self, check: Arguments, x: ArrayLike, y: ArrayLike, axis: Axis, keepdims: bool
    ) -> Request[DotOptions]:
        if is_float(check.array("x", x)) or is_float(check.array("y", y)):
            left, right = check.floats_together(x=x, y=y)
        else:
            left, right = check.numbers("x", x), check.numbers("y", y)
        check.require_shape("y", right, left.shape, "x")
        options = DotOptions(check.axes(axis, left.ndim), check.flag("keepdims", keepdims))
        return Request(options, (left, right))

    def forward(self, options: DotOptions, x: Array, y: Array) -> Results:
        slices, dtype = Slices(x.shape, *options), promoted_dtype(x, y)
        if not is_float(x):
            dtype = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((), dtype)).dtype
            return [slices.sum(x.astype(dtype) * y.astype(dtype))]

        left, right = x.astype(compute_dtype(dtype)), y.astype(compute_dtype(dtype))

        def rescaled() -> Array:
            # Leaves room for the largest products, and for any number of them.
            room = 2.0 ** (largest_exponent(left.dtype) // 2 + 17)
            shrink, grow = opaque(1 / room, left), opaque(room, left)
            return slices.sum((left * shrink) * (right * shrink)) * grow * grow

        quick = slices.sum(left * right)
        steps = x.size - quick.size
        return [quick_or_careful(jnp.isfinite(quick), quick, rescaled, steps).astype(dtype)]

    def backward(
        self, options: DotOptions, grad: Array, saved: Sequence[Array], x: Array, y: Array
    ) -> Gradients:
        spread = Slices(x.shape, *options).spread(upcast(grad))
        return spread * y.astype(spread.dtype), spread * x.astype(spread.dtype)

    def output_spec(self, options: DotOptions, x: Spec, y: Spec) -> Spec:
        return reduced_spec(x if any(x) else y, *options)


reduce_dot = ReduceDot(
    "reduce_dot",
    """`sum(x * y)` over `axis`.

    Half types are multiplied and summed in float32, and products that overflow may still cancel.
    Integers stay integers, widened as by `jnp.sum`.

    Example:
        >>> jaxops.reduce_dot(jnp.float16([300, 300, 2]), jnp.float16([300, -300, 4]))
        Array(8., dtype=float16)
    """,
)
reduce_dot_bp = public_bp(reduce_dot.bp)
