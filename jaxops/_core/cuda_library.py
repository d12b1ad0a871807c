"""Loads the library of CUDA kernels, and gives the sizes that its launches are planned by."""

import ctypes
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core.backends import Kernel, Options
from jaxops._core.libraries import find_library, open_library, register_kernels

WARP, WORD_STEPS = 32, 16  # as in csrc/cuda/sizes.h
_FEWEST_ELEMENTS = 1 << 16
_LOWEST_CAPABILITY = 8, 0  # that of the PTX in csrc/cuda/CMakeLists.txt

Version = tuple[int, int]


def _cuda_version(number: int) -> Version:
    return number // 1000, number % 1000 // 10


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _launch_failure(library: ctypes.CDLL, gpus: Sequence[Any]) -> str | None:
    """Why CUDA's compatibility rules keep the kernels from one of `gpus`, or None."""
    built = _cuda_version(library.jaxops_built_with_cuda())
    driver = _cuda_version(library.jaxops_driver_has_cuda())
    if driver == (0, 0):  # with no GPU either, a program can still be compiled for one elsewhere
        return "there is no NVIDIA driver" if gpus else None
    versions = (
        f"they were built with CUDA {_dotted(built)}, and the NVIDIA driver has {_dotted(driver)}"
    )
    if driver[0] < built[0]:
        return versions
    library.jaxops_machine_code.restype = ctypes.c_char_p
    names = re.findall(rb"sm_(\d+)", library.jaxops_machine_code())
    machine_code = [divmod(int(name), 10) for name in names]
    for gpu in gpus:
        major, minor = map(int, gpu.compute_capability.split("."))
        if (major, minor) < _LOWEST_CAPABILITY:
            return (
                f"they need compute capability {_dotted(_LOWEST_CAPABILITY)}, and the "
                f"{gpu.device_kind} has {gpu.compute_capability}"
            )
        # Machine code serves later GPUs of its own major version. For any other, the driver must
        # compile the PTX, which it cannot if that comes from a later CUDA than its own.
        has_code = any((major, 0) <= code <= (major, minor) for code in machine_code)
        if driver < built and not has_code:
            return f"{versions}, so it cannot compile them for the {gpu.device_kind}"
    return None


def _loading_failure(library: ctypes.CDLL, gpus: Sequence[Any]) -> str | None:
    """Put the code on each GPU now. At a first launch, that could deadlock beside a collective."""
    library.jaxops_load_onto.restype = ctypes.c_char_p
    for gpu in gpus:
        if error := library.jaxops_load_onto(gpu.local_hardware_id):
            return f"the {gpu.device_kind} refused them: {error.decode()}"
    return None


@functools.cache
def load_failure() -> str | None:
    """Register the kernels once. Returns why they cannot run, or None."""
    if not find_library("cuda"):
        return (
            "this install has none. With nvcc on the PATH, install jaxops again with "
            "JAXOPS_CUDA=1 and pip's --no-cache-dir"
        )
    try:
        library = open_library("cuda")
        gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
        if failure := _launch_failure(library, gpus) or _loading_failure(library, gpus):
            return failure
        register_kernels(library, "CUDA")
    except (OSError, RuntimeError) as error:
        return str(error)
    return None


def is_worth_a_launch(shape: Sequence[int], dtype: np.dtype) -> bool:
    """XLA fuses a small scan into the launches around it, and float64 has no quick pass."""
    if dtype.itemsize > 4 or any(map(jax.export.is_symbolic_dim, shape)):
        return False
    return math.prod(shape) >= _FEWEST_ELEMENTS


class CudaKernel(Kernel[Options]):
    """It is the default where `benchmarks.h200` gives it 1.5 times the portable path's speed."""

    def load_failure(self) -> str | None:
        return load_failure()
