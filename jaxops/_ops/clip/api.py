"""Clipping by the Euclidean norm of each slice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.typing import DTypeLike

from jaxops._core.arguments import Arguments, ArrayLike, Axis, Operand, cast, compute_dtype, is_half
from jaxops._core.binding import Gradients, Results
from jaxops._core.kernels import run_kernel
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._numerics.floats import exponent_of, power_of_two, round_toward_zero, upcast
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import Parts, directions, scaled_norm, sum_over
from jaxops._numerics.views import View


def checked_bound(check: Arguments, clip_value: ArrayLike, dtype: DTypeLike) -> Operand:
    bound = check.scalar("clip_value", clip_value)
    if not isinstance(bound, Tracer) and not float(bound) >= 0:
        raise ValueError(f"{check.op}: clip_value must be from 0 to inf, got {bound}")
    return cast(bound, compute_dtype(dtype))


class Clipping:
    """The portable rules for holding the norms of `parts`, over `divisor`, within `bound`."""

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


class ClipOptions(NamedTuple):
    axes: tuple[int, ...]


class Clip(Op[ClipOptions]):
    def __init__(self, name: str, averages: bool, doc: str) -> None:
        super().__init__(name, doc)
        self.averages = averages

    def __call__(
        self,
        x: ArrayLike,
        clip_value: ArrayLike,
        axis: Axis = None,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """Args:
        x: The data. The result has its shape.
        clip_value: A scalar from 0 to inf. It may be traced, and `jax.grad` gives it a gradient.
        axis: The axes of one slice. None is all of them, and an empty sequence is none.
        """
        return self.run(self._request(self.arguments(), x, clip_value, axis), implementation)

    def bp(
        self,
        x: ArrayLike,
        grad: ArrayLike,
        clip_value: ArrayLike,
        axis: Axis = None,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """Returns the gradient of `x`."""
        request = self._request(self.arguments(bp=True), x, clip_value, axis)
        return self.run_bp(request, grad, implementation)[0]

    def _request(
        self, check: Arguments, x: ArrayLike, clip_value: ArrayLike, axis: Axis
    ) -> Request[ClipOptions]:
        data = check.floats("x", x)
        bound = checked_bound(check, clip_value, data.dtype)
        return Request(ClipOptions(check.axes(axis, data.ndim)), (data, bound))

    def _clipping(self, options: ClipOptions, x: Array, bound: Array) -> Clipping:
        slices = Slices(x.shape, options.axes)
        divisor = jnp.maximum(slices.size(bound.dtype), 1) if self.averages else 1
        return Clipping([(slices, upcast(x))], bound, divisor)

    def forward(self, options: ClipOptions, x: Array, bound: Array) -> Results:
        return [round_toward_zero(self._clipping(options, x, bound).outputs()[0], x.dtype)]

    def backward(
        self, options: ClipOptions, grad: Array, saved: Sequence[Array], x: Array, bound: Array
    ) -> Gradients:
        (dx,), dbound = self._clipping(options, x, bound).gradients([upcast(grad)])
        return dx, dbound

    def has_kernel(self, options: ClipOptions, *operands: Any) -> bool:
        return True

    def prefers_kernel(self, options: ClipOptions, x: Array, bound: Array) -> bool:
        return not is_half(x)

    def native_forward(self, options: ClipOptions, x: Array, bound: Array) -> Results:
        view = View(x.shape, options.axes)
        inputs = [view.for_kernel(upcast(x)), jnp.broadcast_to(bound, view.slices_shape)]
        (clipped,) = run_kernel("clip_by_norm", inputs, [view.kernel_shape], self.averages)
        return [round_toward_zero(view.restore(clipped), x.dtype)]

    def native_backward(
        self, options: ClipOptions, grad: Array, saved: Sequence[Array], x: Array, bound: Array
    ) -> Gradients:
        view = View(x.shape, options.axes)
        inputs = [view.for_kernel(upcast(array)) for array in (x, grad)]
        inputs.append(jnp.broadcast_to(bound, view.slices_shape))
        shapes = [view.kernel_shape, view.slices_shape]
        dx, dbounds = run_kernel("clip_by_norm_bp", inputs, shapes, self.averages)
        return view.restore(dx), dbounds.sum()


clip_by_norm = Clip(
    "clip_by_norm",
    False,
    """Scales each slice whose L2 norm is above `clip_value` down to that norm.

    A norm equal to it is not clipped, and passes its gradient through. A slice that holds inf or
    NaN comes out all NaN, unless `clip_value` is inf, which turns clipping off. Half types round
    toward zero, so a clipped norm exceeds the bound by no more than float32 rounding.

    Example:
        >>> jaxops.clip_by_norm([[3e25, 4e25], [0.5, 0.5]], 5.0, axis=1).round(2)
        Array([[3. , 4. ],
               [0.5, 0.5]], dtype=float32)
    """,
)
clip_by_norm_bp = public_bp(clip_by_norm.bp)

clip_by_avg_norm = Clip(
    "clip_by_avg_norm",
    True,
    """`clip_by_norm`, on the norm divided by the number of elements in the slice.

    Example:
        >>> jaxops.clip_by_avg_norm([6.0, 8.0], 2.5)
        Array([3., 4.], dtype=float32)
    """,
)
clip_by_avg_norm_bp = public_bp(clip_by_avg_norm.bp)
