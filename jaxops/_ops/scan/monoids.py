"""The portable rules of the inclusive scans. Arrays arrive in float32 or wider."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.sums import guarded_sum
from jaxops._core.target import current_target
from jaxops._numerics.extended import Extended, Number, evaluate
from jaxops._numerics.floats import gap_below
from jaxops._numerics.scan_axis import ScanAxis


class Monoid:
    name: ClassVar[str]  # kernels are named after it
    identity: ClassVar[float]
    keeps_integers: ClassVar[bool] = True
    is_linear: ClassVar[bool] = False
    # (scan axis, x, x's tangent) -> the result's tangent, where `backward` is not linear in form.
    tangent: ClassVar[Callable[..., Array] | None] = None

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        raise NotImplementedError

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        raise NotImplementedError

    def backward_of_one(self, x: Array, grad: Array) -> Array:
        """For sequences of one element, each of which is its own scan."""
        return grad


class Sum(Monoid):
    name = "cumsum"
    identity = 0
    is_linear = True

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        return guarded_sum(scan_axis.sums, x)

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        return self.forward(scan_axis.backwards(), grad)

    def tangent(self, scan_axis: ScanAxis, x: Array, moved: Array) -> Array:
        return self.forward(scan_axis, moved)


class Product(Monoid):
    name = "cumprod"
    identity = 1

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return scan_axis.scan(lax.mul, x, 1)
        return scan_axis.products(Extended.of(x)).value()

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        # What came before, times what follows: dividing the product by x would fail at a zero.
        def formula(x: Number, grad: Number) -> list[Number]:
            return [scan_axis.products_before(x).times(scan_axis.adjoint(x, grad))]

        return evaluate(formula, x, grad)[0]

    def tangent(self, scan_axis: ScanAxis, x: Array, moved: Array) -> Array:
        def formula(x: Number, moved: Number) -> list[Number]:
            return [scan_axis.recurrence(x, scan_axis.products_before(x).times(moved))[1]]

        return evaluate(formula, x, moved)[0]


class LogSumExp(Monoid):
    """Each prefix has its own shift: one for the whole line would underflow the early ones."""

    name = "cumlogsumexp"
    identity = -float("inf")
    keeps_integers = False

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        peaks, rest = _peaks_and_rest(scan_axis, x)
        return peaks + jnp.log1p(rest)

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        if current_target().is_differentiated:
            peaks, totals = _shifted_sums(scan_axis, lax.stop_gradient(x), _own_weight(x))
            totals = jnp.where(totals == 0, 1, totals)
        else:  # XLA merges this with the forward pass
            peaks, rest = _peaks_and_rest(scan_axis, x)
            totals = 1 + rest

        def pull(shares: Array) -> Array:
            levels, spread = _shifted_sums(scan_axis.backwards(), -peaks, shares)
            # Peaks only rise, so `levels` is `-peaks` again, and is at hand where `spread` is.
            return jnp.exp(gap_below(x, -levels)).astype(spread.dtype) * spread

        # In float64, it would move more bytes than plain JAX's scan does.
        if current_target().is_gpu and x.dtype == jnp.float32:
            return pull(grad / totals)
        return guarded_sum(pull, grad / totals)

    def backward_of_one(self, x: Array, grad: Array) -> Array:
        return grad * jnp.where(jnp.isnan(x), x, (x != -jnp.inf).astype(x.dtype))


def _peaks_and_rest(scan_axis: ScanAxis, x: Array) -> tuple[Array, Array]:
    """The running peak, and the running sum of `exp(x - peak)` less the peak's own 1.

    Without that 1, log1p can keep what is far below the peak.
    """

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        peak, b_leads = jnp.maximum(a[0], b[0]), b[0] > a[0]
        share = jnp.exp(gap_below(jnp.minimum(a[0], b[0]), peak))
        leading, trailing = jnp.where(b_leads, b[1], a[1]), jnp.where(b_leads, a[1], b[1])
        return peak, leading + (1 + trailing) * share

    return scan_axis.scan(combine, (x, jnp.zeros_like(x)), (-float("inf"), 0))


def _own_weight(x: Array) -> Array:
    """1, or 0 for -inf, with the derivatives of `exp(x - shift)` at `shift = x`."""
    return jnp.exp(gap_below(x, lax.stop_gradient(x)))


def _shifted_sums(scan_axis: ScanAxis, levels: Array, values: Array) -> tuple[Array, Array]:
    """The running peak of `levels`, and the running sum of `values * exp(levels - peak)`."""

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        share = jnp.exp(jnp.where(a[0] == b[0], 0, -jnp.abs(a[0] - b[0])))
        share, b_leads = share.astype(values.dtype), b[0] > a[0]
        total = a[1] * jnp.where(b_leads, share, 1) + b[1] * jnp.where(b_leads, 1, share)
        return jnp.maximum(a[0], b[0]), total

    return scan_axis.scan(combine, (levels, values), (-float("inf"), 0))
