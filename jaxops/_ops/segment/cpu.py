"""The segment ops' calls to the CPU kernels in `csrc/segment`."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results, Rule
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.dtypes import compute_dtype, upcast
from jaxops._core.kernel_call import call_kernel, can_count
from jaxops._numerics.reducers import Reducer
from jaxops._ops.segment.contract import SegmentOptions, SoftmaxOptions
from jaxops._ops.segment.fill import fill_gradient, filled


def as_matrix(array: Array, row_axes: int = 1) -> Array:
    """`array` in the kernels' `(rows, width)` layout."""
    return array.reshape(math.prod(array.shape[:row_axes]), math.prod(array.shape[row_axes:]))


def per_segment_operands(grad: Array, residuals: Residuals) -> dict[str, Array]:
    return {key: as_matrix(array) for key, array in {"grad": grad, **residuals}.items()}


def finished(
    reducer: Reducer,
    matrices: Residuals,
    row_shape: tuple[int, ...],
    fill: Array | None,
    dtype: np.dtype,
) -> Results:
    """The output and the residuals, from what a forward kernel gave."""
    results = {key: x.reshape(len(x), *row_shape) for key, x in matrices.items()}
    if fill is None and results["value"].dtype == dtype:  # the kernel wrote the default fill
        return results["value"], results
    return filled(reducer, results, fill, dtype), results


def first_rows(ids: Array, count: int) -> Array:
    """For each id, the first place that has the same one, or -1 if it is not below `count`."""
    operands, types = {"segment_ids": ids.ravel()}, {"value": ArrayType((ids.size,), np.int32)}
    return call_kernel("first_rows", operands, types, num_segments=count)["value"]


def _compacted(options: SegmentOptions, ids: Array) -> tuple[SegmentOptions, Array] | None:
    """If most segments are empty, a call with one for each row, and a last that is empty.

    XLA then writes only those of the whole tables that are read, and the backward pass reads none.
    """
    sizes = ids.size, options.num_segments
    if options.reducer.is_linear or any(map(jax.export.is_symbolic_dim, sizes)):
        return None
    if not 0 < 8 * ids.size < options.num_segments:
        return None
    firsts = first_rows(ids, options.num_segments).reshape(ids.shape)
    return options._replace(num_segments=ids.size + 1), firsts


class CpuSegmentReduction(CpuKernel[SegmentOptions]):
    def supports(self, options: SegmentOptions, data: Array, ids: Array, fill: Any) -> bool:
        return can_count(ids.size)

    def rules(self, options: SegmentOptions) -> Collection[Rule]:
        is_linear = options.reducer.is_linear
        return ("forward", "backward", "tangent") if is_linear else ("forward", "backward")

    def tangent(self, options: SegmentOptions, tangents: Sequence[Any], *operands: Any) -> Array:
        return self.forward(options, upcast(tangents[0]), *operands[1:])[0]

    def forward(
        self, options: SegmentOptions, data: Array, ids: Array, fill: Array | None
    ) -> Results:
        if compact := _compacted(options, ids):
            is_first = compact[1].ravel() == lax.iota(np.int32, ids.size)
            places = jnp.where(is_first, ids.ravel(), -1)

            def whole(x: Array) -> Array:
                table = jnp.broadcast_to(x[-1], (options.num_segments, *x.shape[1:]))
                return table.at[places].set(x[:-1], mode="drop", wrap_negative_indices=False)

            return jax.tree.map(whole, self.forward(compact[0], data, compact[1], fill))
        reducer, rows = options.reducer, as_matrix(data, ids.ndim)
        results = call_kernel(
            f"segment_{reducer.name}",
            {"x": rows, "segment_ids": ids.ravel()},
            reducer.kernel_result_types(
                ArrayType((options.num_segments, rows.shape[1]), rows.dtype)
            ),
            num_segments=options.num_segments,
            **dataclasses.asdict(reducer),
        )
        return finished(reducer, results, data.shape[ids.ndim :], fill, data.dtype)

    def backward(
        self,
        options: SegmentOptions,
        grad: Array,
        residuals: Residuals,
        data: Array,
        ids: Array,
        fill: Array | None,
    ) -> Gradients:
        dfill = fill_gradient(residuals, fill, grad)
        if compact := _compacted(options, ids):
            grad = grad.at[jnp.append(ids, 0)].get(mode="clip", wrap_negative_indices=False)
            options, ids = compact
            wanted = options.reducer.residuals
            residuals = {
                k: x for k, x in self.forward(options, data, ids, None)[1].items() if k in wanted
            }
        reducer, rows = options.reducer, as_matrix(data, ids.ndim)
        operands = {"segment_ids": ids.ravel(), **per_segment_operands(grad, residuals)}
        results = call_kernel(
            f"segment_{reducer.name}_bp",
            operands if reducer.is_linear else {"x": rows, **operands},
            {"dx": ArrayType(rows.shape, rows.dtype)},
            num_segments=options.num_segments,
        )
        return results["dx"].reshape(data.shape), None, dfill


def _softmax(
    suffix: str, result: str, dtype: np.dtype, options: SoftmaxOptions, ids: Array, **arrays: Array
) -> Array:
    matrices = {key: as_matrix(array, ids.ndim) for key, array in arrays.items()}
    like = next(iter(matrices.values()))
    return call_kernel(
        ("segment_log_softmax" if options.log else "segment_softmax") + suffix,
        {**matrices, "segment_ids": ids.ravel()},
        {result: ArrayType(like.shape, dtype)},
        num_segments=options.num_segments,
    )[result]


class CpuSoftmax(CpuKernel[SoftmaxOptions]):
    def supports(self, options: SoftmaxOptions, data: Array, ids: Array) -> bool:
        return can_count(ids.size)

    def rules(self, options: SoftmaxOptions) -> Collection[Rule]:
        return ("forward", "backward") if options.log else ("forward", "backward", "tangent")

    def tangent(
        self, options: SoftmaxOptions, tangents: Sequence[Any], data: Array, ids: Array
    ) -> Array:
        """The Jacobian of a softmax is symmetric."""
        value, residuals = self.forward(options, data, ids)
        return self.backward(options, tangents[0], residuals, value, ids)[0]

    def forward(self, options: SoftmaxOptions, data: Array, ids: Array) -> Results:
        value = _softmax("", "value", compute_dtype(data.dtype), options, ids, x=data).reshape(
            data.shape
        )
        return value, {"value": value}

    def backward(
        self, options: SoftmaxOptions, grad: Array, residuals: Residuals, data: Array, ids: Array
    ) -> Gradients:
        dx = _softmax("_bp", "dx", data.dtype, options, ids, value=residuals["value"], grad=grad)
        return dx.reshape(data.shape), None
