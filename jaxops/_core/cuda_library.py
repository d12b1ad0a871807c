"""Loads the library of CUDA kernels, and gives the sizes that its launches are planned by."""

import functools
from typing import Any

import jax
import numpy as np

from jaxops._core.backends import Kernel, Options
from jaxops._core.libraries import open_library, register_kernels

WARP, _THREADS, _BYTES_PER_THREAD = 32, 256, 32  # as in csrc/cuda/sizes.h


@functools.cache
def load_failure() -> str | None:
    """Register the kernels once. Returns why that failed, or None."""
    try:
        library = open_library("cuda")
        # With no driver at all, a program can still be compiled for a GPU elsewhere.
        built, driver = library.jaxops_built_with_cuda(), library.jaxops_driver_has_cuda()
        if 0 < driver < built:
            return f"they were built with CUDA {built}, and the NVIDIA driver has CUDA {driver}"
        jax.local_devices()
        register_kernels(library, "CUDA")
    except (OSError, RuntimeError) as error:
        return str(error)
    return None


def most_tiles(length: int, columns: int, dtype: np.dtype) -> int:
    """Into how many tiles a kernel may cut sequences that lie `columns` side by side."""
    lanes = min(WARP, 1 << max(columns - 1, 0).bit_length())
    steps = _THREADS // lanes * _BYTES_PER_THREAD // dtype.itemsize
    return max(1, -(-length // steps))


class CudaKernel(Kernel[Options]):
    def load_failure(self) -> str | None:
        return load_failure()

    def is_faster(self, options: Options, *operands: Any) -> bool:
        """No kernel is the default before it has passed the tests, and won, on a real GPU."""
        return False
