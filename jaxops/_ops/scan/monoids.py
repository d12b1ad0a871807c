"""The portable rules of the inclusive scans. Elements arrive in float32 or wider."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import RULES, Rule
from jaxops._core.sums import best_try, tries
from jaxops._core.target import current_target
from jaxops._numerics.floats import gap_below
from jaxops._numerics.number_scans import (
    Numbers,
    adjoint,
    evaluate_steps,
    products,
    recurrence,
    running_products,
    times,
)
from jaxops._numerics.scan_axis import ScanAxis, Steps, each, some

Elements = Steps[Array]
_Shifted = tuple[Array, tuple[Array, ...]]  # a level, and values that count `exp(level)` times


class Monoid:
    name: ClassVar[str]  # kernels are named after it
    identity: ClassVar[float]
    keeps_integers: ClassVar[bool] = True
    is_linear: ClassVar[bool] = False
    rereading_rules: ClassVar[tuple[Rule, ...]] = ()  # see `Portable`
    # (scan axis, x, x's tangent) -> the result's tangent, where `backward` is not linear in form.
    tangent: ClassVar[Callable[..., Elements] | None] = None

    def forward(self, scan_axis: ScanAxis, x: Elements) -> Elements:
        raise NotImplementedError

    def backward(self, scan_axis: ScanAxis, x: Elements, grad: Elements) -> Elements:
        raise NotImplementedError

    def backward_of_one(self, x: Array, grad: Array) -> Array:
        """For sequences of one element, each of which is its own scan."""
        return grad


class Sum(Monoid):
    name = "cumsum"
    identity = 0
    is_linear = True

    def forward(self, scan_axis: ScanAxis, x: Elements) -> Elements:
        terms = each(tries, x)
        if scan_axis.boundaries is None:
            sums = each(lambda parts: tuple(map(scan_axis.running_sum, parts)), terms)
        else:
            sums = scan_axis.scan(lambda a, b: tuple(map(lax.add, a, b)), terms, _zeros(terms))
        return each(lambda totals: best_try(*totals), sums)

    def backward(self, scan_axis: ScanAxis, x: Elements, grad: Elements) -> Elements:
        return self.forward(scan_axis.backwards(), grad)

    def tangent(self, scan_axis: ScanAxis, x: Elements, moved: Elements) -> Elements:
        return self.forward(scan_axis, moved)


class Product(Monoid):
    name = "cumprod"
    identity = 1
    rereading_rules = RULES  # which read mantissas and exponents apart

    def forward(self, scan_axis: ScanAxis, x: Elements) -> Elements:
        if jnp.issubdtype(some(x).dtype, jnp.integer):
            return scan_axis.scan(lax.mul, x, 1)
        return running_products(scan_axis, x)

    def backward(self, scan_axis: ScanAxis, x: Elements, grad: Elements) -> Elements:
        # What came before, times what follows: dividing the product by x would fail at a zero.
        def formula(x: Numbers, grad: Numbers) -> list[Numbers]:
            return [times(products(scan_axis, x, exclusive=True), adjoint(scan_axis, x, grad))]

        return evaluate_steps(formula, x, grad)[0]

    def tangent(self, scan_axis: ScanAxis, x: Elements, moved: Elements) -> Elements:
        def formula(x: Numbers, moved: Numbers) -> list[Numbers]:
            return [recurrence(scan_axis, x, times(products(scan_axis, x, exclusive=True), moved))]

        return evaluate_steps(formula, x, moved)[0]


class LogSumExp(Monoid):
    """Each prefix has its own shift: one for the whole line would underflow the early ones."""

    name = "cumlogsumexp"
    identity = -float("inf")
    keeps_integers = False
    rereading_rules = "backward", "tangent"

    def forward(self, scan_axis: ScanAxis, x: Elements) -> Elements:
        return each(lambda pair: pair[0] + jnp.log1p(pair[1]), _peaks_and_rest(scan_axis, x))

    def backward(self, scan_axis: ScanAxis, x: Elements, grad: Elements) -> Elements:
        if current_target().is_differentiated:
            weights: Steps[_Shifted] = each(lambda x: (lax.stop_gradient(x), (_own_weight(x),)), x)
            sums = _shifted_sums(scan_axis, weights)
            prefixes = each(lambda pair: (pair[0], jnp.where(pair[1][0] == 0, 1, pair[1][0])), sums)
        else:  # XLA merges its first pass with the forward rule's
            prefixes = each(lambda pair: (pair[0], 1 + pair[1]), _peaks_and_rest(scan_axis, x))

        def share(prefix: tuple[Array, Array], grad: Array) -> _Shifted:
            peak, total = prefix
            return -peak, tries(grad / total)

        def gradient(x: Array, spread: _Shifted) -> Array:
            # Peaks only rise, so `level` is `-peak` again, and is at hand where `totals` are.
            level, totals = spread
            weight = jnp.exp(gap_below(x, -level))
            return best_try(*(weight.astype(total.dtype) * total for total in totals))

        return each(gradient, x, _shifted_sums(scan_axis.backwards(), each(share, prefixes, grad)))

    def backward_of_one(self, x: Array, grad: Array) -> Array:
        return grad * jnp.where(jnp.isnan(x), x, (x != -jnp.inf).astype(x.dtype))


def _zeros(steps: Steps[Any]) -> Any:
    return jax.tree.map(lambda _: 0, some(steps))


def _peaks_and_rest(scan_axis: ScanAxis, x: Elements) -> Steps[tuple[Array, Array]]:
    """The running peak, and the running sum of `exp(x - peak)` less the peak's own 1.

    Without that 1, log1p can keep what is far below the peak.
    """

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        peak, b_leads = jnp.maximum(a[0], b[0]), b[0] > a[0]
        share = jnp.exp(gap_below(jnp.minimum(a[0], b[0]), peak))
        leading, trailing = jnp.where(b_leads, b[1], a[1]), jnp.where(b_leads, a[1], b[1])
        return peak, leading + (1 + trailing) * share

    return scan_axis.scan(combine, each(lambda x: (x, jnp.zeros_like(x)), x), (-float("inf"), 0))


def _own_weight(x: Array) -> Array:
    """1, or 0 for -inf, with the derivatives of `exp(x - shift)` at `shift = x`."""
    return jnp.exp(gap_below(x, lax.stop_gradient(x)))


def _shifted_sums(scan_axis: ScanAxis, terms: Steps[_Shifted]) -> Steps[_Shifted]:
    """The running peak of the levels, and the running sums of `values * exp(level - peak)`."""

    def combine(a: _Shifted, b: _Shifted) -> _Shifted:
        share = jnp.exp(jnp.where(a[0] == b[0], 0, -jnp.abs(a[0] - b[0])))
        share, b_leads = share.astype(b[1][0].dtype), b[0] > a[0]
        of_a, of_b = jnp.where(b_leads, share, 1), jnp.where(b_leads, 1, share)
        return jnp.maximum(a[0], b[0]), jax.tree.map(lambda x, y: x * of_a + y * of_b, a[1], b[1])

    return scan_axis.scan(combine, terms, (-float("inf"), _zeros(terms)[1]))
