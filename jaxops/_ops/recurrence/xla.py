"""The portable path of the recurrence."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._numerics.extended import Number, NumberType
from jaxops._numerics.rescue import plain_or_extended
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands, lift


class _Recurrence(Operands):
    def solve(self, rule: Callable[[NumberType], Any], *terms: Array) -> Any:
        return plain_or_extended(rule, self.scan_axis, self.a, self.b, self.initial, *terms)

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
        recurrence = _Recurrence(options, *operands)

        def rule(number: NumberType) -> Array:
            return recurrence.states(number, lift(number, recurrence.b), recurrence.initial).value()

        return recurrence.solve(rule), {}

    def backward(
        self, options: RecurrenceOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        recurrence = _Recurrence(options, *operands)
        grad = recurrence.full(grad)

        def rule(number: NumberType) -> tuple[Array, Array, Array]:
            db = recurrence.scan_axis.adjoint(lift(number, recurrence.a), lift(number, grad))
            da = db.times_or_zero(recurrence.previous_states(number))
            return da.value(), db.value(), recurrence.initial_gradient(number, db)

        return recurrence.gradients(*recurrence.solve(rule, grad))

    def tangent(self, options: RecurrenceOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        recurrence = _Recurrence(options, *operands)
        da, db, dinitial = *map(recurrence.full, tangents[:2]), recurrence.step(tangents[2])

        def rule(number: NumberType) -> Array:
            inputs = lift(number, db)
            if tangents[0] is not None:
                inputs = lift(number, da).times(recurrence.previous_states(number)).plus(inputs)
            return recurrence.states(number, inputs, dinitial).value()

        return recurrence.solve(rule, da, db, dinitial)
