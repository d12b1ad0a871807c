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
from jaxops._core.sums import summed_to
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
from jaxops._ops.graph.weights import WeightLayout
from jaxops._ops.segment.cpu import as_matrix, finished, first_rows, per_segment_operands
from jaxops._ops.segment.fill import fill_gradient


def _call(
    name: str,
    options: GraphOptions,
    types: dict[str, ArrayType],
    data: Array,
    sources: Array,
    targets: Array,
    weights: Array | None,
    **others: Array,
) -> dict[str, Array]:
    def stored(x: Array) -> Array:
        return x.astype(kernel_dtype(x.dtype, options.dtypes.promoted))

    operands = {"data": as_matrix(stored(data)), **others}
    operands |= {"source_ids": sources.ravel(), "segment_ids": targets.ravel()}
    settings = {"num_segments": options.num_segments}
    if weights is not None and 0 not in data.shape[1:]:
        layout = WeightLayout.of(weights, sources.ndim, data.shape[1:])
        operands["weights"] = layout.matrix(stored(weights), sources.size)
        settings["repeats"] = layout.repeats
    return call_kernel(name, operands, types, None, **settings)


def _dots(
    name: str, x: Array, y: Array, x_ids: Array, y_ids: Array, layout: WeightLayout, dtype: np.dtype
) -> Array:
    """A dot product for each edge and head, in the shape of the weights of `layout`."""
    widest = promoted_dtype(x, y, ArrayType((), dtype))
    (x, x_ids), (y, y_ids) = narrowed(x, x_ids), narrowed(y, y_ids)
    # With a head for each column, vectors go across the heads. Only float32 has room for that sum.
    if layout.columns == 1 < layout.heads and (layout.repeats == 1 or widest.itemsize <= 4):
        name = "gather_products"
        x, y = (table.reshape(len(table), layout.repeats, layout.heads) for table in (x, y))
    else:
        x, y = layout.by_head(x), layout.by_head(y)
    operands = {
        key: table.astype(kernel_dtype(table.dtype, widest))
        for key, table in {"x": x, "y": y}.items()
    }
    operands |= {"x_ids": x_ids.ravel(), "y_ids": y_ids.ravel()}
    value = ArrayType((x_ids.size, layout.heads), kernel_dtype(dtype, widest))
    return call_kernel(name, operands, {"value": value})["value"].reshape(layout.shape)


def _scores(x: Array, y: Array, x_ids: Array, y_ids: Array, dtype: np.dtype) -> Array:
    heads = x.shape[1:-1]
    layout = WeightLayout(1, math.prod(heads), x.shape[-1], x_ids.shape + heads)
    return _dots("gather_dot", x, y, x_ids, y_ids, layout, dtype)


def _table_gradient(gradient: Callable[[Array, Array], Array], table: Array, ids: Array) -> Array:
    """`gradient(table, ids)`."""
    # To scatter into a table of a half type, this XLA makes a float32 copy of it.
    if not reads_few_rows(table, ids) or (is_half(table) and xla_may_be_before(0, 12)):
        return gradient(table, ids)
    return gradient_of_few_rows(gradient, table, ids, first_rows(ids, len(table)))


def _sum_into(
    name: str, table: Array, ids: Array, rows: Array, row_ids: Array, weights: Array | None
) -> Array:
    """The gradient of a `table` that was read at `ids`: a sum of the weighted rows that met it."""

    def gradient(table: Array, ids: Array) -> Array:
        options = as_messages(table, rows, weights)
        dtype = kernel_dtype(table.dtype, options.dtypes.promoted)
        value = ArrayType((len(table), math.prod(table.shape[1:])), dtype)
        sums = _call(name, options, {"value": value}, *narrowed(rows, row_ids), ids, weights)
        return sums["value"].reshape(table.shape)

    return _table_gradient(gradient, table, ids)


def _extreme_weights_gradient(
    options: GraphOptions, layout: WeightLayout, per_segment: Residuals, *operands: Array
) -> Array:
    """The kernel takes one head, so the heads are its batch."""
    data, sources, targets, weights = operands
    if weights.size == 0 or 0 in data.shape[1:]:
        return jnp.zeros(layout.shape, weights.dtype)
    data, sources = narrowed(data, sources)
    dtype = kernel_dtype(weights.dtype, options.dtypes.promoted)
    name = f"gather_segment_{options.reducer.name}_weights_bp"

    def of_one_head(data: Array, weights: Array, others: Residuals) -> Array:
        types, ids = (
            {"dweights": ArrayType(weights.shape, dtype)},
            (sources.ravel(), targets.ravel()),
        )
        return _call(name, options, types, data, *ids, weights, **others)["dweights"]

    data, others = jax.tree.map(layout.by_head, (data, per_segment))
    return jax.vmap(of_one_head, 1, 1)(data, layout.matrix(weights, sources.size), others).reshape(
        layout.shape
    )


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
        return _scores(x, y, x_ids, y_ids, options.promoted), {}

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
        return _scores(x, y, x_ids, y_ids, compute_dtype(options.promoted))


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
        value = ArrayType(
            (options.num_segments, math.prod(data.shape[1:])), options.dtypes.promoted
        )
        name, types = (
            f"gather_segment_{options.reducer.name}",
            options.reducer.kernel_result_types(value),
        )
        results = _call(name, options, types, *narrowed(data, sources), targets, weights)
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
        if options.reducer.is_extreme:
            per_segment = per_segment_operands(grad, residuals)

            def gradient(data: Array, sources: Array) -> Array:
                dtype = kernel_dtype(data.dtype, options.dtypes.promoted)
                types = {"ddata": ArrayType(as_matrix(data).shape, dtype)}
                name, edges = (
                    f"gather_segment_{options.reducer.name}_bp",
                    (sources, targets, weights),
                )
                return _call(name, options, types, data, *edges, **per_segment)["ddata"].reshape(
                    data.shape
                )

            ddata = _table_gradient(gradient, data, sources)
        else:
            shares = upcast(grad) / residuals["divisor"] if "divisor" in residuals else grad
            ddata = _sum_into("gather_segment_sum_bp", data, sources, shares, targets, weights)
        dfill = fill_gradient(residuals, fill, grad)
        if weights is None:
            return ddata, None, None, None, dfill

        layout, own = WeightLayout.of(weights, sources.ndim, data.shape[1:]), weights.shape
        if layout.shape != own:  # what is summed further is not rounded to a half type first
            weights = upcast(weights)
        if options.reducer.is_extreme:
            dweights = _extreme_weights_gradient(
                options, layout, per_segment, data, sources, targets, weights
            )
        else:
            name = "gather_segment_sum_weights_bp"
            dweights = _dots(name, data, shares, sources, targets, layout, weights.dtype)
        return ddata, None, None, summed_to(dweights, own), dfill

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
