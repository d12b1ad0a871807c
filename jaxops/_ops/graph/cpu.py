"""Message passing's calls to the CPU kernels in `csrc/graph`."""

from typing import Any

from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import call_kernel, can_count
from jaxops._ops.graph.contract import GraphOptions, in_compute_dtype
from jaxops._ops.segment.cpu import as_matrix, finished, per_segment_operands
from jaxops._ops.segment.fill import fill_gradient


def _operands(
    data: Array, sources: Array, targets: Array, weights: Array | None
) -> dict[str, Array]:
    data, weights = in_compute_dtype(data, weights)
    operands = {
        "data": as_matrix(data),
        "source_ids": sources.ravel(),
        "segment_ids": targets.ravel(),
    }
    return operands if weights is None else {**operands, "weights": weights}


def _call(
    suffix: str, options: GraphOptions, operands: dict[str, Array], types: dict[str, ArrayType]
) -> dict[str, Array]:
    name = f"gather_segment_{options.reducer.name}{suffix}"
    return call_kernel(name, operands, types, shareable={"data"}, num_segments=options.num_segments)


class CpuGraph(CpuKernel[GraphOptions]):
    def supports(self, options: GraphOptions, data: Array, sources: Array, *_: Any) -> bool:
        return can_count(sources.size)

    def forward(
        self,
        options: GraphOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Results:
        operands = _operands(data, sources, targets, weights)
        value = ArrayType((options.num_segments, operands["data"].shape[1]), operands["data"].dtype)
        results = _call("", options, operands, options.reducer.kernel_result_types(value))
        return finished(options.reducer, results, data.shape[1:], fill, options.dtypes.promoted)

    def backward(
        self,
        options: GraphOptions,
        grad: Array,
        residuals: Residuals,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Gradients:
        operands = _operands(data, sources, targets, weights) | per_segment_operands(
            grad, residuals
        )

        # A call for each, so that XLA can drop the one whose gradient is not wanted.
        def gradient(suffix: str, of: str, shape: tuple[int, ...]) -> Array:
            types = {f"d{of}": ArrayType(operands[of].shape, operands[of].dtype)}
            return _call(suffix, options, operands, types)[f"d{of}"].reshape(shape)

        ddata = gradient("_bp", "data", data.shape)
        dweights = None if weights is None else gradient("_weights_bp", "weights", weights.shape)
        return ddata, None, None, dweights, fill_gradient(residuals, fill, grad)
