"""The recurrence's calls to the CUDA kernels in `csrc/cuda/scan.h`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cuda_library import CudaKernel
from jaxops._core.dtypes import compute_dtype, is_complex
from jaxops._core.kernel_call import kernel_dtype
from jaxops._core.sums import summed_to
from jaxops._ops.recurrence.contract import RecurrenceOptions
from jaxops._ops.scan.cuda import call_scan, wins


def _scan(
    suffix: str,
    options: RecurrenceOptions,
    results: dict[str, ArrayType],
    initial: Array | None,
    **per_step: Array,
) -> dict[str, Array]:
    rank, dtype = per_step["b"].ndim, compute_dtype(options.dtypes.promoted)
    operands = {key: lax.broadcast_to_rank(x, rank) for key, x in per_step.items()}
    if initial is not None:
        operands["initial"] = jnp.expand_dims(
            lax.broadcast_to_rank(initial, rank - 1), options.axis
        )
    operands = {key: x.astype(kernel_dtype(x.dtype, dtype)) for key, x in operands.items()}
    types = {key: ArrayType(t.shape, kernel_dtype(t.dtype, dtype)) for key, t in results.items()}
    name = f"linear_recurrence{suffix}"
    return call_scan(name, options.axis, operands, types, reverse=options.reverse)


class CudaRecurrence(CudaKernel[RecurrenceOptions]):
    def supports(self, options: RecurrenceOptions, *operands: Any) -> bool:
        return not is_complex(ArrayType((), options.dtypes.promoted))

    def is_faster(self, options: RecurrenceOptions, a: Array, b: Array, initial: Any) -> bool:
        merges = initial is None and a.shape == b.shape
        return wins(b.shape, b.shape[options.axis], options.dtypes.promoted, merges)

    def partitions(self, options: RecurrenceOptions, a: Array, b: Array, initial: Any) -> bool:
        return b.ndim > 1

    def forward(self, options: RecurrenceOptions, a: Array, b: Array, initial: Any) -> Results:
        results = {"value": ArrayType(b.shape, options.dtypes.promoted)}
        return _scan("", options, results, initial, a=a, b=b)["value"], {}

    def backward(
        self,
        options: RecurrenceOptions,
        grad: Array,
        residuals: Residuals,
        a: Array,
        b: Array,
        initial: Array | None,
    ) -> Gradients:
        # What is summed further is not rounded to a half type first.
        axis, dtype = options.axis, compute_dtype(options.dtypes.promoted)
        results = {
            "da": ArrayType(b.shape, a.dtype if a.shape == b.shape else dtype),
            "db": ArrayType(b.shape, b.dtype),
        }
        if initial is not None:
            results["dinitial"] = ArrayType((*b.shape[:axis], 1, *b.shape[axis + 1 :]), dtype)
        computed = _scan("_bp", options, results, initial, a=a, b=b, grad=grad)
        dinitial = None
        if initial is not None:
            dinitial = summed_to(computed["dinitial"].squeeze(axis), initial.shape)
        return summed_to(computed["da"], a.shape), computed["db"], dinitial
