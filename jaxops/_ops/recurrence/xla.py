"""The portable path of the recurrence."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._numerics.extended import Number, NumberType, number_type
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands, lift


class _Recurrence(Operands):
    def states(self, number: NumberType, inputs: Number, initial: Array) -> Number:
        gains, states = self.scan_axis.recurrence(lift(number, self.a), inputs)
        return gains.times(lift(number, jnp.expand_dims(initial, self.scan_axis.axis))).plus(states)

    def previous_states(self, number: NumberType) -> Number:
        states = self.states(number, lift(number, self.b), self.initial)
        is_first = self.scan_axis.shift(jnp.zeros(self.view.shape, bool), True)
        start = lift(number, jnp.expand_dims(self.initial, self.scan_axis.axis))
        shifted = self.scan_axis.shift(states, states.zero())
        return jax.tree.map(lambda x, y: jnp.where(is_first, x, y), start, shifted)


class PortableRecurrence(Portable[RecurrenceOptions]):
    def forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        recurrence, number = _Recurrence(options, *operands), number_type()
        return recurrence.states(number, lift(number, recurrence.b), recurrence.initial).value(), {}

    def backward(
        self, options: RecurrenceOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        recurrence, number = _Recurrence(options, *operands), number_type()
        db = recurrence.scan_axis.adjoint(
            lift(number, recurrence.a), lift(number, recurrence.full(grad))
        )
        da = db.times_or_zero(recurrence.previous_states(number))
        return recurrence.gradients(da.value(), db.value(), recurrence.initial_gradient(number, db))

    def tangent(self, options: RecurrenceOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        recurrence, number = _Recurrence(options, *operands), number_type()
        da, db, dinitial = tangents
        inputs = lift(number, recurrence.full(db))
        if da is not None:
            inputs = (
                lift(number, recurrence.full(da))
                .times(recurrence.previous_states(number))
                .plus(inputs)
            )
        return recurrence.states(number, inputs, recurrence.step(dinitial)).value()
