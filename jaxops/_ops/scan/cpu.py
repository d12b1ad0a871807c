"""The scans' calls to the CPU kernels in `csrc/scan`."""

from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import call_kernel
from jaxops._numerics.floats import upcast
from jaxops._numerics.scan_axis import run_starts
from jaxops._numerics.views import View
from jaxops._ops.scan.contract import ScanOptions


def _scan(
    name: str, result: str, options: ScanOptions, ids: Array | None, **arrays: Array
) -> Array:
    view = View(arrays["x"].shape, options.axes)
    operands = {key: view.for_kernel(upcast(array)) for key, array in arrays.items()}
    if ids is not None:
        name, operands["boundaries"] = f"segment_{name}", run_starts(ids.ravel())
    types = {result: ArrayType(view.kernel_shape, operands["x"].dtype)}
    results = call_kernel(
        name, operands, types, exclusive=options.exclusive, reverse=options.reverse
    )
    return view.restore(results[result])


class CpuScan(CpuKernel[ScanOptions]):
    def is_faster(self, options: ScanOptions, x: Array, ids: Array | None) -> bool:
        return ids is not None or View(x.shape, options.axes).length != 1

    def forward(self, options: ScanOptions, x: Array, ids: Array | None) -> Results:
        return _scan(options.monoid.name, "value", options, ids, x=x), {}

    def backward(
        self, options: ScanOptions, grad: Array, residuals: Residuals, x: Array, ids: Array | None
    ) -> Gradients:
        name = f"{options.monoid.name}_bp"
        if options.monoid.is_linear:  # the same scan of `grad`, the other way round
            flipped = options._replace(reverse=not options.reverse)
            return _scan(name, "value", flipped, ids, x=grad), None
        return _scan(name, "dx", options, ids, x=x, grad=grad), None
