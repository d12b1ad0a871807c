"""The first-order linear recurrence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arguments import Arguments, ArrayLike, compute_dtype, promoted_dtype
from jaxops._core.binding import Gradients, Results
from jaxops._core.kernels import run_kernel
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sharding import Spec
from jaxops._numerics.extended import Extended, Number, NumberType
from jaxops._numerics.rescue import plain_or_extended
from jaxops._numerics.scan_axis import ScanAxis
from jaxops._numerics.views import View

Lift = Callable[[Array], Number]


class RecurrenceOptions(NamedTuple):
    axis: int
    reverse: bool


class _Problem:
    """The operands in one dtype: the gates in the shape of `b`, and one step of initial state."""

    def __init__(
        self, options: RecurrenceOptions, a: Array, b: Array, initial: Array | None
    ) -> None:
        self.scan_axis, self.view = ScanAxis(*options), View(b.shape, (options.axis,))
        self.result_dtype = promoted_dtype(*jax.tree.leaves((a, b, initial)))
        self.dtype = compute_dtype(self.result_dtype)
        self.a, self.b, self.initial = self.full(a), self.full(b), self.step(initial)
        self.a_shape, self.initial_shape = a.shape, None if initial is None else initial.shape

    def full(self, x: Array | None) -> Array:
        return jnp.broadcast_to(0 if x is None else x, self.view.shape).astype(self.dtype)

    def step(self, x: Array | None) -> Array:
        return jnp.broadcast_to(0 if x is None else x, self.view.other_sizes).astype(self.dtype)

    def solve(self, rule: Callable[[Lift], Any], *terms: Array) -> Any:
        def in_type(number: NumberType) -> Any:
            return rule(functools.partial(number.of, erasable=True))  # a zero gate resets a NaN

        return plain_or_extended(in_type, self.scan_axis, self.a, self.b, self.initial, *terms)

    def states(self, lift: Lift, inputs: Number, initial: Array) -> Number:
        gains, states = self.scan_axis.recurrence(lift(self.a), inputs)
        return gains.times(lift(jnp.expand_dims(initial, self.scan_axis.axis))).plus(states)

    def previous_states(self, lift: Lift) -> Number:
        states = self.states(lift, lift(self.b), self.initial)
        is_first = self.scan_axis.shift(jnp.zeros(self.view.shape, bool), True)
        start = lift(jnp.expand_dims(self.initial, self.scan_axis.axis))
        shifted = self.scan_axis.shift(states, states.zero())
        return jax.tree.map(lambda x, y: jnp.where(is_first, x, y), start, shifted)

    def initial_gradient(self, lift: Lift, adjoint: Number) -> Array:
        def first(x: Array) -> Array:  # a slice, which is empty if there are no steps
            x = lax.rev(x, [axis]) if self.scan_axis.reverse else x
            return lax.slice_in_dim(x, 0, jax.core.min_dim(self.view.length, 1), axis=axis)

        axis = self.scan_axis.axis
        return lift(first(self.a)).times(jax.tree.map(first, adjoint)).value().sum(axis)

    def kernel_inputs(self, *others: Array) -> list[Array]:
        arrays = [self.view.for_kernel(x) for x in (self.a, self.b, *others)]
        return [*arrays, self.initial.reshape(self.view.slices_shape)]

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
    return x.sum([axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)


class LinearRecurrence(Op[RecurrenceOptions]):
    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        axis: int = 0,
        *,
        reverse: bool = False,
        initial: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        a: The gates, which broadcast to `b`.
        b: The inputs. The result has their shape, and the promotion of all the dtypes.
        axis: The axis of time.
        reverse: Run from the last step to the first, so that `h[t]` follows from `h[t+1]`.
        initial: The state before the first step, which broadcasts to `b` without `axis`. None
            is zero.
        """
        request = self._request(self.arguments(), a, b, axis, reverse, initial)
        return self.run(request, implementation)

    def bp(
        self,
        a: ArrayLike,
        b: ArrayLike,
        grad: ArrayLike,
        axis: int = 0,
        *,
        reverse: bool = False,
        initial: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> tuple[Array, ...]:
        """Returns the gradients of `a` and `b`, then that of `initial` if it is given."""
        request = self._request(self.arguments(bp=True), a, b, axis, reverse, initial)
        return tuple(jax.tree.leaves(self.run_bp(request, grad, implementation)))

    def _request(
        self,
        check: Arguments,
        a: ArrayLike,
        b: ArrayLike,
        axis: int,
        reverse: bool,
        initial: ArrayLike | None,
    ) -> Request[RecurrenceOptions]:
        optional = {} if initial is None else {"initial": initial}
        gates, inputs, *start = check.floats_together(a=a, b=b, **optional)
        options = RecurrenceOptions(check.axis(axis, inputs.ndim), check.flag("reverse", reverse))
        check.require_broadcast("a", gates, inputs.shape, "b")
        if start:
            step_shape = View(inputs.shape, (options.axis,)).other_sizes
            check.require_broadcast("initial", start[0], step_shape, "one step of b")
        return Request(options, (gates, inputs, start[0] if start else None))

    def forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        problem = _Problem(options, *operands)
        states = problem.solve(
            lambda lift: problem.states(lift, lift(problem.b), problem.initial).value()
        )
        return [states.astype(problem.result_dtype)]

    def backward(
        self, options: RecurrenceOptions, grad: Array, saved: Sequence[Array], *operands: Any
    ) -> Gradients:
        problem = _Problem(options, *operands)
        grad = problem.full(grad)

        def rule(lift: Lift) -> tuple[Array, Array, Array]:
            adjoint = problem.scan_axis.adjoint(lift(problem.a), lift(grad))
            da = adjoint.times_or_zero(problem.previous_states(lift))
            return da.value(), adjoint.value(), problem.initial_gradient(lift, adjoint)

        return problem.gradients(*problem.solve(rule, grad))

    def tangent(self, options: RecurrenceOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        problem = _Problem(options, *operands)
        da, db, dinitial = *map(problem.full, tangents[:2]), problem.step(tangents[2])

        def rule(lift: Lift) -> Array:
            inputs = lift(db)
            if tangents[0] is not None:
                inputs = lift(da).times(problem.previous_states(lift)).plus(inputs)
            return problem.states(lift, inputs, dinitial).value()

        return problem.solve(rule, da, db, dinitial)

    def has_kernel(self, options: RecurrenceOptions, *operands: Any) -> bool:
        return True

    def native_forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        problem = _Problem(options, *operands)
        shapes = [problem.view.kernel_shape]
        (states,) = run_kernel(self.name, problem.kernel_inputs(), shapes, False, options.reverse)
        return [problem.view.restore(states).astype(problem.result_dtype)]

    def native_backward(
        self, options: RecurrenceOptions, grad: Array, saved: Sequence[Array], *operands: Any
    ) -> Gradients:
        problem = _Problem(options, *operands)
        inputs, shapes = problem.kernel_inputs(problem.full(grad)), [problem.view.kernel_shape] * 2
        results = run_kernel(f"{self.name}_bp", inputs, shapes, False, options.reverse)
        da, db = map(problem.view.restore, results)
        lift = functools.partial(Extended.of, erasable=True)
        return problem.gradients(da, db, problem.initial_gradient(lift, lift(db)))

    def output_spec(self, options: RecurrenceOptions, a: Spec, b: Spec, initial: Any) -> Spec:
        return a if len(a) == len(b) and not any(b) else b


linear_recurrence = LinearRecurrence(
    "linear_recurrence",
    """`h[t] = a[t] * h[t-1] + b[t]`, for every `t` along `axis`.

    A zero gate is a hard reset, whatever the state held. The state is kept in float32 or wider.

    Example:
        >>> jaxops.linear_recurrence([0.5, 0.5, 0.0, 0.5], [jnp.inf, 1.0, 2.0, 1.0])
        Array([inf, inf,  2.,  2.], dtype=float32)
    """,
)
linear_recurrence_bp = public_bp(linear_recurrence.bp)
