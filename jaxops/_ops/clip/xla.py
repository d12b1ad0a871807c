"""The portable path of clipping, and of the norm of a pytree."""

from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results, Rule
from jaxops._core.dtypes import compute_dtype, promoted_dtype, upcast
from jaxops._core.producers import Fusion
from jaxops._core.sums import guarded_sum, has_accumulator, to_accumulator
from jaxops._core.target import current_target
from jaxops._numerics.floats import (
    exponent_of,
    power_of_two,
    reciprocal_or_zero,
    round_toward_zero,
    rounded_as,
)
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import Parts, directions, is_one_element, scaled_norm, sum_over
from jaxops._ops.clip.contract import ClipOptions

Norm = tuple[Array, Array]  # a power of two, and the norm divided by it


def _classify(norm: Array, measure: Array, bound: Array) -> tuple[Array, Array]:
    """Which slices come out NaN, and which are clipped. Any multiple of their `norm` will do."""
    # A traced bound cannot be refused, so a bad one shows as NaN.
    is_faulty = (~jnp.isfinite(norm) & (bound != jnp.inf)) | ~(bound >= 0)
    return is_faulty, ((measure > bound) | ((bound == 0) & (norm > 0))) & ~is_faulty


class _InFloat64:
    """For float32, whose squares and ratios all fit."""

    def __init__(self, parts: Parts, bound: Array, divisor: Array | float) -> None:
        self.parts = parts
        self.divisor = jnp.asarray(divisor, np.float64)
        norm = jnp.sqrt(sum_over([(groups, jnp.square(to_accumulator(x))) for groups, x in parts]))
        measure = rounded_as(norm / self.divisor, bound.dtype)  # as a caller would see it
        self.is_faulty, self.is_clipped = _classify(norm, measure, to_accumulator(bound))
        self.norm = jnp.where(self.is_clipped, norm, 1)
        ratio = jnp.where(self.is_clipped, to_accumulator(bound) * self.divisor / self.norm, 1)
        self.ratio = jnp.where(self.is_faulty, jnp.nan, ratio)

    def outputs(self) -> list[Array]:
        return [to_accumulator(x) * groups.spread(self.ratio) for groups, x in self.parts]

    def gradients(self, grads: Sequence[Array]) -> tuple[list[Array], Array]:
        def finite(x: Array) -> Array:
            # Only so does a GPU take each half-type leaf's norm and dot product in one launch.
            if current_target().is_gpu and len(self.parts) > 1:
                return jnp.where(jnp.isfinite(x), to_accumulator(x), 0)
            return to_accumulator(jnp.where(jnp.isfinite(x), x, 0))

        # Masked by element, not by slice, the dot product need not wait for the norm.
        terms = [
            (groups, finite(x), to_accumulator(grad))
            for (groups, x), grad in zip(self.parts, grads, strict=True)
        ]
        factors = terms
        if current_target().platform == "cpu" and not current_target().is_differentiated:
            # Negated, they are other arrays to XLA, which writes out those that two steps share.
            factors = [
                (groups, to_accumulator(-x), to_accumulator(-grad))
                for (groups, x), grad in zip(self.parts, grads, strict=True)
            ]
        dot = sum_over([(groups, x * grad) for groups, x, grad in factors])
        along = jnp.where(self.is_clipped, dot / self.norm, 0)
        dparts = [
            (grad - x * groups.spread(along / self.norm)) * groups.spread(self.ratio)
            for groups, x, grad in terms
        ]
        return dparts, (along * jnp.where(self.is_faulty, jnp.nan, self.divisor)).sum()


class _Scaled:
    """For any dtype: norms are kept as a power of two, and a root near one."""

    def __init__(
        self, parts: Parts, bound: Array, divisor: Array | float, norm: Norm | None = None
    ) -> None:
        self.parts, self.bound, self.divisor = parts, bound, divisor
        self.scale, root = norm or scaled_norm([(g, lax.stop_gradient(x)) for g, x in parts])
        self.is_faulty, self.is_clipped = _classify(root, root / divisor * self.scale, bound)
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

        def pull(grads: Sequence[Array]) -> tuple[list[Array], Array]:
            terms = list(zip(every, units, grads, strict=True))
            along = jnp.where(self.is_clipped, sum_over([(g, u * x) for g, u, x in terms]), 0)
            across = [grad - u * groups.spread(along) for groups, u, grad in terms]
            dbound = along * jnp.where(self.is_faulty, jnp.nan, jnp.ones_like(root) * self.divisor)
            return self._shrink(across, root), dbound.sum()

        return guarded_sum(pull, grads)


class _Clamped:
    """For slices of one element, each of which is its own norm."""

    def __init__(self, parts: Parts, bound: Array) -> None:
        ((_, self.x),), self.bound = parts, bound
        is_faulty, self.is_clipped = _classify(jnp.abs(self.x), jnp.abs(self.x), bound)
        self.fault = jnp.where(is_faulty, jnp.nan, jnp.ones_like(self.x))

    def outputs(self) -> list[Array]:
        return [jnp.where(self.is_clipped, jnp.sign(self.x) * self.bound, self.x) * self.fault]

    def gradients(self, grads: Sequence[Array]) -> tuple[list[Array], Array]:
        (grad,) = grads
        along = jnp.where(self.is_clipped, grad * jnp.where(self.x < 0, -1, 1), 0)
        dbound = guarded_sum(jnp.sum, along * self.fault)
        return [grad * jnp.where(self.is_clipped, 0, self.fault)], dbound


_Factors = _InFloat64 | _Scaled | _Clamped


def _clip_factors(
    parts: Parts, bound: Array, divisor: Array | float = 1, is_backward: bool = False
) -> _Factors:
    """What holds the norms of `parts`, over `divisor`, within `bound`."""
    if is_one_element(parts):  # whose divisor is 1
        return _Clamped(parts, bound)
    # A CPU is slower in float64, and only the gradient needs it: that cancels where one element
    # dominates its slice.
    in_float64 = has_accumulator(bound) and (is_backward or current_target().is_gpu)
    return (_InFloat64 if in_float64 else _Scaled)(parts, bound, divisor)


def _slice_factors(
    options: ClipOptions, x: Array, bound: Array, is_backward: bool = False
) -> _Factors:
    slices = Slices(x.shape, options.axes)
    divisor = jnp.maximum(slices.size(bound.dtype), 1) if options.averages else 1
    return _clip_factors([(slices, upcast(x))], bound, divisor, is_backward)


class PortableClip(Portable[ClipOptions]):
    def rereading_rules(self, options: ClipOptions) -> Collection[Rule]:
        return ["forward"]  # the bound holds only for the very numbers that were measured

    def forward(self, options: ClipOptions, x: Array, bound: Array) -> Results:
        (clipped,) = _slice_factors(options, x, bound).outputs()
        return round_toward_zero(clipped, x.dtype), {}

    def backward(
        self, options: ClipOptions, grad: Array, residuals: Residuals, x: Array, bound: Array
    ) -> Gradients:
        (dx,), dbound = _slice_factors(options, x, bound, is_backward=True).gradients(
            [upcast(grad)]
        )
        return dx, dbound


def _parts(leaves: Sequence[Array]) -> Parts:
    dtype = compute_dtype(promoted_dtype(*leaves))
    return [(Slices(x.shape, tuple(range(x.ndim))), x.astype(dtype)) for x in leaves]


def clipped_leaves(leaves: Sequence[Array], bound: Array, norm: Norm | None = None) -> list[Array]:
    """`norm` is that of all the leaves, if it is known."""
    parts = _parts(leaves)
    factors = _Scaled(parts, bound, 1, norm) if norm else _clip_factors(parts, bound)
    return [round_toward_zero(y, x.dtype) for y, x in zip(factors.outputs(), leaves, strict=True)]


class PortableGlobalNorm(Portable[None]):
    def fusion(self, options: None) -> Fusion:
        return Fusion.COMPUTED

    def forward(self, options: None, leaves: list[Array]) -> Results:
        scale, root = scaled_norm(_parts(leaves))
        return scale * root, {"scale": scale, "root": root}

    def backward(
        self, options: None, grad: Array, residuals: Residuals, leaves: list[Array]
    ) -> Gradients:
        scaled, root = directions(_parts(leaves), residuals["scale"], residuals["root"])
        return [[x * reciprocal_or_zero(root) * grad.astype(x.dtype) for x in scaled]]


class PortableGlobalClip(Portable[None]):
    def rereading_rules(self, options: None) -> Collection[Rule]:
        return ["forward"]

    def forward(self, options: None, leaves: list[Array], bound: Array) -> Results:
        return clipped_leaves(leaves, bound), {}

    def backward(
        self,
        options: None,
        grad: list[Array],
        residuals: Residuals,
        leaves: list[Array],
        bound: Array,
    ) -> Gradients:
        factors = _clip_factors(_parts(leaves), bound, is_backward=True)
        return factors.gradients([g.astype(bound.dtype) for g in grad])
