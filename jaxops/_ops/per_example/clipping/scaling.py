"""Norms for each example, and the factor that clips it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.sums import has_accumulator, to_accumulator
from jaxops._core.target import traced_once
from jaxops._numerics.floats import scale_of, sqrt_with_flat_zero
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import scaled_norm


@traced_once
def norms_of(x: Array, *, axes: tuple[int, ...] = (-1,)) -> Array:
    if all(x.shape[axis] == 1 for axis in axes):
        return jnp.abs(x).squeeze(axes)
    if has_accumulator(x):
        return sqrt_with_flat_zero(jnp.square(to_accumulator(x)).sum(axes)).astype(x.dtype)
    scale, root = scaled_norm([(Slices(x.shape, tuple(axis % x.ndim for axis in axes)), x)])
    return scale * root


def joint_norms(first: Array, second: Array) -> Array:
    """As `jnp.hypot`, whose derivative at two zeros is NaN."""
    return norms_of(jnp.stack([first, second], -1))


def by_group(norms: Array, groups: Sequence[int], count: int) -> Array:
    """Along the last axis, from the norm of each part to that of the parts that share a bound."""
    if count == 1:
        return norms_of(norms)[..., None]
    members: list[list[int]] = [[] for _ in range(count)]
    for part, group in enumerate(groups):
        members[group].append(part)
    # Groups with as many parts are taken together, so no array is larger than `norms`.
    order = sorted(range(count), key=lambda group: len(members[group]))
    each = []
    for size, alike in itertools.groupby((members[group] for group in order), len):
        places = np.array(list(alike), np.int32)
        own = jnp.take(norms, places, -1, mode="clip")
        each.append(norms_of(own) if size else own.sum(-1))
    return jnp.take(jnp.concatenate(each, -1), np.argsort(order), -1, mode="clip")


def along(values: Array, x: Array, axis: int = 0) -> Array:
    """`values`, to broadcast against the axes of `x` from `axis` on."""
    return jnp.expand_dims(values, [*range(axis), *range(axis + values.ndim, x.ndim)])


class Scaling(NamedTuple):
    """What each example is multiplied by, in two steps because `bound / norm` may underflow."""

    is_added: Array
    first: Array
    second: Array
    are_finite: Array  # all of the examples

    @classmethod
    def of(cls, ceilings: Array, bounds: Array, where: Array) -> Self:
        """`ceilings` is `(examples, groups)`, with a bound for each group."""
        is_finite, bounds = jnp.isfinite(ceilings).all(1), bounds[None]
        is_added = where & is_finite
        is_clipped = is_added[:, None] & (ceilings > bounds)
        ceilings, limits = jnp.where(is_clipped, ceilings, 1), jnp.where(is_clipped, bounds, 1)
        first = 1 / scale_of(ceilings, ceilings.dtype)
        second = jnp.where(
            is_clipped, limits / (ceilings * first), is_added[:, None].astype(first.dtype)
        )
        # A traced bound cannot be refused.
        return cls(is_added, first, jnp.where(bounds >= 0, second, jnp.nan), is_finite.all())

    def of_group(self, group: int) -> "Scaling":
        return self._replace(first=self.first[:, group], second=self.second[:, group])

    def kept(self, x: Array, axis: int = 0) -> Array:
        return jnp.where(along(self.is_added, x, axis), x, 0)

    def apply(self, x: Array, axis: int = 0, are_finite: bool = False) -> Array:
        """`are_finite` says that the examples which are left out hold no inf or NaN."""
        kept = (x if are_finite else self.kept(x, axis)).astype(self.first.dtype)
        return kept * along(self.first, x, axis) * along(self.second, x, axis)
