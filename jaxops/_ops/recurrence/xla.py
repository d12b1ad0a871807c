"""The portable path of the recurrence."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import RULES, Gradients, Portable, Residuals, Results, Rule
from jaxops._core.dtypes import is_float
from jaxops._numerics import number_scans
from jaxops._numerics.number_scans import Numbers, adjoint, evaluate_steps, times
from jaxops._numerics.scan_axis import Steps, each, some, whole
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands


class _Recurrence(Operands):
    """Its formulas take the gates, the inputs and the initial state first, as numbers."""

    def __init__(self, options: RecurrenceOptions, *operands: Any) -> None:
        super().__init__(options, *operands)
        self.scan_axis = self.scan_axis.in_blocks()

    def evaluate(
        self, formula: Callable[..., list[Numbers]], *others: Steps[Array]
    ) -> list[Steps[Array]]:
        a, b, initial = self.given
        arrays = self.read(a, fill=1), self.read(b), self.start(initial), *others
        return evaluate_steps(formula, *arrays, lift=self.lift)

    def read(self, x: Array | None, fill: float = 0) -> Steps[Array]:
        return self.scan_axis.read(x, fill, self.full)

    def start(self, initial: Array | None) -> Steps[Array]:
        return whole(jnp.expand_dims(self.step(initial), self.scan_axis.axis))

    def states(self, a: Numbers, b: Numbers, start: Numbers, exclusive: bool = False) -> Numbers:
        first = None if self.given[-1] is None else some(start)
        return number_scans.recurrence(self.scan_axis, a, b, first, exclusive)

    def write_gradient(self, dx: Steps[Array], x: Array) -> Array:
        """What is summed further is not rounded to a half type first."""
        is_final = x.shape == self.view.shape and is_float(self.b)
        return self.scan_axis.write(dx, x.dtype if is_final else self.dtype)


class PortableRecurrence(Portable[RecurrenceOptions]):
    def rereading_rules(self, options: RecurrenceOptions) -> Collection[Rule]:
        return RULES  # which read mantissas and exponents apart

    def forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        recurrence = _Recurrence(options, *operands)
        (states,) = recurrence.evaluate(lambda *numbers: [recurrence.states(*numbers)])
        return recurrence.scan_axis.write(states, options.dtypes.promoted), {}

    def backward(
        self, options: RecurrenceOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        recurrence = _Recurrence(options, *operands)
        scan_axis = recurrence.scan_axis

        def formula(a: Numbers, b: Numbers, start: Numbers, grad: Numbers) -> list[Numbers]:
            previous = recurrence.states(a, b, start, exclusive=True)
            db = adjoint(scan_axis, a, grad)
            da = each(lambda x, y: x.times_or_zero(y), db, previous)
            return [da, db, recurrence.initial_gradient(a, db)]

        *per_step, dinitial = recurrence.evaluate(formula, recurrence.read(grad))
        da, db = map(recurrence.write_gradient, per_step, operands)
        return recurrence.gradients(da, db, scan_axis.write(dinitial, recurrence.dtype))

    def tangent(self, options: RecurrenceOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        recurrence, (of_a, of_b, of_initial) = _Recurrence(options, *operands), tangents

        def formula(a: Numbers, b: Numbers, start: Numbers, *moved: Numbers) -> list[Numbers]:
            da, db, dstart = moved
            if of_a is not None:
                previous = recurrence.states(a, b, start, exclusive=True)
                db = each(lambda x, y: x.plus(y), times(da, previous), db)
            return [recurrence.states(a, db, dstart)]

        moved = recurrence.read(of_a), recurrence.read(of_b), recurrence.start(of_initial)
        (tangent,) = recurrence.evaluate(formula, *moved)
        return recurrence.scan_axis.write(tangent, recurrence.dtype)
