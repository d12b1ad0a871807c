"""The portable rules of the reductions, each written once for slices and for segments.

Arrays arrive in float32 or wider. A backward rule, which may be differentiated again, is given
zeros for the dropped elements.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backends import ArrayType, Residuals
from jaxops._core.dtypes import compute_dtype, upcast, upcast_as_stored
from jaxops._core.producers import Fusion
from jaxops._core.sums import (
    HEADROOM,
    guarded_dot,
    guarded_sum,
    has_accumulator,
    opaque_product,
    to_accumulator,
)
from jaxops._core.target import current_target
from jaxops._numerics.floats import (
    gap_below,
    reciprocal_or_zero,
    rounded_as,
    scale_of,
    sqrt_with_flat_zero,
    unshared,
)
from jaxops._numerics.groups import Groups
from jaxops._numerics.norms import directions, is_one_element, scaled_norm
from jaxops._numerics.segment_sums import Rounding


@dataclasses.dataclass(frozen=True)
class Reducer:
    """The arithmetic of one reduction, and what it says of itself. Fields are its options."""

    name: ClassVar[str]  # kernels are named after it
    # What `backward` needs of the results of `forward`, each in the groups' shape. The reducer of
    # the same name in `csrc/rules` has the same ones.
    residuals: ClassVar[tuple[str, ...]] = ()
    keeps_integers: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    takes_complex: ClassVar[bool] = False
    # Whether the value is one of the elements, so that an empty segment needs `default_fill`.
    is_extreme: ClassVar[bool] = False
    # Whether it takes differences between elements, which their rounding can swamp.
    compares: ClassVar[bool] = False
    # Whether it takes each element apart, and reads the parts in different passes.
    splits: ClassVar[bool] = False
    # Over axes, the operands that XLA fuses in. With several passes, it writes them out anyway.
    fusion: ClassVar[Fusion | None] = None
    # A value that changes nothing when it joins a group, if there is one.
    neutral: ClassVar[float | None] = None
    # (groups, x, x's tangent) -> the value's tangent, where `backward` is not linear in form.
    tangent: ClassVar[Callable[..., Array] | None] = None

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        """The "value" of each group, and the residuals."""
        raise NotImplementedError

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        raise NotImplementedError

    def upcast(self, x: Array) -> Array:
        return upcast_as_stored(x) if self.compares else upcast(x)

    def rounding(self, dtype: np.dtype) -> Rounding | None:
        """Of its sums by id, for a result in `dtype`."""
        return Rounding(dtype, is_next=not self.residuals) if self.is_linear else None

    def contributes(self, groups: Groups, x: Array, residuals: Residuals) -> Array | bool:
        """Where an element may have a gradient other than zero."""
        return True

    def default_fill(self, dtype: np.dtype) -> np.ndarray:
        raise NotImplementedError

    def residual_types(self, value: ArrayType) -> dict[str, ArrayType]:
        return dict.fromkeys(self.residuals, ArrayType(value.shape, compute_dtype(value.dtype)))

    def kernel_result_types(self, value: ArrayType) -> dict[str, ArrayType]:
        return {"value": value, **self.residual_types(value)}


def _finite_limits(dtype: np.dtype) -> Any:
    return np.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)


class Sum(Reducer):
    name = "sum"
    keeps_integers = is_linear = takes_complex = True
    fusion = Fusion.COMPUTED

    def forward(self, groups: Groups, x: Array, weights: Array | None = None) -> dict[str, Array]:
        return {"value": guarded_dot(groups.sum, x, weights)}

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        return groups.spread(grad)

    def tangent(self, groups: Groups, x: Array, moved: Array) -> Array:
        return guarded_sum(groups.sum, moved)


class Mean(Sum):
    name = "mean"
    residuals = ("divisor",)
    keeps_integers = False

    def divisor(self, size: Array) -> Array:
        return size

    def forward(self, groups: Groups, x: Array, weights: Array | None = None) -> dict[str, Array]:
        size = groups.size(x.dtype)
        divisor = self.divisor(jnp.maximum(size, 1))
        mean = guarded_dot(lambda x: groups.sum(x) / divisor.astype(x.dtype), x, weights)
        mean = jnp.where(size == 0, groups.undefined, mean)
        return {"value": mean, "divisor": jnp.broadcast_to(divisor, mean.shape)}

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        return groups.spread(grad / residuals["divisor"])

    def tangent(self, groups: Groups, x: Array, moved: Array) -> Array:
        return jnp.where(groups.size(x.dtype) == 0, 0, self.forward(groups, moved)["value"])


class SqrtN(Mean):
    name = "sqrt_n"
    takes_complex = False

    def divisor(self, size: Array) -> Array:
        return jnp.sqrt(size)


class Product(Reducer):
    name = "prod"
    keeps_integers = splits = True
    neutral = 1

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        return {"value": groups.product(x)}

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        return groups.product_of_others(x, groups.spread(grad))

    def tangent(self, groups: Groups, x: Array, moved: Array) -> Array:
        return guarded_sum(groups.sum, groups.product_of_others(x, moved))


class Max(Reducer):
    name = "max"
    residuals = ("value", "ties")
    keeps_integers = is_extreme = compares = True
    fusion = Fusion.EXPANDED

    def extreme(self, groups: Groups, x: Array) -> Array:
        return groups.max(x)

    def default_fill(self, dtype: np.dtype) -> np.ndarray:
        return np.array(_finite_limits(dtype).min, dtype)

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        extreme = groups.with_nans(self.extreme(groups, x), x)
        dtype = jnp.float32 if jnp.issubdtype(x.dtype, jnp.integer) else x.dtype
        return {"value": extreme, "ties": groups.count(x == groups.spread(extreme), dtype)}

    def contributes(self, groups: Groups, x: Array, residuals: Residuals) -> Array:
        """In a group that holds NaN, the gradient is NaN throughout."""
        extreme = groups.spread(residuals["value"])
        return (x == extreme) | jnp.isnan(extreme)

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        extreme, ties = residuals["value"], residuals["ties"]
        share = grad / jnp.where(jnp.isnan(extreme), extreme, jnp.maximum(ties, 1))
        return jnp.where(self.contributes(groups, x, residuals), groups.spread(share), 0)


class Min(Max):
    name = "min"

    def extreme(self, groups: Groups, x: Array) -> Array:
        return groups.min(x)

    def default_fill(self, dtype: np.dtype) -> np.ndarray:
        return np.array(_finite_limits(dtype).max, dtype)


class NormMax(Max):
    name = "norm_max"
    keeps_integers = False
    neutral = 0  # it ties only with a norm of zero, whose gradient is zero

    def extreme(self, groups: Groups, x: Array) -> Array:
        return jnp.maximum(groups.max(x), 0)

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        return super().forward(groups, jnp.abs(x))

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        return jnp.sign(x) * super().backward(groups, jnp.abs(x), grad, residuals)


class Norm1(Reducer):
    name = "norm1"

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        return {"value": groups.sum(jnp.abs(x))}

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        return jnp.sign(x) * groups.spread(grad)


class Norm2(Reducer):
    """`scale` is a power of two near the norm, and `root` the norm divided by that."""

    name = "norm2"
    fusion = Fusion.COMPUTED
    takes_complex = True
    residuals = ("scale", "root")
    neutral = 0

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        scale, root = scaled_norm([(groups, x)])
        value = groups.sum(jnp.abs(x)) if is_one_element([(groups, x)]) else scale * root
        return {"value": value, "scale": scale, "root": root}

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        if is_one_element([(groups, x)]):
            return jnp.where(jnp.isinf(x), jnp.nan, jnp.sign(x)) * groups.spread(grad)
        (scaled,), root = directions([(groups, x)], residuals["scale"], residuals["root"])
        return scaled * groups.spread(reciprocal_or_zero(root) * grad)


class SquaredNorm(Reducer):
    name = "sqnorm"
    fusion = Fusion.COMPUTED
    takes_complex = True
    neutral = 0

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        total = groups.sum(jnp.square(to_accumulator(x)))
        if has_accumulator(x):
            return {"value": total}
        # Squares that underflow one by one may add up to a number.
        rescaled = groups.sum(jnp.square(opaque_product(x, HEADROOM))) / HEADROOM**2
        return {"value": jnp.where(total < jnp.finfo(x.dtype).tiny * HEADROOM**2, rescaled, total)}

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        return x * groups.spread(grad) * 2


class LogSumExp(Reducer):
    """`rest` is the sum of `exp(x - peak)`, less one."""

    name = "logsumexp"
    residuals = ("peak", "rest")
    compares = True
    neutral = -float("inf")

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        peak = groups.max(x)
        shift = groups.spread(jnp.maximum(peak, jnp.finfo(x.dtype).min))  # -inf ties with nothing
        # Without the 1 of the peak in the sum, log1p keeps what is far below it.
        rest, near_peak = groups.split_exponentials(jnp.where(x >= shift, 0, x - shift))
        rest = jnp.maximum(rest + (near_peak - 1), 0)
        return {"value": peak + jnp.log1p(rest), "peak": peak, "rest": rest}

    def weights(self, groups: Groups, x: Array, peak: Array) -> Array:
        """The softmax. `exp(x - result)` would lose it beside a large offset."""
        terms, again = (jnp.exp(gap_below(x, groups.spread(p))) for p in (peak, unshared(peak)))
        return again * reciprocal_or_zero(groups.spread_sum(terms))

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        if current_target().is_differentiated:
            return self.weights(groups, x, residuals["peak"]) * groups.spread(grad)
        terms = jnp.exp(gap_below(x, groups.spread(residuals["peak"])))
        return terms * groups.spread(grad / (1 + residuals["rest"]))


def _centered(groups: Groups, x: Array, scale: Array, center: Array) -> Array:
    return x * groups.spread(1 / scale) - groups.spread(center)


@dataclasses.dataclass(frozen=True)
class Variance(Reducer):
    """An element's distance from the mean is `scale * (x / scale - center - offset)`.

    The mean is in two parts because its rounding can exceed the spread. `factor` takes the part in
    brackets to the gradient, but for one more `scale` in the variance.
    """

    ddof: int = 0

    name = "variance"
    residuals = ("scale", "center", "offset", "factor")
    compares = True

    def forward(self, groups: Groups, x: Array) -> dict[str, Array]:
        size = groups.size(np.float64 if has_accumulator(x) else x.dtype)
        measure = self._in_float64 if has_accumulator(x) else self._scaled
        scale, center, offset, variance = measure(groups, x, size)
        value = jnp.where(size > self.ddof, self.value(variance, scale), groups.undefined)
        factor = self.factor(variance, self._weight(size))
        return {
            "value": value,
            "scale": scale,
            "center": center,
            "offset": offset,
            "factor": factor,
        }

    def _in_float64(self, groups: Groups, x: Array, size: Array) -> tuple[Array, ...]:
        exact, count = to_accumulator(x), jnp.maximum(size, 1)
        mean = groups.sum(exact) / count
        # Rounded, the center of equal values is that value, and their variance exactly zero.
        center = rounded_as(mean, x.dtype)
        squares = groups.sum(jnp.square(exact - groups.spread(center)))
        offset = jnp.where(squares == 0, 0, mean - center)
        variance = jnp.maximum(squares - count * offset * offset, 0) * self._weight(size)
        scale = scale_of(jnp.maximum(jnp.abs(center), jnp.sqrt(squares / count)), x.dtype)
        return scale, center / scale, offset / scale, variance / (scale * scale)

    def _scaled(self, groups: Groups, x: Array, size: Array) -> tuple[Array, ...]:
        low, high = groups.min(x), groups.max(x)
        scale = scale_of(jnp.maximum(high, -low), x.dtype)
        rough_mean = groups.sum(x * groups.spread(1 / scale)) / jnp.maximum(size, 1)
        # Clamped, the center of equal values is that value, and their variance exactly zero.
        center = jnp.where(size == 0, 0, jnp.clip(rough_mean, low / scale, high / scale))
        return scale, center, *self._moments(groups, _centered(groups, x, scale, center), size)

    def _moments(self, groups: Groups, centered: Array, size: Array) -> tuple[Array, Array]:
        offset = groups.sum(centered) / jnp.maximum(size, 1)
        return offset, groups.sum(jnp.square(centered - groups.spread(offset))) * self._weight(size)

    def _weight(self, size: Array) -> Array:
        return reciprocal_or_zero(jnp.maximum(size - self.ddof, 0))

    def value(self, variance: Array, scale: Array) -> Array:
        return variance * scale * scale

    def factor(self, variance: Array, weight: Array) -> Array:
        return jnp.broadcast_to(2 * weight, variance.shape)

    def unit(self, scale: Array) -> Array:
        return scale

    def backward(self, groups: Groups, x: Array, grad: Array, residuals: Residuals) -> Array:
        scale, offset, factor = (residuals[name] for name in ("scale", "offset", "factor"))
        centered = _centered(groups, x, scale, residuals["center"])
        if current_target().is_differentiated:
            size = groups.size(x.dtype)
            offset, variance = self._moments(groups, centered, size)
            factor = self.factor(variance, self._weight(size))
        deviations = centered - groups.spread(offset)
        local = deviations * groups.spread(factor) * groups.spread(self.unit(scale))
        return local * groups.spread(grad)


class Stdev(Variance):
    name = "stdev"

    def value(self, variance: Array, scale: Array) -> Array:
        return jnp.sqrt(variance) * scale

    def factor(self, variance: Array, weight: Array) -> Array:
        return weight * reciprocal_or_zero(sqrt_with_flat_zero(variance))

    def unit(self, scale: Array) -> Array:
        return jnp.ones_like(scale)
