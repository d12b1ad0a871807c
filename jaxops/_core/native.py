"""Tells users which compiled kernels they have."""

from typing import Literal

from jaxops._core import cpu_library, cuda_library
from jaxops._core.op import with_bare_signature


@with_bare_signature
def has_native_kernels(platform: Literal["cpu", "cuda"] = "cpu") -> bool:
    """Whether the kernels for `platform`, "cpu" or "cuda", are loaded.

    Without them, ops run their portable path. The first call starts JAX's backends, as
    `jax.devices()` does.
    """
    if platform not in ("cpu", "cuda"):
        raise ValueError(f"has_native_kernels: platform must be 'cpu' or 'cuda', got {platform!r}")
    return (cpu_library if platform == "cpu" else cuda_library).load_failure() is None


has_native_kernels.__module__ = "jaxops"  # so that it pickles by its public name
