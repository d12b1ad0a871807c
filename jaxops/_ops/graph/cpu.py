"""The graph ops' calls to the CPU kernels in `csrc/graph`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.dtypes import Dtypes, promoted_dtype, upcast
from jaxops._core.kernel_call import call_kernel, can_count, kernel_dtype
from jaxops._ops.graph.contract import GraphOptions, as_messages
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
    if weights is None or 0 in weights.shape[sources.ndim :]:  # with no head, a row is empty
        return operands
    return {**operands, "weights": as_matrix(stored(weights), sources.ndim)}


def _call(
    suffix: str, options: GraphOptions, operands: dict[str, Array], types: dict[str, ArrayType]
) -> dict[str, Array]:
    name = f"gather_segment_{options.reducer.name}{suffix}"
    return call_kernel(name, operands, types, num_segments=options.num_segments)


def _dots(
    name: str, x: Array, y: Array, x_ids: Array, y_ids: Array, head_rank: int, dtype: np.dtype
) -> Array:
    """A dot product for each edge, and for each index into the first `head_rank` axes of a row."""
    head_shape, widest = x.shape[1 : 1 + head_rank], promoted_dtype(x, y, ArrayType((), dtype))
    sizes = math.prod(head_shape), math.prod(x.shape[1 + head_rank :])
    operands = {
        key: table.astype(kernel_dtype(table.dtype, widest)).reshape(len(table), *sizes)
        for key, table in {"x": x, "y": y}.items()
    }
    operands |= {"x_ids": x_ids.ravel(), "y_ids": y_ids.ravel()}
    value = ArrayType((x_ids.size, sizes[0]), kernel_dtype(dtype, widest))
    return call_kernel(name, operands, {"value": value})["value"].reshape(x_ids.shape + head_shape)


def _sum_into(
    name: str, table: Array, ids: Array, rows: Array, row_ids: Array, weights: Array | None
) -> Array:
    """The gradient of a `table` that was read at `ids`: a sum of the weighted rows that met it."""
    options = as_messages(table, rows, weights)
    operands = _operands(options, rows, row_ids, ids, weights)
    dtype = kernel_dtype(table.dtype, options.dtypes.promoted)
    value = ArrayType((len(table), operands["data"].shape[1]), dtype)
    sums = call_kernel(name, operands, {"value": value}, num_segments=len(table))["value"]
    return sums.reshape(table.shape)


def _extreme_weights_gradient(
    options: GraphOptions, operands: dict[str, Array], weights: Array
) -> Array:
    """The kernel takes one head, so the heads are its batch."""
    if weights.size == 0:
        return weights
    heads = operands["weights"].shape[1]
    ids = {key: array for key, array in operands.items() if key.endswith("_ids")}
    by_head = {
        key: array.reshape(len(array), heads, array.shape[1] // heads)
        for key, array in operands.items()
        if key not in ids
    }

    def of_one_head(own: dict[str, Array]) -> Array:
        types = {"dweights": ArrayType(own["weights"].shape, own["weights"].dtype)}
        return _call("_weights_bp", options, own | ids, types)["dweights"]

    return jax.vmap(of_one_head, 1, 1)(by_head).reshape(weights.shape)


class CpuGather(CpuKernel[None]):
    """The kernels of `segment_sum`, the other way round."""

    def supports(self, options: None, data: Array, ids: Array) -> bool:
        return can_count(ids.size) and can_count(data.shape[0])

    def forward(self, options: None, data: Array, ids: Array) -> Results:
        table = as_matrix(data)
        operands = {"grad": table, "segment_ids": ids.ravel()}
        types = {"dx": ArrayType((ids.size, table.shape[1]), data.dtype)}
        rows = call_kernel("gather", operands, types, num_segments=len(data))["dx"]
        return rows.reshape(ids.shape + data.shape[1:]), {}

    def backward(
        self, options: None, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        operands = {"x": as_matrix(grad, ids.ndim), "segment_ids": ids.ravel()}
        types = {"value": ArrayType((len(data), operands["x"].shape[1]), data.dtype)}
        sums = call_kernel("gather_bp", operands, types, num_segments=len(data))["value"]
        return sums.reshape(data.shape), None

    def shared_gradient(self, options: None, rank: int, *arrays: Any) -> Array:
        return self.backward(options, *arrays)[0]  # ids may have any shape


class CpuGatherDot(CpuKernel[Dtypes]):
    def supports(self, options: Dtypes, x: Array, y: Array, ids: Array, _: Any) -> bool:
        return all(map(can_count, (x.shape[0], y.shape[0], ids.size)))

    def forward(self, options: Dtypes, x: Array, y: Array, x_ids: Array, y_ids: Array) -> Results:
        return _dots("gather_dot", x, y, x_ids, y_ids, x.ndim - 2, options.promoted), {}

    def backward(
        self,
        options: Dtypes,
        grad: Array,
        residuals: Residuals,
        x: Array,
        y: Array,
        x_ids: Array,
        y_ids: Array,
    ) -> Gradients:
        dx = _sum_into("gather_dot_x_bp", x, x_ids, y, y_ids, grad)
        return dx, _sum_into("gather_dot_y_bp", y, y_ids, x, x_ids, grad), None, None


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
        # A call for each gradient, so that XLA can drop the one that is not wanted.
        dweights = None
        if options.reducer.is_extreme:
            operands = _operands(options, data, sources, targets, weights)
            operands |= per_segment_operands(grad, residuals)
            types = {"ddata": ArrayType(operands["data"].shape, operands["data"].dtype)}
            ddata = _call("_bp", options, operands, types)["ddata"].reshape(data.shape)
            if weights is not None:
                dweights = _extreme_weights_gradient(options, operands, weights)
        else:
            shares = upcast(grad) / residuals["divisor"] if "divisor" in residuals else grad
            ddata = _sum_into("gather_segment_sum_bp", data, sources, shares, targets, weights)
            if weights is not None:
                name, head_rank = "gather_segment_sum_weights_bp", weights.ndim - sources.ndim
                dweights = _dots(name, data, shares, sources, targets, head_rank, weights.dtype)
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
