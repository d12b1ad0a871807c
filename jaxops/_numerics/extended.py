"""The number types that portable products run in: plain floats, and extended ones."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import largest_exponent
from jaxops._core.sums import to_accumulator
from jaxops._core.target import current_target
from jaxops._numerics.floats import bits_dtype, power_of_two

# Far below any other exponent, yet 2**31 of them add up within float32.
_ZERO_EXPONENT = -1e27


class Plain(NamedTuple):
    """A float. It is quick and can be differentiated, but partial products may leave its range."""

    number: Any

    @staticmethod
    def of(x: Array, erasable: bool = False) -> "Plain":
        return Plain(x)

    @staticmethod
    def zero() -> "Plain":
        return Plain(0.0)

    @staticmethod
    def one() -> "Plain":
        return Plain(1.0)

    def times(self, other: "Plain") -> "Plain":
        return Plain(self.number * other.number)

    def times_or_zero(self, other: "Plain") -> "Plain":
        return self.times(other)

    def plus(self, other: "Plain") -> "Plain":
        return Plain(self.number + other.number)

    def value(self) -> Array:
        return self.number


class Erasing(Plain):
    """A plain number, real or complex, whose zero erases whatever it multiplies."""

    @staticmethod
    def of(x: Array, erasable: bool = False) -> "Erasing":
        return Erasing(x)

    @staticmethod
    def zero() -> "Erasing":
        return Erasing(0.0)

    @staticmethod
    def one() -> "Erasing":
        return Erasing(1.0)

    def times(self, other: Plain) -> "Erasing":
        return Erasing(jnp.where(self.number == 0, 0, self.number * other.number))

    def times_or_zero(self, other: Plain) -> "Erasing":
        return Erasing(jnp.where(other.number == 0, 0, self.times(other).number))

    def plus(self, other: Plain) -> "Erasing":
        return Erasing(self.number + other.number)


class Widened(Plain):
    """A float32 in float64, which has room for one product. Its zeros erase as `Extended`'s do."""

    @staticmethod
    def of(x: Array, erasable: bool = False) -> "Widened":
        return Widened(to_accumulator(x))

    @staticmethod
    def zero() -> "Widened":
        return Widened(0.0)

    @staticmethod
    def one() -> "Widened":
        return Widened(1.0)

    def times(self, earlier: Plain) -> "Widened":
        is_erased = (self.number == 0) | ((earlier.number == 0) & ~jnp.isnan(self.number))
        return Widened(jnp.where(is_erased, 0, self.number * earlier.number))

    def times_or_zero(self, other: Plain) -> "Widened":
        return Widened(jnp.where(other.number == 0, 0, self.times(other).number))

    def plus(self, other: Plain) -> "Widened":
        return Widened(self.number + other.number)


class Extended(NamedTuple):
    """`mantissa * 2**exponent`, which neither overflows nor underflows. It has no derivative.

    A zero is marked in the exponent, so it erases whatever the mantissa holds: an infinity, or
    the `inf - inf` of terms that it multiplies one by one. Nothing erases a NaN in the exponent.
    """

    mantissa: Any
    exponent: Any

    @staticmethod
    def of(x: Array, erasable: bool = False) -> "Extended":
        """`x`, whose NaNs outlast a later zero factor unless they are `erasable`."""
        # The rounding of equal factors compounds. On a GPU, float64 would move half as much again.
        x = to_accumulator(x) if current_target().platform == "cpu" else x
        x, info = lax.stop_gradient(x), jnp.finfo(x.dtype)
        digits, bias = int(info.nmant), largest_exponent(x.dtype) + 1
        is_subnormal = jnp.abs(x) < info.tiny
        bits = jnp.where(is_subnormal, x * 2.0**digits, x).view(bits_dtype(x.dtype))
        field = bits & ((2 * bias + 1) << digits)
        mantissa = jnp.where(jnp.isfinite(x), (bits ^ field | bias << digits).view(x.dtype), x)
        exponent = ((field >> digits) - bias).astype(x.dtype)
        exponent = jnp.where(is_subnormal, exponent - digits, exponent)
        exponent = jnp.where(x == 0, _ZERO_EXPONENT, exponent)
        return Extended(mantissa, exponent if erasable else jnp.where(jnp.isnan(x), x, exponent))

    @staticmethod
    def zero() -> "Extended":
        return Extended(1.0, _ZERO_EXPONENT)

    @staticmethod
    def one() -> "Extended":
        return Extended(1.0, 0.0)

    def times(self, earlier: "Extended") -> "Extended":
        """The product, in which an `earlier` zero does not erase a NaN."""
        mantissa = self.mantissa * earlier.mantissa
        exponent = self.exponent + jnp.where(jnp.isnan(self.mantissa), 0, earlier.exponent)
        carries = jnp.abs(mantissa) >= 2
        return Extended(
            jnp.where(carries, mantissa / 2, mantissa), jnp.where(carries, exponent + 1, exponent)
        )

    def times_or_zero(self, other: "Extended") -> "Extended":
        """A last product, in which either zero erases a NaN."""
        return Extended(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def plus(self, other: "Extended") -> "Extended":
        exponent = jnp.maximum(self.exponent, other.exponent)
        first, second = (x._live() * power_of_two(x.exponent - exponent) for x in (self, other))
        total = first + second
        return Extended(
            total, jnp.where(total == 0, jnp.minimum(exponent, _ZERO_EXPONENT), exponent)
        )

    def value(self) -> Array:
        half = jnp.floor(self.exponent / 2)
        product = self._live() * power_of_two(half) * power_of_two(self.exponent - half)
        return jnp.where(jnp.isnan(half), half, product)

    def _live(self) -> Array:
        return jnp.where(self.exponent < _ZERO_EXPONENT / 2, 0, self.mantissa)


Number = Any  # one of the types above
NumberType = type[Plain] | type[Extended]


def number_type(is_complex: bool = False, fits_float64: bool = False) -> NumberType:
    """What to multiply in. An op's second derivatives have only the range of plain floats."""
    if current_target().is_differentiated:
        return Plain
    return Erasing if is_complex else Widened if fits_float64 else Extended
