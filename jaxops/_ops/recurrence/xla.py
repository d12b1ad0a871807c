"""The portable path of the recurrence."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._numerics.extended import Number
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands


class _Recurrence(Operands):
    def states(self, inputs: Number, initial: Array) -> Number:
        gains, states = self.scan_axis.recurrence(self.lift(self.a), inputs)
        return gains.times(self.lift(jnp.expand_dims(initial, self.scan_axis.axis))).plus(states)

    def previous_states(self) -> Number:
        states = self.states(self.lift(self.b), self.initial)
        is_first = self.scan_axis.shift(jnp.zeros(self.view.shape, bool), True)
        start = self.lift(jnp.expand_dims(self.initial, self.scan_axis.axis))
        shifted = self.scan_axis.shift(states, states.zero())
        return jax.tree.map(lambda x, y: jnp.where(is_first, x, y), start, shifted)


class PortableRecurrence(Portable[RecurrenceOptions]):
    def forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        recurrence = _Recurrence(options, *operands)
        return recurrence.states(recurrence.lift(recurrence.b), recurrence.initial).value(), {}

    def backward(
        self, options: RecurrenceOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        recurrence = _Recurrence(options, *operands)
        db = recurrence.scan_axis.adjoint(
            recurrence.lift(recurrence.a), recurrence.lift(recurrence.full(grad))
        )
        da = db.times_or_zero(recurrence.previous_states())
        return recurrence.gradients(da.value(), db.value(), recurrence.initial_gradient(db))

    def tangent(self, options: RecurrenceOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        recurrence = _Recurrence(options, *operands)
        da, db, dinitial = tangents
        inputs = recurrence.lift(recurrence.full(db))
        if da is not None:
            inputs = (
                recurrence.lift(recurrence.full(da))
                .times(recurrence.previous_states())
                .plus(inputs)
            )
        return recurrence.states(inputs, recurrence.step(dinitial)).value()
