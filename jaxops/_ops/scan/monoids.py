"""The portable rules of the inclusive scans. Arrays arrive in float32 or wider."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.extended import NumberType
from jaxops._numerics.floats import HEADROOM, gap_below, reciprocal_or_zero
from jaxops._numerics.rescue import plain_or_extended, quick_or_careful, running_products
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


class Sum(Monoid):
    name = "cumsum"
    identity = 0
    is_linear = True

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        sums = scan_axis.sums(x)
        if jnp.issubdtype(x.dtype, jnp.integer):
            return sums
        return quick_or_careful(
            jnp.isfinite(sums),
            sums,
            lambda: scan_axis.sums(x / HEADROOM) * HEADROOM,
            scan_axis.steps(x),
        )

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        return scan_axis.backwards().sums(grad)


class Product(Monoid):
    name = "cumprod"
    identity = 1

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return scan_axis.scan(lax.mul, x, 1)
        return running_products(scan_axis, x)

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        # What came before, times what follows: dividing the product by x would fail at a zero.
        def rule(number: NumberType) -> Array:
            after = scan_axis.adjoint(number.of(x), number.of(grad))
            return scan_axis.products_before(number.of(x)).times(after).value()

        return plain_or_extended(rule, scan_axis, x, grad)

    def tangent(self, scan_axis: ScanAxis, x: Array, moved: Array) -> Array:
        def rule(number: NumberType) -> Array:
            inputs = scan_axis.products_before(number.of(x)).times(number.of(moved))
            return scan_axis.recurrence(number.of(x), inputs)[1].value()

        return plain_or_extended(rule, scan_axis, x, moved)


class LogSumExp(Monoid):
    """Each prefix has its own shift: one for the whole line would underflow the early ones."""

    name = "cumlogsumexp"
    identity = -float("inf")
    keeps_integers = False

    def forward(self, scan_axis: ScanAxis, x: Array) -> Array:
        # The sum leaves out the 1 of its peak, so that log1p can keep what is far below it.
        def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
            peak, b_leads = jnp.maximum(a[0], b[0]), b[0] > a[0]
            share = jnp.exp(gap_below(jnp.minimum(a[0], b[0]), peak))
            leading, trailing = jnp.where(b_leads, b[1], a[1]), jnp.where(b_leads, a[1], b[1])
            return peak, leading + (1 + trailing) * share

        peaks, rest = scan_axis.scan(combine, (x, jnp.zeros_like(x)), (self.identity, 0))
        return peaks + jnp.log1p(rest)

    def backward(self, scan_axis: ScanAxis, x: Array, grad: Array) -> Array:
        peaks, totals = _shifted_sums(scan_axis, lax.stop_gradient(x), _own_weight(x))
        _, spread = _shifted_sums(scan_axis.backwards(), -peaks, grad * reciprocal_or_zero(totals))
        return jnp.exp(gap_below(x, peaks)) * spread


def _own_weight(x: Array) -> Array:
    """1, or 0 for -inf, with the derivatives of `exp(x - shift)` at `shift = x`."""
    return jnp.exp(gap_below(x, lax.stop_gradient(x)))


def _shifted_sums(scan_axis: ScanAxis, levels: Array, values: Array) -> tuple[Array, Array]:
    """The running peak of `levels`, and the running sum of `values * exp(levels - peak)`."""

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        share = jnp.exp(jnp.where(a[0] == b[0], 0, -jnp.abs(a[0] - b[0])))
        b_leads = b[0] > a[0]
        total = a[1] * jnp.where(b_leads, share, 1) + b[1] * jnp.where(b_leads, 1, share)
        return jnp.maximum(a[0], b[0]), total

    return scan_axis.scan(combine, (levels, values), (-float("inf"), 0))
