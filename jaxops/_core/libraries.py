"""Finds a compiled library of kernels, and registers them with XLA."""

import ctypes
import sys
from pathlib import Path

import jax

from jaxops._core.kernel_call import PARTITIONED_PREFIX


def _folders() -> list[str]:
    """An editable install keeps the sources and the libraries in different folders."""
    return list(sys.modules["jaxops"].__path__)


def find_library(name: str) -> Path | None:
    paths = (Path(folder, f"libjaxops_{name}.so") for folder in _folders())
    return next((path for path in paths if path.exists()), None)


def open_library(name: str) -> ctypes.CDLL:
    path = find_library(name)
    if path is None:
        raise OSError(f"there is no compiled library libjaxops_{name}.so in {_folders()}")
    return ctypes.CDLL(str(path))


def register_kernels(library: ctypes.CDLL, platform: str) -> None:
    """The backend must have started. One that refuses our FFI version then raises here.

    Otherwise it would meet the handlers while starting, and fail to start at all.
    """
    library.jaxops_kernel_names.restype = ctypes.c_char_p
    handler = jax.ffi.pycapsule(library.jaxops_handler)
    for name in library.jaxops_kernel_names().decode().split():
        partitioned = f"jaxops_{PARTITIONED_PREFIX}{name}"
        for target in (f"jaxops_{name}", partitioned):
            jax.ffi.register_ffi_target(target, handler, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(partitioned)
