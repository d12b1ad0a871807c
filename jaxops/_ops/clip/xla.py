"""The portable path of clipping, and of the norm of a pytree."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import compute_dtype, promoted_dtype
from jaxops._numerics.floats import (
    exponent_of,
    power_of_two,
    reciprocal_or_zero,
    round_toward_zero,
    upcast,
)
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import Parts, directions, scaled_norm, sum_over
from jaxops._ops.clip.contract import ClipOptions


class _ClipFactors:
    """What holds the norms of `parts`, over `divisor`, within `bound`."""

    def __init__(self, parts: Parts, bound: Array, divisor: Array | float = 1) -> None:
        self.parts, self.bound, self.divisor = parts, bound, divisor
        self.scale, root = scaled_norm([(groups, lax.stop_gradient(x)) for groups, x in parts])
        # A traced bound cannot be refused, so a bad one shows as NaN.
        self.is_faulty = (~jnp.isfinite(root) & (bound != jnp.inf)) | ~(bound >= 0)
        exceeds = (root / divisor * self.scale > bound) | ((bound == 0) & (root > 0))
        self.is_clipped = exceeds & ~self.is_faulty
        self.root = jnp.where(self.is_clipped, root, 1)

    def _shrink(self, arrays: Sequence[Array], root: Array) -> list[Array]:
        """Multiply by `bound / norm`, in two steps because that alone may underflow."""
        bound = jnp.where(jnp.isfinite(self.bound), self.bound, 1)
        ratio = bound * power_of_two(-exponent_of(bound)) * (self.divisor / root)
        exponent = exponent_of(bound) - exponent_of(self.scale)
        half = jnp.ceil((exponent + exponent_of(ratio)) / 2)  # neither step is above 1
        first, second = ratio * power_of_two(exponent - half), power_of_two(half)
        first = jnp.where(self.is_faulty, jnp.nan, jnp.where(self.is_clipped, first, 1))
        second = jnp.where(self.is_clipped, second, 1)
        return [
            x * groups.spread(first) * groups.spread(second)
            for (groups, _), x in zip(self.parts, arrays, strict=True)
        ]

    def outputs(self) -> list[Array]:
        return self._shrink([x for _, x in self.parts], self.root)

    def gradients(self, grads: Sequence[Array]) -> tuple[list[Array], Array]:
        """Those of the parts, which lose their component along the slice, and that of the bound."""
        every = [groups for groups, _ in self.parts]
        clipped = [(g, jnp.where(g.spread(self.is_clipped), x, 0)) for g, x in self.parts]
        scaled, root = directions(clipped, self.scale, self.root)
        root = jnp.where(self.is_clipped, root, 1)
        units = [x * groups.spread(1 / root) for groups, x in zip(every, scaled, strict=True)]
        along = sum_over([(g, u * grad) for g, u, grad in zip(every, units, grads, strict=True)])
        along = jnp.where(self.is_clipped, along, 0)
        across = [
            grad - u * g.spread(along) for g, u, grad in zip(every, units, grads, strict=True)
        ]
        dbound = along * jnp.where(self.is_faulty, jnp.nan, jnp.ones_like(root) * self.divisor)
        return self._shrink(across, root), dbound.sum()


def _slice_factors(options: ClipOptions, x: Array, bound: Array) -> _ClipFactors:
    slices = Slices(x.shape, options.axes)
    divisor = jnp.maximum(slices.size(bound.dtype), 1) if options.averages else 1
    return _ClipFactors([(slices, upcast(x))], bound, divisor)


class PortableClip(Portable[ClipOptions]):
    def forward(self, options: ClipOptions, x: Array, bound: Array) -> Results:
        (clipped,) = _slice_factors(options, x, bound).outputs()
        return round_toward_zero(clipped, x.dtype), {}

    def backward(
        self, options: ClipOptions, grad: Array, residuals: Residuals, x: Array, bound: Array
    ) -> Gradients:
        (dx,), dbound = _slice_factors(options, x, bound).gradients([upcast(grad)])
        return dx, dbound


def _parts(leaves: Sequence[Array]) -> Parts:
    dtype = compute_dtype(promoted_dtype(*leaves))
    return [(Slices(x.shape, tuple(range(x.ndim))), x.astype(dtype)) for x in leaves]


class PortableGlobalNorm(Portable[None]):
    def forward(self, options: None, leaves: list[Array]) -> Results:
        scale, root = scaled_norm(_parts(leaves))
        return scale * root, {"scale": scale, "root": root}

    def backward(
        self, options: None, grad: Array, residuals: Residuals, leaves: list[Array]
    ) -> Gradients:
        scaled, root = directions(_parts(leaves), residuals["scale"], residuals["root"])
        return [[x * reciprocal_or_zero(root) * grad.astype(x.dtype) for x in scaled]]


class PortableGlobalClip(Portable[None]):
    def forward(self, options: None, leaves: list[Array], bound: Array) -> Results:
        clipped = _ClipFactors(_parts(leaves), bound).outputs()
        return [round_toward_zero(y, x.dtype) for y, x in zip(clipped, leaves, strict=True)], {}

    def backward(
        self,
        options: None,
        grad: list[Array],
        residuals: Residuals,
        leaves: list[Array],
        bound: Array,
    ) -> Gradients:
        return _ClipFactors(_parts(leaves), bound).gradients([g.astype(bound.dtype) for g in grad])
