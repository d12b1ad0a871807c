"""The recurrence's calls to the CPU kernels in `csrc/scan`."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import call_kernel
from jaxops._numerics.extended import Extended
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.recurrence.operands import Operands, lift


def _scan(name: str, results: Sequence[str], arrays: Operands, **others: Array) -> list[Array]:
    view, per_step = arrays.view, {"a": arrays.a, "b": arrays.b, **others}
    operands = {key: view.for_kernel(x) for key, x in per_step.items()}
    operands["initial"] = arrays.initial.reshape(view.slices_shape)
    types = dict.fromkeys(results, ArrayType(view.kernel_shape, arrays.dtype))
    computed = call_kernel(name, operands, types, exclusive=False, reverse=arrays.scan_axis.reverse)
    return [view.restore(computed[key]) for key in results]


class CpuRecurrence(CpuKernel[RecurrenceOptions]):
    def forward(self, options: RecurrenceOptions, *operands: Any) -> Results:
        (states,) = _scan("linear_recurrence", ["value"], Operands(options, *operands))
        return states, {}

    def backward(
        self, options: RecurrenceOptions, grad: Array, residuals: Residuals, *operands: Any
    ) -> Gradients:
        arrays = Operands(options, *operands)
        da, db = _scan("linear_recurrence_bp", ["da", "db"], arrays, grad=arrays.full(grad))
        return arrays.gradients(da, db, arrays.initial_gradient(Extended, lift(Extended, db)))
