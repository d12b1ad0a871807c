"""The scans' calls to the CPU kernels in `csrc/scan`."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import Partitioning, call_kernel
from jaxops._core.target import current_target
from jaxops._numerics.scan_axis import run_starts
from jaxops._numerics.views import View
from jaxops._ops.scan.contract import ScanOptions


def call_scan(
    name: str,
    view: View,
    per_step: Mapping[str, Array],
    results: Mapping[str, np.dtype],
    others: Mapping[str, Array],
    **options: bool,
) -> list[Array]:
    """Call a scan's kernel. `per_step` and the results have the shape of `view`."""
    if not current_target().is_partitioned:
        operands = {key: view.for_kernel(x) for key, x in per_step.items()}
        types = {key: ArrayType(view.kernel_shape, dtype) for key, dtype in results.items()}
        computed = call_kernel(name, {**operands, **others}, types, None, **options)
        return [view.restore(y) for y in computed.values()]

    # The other axes stay apart, since any may be sharded. An operand's layout undoes its move.
    operands = {key: jnp.moveaxis(view.merge(x), view.axis, -1) for key, x in per_step.items()}
    shape, rank = (*view.other_sizes, view.length), len(view.other_sizes)
    types = {key: ArrayType(shape, dtype) for key, dtype in results.items()}
    partitioning = Partitioning(rank, rank - view.axis)
    computed = call_kernel(name, {**operands, **others}, types, partitioning, **options)
    # With an axis of size 1 along, a result takes one straight copy. Without it, XLA moves the
    # transpose past the next op, and transposes the data there and back.
    moved = (
        jnp.moveaxis(y[..., None], (-2, -1), (view.axis, view.axis + 1)) for y in computed.values()
    )
    return [view.restore(lax.index_in_dim(y, 0, view.axis + 1, keepdims=False)) for y in moved]


def _scan(
    name: str,
    result: tuple[str, np.dtype],
    options: ScanOptions,
    ids: Array | None,
    **arrays: Array,
) -> Array:
    flags = {"exclusive": options.exclusive, "reverse": options.reverse}
    if ids is None:
        view = View(arrays["x"].shape, options.axes)
        return call_scan(name, view, arrays, dict([result]), {}, **flags)[0]
    # The sequences go end to end, and each starts a run.
    axis, last, runs = options.axes[-1], ids.ndim - 1, View(ids.shape, options.axes)
    sequences = jnp.moveaxis(runs.merge(ids), runs.axis, -1)
    starts = run_starts(sequences, -1).at[..., :1].set(True)
    arrays = {key: jnp.moveaxis(x, axis, last) for key, x in arrays.items()}
    view, others = View(arrays["x"].shape, tuple(range(ids.ndim))), {"boundaries": starts.ravel()}
    (y,) = call_scan(f"segment_{name}", view, arrays, dict([result]), others, **flags)
    return jnp.moveaxis(y, last, axis)


class CpuScan(CpuKernel[ScanOptions]):
    def is_faster(self, options: ScanOptions, x: Array, ids: Array | None) -> bool:
        return ids is not None or View(x.shape, options.axes).length != 1

    def partitions(self, options: ScanOptions, x: Array, ids: Array | None) -> bool:
        return ids is None and len(options.axes) == 1 < x.ndim

    def forward(self, options: ScanOptions, x: Array, ids: Array | None) -> Results:
        return _scan(options.monoid.name, ("value", x.dtype), options, ids, x=x), {}

    def backward(
        self, options: ScanOptions, grad: Array, residuals: Residuals, x: Array, ids: Array | None
    ) -> Gradients:
        name = f"{options.monoid.name}_bp"
        if options.monoid.is_linear:  # the same scan of `grad`, the other way round
            flipped = options._replace(reverse=not options.reverse)
            return _scan(name, ("value", x.dtype), flipped, ids, x=grad), None
        return _scan(name, ("dx", x.dtype), options, ids, x=x, grad=grad), None
