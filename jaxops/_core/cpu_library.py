"""Chooses and loads the library of C++ kernels for the CPU."""

import ctypes
import functools
import os

import jax

from jaxops._core.backends import Kernel, Options
from jaxops._core.libraries import open_library, register_kernels


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, the fastest last."""
    return ["baseline", "avx2"] if open_library("baseline").jaxops_supports_avx2() else ["baseline"]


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
        library = open_library(_chosen_instruction_set())
        jax.local_devices(backend="cpu")
        register_kernels(library, "cpu")
    except (OSError, RuntimeError) as error:
        return str(error)
    return None


def take_peak_bytes() -> int:
    """The most working memory that the kernels have held since the last call. XLA omits it."""
    if load_failure():
        return 0
    take = open_library(_chosen_instruction_set()).jaxops_take_peak_bytes
    take.restype = ctypes.c_int64
    return take()


class CpuKernel(Kernel[Options]):
    def load_failure(self) -> str | None:
        return load_failure()
