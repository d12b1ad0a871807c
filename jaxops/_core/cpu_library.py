"""Finds and registers the library of C++ kernels for the CPU."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import jax

from jaxops._core.backends import Kernel, Options
from jaxops._core.kernel_call import PARTITIONED_PREFIX


def _open(instruction_set: str) -> ctypes.CDLL:
    # An editable install keeps the sources and the libraries in different folders.
    folders = sys.modules["jaxops"].__path__
    paths = (Path(folder, f"libjaxops_{instruction_set}.so") for folder in folders)
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise OSError(f"there is no compiled library in {', '.join(folders)}")
    return ctypes.CDLL(str(path))


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, the fastest last."""
    return ["baseline", "avx2"] if _open("baseline").jaxops_supports_avx2() else ["baseline"]


def _chosen_instruction_set() -> str:
    available = instruction_sets()
    chosen = os.environ.get("JAXOPS_INSTRUCTION_SET") or available[-1]
    if chosen not in available:
        raise ValueError(f"JAXOPS_INSTRUCTION_SET is {chosen!r}; this machine has {available}")
    return chosen


@functools.cache
def load_failure() -> str | None:
    """Register the kernels once. Returns why that failed, or None."""
    try:
        library = _open(_chosen_instruction_set())
        library.jaxops_kernel_names.restype = ctypes.c_char_p
        # Started first, a backend that refuses our FFI version raises here. Otherwise it would
        # meet the handlers while starting, and fail to start at all.
        jax.local_devices(backend="cpu")
        handler = jax.ffi.pycapsule(library.jaxops_handler)
        for name in library.jaxops_kernel_names().decode().split():
            partitioned = f"jaxops_{PARTITIONED_PREFIX}{name}"
            for target in (f"jaxops_{name}", partitioned):
                jax.ffi.register_ffi_target(target, handler, platform="cpu")
            jax.ffi.register_ffi_target_as_batch_partitionable(partitioned)
    except (OSError, RuntimeError) as error:
        return str(error)
    return None


def take_peak_bytes() -> int:
    """The most working memory that the kernels have held since the last call. XLA omits it."""
    if load_failure():
        return 0
    take = _open(_chosen_instruction_set()).jaxops_take_peak_bytes
    take.restype = ctypes.c_int64
    return take()


def has_native_kernels() -> bool:
    """Whether the C++ CPU kernels are loaded. Without them, every op runs its portable path.

    The first call starts JAX's backends, as `jax.devices()` does.
    """
    return load_failure() is None


has_native_kernels.__module__ = "jaxops"  # so that it pickles by its public name


class CpuKernel(Kernel[Options]):
    def load_failure(self) -> str | None:
        return load_failure()
