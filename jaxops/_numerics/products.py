"""A product over axes from which any one factor can be divided out again, even a zero."""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import current_target
from jaxops._numerics.extended import Extended

# A bit for each kind of factor that a division could not undo. Shifted by _SEVERAL, it says that
# there is more than one.
_ZERO, _INFINITY, _NAN = _KINDS = np.uint8(1), np.uint8(2), np.uint8(4)
_SEVERAL = np.uint8(3)


class SplitProduct:
    """The product of the ordinary factors, and which other kinds there are. Axes keep size 1."""

    def __init__(self, x: Array, axes: tuple[int, ...]) -> None:
        self.is_special = x == 0, jnp.isinf(x), jnp.isnan(x)
        sign = jnp.where(x < 0, -1, 1).astype(x.dtype)
        self.factors = jnp.where((jnp.abs(x) > 0) & jnp.isfinite(x), x, sign)
        self.ordinary = Extended(*(jnp.expand_dims(y, axes) for y in _product(self.factors, axes)))
        self.kinds = jnp.expand_dims(_kinds(self.is_special, axes), axes)

    def whole(self) -> Extended:
        return _with_specials(self.ordinary, *((self.kinds & kind) != 0 for kind in _KINDS))

    def without_each(self) -> Extended:
        whole, own = self.ordinary, Extended.of(self.factors)
        others = Extended(whole.mantissa / own.mantissa, whole.exponent - own.exponent)
        remains = (
            jnp.where(is_own, self.kinds >> _SEVERAL, self.kinds) & kind != 0
            for is_own, kind in zip(self.is_special, _KINDS, strict=True)
        )
        return _with_specials(others, *remains)


def _may_be_split() -> bool:
    """Devices cannot all-reduce with a function of ours, as XLA would for one of one result."""
    return current_target().devices > 1


def _kinds(is_special: Sequence[Array], axes: tuple[int, ...]) -> Array:
    def bits(flags: Iterable[Array]) -> Array:
        pairs = zip(flags, _KINDS, strict=True)
        return functools.reduce(jnp.add, (jnp.where(*pair, np.uint8(0)) for pair in pairs))

    if not _may_be_split():
        return lax.reduce(bits(is_special), np.uint8(0), _merge_kinds, axes)
    counts = [flags.sum(axes, np.float32) for flags in is_special]
    return bits(n > 0 for n in counts) | bits(n > 1 for n in counts) << _SEVERAL


def _merge_kinds(a: Array, b: Array) -> Array:
    return a | b | (a & b & (_ZERO | _INFINITY | _NAN)) << _SEVERAL


def _with_specials(product: Extended, zero: Array, infinity: Array, nan: Array) -> Extended:
    """A zero wins over an infinity, and a NaN over both."""
    mantissa, exponent = product
    exponent = jnp.where(nan, jnp.nan, jnp.where(zero, Extended.zero().exponent, exponent))
    return Extended(jnp.where(infinity, mantissa * jnp.inf, mantissa), exponent)


def _product(x: Array, axes: tuple[int, ...]) -> Extended:
    if not current_target().is_gpu or _may_be_split():
        factors = Extended.of(x)
        one = Extended(*(np.array(part, factors.mantissa.dtype) for part in Extended.one()))
        return lax.reduce(factors, one, Extended.times, axes)

    # On a GPU, XLA writes out a reduction's operands if there are several, or if they are costly.
    # So mantissa and exponent travel as one complex number, and are split apart on the way.
    def split(pair: Array) -> Extended:
        mantissa, exponent = Extended.of(pair.real)
        return Extended(mantissa, exponent + pair.imag)

    def times(a: Array, b: Array) -> Array:
        return lax.complex(*split(a).times(split(b)))

    pairs = lax.complex(x, jnp.zeros_like(x))
    return split(lax.reduce(pairs, np.ones((), pairs.dtype), times, axes))
