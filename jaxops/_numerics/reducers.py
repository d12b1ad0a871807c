"""The portable rules of the reductions, each written once for slices and for segments.

Arrays arrive in float32 or wider. A gradient rule, which may be differentiated again, is given
zeros for the dropped elements.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxops._core.ruled import Rules
from jaxops._numerics.floats import (
    HEADROOM,
    gap_below,
    opaque,
    reciprocal_or_zero,
    scale_of,
    sqrt_with_flat_zero,
)
from jaxops._numerics.groups import Groups
from jaxops._numerics.norms import directions, scaled_norm
from jaxops._numerics.rescue import quick_or_careful


@dataclasses.dataclass(frozen=True)
class Reducer(Rules):
    """`measure` gives `n_results` arrays of the groups' shape: the result, then what `gradient`
    needs. The kernel of the same name in `csrc/reducers.h` gives the same ones.
    """

    kernel: ClassVar[str | None] = None
    n_results: ClassVar[int] = 1
    # A value that changes nothing when it joins a group, if there is one.
    neutral: ClassVar[float | None] = None

    ddof: int = 0

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        raise NotImplementedError

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        raise NotImplementedError

    def saved(self, results: Sequence[Array]) -> Sequence[Array]:
        """No gradient needs the result alone, and saving it would keep the forward pass alive."""
        return results if self.n_results > 1 else ()


def _divided_sum(groups: Groups, x: Array, divisor: Array | float) -> Array:
    """`sum(x) / divisor`, even where a partial sum overflows."""

    def rescaled() -> Array:
        return groups.sum(x / HEADROOM) / divisor * HEADROOM

    quick = groups.sum(x) / divisor
    return quick_or_careful(jnp.isfinite(quick), quick, rescaled, x.size - quick.size)


class Sum(Reducer):
    kernel = "sum"
    keeps_integers = is_linear = True

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        is_integer = jnp.issubdtype(x.dtype, jnp.integer)
        return [groups.sum(x) if is_integer else _divided_sum(groups, x, 1)]

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return groups.spread(grad)


class Mean(Reducer):
    kernel = "mean"
    n_results = 2
    is_linear = True

    def divisor(self, size: Array) -> Array:
        return size

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        size = groups.size(x.dtype)
        divisor = self.divisor(jnp.maximum(size, 1))
        mean = jnp.where(size == 0, groups.undefined, _divided_sum(groups, x, divisor))
        return mean, jnp.broadcast_to(divisor, mean.shape)

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return groups.spread(grad / results[1])


class SqrtN(Mean):
    kernel = "sqrt_n"

    def divisor(self, size: Array) -> Array:
        return jnp.sqrt(size)


class Product(Reducer):
    kernel = "prod"
    keeps_integers = True
    neutral = 1

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        return [groups.product(x)]

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return groups.product_of_others(x, groups.spread(grad))

    def tangent(self, groups: Groups, x: Array, moved: Array) -> Array:
        return groups.sum(groups.product_of_others(x, moved))


class Max(Reducer):
    """The results are the extreme, and how many elements tie for it."""

    kernel = "max"
    n_results = 2
    keeps_integers = True

    def extreme(self, groups: Groups, x: Array) -> Array:
        return groups.max(x)

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        extreme = groups.with_nans(self.extreme(groups, x), x)
        dtype = jnp.float32 if jnp.issubdtype(x.dtype, jnp.integer) else x.dtype
        return extreme, groups.count(x == groups.spread(extreme), dtype)

    def is_extreme_element(self, groups: Groups, x: Array, results: Sequence[Array]) -> Array:
        """Where the gradient is not zero. In a group that holds NaN, it is NaN throughout."""
        extreme = groups.spread(results[0])
        return (x == extreme) | jnp.isnan(extreme)

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        extreme, ties = results
        share = grad / jnp.where(jnp.isnan(extreme), extreme, jnp.maximum(ties, 1))
        return jnp.where(self.is_extreme_element(groups, x, results), groups.spread(share), 0)


class Min(Max):
    kernel = "min"

    def extreme(self, groups: Groups, x: Array) -> Array:
        return groups.min(x)


class NormMax(Max):
    kernel = "norm_max"
    keeps_integers = False
    neutral = 0  # it ties only with a norm of zero, whose gradient is zero

    def extreme(self, groups: Groups, x: Array) -> Array:
        return jnp.maximum(groups.max(x), 0)

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        return super().measure(groups, jnp.abs(x))

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return jnp.sign(x) * super().gradient(groups, jnp.abs(x), grad, results)


class Norm1(Reducer):
    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        return [groups.sum(jnp.abs(x))]

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return jnp.sign(x) * groups.spread(grad)


class Norm2(Reducer):
    """The results are the norm, a power of two near it, and the norm divided by that."""

    kernel = "norm2"
    n_results = 3
    neutral = 0

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        scale, root = scaled_norm([(groups, x)])
        return scale * root, scale, root

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        (scaled,), root = directions([(groups, x)], *results[1:])
        return scaled * groups.spread(reciprocal_or_zero(root)) * groups.spread(grad)


class SquaredNorm(Reducer):
    kernel = "sqnorm"
    neutral = 0

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        quick = groups.sum(x * x)
        is_sound = ~(quick < jnp.finfo(x.dtype).tiny * HEADROOM**2)

        def rescaled() -> Array:  # squares that underflow one by one may add up to a number
            return groups.sum(jnp.square(x * opaque(HEADROOM, x))) / HEADROOM**2

        return [quick_or_careful(is_sound, quick, rescaled, x.size - quick.size)]

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return x * groups.spread(grad) * 2


class LogSumExp(Reducer):
    """The results are the value, the peak, and the sum of `exp(x - peak)` less one."""

    kernel = "logsumexp"
    n_results = 3
    neutral = -float("inf")

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        peak = groups.max(x)
        gaps = gap_below(x, groups.spread(peak))
        # Without the 1 of the peak in the sum, log1p keeps what is far below it.
        rest = groups.sum(jnp.where(gaps == 0, 0, jnp.exp(gaps)))
        rest += jnp.maximum(groups.count(gaps == 0, x.dtype) - 1, 0)
        return peak + jnp.log1p(rest), peak, rest

    def weights(self, groups: Groups, x: Array, peak: Array) -> Array:
        """The softmax. `exp(x - result)` would lose it beside a large offset."""
        terms = jnp.exp(gap_below(x, groups.spread(peak)))
        return terms * groups.spread(reciprocal_or_zero(groups.sum(terms)))

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        return self.weights(groups, x, results[1]) * groups.spread(grad)


class Variance(Reducer):
    """The results are the value, `scale`, `center`, `offset` and `slope`.

    An element's distance from the mean is `scale * (x / scale - center - offset)`, with the mean
    in two parts because its rounding can exceed the spread. `slope` takes the part in brackets to
    the gradient, but for one more `scale` in the variance.
    """

    kernel = "variance"
    n_results = 5

    def measure(self, groups: Groups, x: Array) -> Sequence[Array]:
        low, high = groups.min(x), groups.max(x)
        size = groups.size(x.dtype)
        scale = scale_of(jnp.maximum(high, -low))
        rough_mean = groups.sum(x * groups.spread(1 / scale)) / jnp.maximum(size, 1)
        # Clamped, the center of equal values is that value, and their variance exactly zero.
        center = jnp.where(size == 0, 0, jnp.clip(rough_mean, low / scale, high / scale))
        _, offset, variance, slope = self._moments(groups, x, scale, center)
        value = jnp.where(size > self.ddof, self.value(variance, scale), groups.undefined)
        return value, scale, center, offset, slope

    def _moments(
        self, groups: Groups, x: Array, scale: Array, center: Array
    ) -> tuple[Array, Array, Array, Array]:
        size = groups.size(x.dtype)
        centered = x * groups.spread(1 / scale) - groups.spread(center)
        offset = groups.sum(centered) / jnp.maximum(size, 1)
        deviations = centered - groups.spread(offset)
        weight = reciprocal_or_zero(jnp.maximum(size - self.ddof, 0))
        variance = groups.sum(deviations * deviations) * weight
        return deviations, offset, variance, self.slope(variance, weight)

    def value(self, variance: Array, scale: Array) -> Array:
        return variance * scale * scale

    def slope(self, variance: Array, weight: Array) -> Array:
        return jnp.broadcast_to(2 * weight, variance.shape)

    def unit(self, scale: Array) -> Array:
        return scale

    def gradient(self, groups: Groups, x: Array, grad: Array, results: Sequence[Array]) -> Array:
        _, scale, center, _, _ = results
        deviations, _, _, slope = self._moments(groups, x, scale, center)
        local = deviations * groups.spread(slope) * groups.spread(self.unit(scale))
        return local * groups.spread(grad)


class Stdev(Variance):
    kernel = "stdev"

    def value(self, variance: Array, scale: Array) -> Array:
        return jnp.sqrt(variance) * scale

    def slope(self, variance: Array, weight: Array) -> Array:
        return weight * reciprocal_or_zero(sqrt_with_flat_zero(variance))

    def unit(self, scale: Array) -> Array:
        return jnp.ones_like(scale)
