"""Clipping's calls to the CPU kernels in `csrc/reduce`."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.dtypes import is_half
from jaxops._core.kernel_call import call_kernel
from jaxops._numerics.floats import guarded_sum, round_toward_zero, upcast
from jaxops._numerics.views import View
from jaxops._ops.clip.contract import ClipOptions


def _call(
    name: str,
    options: ClipOptions,
    shapes: dict[str, tuple[int, ...]],
    bound: Array,
    **arrays: Array,
) -> dict[str, Array]:
    view = View(arrays["x"].shape, options.axes)
    operands = {key: view.for_kernel(upcast(array)) for key, array in arrays.items()}
    operands["bound"] = jnp.broadcast_to(bound, view.slices_shape)
    types = {key: ArrayType(shape, bound.dtype) for key, shape in shapes.items()}
    divisor = max(view.length, 1) if options.averages else 1
    return call_kernel(name, operands, types, norm_divisor=float(divisor))


class CpuClip(CpuKernel[ClipOptions]):
    def is_faster(self, options: ClipOptions, x: Array, bound: Array) -> bool:
        return not is_half(x)

    def forward(self, options: ClipOptions, x: Array, bound: Array) -> Results:
        view = View(x.shape, options.axes)
        results = _call("clip_by_norm", options, {"value": view.kernel_shape}, bound, x=x)
        return round_toward_zero(view.restore(results["value"]), x.dtype), {}

    def backward(
        self, options: ClipOptions, grad: Array, residuals: Residuals, x: Array, bound: Array
    ) -> Gradients:
        view = View(x.shape, options.axes)
        shapes = {"dx": view.kernel_shape, "dbound": view.slices_shape}
        results = _call("clip_by_norm_bp", options, shapes, bound, x=x, grad=grad)
        return view.restore(results["dx"]), guarded_sum(jnp.sum, results["dbound"])
