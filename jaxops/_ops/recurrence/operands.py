"""Broadcasts the recurrence's operands for a back end, and sums their gradients back."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import Gradients
from jaxops._core.dtypes import compute_dtype
from jaxops._numerics.extended import Number, NumberType
from jaxops._numerics.floats import guarded_sum
from jaxops._numerics.scan_axis import ScanAxis
from jaxops._numerics.views import View
from jaxops._ops.recurrence.contract import RecurrenceOptions


def lift(number: NumberType, x: Array) -> Number:
    return number.of(x, erasable=True)  # a zero gate resets a NaN


class Operands:
    """All in one dtype: the gates in the shape of `b`, and one step of initial state."""

    def __init__(
        self, options: RecurrenceOptions, a: Array, b: Array, initial: Array | None
    ) -> None:
        self.scan_axis = ScanAxis(options.axis, options.reverse)
        self.view = View(b.shape, (options.axis,))
        self.dtype = compute_dtype(options.dtypes.promoted)
        self.a, self.b, self.initial = self.full(a), self.full(b), self.step(initial)
        self.a_shape, self.initial_shape = a.shape, None if initial is None else initial.shape

    def full(self, x: Array | None) -> Array:
        return jnp.broadcast_to(0 if x is None else x, self.view.shape).astype(self.dtype)

    def step(self, x: Array | None) -> Array:
        return jnp.broadcast_to(0 if x is None else x, self.view.other_sizes).astype(self.dtype)

    def initial_gradient(self, number: NumberType, db: Number) -> Array:
        def first(x: Array) -> Array:  # a slice, which is empty if there are no steps
            x = lax.rev(x, [axis]) if self.scan_axis.reverse else x
            return lax.slice_in_dim(x, 0, jax.core.min_dim(self.view.length, 1), axis=axis)

        axis = self.scan_axis.axis
        return lift(number, first(self.a)).times(jax.tree.map(first, db)).value().sum(axis)

    def gradients(self, da: Array, db: Array, dinitial: Array) -> Gradients:
        shape = self.initial_shape
        return (
            _summed_to(da, self.a_shape),
            db,
            None if shape is None else _summed_to(dinitial, shape),
        )


def _summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return (guarded_sum(lambda x: x.sum(axes), x) if axes else x).reshape(shape)
