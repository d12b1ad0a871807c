"""The graph ops' calls to the CPU kernels in `csrc/graph`."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Options, Residuals, Results, Rule
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.dtypes import (
    Dtypes,
    compute_dtype,
    is_complex,
    is_half,
    promoted_dtype,
    real_dtype,
    upcast,
)
from jaxops._core.kernel_call import call_kernel, can_count, kernel_dtype
from jaxops._core.pairs import from_pairs, to_pairs
from jaxops._core.target import xla_may_be_before
from jaxops._ops.graph.contract import GraphOptions, as_messages
from jaxops._ops.graph.tables import (
    GatherDotGradients,
    gradient_of_few_rows,
    narrowed,
    reads_few_rows,
    rows_of,
    through_batch,
)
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
    (x, x_ids), (y, y_ids) = narrowed(x, x_ids), narrowed(y, y_ids)
    sizes = math.prod(head_shape), math.prod(x.shape[1 + head_rank :])
    operands = {
        key: table.astype(kernel_dtype(table.dtype, widest)).reshape(len(table), *sizes)
        for key, table in {"x": x, "y": y}.items()
    }
    operands |= {"x_ids": x_ids.ravel(), "y_ids": y_ids.ravel()}
    value = ArrayType((x_ids.size, sizes[0]), kernel_dtype(dtype, widest))
    return call_kernel(name, operands, {"value": value})["value"].reshape(x_ids.shape + head_shape)


def _table_gradient(gradient: Callable[[Array, Array], Array], table: Array, ids: Array) -> Array:
    """`gradient(table, ids)`."""
    # To scatter into a table of a half type, this XLA makes a float32 copy of it.
    if not reads_few_rows(table, ids) or (is_half(table) and xla_may_be_before(0, 12)):
        return gradient(table, ids)
    operands, types = {"segment_ids": ids.ravel()}, {"value": ArrayType((ids.size,), np.int32)}
    firsts = call_kernel("first_rows", operands, types, num_segments=len(table))["value"]
    return gradient_of_few_rows(gradient, table, ids, firsts)


def _sum_into(
    name: str, table: Array, ids: Array, rows: Array, row_ids: Array, weights: Array | None
) -> Array:
    """The gradient of a `table` that was read at `ids`: a sum of the weighted rows that met it."""

    def gradient(table: Array, ids: Array) -> Array:
        options = as_messages(table, rows, weights)
        operands = _operands(options, *narrowed(rows, row_ids), ids, weights)
        dtype = kernel_dtype(table.dtype, options.dtypes.promoted)
        value = ArrayType((len(table), operands["data"].shape[1]), dtype)
        sums = call_kernel(name, operands, {"value": value}, num_segments=len(table))["value"]
        return sums.reshape(table.shape)

    return _table_gradient(gradient, table, ids)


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


class _WithTangent(CpuKernel[Options]):
    def rules(self, options: Options) -> Collection[Rule]:
        return "forward", "backward", "tangent"


class CpuGather(_WithTangent[None]):
    """The kernels of `segment_sum`, the other way round."""

    def supports(self, options: None, data: Array, ids: Array) -> bool:
        return can_count(ids.size) and can_count(data.shape[0])

    def forward(self, options: None, data: Array, ids: Array) -> Results:
        if is_complex(data) or reads_few_rows(data, ids):
            return rows_of(data, ids).reshape(ids.shape + data.shape[1:]), {}
        table = as_matrix(data)
        operands = {"grad": table, "segment_ids": ids.ravel()}
        types = {"dx": ArrayType((ids.size, table.shape[1]), data.dtype)}
        rows = call_kernel("gather", operands, types, num_segments=len(data))["dx"]
        return rows.reshape(ids.shape + data.shape[1:]), {}

    def backward(
        self, options: None, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        def gradient(table: Array, ids: Array) -> Array:
            operands = {"x": as_matrix(to_pairs(grad), ids.ndim), "segment_ids": ids.ravel()}
            value = ArrayType((len(table), operands["x"].shape[1]), real_dtype(table.dtype))
            sums = call_kernel("gather_bp", operands, {"value": value}, num_segments=len(table))
            return from_pairs(sums["value"].reshape(to_pairs(table).shape), table)

        return _table_gradient(gradient, data, ids), None

    def tangent(self, options: None, tangents: Sequence[Any], data: Array, ids: Array) -> Array:
        return self.forward(options, tangents[0], ids)[0]

    def shared_gradient(self, options: None, table: int, rank: int, *arrays: Any) -> Array:
        return self.backward(options, *arrays)[0]  # ids may have any shape


class CpuGatherDot(GatherDotGradients, _WithTangent[Dtypes]):
    def supports(self, options: Dtypes, x: Array, y: Array, ids: Array, _: Any) -> bool:
        return all(map(can_count, (x.shape[0], y.shape[0], ids.size)))

    def forward(self, options: Dtypes, x: Array, y: Array, x_ids: Array, y_ids: Array) -> Results:
        return _dots("gather_dot", x, y, x_ids, y_ids, x.ndim - 2, options.promoted), {}

    def gradient(
        self, name: str, table: Array, ids: Array, other: Array, other_ids: Array, grad: Array
    ) -> Array:
        return _sum_into(f"gather_dot_{name}_bp", table, ids, other, other_ids, grad)

    def tangent(self, options: Dtypes, tangents: Sequence[Any], *operands: Any) -> Array:
        """The product rule's two terms are one sum, of rows twice as long, so they may cancel."""
        (x, y, *ids), (dx, dy, *_) = operands, tangents
        terms = [pair for pair in [(dx, y), (x, dy)] if all(each is not None for each in pair)]

        def side(index: int) -> tuple[Array, Array]:
            tables, places = zip(
                *(narrowed(pair[index], ids[index]) for pair in terms), strict=True
            )
            return jnp.concatenate(tables, -1), places[0]

        (x, x_ids), (y, y_ids) = side(0), side(1)
        return _dots("gather_dot", x, y, x_ids, y_ids, x.ndim - 2, compute_dtype(options.promoted))


class CpuGraph(CpuKernel[GraphOptions]):
    def supports(self, options: GraphOptions, data: Array, sources: Array, *_: Any) -> bool:
        return can_count(sources.size)

    def rules(self, options: GraphOptions) -> Collection[Rule]:
        is_linear = options.reducer.is_linear
        return ("forward", "backward", "tangent") if is_linear else ("forward", "backward")

    def tangent(self, options: GraphOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        (data, sources, targets, weights, _), (ddata, _, _, dweights, _) = operands, tangents
        wide = options._replace(dtypes=Dtypes((compute_dtype(options.dtypes.promoted),)))
        if ddata is None or dweights is None:
            data, weights = (data, dweights) if ddata is None else (ddata, weights)
            return self.forward(wide, data, sources, targets, weights, None)[0]
        # The product rule's two terms are one sum, of twice the edges, so they may cancel.
        (ddata, _), (data, sources) = narrowed(ddata, sources), narrowed(data, sources)
        sources = through_batch(jnp.stack([sources] * 2), (2,), len(data))
        edges = sources, jnp.stack([targets] * 2), jnp.stack([weights, dweights])
        moved, results = self.forward(wide, jnp.concatenate([ddata, data]), *edges, None)
        return 2 * moved if "divisor" in results else moved

    def forward(
        self,
        options: GraphOptions,
        data: Array,
        sources: Array,
        targets: Array,
        weights: Array | None,
        fill: Array | None,
    ) -> Results:
        operands = _operands(options, *narrowed(data, sources), targets, weights)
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

            def operands_for(data: Array, sources: Array) -> dict[str, Array]:
                operands = _operands(options, data, sources, targets, weights)
                return operands | per_segment_operands(grad, residuals)

            def gradient(data: Array, sources: Array) -> Array:
                operands = operands_for(data, sources)
                types = {"ddata": ArrayType(operands["data"].shape, operands["data"].dtype)}
                return _call("_bp", options, operands, types)["ddata"].reshape(data.shape)

            ddata = _table_gradient(gradient, data, sources)
            if weights is not None:
                dweights = _extreme_weights_gradient(
                    options, operands_for(*narrowed(data, sources)), weights
                )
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
        table: int,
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
        size, targets = math.prod(batch), through_batch(targets, batch, count)
        grad, residuals = jax.tree.map(
            lambda x: x.reshape(size * count, *data.shape[1:]), (grad, residuals)
        )
        options = options._replace(num_segments=size * count)
        return self.backward(options, grad, residuals, data, sources, targets, weights, None)[0]
