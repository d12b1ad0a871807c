"""Message passing's calls to the CPU kernels in `csrc/graph`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import call_kernel, can_count, kernel_dtype
from jaxops._ops.graph.contract import GraphOptions
from jaxops._ops.segment.cpu import as_matrix, finished, per_segment_operands
from jaxops._ops.segment.fill import fill_gradient


def _operands(
    options: GraphOptions, data: Array, sources: Array, targets: Array, weights: Array | None
) -> dict[str, Array]:
    def stored(x: Array) -> Array:
        return x.astype(kernel_dtype(x.dtype, options.dtypes.promoted))

    operands = {
        "data": as_matrix(stored(data)),
        "source_ids": sources.ravel(),
        "segment_ids": targets.ravel(),
    }
    return operands if weights is None else {**operands, "weights": stored(weights).ravel()}


def _call(
    suffix: str, options: GraphOptions, operands: dict[str, Array], types: dict[str, ArrayType]
) -> dict[str, Array]:
    name = f"gather_segment_{options.reducer.name}{suffix}"
    return call_kernel(name, operands, types, num_segments=options.num_segments)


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
        operands = _operands(options, data, sources, targets, weights)
        value = ArrayType(
            (options.num_segments, operands["data"].shape[1]), options.dtypes.promoted
        )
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
        operands = _operands(options, data, sources, targets, weights) | per_segment_operands(
            grad, residuals
        )

        # A call for each, so that XLA can drop the one whose gradient is not wanted.
        def gradient(suffix: str, of: str, shape: tuple[int, ...]) -> Array:
            types = {f"d{of}": ArrayType(operands[of].shape, operands[of].dtype)}
            return _call(suffix, options, operands, types)[f"d{of}"].reshape(shape)

        ddata = gradient("_bp", "data", data.shape)
        dweights = None if weights is None else gradient("_weights_bp", "weights", weights.shape)
        return ddata, None, None, dweights, fill_gradient(residuals, fill, grad)

    def shared_gradient(
        self,
        options: GraphOptions,
        rank: int,
        grad: Array,
        residuals: Residuals,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Array:
        """The examples are one graph, in which each has segments of its own."""
        batch, count = grad.shape[:rank], options.num_segments
        size = math.prod(batch)
        firsts = (jnp.arange(size, dtype=targets.dtype) * count).reshape(batch)
        firsts = jnp.expand_dims(firsts, range(rank, targets.ndim))
        targets = jnp.where((targets >= 0) & (targets < count), firsts + targets, -1)
        grad, residuals = jax.tree.map(
            lambda x: x.reshape(size * count, *data.shape[1:]), (grad, residuals)
        )
        options = options._replace(num_segments=size * count)
        return self.backward(options, grad, residuals, data, sources, targets, weights, None)[0]
