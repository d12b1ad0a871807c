"""The recurrence's calls to the CPU kernels in `csrc/scan`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backends import Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import kernel_dtype
from jaxops._numerics.extended import Extended
from jaxops._numerics.floats import upcast
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands, lift
from jaxops._ops.scan.cpu import call_scan


def _scan(
    name: str, arrays: Operands, results: dict[str, np.dtype], **per_step: Array
) -> list[Array]:
    stored = {
        key: jnp.broadcast_to(x, arrays.view.shape).astype(kernel_dtype(x.dtype, arrays.dtype))
        for key, x in per_step.items()
    }
    dtypes = {key: kernel_dtype(dtype, arrays.dtype) for key, dtype in results.items()}
    flags = {"exclusive": False, "reverse": arrays.scan_axis.reverse}
    return call_scan(name, arrays.view, stored, dtypes, {"initial": arrays.initial}, **flags)


class CpuRecurrence(CpuKernel[RecurrenceOptions]):
    def partitions(self, options: RecurrenceOptions, a: Array, b: Array, initial: Any) -> bool:
        return b.ndim > 1

    def forward(self, options: RecurrenceOptions, a: Array, b: Array, initial: Any) -> Results:
        arrays, results = Operands(options, a, b, initial), {"value": options.dtypes.promoted}
        return _scan("linear_recurrence", arrays, results, a=a, b=b)[0], {}

    def backward(
        self,
        options: RecurrenceOptions,
        grad: Array,
        residuals: Residuals,
        a: Array,
        b: Array,
        initial: Array | None,
    ) -> Gradients:
        arrays = Operands(options, a, b, initial)
        # What is computed with further is not rounded to a half type first.
        results = {
            "da": a.dtype if a.shape == b.shape else arrays.dtype,
            "db": b.dtype if initial is None else arrays.dtype,
        }
        da, db = _scan("linear_recurrence_bp", arrays, results, a=a, b=b, grad=grad)
        dinitial = arrays.initial_gradient(Extended, lift(Extended, upcast(db)))
        return arrays.gradients(da, db, dinitial)
