"""Compiles the kernels for an H200, and records the launches that their host code plans."""

import ctypes
import functools
import hashlib
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.h200.machine_code import Function, functions_in

ROOT = Path(__file__).resolve().parents[2]
SOURCES, CACHE = ROOT / "jaxops" / "csrc", ROOT / "build" / "h200"
ADDRESS_BITS = 32  # array i lies at (i + 1) << ADDRESS_BITS

_RECORDER = Path(__file__).with_name("recorder.cc")
# As in csrc/runtime/call.h.
_DTYPES = {"float32": 0, "float64": 1, "bfloat16": 2, "float16": 3, "int32": 6, "uint8": 7}
_Report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p)

Arrays = Mapping[str, np.ndarray]


class Launch(NamedTuple):
    name: str
    function: Function
    blocks: int
    threads: int
    parameters: bytes
    arrays: list[np.ndarray]


class _Array(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("address", "dtype", "rank")),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
    )


class _Option(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_int64), ("is_flag", ctypes.c_int64))


@functools.cache
def library_of(kernel: str, sources: Path = SOURCES) -> Path:
    """The one file of kernels that has this one, compiled as for users, or as it last was."""
    (unit,) = (path for path in sources.glob("cuda/*.cu") if f'"{kernel}"' in path.read_text())
    flags = ["-std=c++17", "-O2", "-DNDEBUG", f"-I{sources}"]
    headers = subprocess.check_output(["nvcc", *flags, "-MM", unit], text=True).split()
    files = [unit, _RECORDER, sources / "runtime/call.cc", *sources.glob("cuda/launches.cc")]
    digest = hashlib.sha256(subprocess.check_output(["nvcc", "--version"]))
    for path in [*files, *(Path(name) for name in headers if name.startswith(str(sources)))]:
        digest.update(path.read_bytes())
    library = CACHE / f"{unit.stem}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        flags += ["-gencode=arch=compute_80,code=sm_90", "-shared", "-Xcompiler=-fPIC"]
        flags += [
            f"-Xlinker=--wrap={name}" for name in ("cudaLaunchKernel", "__cudaRegisterFunction")
        ]
        subprocess.check_call(["nvcc", *flags, *files, "-o", library.with_suffix(".part")])
        library.with_suffix(".part").rename(library)
    return library


def launches_of(
    kernel: str,
    operands: Arrays,
    results: Arrays,
    options: Mapping[str, Any],
    sources: Path = SOURCES,
) -> list[Launch]:
    library, launches = library_of(kernel, sources), []
    functions = functions_in(library)
    named = [*operands.items(), *results.items()]

    def report(name: bytes, blocks: int, threads: int, argument: int) -> None:
        function = functions[name.decode()]
        parameters = ctypes.string_at(argument, function.parameter_bytes)
        arrays = [x for _, x in named]
        launches.append(Launch(name.decode(), function, blocks, threads, parameters, arrays))

    def described(index: int, name: str, x: np.ndarray) -> _Array:
        dims = (ctypes.c_int64 * x.ndim)(*x.shape)
        return _Array(name.encode(), index + 1 << ADDRESS_BITS, _DTYPES[x.dtype.name], x.ndim, dims)

    arrays = (_Array * len(named))(*(described(i, *pair) for i, pair in enumerate(named)))
    settings = (_Option * len(options))(
        *(_Option(name.encode(), value, isinstance(value, bool)) for name, value in options.items())
    )
    record = ctypes.CDLL(str(library)).record
    record.restype = ctypes.c_char_p
    counts = len(operands), len(results)
    if error := record(kernel.encode(), arrays, *counts, settings, len(options), _Report(report)):
        raise ValueError(f"{kernel}: {error.decode()}")
    return launches
