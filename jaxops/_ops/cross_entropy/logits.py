"""From the logits of some tokens to their losses, and to the logits' gradient.

The label's exponential is kept apart from the sum of its *rivals*, the other classes. Beside it,
they would be rounded away for a confident token, whose loss and gradient would then be zero.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.sums import opaque_product
from jaxops._numerics.floats import gap_below


class Summary(NamedTuple):
    """All that the loss needs of each token's logits."""

    chosen: Array  # the label's
    peak: Array
    rivals: Array  # the sum of their exponentials, over that of the peak
    mean_gap: Array  # below the peak, or zero if there is no smoothing

    @property
    def own(self) -> Array:
        """The label's exponential, over that of the peak."""
        return jnp.exp(gap_below(self.chosen, self.peak))

    @property
    def total(self) -> Array:
        return self.own + self.rivals

    @property
    def logsumexp(self) -> Array:
        return self.peak + jnp.log(self.total)

    @property
    def surprise(self) -> Array:
        """Minus the log of the label's probability."""
        is_likely = self.own > self.rivals
        odds = self.rivals / jnp.where(is_likely, self.own, 1)
        unlikely = jnp.log(self.total) - gap_below(self.chosen, self.peak)
        return jnp.where(is_likely, jnp.log1p(odds), unlikely)


class Slopes(NamedTuple):
    """For each token, the three parts of its logits' gradient."""

    at_label: Array
    at_peak: Array  # a rival has this times its exponential, over that of the peak
    spread: Array  # shared evenly among the classes


class Loss(NamedTuple):
    label_smoothing: float
    z_loss: float
    soft_cap: float | None

    def of(self, summary: Summary) -> Array:
        # A term with no weight is left out, since it may be infinite.
        terms = [
            (1 - self.label_smoothing, summary.surprise),
            (self.label_smoothing, jnp.log(summary.total) - summary.mean_gap),
            (self.z_loss, jnp.square(summary.logsumexp)),
        ]
        return functools.reduce(jnp.add, (weight * term for weight, term in terms if weight))

    def slopes(self, summary: Summary, scales: Array) -> Slopes:
        """Of the losses times `scales`."""
        at_peak, smoothing = 1 / summary.total, self.label_smoothing
        at_label = smoothing - summary.rivals * at_peak
        if self.z_loss:
            pull = 2 * self.z_loss * summary.logsumexp
            at_label += pull * summary.own * at_peak
            at_peak *= 1 + pull
        return Slopes(scales * at_label, scales * at_peak, scales * -smoothing)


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

    def _exponentials(self, peak: Array) -> Array:
        rivals = jnp.where(self._is_label, -jnp.inf, self._values)
        return jnp.exp(gap_below(rivals, peak[..., None]))

    def summary(self) -> Summary:
        peak = lax.stop_gradient(self._values).max(-1, initial=-jnp.inf)
        chosen = jnp.full_like(peak, jnp.nan)  # for a label that is too large
        if self.product.shape[-1]:
            places = jnp.maximum(self.labels, 0)[..., None]
            chosen = jnp.take_along_axis(self._values, places, -1, mode="fill")[..., 0]
        rivals, mean_gap = self._exponentials(peak).sum(-1), jnp.zeros_like(chosen)
        if self.loss.label_smoothing:
            gaps = self._where_allowed(gap_below(self._values, peak[..., None]), 0)
            mean_gap = (gaps * (1 / self._classes)[..., None]).sum(-1)
        return Summary(chosen, peak, rivals, mean_gap)

    def gradient(self, peak: Array, slopes: Slopes) -> Array:
        """In `product`."""
        of_rivals = self._exponentials(peak) * slopes.at_peak[..., None]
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
