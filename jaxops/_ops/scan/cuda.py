"""The scans' calls to the CUDA kernels in `csrc/cuda/scan.h`."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backends import ArrayType
from jaxops._core.cuda_library import CudaKernel, is_worth_a_launch
from jaxops._core.dtypes import compute_dtype
from jaxops._core.kernel_call import call_kernel
from jaxops._core.target import current_target
from jaxops._numerics.marks import as_words
from jaxops._numerics.scan_axis import run_boundaries
from jaxops._numerics.views import View
from jaxops._ops.scan.contract import ScanOptions
from jaxops._ops.scan.kernel import ScanKernel
from jaxops._ops.scan.partitioned import call_partitioned

_FLOATS_PER_TILE = 5  # in each direction: at most two extended numbers and a flag
_THREAD_STEPS = 16  # of float32, as in csrc/cuda/sizes.h
_FEWEST_TO_SUM = 1 << 22


def wins(shape: tuple[int, ...], length: int, dtype: np.dtype, merges: bool) -> bool:
    """Short sequences leave most of a thread's steps idle, unless it `merges` several."""
    return is_worth_a_launch(shape, dtype) and length >= (2 if merges else _THREAD_STEPS)


def _most_tiles(length: int, columns: int, dtype: np.dtype) -> int:
    """By `kSteps` and the least numbers of slots, in csrc/cuda/sizes.h. A split adds some."""
    tiles = -(
        -length // ((_THREAD_STEPS if dtype.itemsize == 4 else 4) * (32 if columns == 1 else 8))
    )
    return tiles + tiles // 8


def call_scan(
    name: str,
    axis: int,
    operands: Mapping[str, Array],
    results: Mapping[str, ArrayType],
    **flags: bool,
) -> dict[str, Array]:
    """Call a scan's kernel. The operands have the first result's rank, and broadcast to it."""
    first = next(iter(results.values()))
    shape, dtype = first.shape, compute_dtype(first.dtype)
    before, after = shape[:axis], shape[axis + 1 :]
    tiles = _most_tiles(shape[axis], math.prod(after), dtype)
    floats = tiles * _FLOATS_PER_TILE * (1 + ("grad" in operands)) if tiles > 1 else 0
    types = {**results, "workspace": ArrayType((*before, floats, *after), dtype)}
    if current_target().is_partitioned:
        whole = {
            key: jnp.broadcast_to(x, (*before, x.shape[axis], *after))
            for key, x in operands.items()
        }
        return call_partitioned(f"cuda_{name}", axis, whole, types, trailing=1, **flags)
    return call_kernel(f"cuda_{name}", operands, types, None, trailing=len(after), **flags)


class CudaScan(ScanKernel, CudaKernel[ScanOptions]):
    def is_faster(self, options: ScanOptions, x: Array, ids: Array | None) -> bool:
        length = View(x.shape, options.axes).length
        if not wins(x.shape, length, x.dtype, merges=ids is None):
            return False
        # XLA's own running sums take few launches, and short ones only one.
        is_plain_sum = options.monoid.is_linear and ids is None
        return not is_plain_sum or (x.size >= _FEWEST_TO_SUM and length > _THREAD_STEPS)

    def scan(
        self,
        name: str,
        result: tuple[str, np.dtype],
        options: ScanOptions,
        ids: Array | None,
        **arrays: Array,
    ) -> Array:
        view, (key, dtype) = View(arrays["x"].shape, options.axes), result
        operands = jax.tree.map(view.merge, arrays)
        type_ = ArrayType(operands["x"].shape, dtype)
        if ids is not None:
            starts = run_boundaries(ids, view).astype(np.int32)
            with_next = starts | jnp.roll(starts, -1, view.axis) << 1
            operands["run_starts"] = as_words(with_next, view.axis)
        flags = {"exclusive": options.exclusive, "reverse": options.reverse}
        return view.restore(call_scan(name, view.axis, operands, {key: type_}, **flags)[key])
