"""Turns the tests on the CUDA kernels, if JAXOPS_TEST_CUDA is set.

It is "gpu" for a real one, or the path of the library that `tests/cuda_emulator` builds, which then
takes the CPU kernels' place. Either way `implementation=None` takes the CUDA kernels too, so that
the tests of transforms reach them.
"""

import ctypes
import functools
import os

import jax

import jaxops
from jaxops._core import cuda_library, libraries
from jaxops._core.backends import Definition
from jaxops._core.op import Op

SETTING = os.environ.get("JAXOPS_TEST_CUDA")
IS_EMULATED = SETTING not in (None, "gpu")
OPS = [
    name
    for name, op in vars(jaxops).items()
    if isinstance(op, Op) and "cuda" in op.definition.kernels
]


@functools.cache
def emulator():
    library = ctypes.CDLL(SETTING)
    jax.local_devices()
    libraries.register_kernels(library, "cpu")
    return library


def turn_on():
    for kernel in cuda_library.CudaKernel.__subclasses__():
        kernel.is_faster = lambda *_: True
    if not IS_EMULATED:
        assert jax.default_backend() == "gpu"
        assert jaxops.has_native_kernels("cuda"), cuda_library.load_failure()
        return
    kernels_for = Definition.kernels_for

    def emulated(*args):
        kernels = kernels_for(*args)
        return {"cpu": kernels["cuda"]} if "cuda" in kernels else {}

    def load():
        emulator()

    Definition.kernels_for, cuda_library.load_failure = emulated, load


def is_about_another_op(refusal):
    """Whether `implementation="native"` was refused by an op that has no CUDA kernel."""
    name, _, cause = str(refusal).partition(": ")
    return cause.startswith("implementation='native'") and name.removesuffix("_bp") not in OPS
