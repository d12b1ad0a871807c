"""The dense layer. It is XLA's own matmul, with no kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arguments import Arguments, ArrayLike, compute_dtype
from jaxops._core.binding import Gradients, Results
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sharding import Spec
from jaxops._numerics.floats import upcast


class DenseOptions(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    precision: Any


class XwPlusB(Op[DenseOptions]):
    transparent = True

    def __call__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        b: ArrayLike,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        x: A vector, a matrix, or a matrix with leading batch axes.
        w: A matrix of shape `(inputs, outputs)`, with the float type of `x`.
        b: A vector with one entry for each output, with the float type of `x`.
        transpose_a: `x` is a matrix given as `(inputs, batch)`.
        transpose_b: `w` is given as `(outputs, inputs)`.
        """
        request = self._request(self.arguments(), transpose_a, transpose_b, x=x, w=w, b=b)
        return self.run(request, implementation)

    def bp(
        self,
        x: ArrayLike,
        w: ArrayLike,
        b: ArrayLike,
        grad: ArrayLike,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        implementation: Implementation = None,
    ) -> tuple[Array, Array, Array]:
        """Returns the gradients of `x`, `w` and `b`, each in its own input's layout."""
        check = self.arguments(bp=True)
        options, operands = self._request(check, transpose_a, transpose_b, x=x, w=w, b=b)
        _, typed_grad = _of_one_dtype(Arguments(check.op), x=operands[0], grad=grad)
        return self.run_bp(Request(options, operands), typed_grad, implementation)

    def _request(
        self, check: Arguments, transpose_a: bool, transpose_b: bool, **arrays: ArrayLike
    ) -> Request[DenseOptions]:
        x, w, b = _of_one_dtype(check, **arrays)
        # Captured now: the precision context may have ended by the backward pass.
        precision = jax.default_matmul_precision.value or lax.Precision.DEFAULT
        flags = check.flag("transpose_a", transpose_a), check.flag("transpose_b", transpose_b)
        options = DenseOptions(*flags, precision)
        if w.ndim != 2:
            raise ValueError(f"{check.op}: w must be a matrix, got shape {w.shape}")
        if x.ndim == 0 or (options.transpose_a and x.ndim != 2):
            needed = "a matrix when transpose_a is set" if x.ndim else "a vector or more"
            raise ValueError(f"{check.op}: x must be {needed}, got shape {x.shape}")
        inputs, outputs = w.shape[::-1] if options.transpose_b else w.shape
        if x.shape[0 if options.transpose_a else -1] != inputs:
            raise ValueError(
                f"{check.op}: x must have {inputs} inputs along its "
                f"{'first' if options.transpose_a else 'last'} axis to match w of shape {w.shape} "
                f"(transpose_b={options.transpose_b}), got shape {x.shape}"
            )
        check.require_shape("b", b, (outputs,), "one output row")
        return Request(options, (x, w, b))

    def forward(self, options: DenseOptions, x: Array, w: Array, b: Array) -> Results:
        inputs = [0 if options.transpose_a else x.ndim - 1]
        product = _contract(options, x, w, inputs, [int(options.transpose_b)])
        return [(product + jnp.broadcast_to(upcast(b), product.shape)).astype(x.dtype)]

    def backward(
        self,
        options: DenseOptions,
        grad: Array,
        saved: Sequence[Array],
        x: Array,
        w: Array,
        b: Array,
    ) -> Gradients:
        batch = list(range(grad.ndim - 1))
        dx = _contract(options, grad, w, [grad.ndim - 1], [int(not options.transpose_b)])
        dw = _contract(options, x, grad, [1] if options.transpose_a else batch, batch)
        db = upcast(grad).sum(batch)
        return dx.T if options.transpose_a else dx, dw.T if options.transpose_b else dw, db

    def output_spec(self, options: DenseOptions, x: Spec, w: Spec, b: Spec) -> Spec:
        batch = x[1:] if options.transpose_a else x[:-1]
        outputs = w[0 if options.transpose_b else 1]
        # A mesh axis cannot split both: the batch keeps it, and the weights are gathered.
        shared = set(jax.tree.leaves(batch)) & set(jax.tree.leaves(outputs))
        return (*batch, None if shared else outputs)


def _of_one_dtype(check: Arguments, **values: Any) -> list[Any]:
    arrays = check.floats_together(**values)
    if len({array.dtype for array in arrays}) > 1:
        given = ", ".join(f"{name} {x.dtype}" for name, x in zip(values, arrays, strict=True))
        raise TypeError(
            f"{check.op}: all arrays must have one dtype, got {given}; cast them to one"
        )
    return arrays


def _contract(
    options: DenseOptions, a: Array, b: Array, a_axes: list[int], b_axes: list[int]
) -> Array:
    numbers = (a_axes, b_axes), ((), ())
    return lax.dot_general(a, b, numbers, options.precision, compute_dtype(a.dtype))


xw_plus_b = XwPlusB(
    "xw_plus_b",
    """The dense layer `x @ w + b`.

    Half types accumulate in float32, in the gradient of `b` too. Both directions use the
    `jax.default_matmul_precision` that is in force at the call.

    Example:
        >>> jaxops.xw_plus_b([1.0, 2.0], [[1.0, 0.0], [10.0, 1.0]], [0.5, 0.5])
        Array([21.5,  2.5], dtype=float32)
    """,
)
xw_plus_b_bp = public_bp(xw_plus_b.bp)
