"""The number types that portable products run in."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import is_complex
from jaxops._core.sums import to_accumulator
from jaxops._core.target import current_target, differentiating
from jaxops._numerics.floats import exponent_of, mantissa_and_exponent, power_of_two

# Far below any other exponent, yet 2**32 of them add up within float32.
_ZERO_EXPONENT = -1e27


class Widened(NamedTuple):
    """A float32 in float64, which has room for one product. Its zeros erase as `Extended`'s do."""

    number: Any

    @staticmethod
    def of(x: Array, erasable: bool = False) -> "Widened":
        return Widened(to_accumulator(x))

    @staticmethod
    def zero() -> "Widened":
        return Widened(0.0)

    @staticmethod
    def one() -> "Widened":
        return Widened(1.0)

    def times(self, earlier: "Widened") -> "Widened":
        is_erased = (self.number == 0) | ((earlier.number == 0) & ~jnp.isnan(self.number))
        return Widened(jnp.where(is_erased, 0, self.number * earlier.number))

    def times_or_zero(self, other: "Widened") -> "Widened":
        return Widened(jnp.where(other.number == 0, 0, self.times(other).number))

    def plus(self, other: "Widened") -> "Widened":
        return Widened(self.number + other.number)

    def value(self) -> Array:
        return self.number


class Extended(NamedTuple):
    """`mantissa * 2**exponent`, which neither overflows nor underflows.

    A zero is marked in the exponent, so it erases whatever the mantissa holds: an infinity, or
    the `inf - inf` of terms that it multiplies one by one. Nothing erases a NaN in the exponent.
    """

    mantissa: Any
    exponent: Any

    @staticmethod
    def of(x: Array, erasable: bool = False) -> "Extended":
        """`x`, whose NaNs outlast a later zero factor unless they are `erasable`."""
        info = jnp.finfo(x.dtype)
        digits, is_subnormal = int(info.nmant), jnp.abs(x) < info.tiny
        mantissa, exponent = mantissa_and_exponent(jnp.where(is_subnormal, x * 2.0**digits, x))
        mantissa = jnp.where(jnp.isfinite(x), mantissa, x)
        exponent = jnp.where(is_subnormal, exponent - digits, exponent)
        exponent = jnp.where(x == 0, _ZERO_EXPONENT, exponent)
        parts = mantissa, exponent if erasable else jnp.where(jnp.isnan(x), x, exponent)
        # The rounding of equal factors compounds. On a GPU, float64 would move half as much again.
        return Extended(
            *(map(to_accumulator, parts) if current_target().platform == "cpu" else parts)
        )

    @classmethod
    def zero(cls) -> Self:
        return cls(1.0, _ZERO_EXPONENT)

    @classmethod
    def one(cls) -> Self:
        return cls(1.0, 0.0)

    def times(self, earlier: Self) -> Self:
        """The product, in which an `earlier` zero does not erase a NaN."""
        mantissa = self.mantissa * earlier.mantissa
        exponent = self.exponent + jnp.where(jnp.isnan(self.mantissa), 0, earlier.exponent)
        return type(self)(mantissa, exponent)._normalized()

    def times_or_zero(self, other: Self) -> Self:
        """A last product, in which either zero erases a NaN."""
        return type(self)(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def plus(self, other: Self) -> Self:
        leads = self.exponent >= other.exponent
        exponent = jnp.maximum(self.exponent, other.exponent)
        lesser = type(self)(*(jnp.where(leads, y, x) for x, y in zip(self, other, strict=True)))
        total = jnp.where(leads, self.mantissa, other.mantissa)
        total += _scaled(lesser._live(), lesser.exponent - exponent)
        return type(self)(
            total, jnp.where(total == 0, jnp.minimum(exponent, _ZERO_EXPONENT), exponent)
        )

    def value(self) -> Array:
        half = jnp.floor(self.exponent / 2)
        product = _scaled(_scaled(self._live(), half), self.exponent - half)
        return jnp.where(jnp.isnan(half), half.astype(product.dtype), product)

    def _normalized(self) -> Self:
        mantissa, exponent = self
        carries = jnp.abs(mantissa) >= 2
        return type(self)(
            jnp.where(carries, mantissa / 2, mantissa), jnp.where(carries, exponent + 1, exponent)
        )

    def _live(self) -> Array:
        zero = np.zeros((), self.mantissa.dtype)  # exported, a window may not convert a constant
        return jnp.where(self.exponent < _ZERO_EXPONENT / 2, zero, self.mantissa)


class ExtendedComplex(Extended):
    """Both parts share the exponent. A zero factor always erases a NaN that came before it."""

    @staticmethod
    def of(x: Array, erasable: bool = True) -> "ExtendedComplex":
        exponent = jnp.where(x == 0, _ZERO_EXPONENT, jnp.zeros_like(x.real))
        return ExtendedComplex(x, exponent)._normalized()

    def _normalized(self) -> Self:
        mantissa, exponent = self
        shift = exponent_of(jnp.maximum(jnp.abs(mantissa.real), jnp.abs(mantissa.imag)))
        return type(self)(_scaled(mantissa, -shift), exponent + shift)


def _scaled(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`. A complex product would make NaN of the part beside an infinite one."""
    scale = power_of_two(exponent)
    return lax.complex(x.real * scale, x.imag * scale) if is_complex(x) else x * scale


Number = Any  # one of the types in this file


class Dual(NamedTuple):
    """A number and its tangent, each with a range of its own. Either may be a `Dual` in turn."""

    primal: Number
    tangent: Number

    def zero(self) -> "Dual":
        return Dual(self.primal.zero(), self.primal.zero())

    def one(self) -> "Dual":
        return Dual(self.primal.one(), self.primal.zero())

    def times(self, earlier: "Dual") -> "Dual":
        return self._product(earlier, type(self.primal).times)

    def times_or_zero(self, other: "Dual") -> "Dual":
        return self._product(other, type(self.primal).times_or_zero)

    def plus(self, other: "Dual") -> "Dual":
        return Dual(self.primal.plus(other.primal), self.tangent.plus(other.tangent))

    def _product(self, other: "Dual", times: Callable[[Number, Number], Number]) -> "Dual":
        tangent = times(self.primal, other.tangent).plus(times(self.tangent, other.primal))
        return Dual(times(self.primal, other.primal), tangent)


def evaluate(
    formula: Callable[..., list[Number]],
    *arrays: Array,
    lift: Callable[[Array], Number] = Extended.of,
) -> list[Array]:
    """The values of `formula` on `arrays` as numbers. In forward mode, its derivatives keep their
    range and their zeros too: they are the same formula on dual numbers.
    """

    def values(*arrays: Array) -> list[Array]:
        with differentiating(False):
            return [result.value() for result in formula(*map(lift, arrays))]

    if not current_target().is_differentiated:
        return values(*arrays)

    def tangents(*numbers: Number) -> list[Number]:
        duals = map(Dual, numbers[: len(arrays)], numbers[len(arrays) :])
        return [result.tangent for result in formula(*duals)]

    function = jax.custom_jvp(values)
    function.defjvp(lambda xs, ts: (function(*xs), evaluate(tangents, *xs, *ts, lift=lift)))
    return function(*arrays)
