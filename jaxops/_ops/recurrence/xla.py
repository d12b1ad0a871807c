"""The portable path of the recurrence."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._numerics.extended import Number, evaluate
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands


class _Recurrence(Operands):
    """Its formulas take the gates, the inputs and the initial state first, as numbers."""

    def evaluate(self, formula: Callable[..., list[Number]], *others: Array) -> list[Array]:
        arrays = self.a, self.b, self.start(self.given[-1]), *others
        return evaluate(formula, *arrays, lift=self.lift)

    def start(self, initial: Array | None) -> Array:
        return jnp.expand_dims(self.step(initial), self.scan_axis.axis)

    def states(self, a: Number, b: Number, start: Number) -> Number:
        gains, states = self.scan_axis.recurrence(a, b)
        return gains.times(start).plus(states)

    def previous_states(self, a: Number, b: Number, start: Number) -> Number:
        is_first = self.scan_axis.shift(jnp.zeros(self.view.shape, bool), True)
        shifted = self.scan_axis.shift(self.states(a, b, start), a.zero())
        return jax.tree.map(lambda x, y: jnp.where(is_first, x, y), start, shifted)


class PortableRecurrence(Portable[RecurrenceOptions]):
    def forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        recurrence = _Recurrence(options, *operands)
        return recurrence.evaluate(lambda *numbers: [recurrence.states(*numbers)])[0], {}

    def backward(
        self, options: RecurrenceOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        recurrence = _Recurrence(options, *operands)

        def formula(a: Number, b: Number, start: Number, grad: Number) -> list[Number]:
            db = recurrence.scan_axis.adjoint(a, grad)
            da = db.times_or_zero(recurrence.previous_states(a, b, start))
            return [da, db, recurrence.initial_gradient(a, db)]

        return recurrence.gradients(*recurrence.evaluate(formula, recurrence.full(grad)))

    def tangent(self, options: RecurrenceOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        recurrence, (of_a, of_b, of_initial) = _Recurrence(options, *operands), tangents

        def formula(a: Number, b: Number, start: Number, *moved: Number) -> list[Number]:
            da, db, dstart = moved
            if of_a is not None:
                db = da.times(recurrence.previous_states(a, b, start)).plus(db)
            return [recurrence.states(a, db, dstart)]

        moved = recurrence.full(of_a), recurrence.full(of_b), recurrence.start(of_initial)
        return recurrence.evaluate(formula, *moved)[0]
