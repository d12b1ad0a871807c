"""Clipping's calls to the CPU kernels in `csrc/reduce`."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import call_kernel
from jaxops._core.sums import guarded_sum
from jaxops._numerics.views import View
from jaxops._ops.clip.contract import ClipOptions


def _call(
    name: str,
    options: ClipOptions,
    types: dict[str, ArrayType],
    bound: Array,
    **arrays: Array,
) -> dict[str, Array]:
    view = View(arrays["x"].shape, options.axes)
    operands = {key: view.for_kernel(array) for key, array in arrays.items()}
    operands["bound"] = jnp.broadcast_to(bound, view.slices_shape)
    divisor = max(view.length, 1) if options.averages else 1
    return call_kernel(name, operands, types, norm_divisor=float(divisor))


class CpuClip(CpuKernel[ClipOptions]):
    def is_faster(self, options: ClipOptions, x: Array, bound: Array) -> bool:
        return View(x.shape, options.axes).length != 1

    def forward(self, options: ClipOptions, x: Array, bound: Array) -> Results:
        view = View(x.shape, options.axes)
        types = {"value": ArrayType(view.kernel_shape, x.dtype)}
        return view.restore(_call("clip_by_norm", options, types, bound, x=x)["value"]), {}

    def backward(
        self, options: ClipOptions, grad: Array, residuals: Residuals, x: Array, bound: Array
    ) -> Gradients:
        view = View(x.shape, options.axes)
        types = {
            "dx": ArrayType(view.kernel_shape, x.dtype),
            "dbound": ArrayType(view.slices_shape, bound.dtype),
        }
        results = _call("clip_by_norm_bp", options, types, bound, x=x, grad=grad)
        return view.restore(results["dx"]), guarded_sum(jnp.sum, results["dbound"])
