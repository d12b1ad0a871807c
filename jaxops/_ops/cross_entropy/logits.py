"""From the logits of some tokens to their losses, and to the logits' gradient.

The label's exponential is kept apart from the sum of its *rivals*, the other classes. Beside it,
they would be rounded away for a confident token, whose loss and gradient would then be zero.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.sums import opaque_product
from jaxops._numerics.floats import gap_below


class Summary(NamedTuple):
    """All that the loss needs of a token's logits. A *gap* is a logit less their peak."""

    peak: Array  # before the temperature
    gap: Array  # the label's
    rivals: Array  # the sum of their gaps' exponentials
    mean_gap: Array  # or zero if there is no smoothing
    expected_gap: Array  # under the softmax, or zero if there are no statistics

    @property
    def own(self) -> Array:
        return jnp.exp(self.gap)

    @property
    def total(self) -> Array:
        return self.own + self.rivals

    @property
    def surprise(self) -> Array:
        """Minus the log of the label's probability."""
        is_likely = self.own > self.rivals
        odds = self.rivals / jnp.where(is_likely, self.own, 1)
        return jnp.where(is_likely, jnp.log1p(odds), jnp.log(self.total) - self.gap)


class Cotangents(NamedTuple):
    """Of each token's loss and statistics. None stands for zeros."""

    loss: Array
    log_probs: Array | None = None
    entropy: Array | None = None
    logsumexp: Array | None = None


class Slopes(NamedTuple):
    """For each token, the parts of its logits' gradient."""

    at_label: Array
    at_peak: Array  # a rival has this times the exponential of its gap
    spread: Array  # shared evenly among the classes
    per_gap: Array | None  # what a rival's gap adds to `at_peak`


class Loss(NamedTuple):
    label_smoothing: float
    z_loss: float
    soft_cap: float | None
    temperature: float

    def logsumexp(self, summary: Summary) -> Array:
        return summary.peak / self.temperature + jnp.log(summary.total)

    def of(self, summary: Summary) -> Array:
        # A term with no weight is left out, since it may be infinite.
        terms = [
            (1 - self.label_smoothing, summary.surprise),
            (self.label_smoothing, jnp.log(summary.total) - summary.mean_gap),
            (self.z_loss, jnp.square(self.logsumexp(summary))),
        ]
        return functools.reduce(jnp.add, (weight * term for weight, term in terms if weight))

    def slopes(self, summary: Summary, cotangents: Cotangents) -> Slopes:
        """In the logits before the temperature."""
        of_loss, of_log_probs, of_entropy, of_logsumexp = cotangents
        of_surprise = of_loss if of_log_probs is None else of_loss - of_log_probs
        # Each class also has this times its probability.
        pull = jnp.zeros_like(of_loss) if of_logsumexp is None else of_logsumexp
        if self.z_loss:
            pull += of_loss * (2 * self.z_loss * self.logsumexp(summary))
        if of_entropy is not None:
            pull += of_entropy * summary.expected_gap
        inverse, spread = 1 / summary.total, of_loss * -self.label_smoothing
        at_label = (
            pull * (summary.own * inverse) - of_surprise * (summary.rivals * inverse) - spread
        )
        per_gap = None
        if of_entropy is not None:
            per_gap = -of_entropy * inverse
            at_label += per_gap * summary.own * _finite(summary.gap)
        slopes = Slopes(at_label, (of_surprise + pull) * inverse, spread, per_gap)
        return jax.tree.map(lambda part: part / self.temperature, slopes)


def _finite(gaps: Array) -> Array:
    """For a product with their exponentials, where -inf would make NaN of a zero."""
    return jnp.where(gaps == -jnp.inf, 0, gaps)


@dataclasses.dataclass(frozen=True)
class Logits:
    loss: Loss
    product: Array  # `x @ w`
    b: Array | None  # of the same rank
    labels: Array

    @functools.cached_property
    def _is_label(self) -> Array:
        classes = lax.broadcasted_iota(self.labels.dtype, self.product.shape, self.labels.ndim)
        return classes == self.labels[..., None]

    def _where_allowed(self, x: Array, otherwise: float) -> Array:
        return x if self.b is None else jnp.where(self.b == -jnp.inf, otherwise, x)

    @functools.cached_property
    def _capped(self) -> tuple[Array, Array | None]:
        """The logits, and their slopes if there is a cap."""
        logits = self.product if self.b is None else self.product + self.b
        if self.loss.soft_cap is None:
            return logits, None
        return _soft_capped(self._where_allowed(logits, 0), self.loss.soft_cap)

    @functools.cached_property
    def _values(self) -> Array:
        # A cap would bring back a class that is ruled out, and so would a product that overflows.
        return self._where_allowed(self._capped[0], -jnp.inf)

    @property
    def _classes(self) -> Array:
        ones = jnp.ones((1,) * self.labels.ndim + self.product.shape[-1:], self.product.dtype)
        return jnp.maximum(self._where_allowed(ones, 0).sum(-1), 1)

    def _gaps(self, values: Array, peak: Array) -> Array:
        gaps = gap_below(values, peak[..., None])
        return gaps if self.loss.temperature == 1 else gaps / self.loss.temperature

    def _gaps_of_rivals(self, peak: Array) -> Array:
        return self._gaps(jnp.where(self._is_label, -jnp.inf, self._values), peak)

    def _gap_at(self, classes: Array, peak: Array) -> Array:
        """NaN for a class that is too large."""
        if not self.product.shape[-1]:
            return jnp.full_like(peak, jnp.nan)
        chosen = jnp.take_along_axis(self._values, classes[..., None], -1, mode="fill")
        return self._gaps(chosen, peak)[..., 0]

    def summary(self) -> Summary:
        peak = lax.stop_gradient(self._values).max(-1, initial=-jnp.inf)
        gap, rivals = self._gap_at(jnp.maximum(self.labels, 0), peak), self._gaps_of_rivals(peak)
        zeros = jnp.zeros_like(peak)
        summary = Summary(peak, gap, jnp.exp(rivals).sum(-1), zeros, zeros)
        if self.loss.label_smoothing:
            gaps = self._where_allowed(self._gaps(self._values, peak), 0)
            summary = summary._replace(mean_gap=(gaps * (1 / self._classes)[..., None]).sum(-1))
        return summary

    def statistics(self, peak: Array) -> dict[str, Array]:
        """The entropy, the prediction and the expected gap."""
        if not self.product.shape[-1]:
            zeros = dict.fromkeys(["entropy", "expected_gap"], jnp.zeros_like(peak))
            return zeros | {"prediction": jnp.full_like(self.labels, -1)}
        top = lax.argmax(self._values, self.labels.ndim, np.int32)
        # As with the label, the others are summed apart, so that a small entropy is not lost.
        own, others = (
            self._gap_at(top, peak),
            dataclasses.replace(self, labels=top)._gaps_of_rivals(peak),
        )
        excess = jnp.exp(others).sum(-1) + jnp.expm1(own)
        weighted = (jnp.exp(others) * _finite(others)).sum(-1) + jnp.exp(own) * _finite(own)
        expected = weighted / (1 + excess)
        return {
            "entropy": jnp.log1p(excess) - expected,
            "prediction": top,
            "expected_gap": expected,
        }

    def gradient(self, peak: Array, slopes: Slopes) -> Array:
        """In `product`."""
        gaps, factors = self._gaps_of_rivals(peak), slopes.at_peak[..., None]
        if slopes.per_gap is not None:
            factors += slopes.per_gap[..., None] * _finite(gaps)
        of_rivals = jnp.exp(gaps) * factors
        gradient = jnp.where(self._is_label, slopes.at_label[..., None], of_rivals)
        if self.loss.label_smoothing:
            gradient += (slopes.spread / self._classes)[..., None]
        if (of_cap := self._capped[1]) is not None:
            gradient *= of_cap
        return self._where_allowed(gradient, 0)


def _soft_capped(logits: Array, cap: float) -> tuple[Array, Array]:
    """`cap * tanh(logits / cap)` and its slope, for a cap of any size."""
    if 2.0**-30 < cap < 2.0**30:
        share = jnp.tanh(logits / cap)
        return cap * share, (1 - share) * (1 + share)
    info = jnp.finfo(logits.dtype)
    straight = math.sqrt(float(info.eps))  # below this, tanh changes nothing
    # The cap and its inverse need not fit the dtype, so each is applied as two roots.
    root = math.sqrt(min(max(cap, float(info.tiny)), float(info.max) / straight))
    share = jnp.tanh(opaque_product(opaque_product(logits, 1 / root), 1 / root))
    capped = opaque_product(opaque_product(share, root), root)
    return jnp.where(jnp.abs(share) < straight, logits, capped), (1 - share) * (1 + share)
