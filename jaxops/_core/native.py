"""Tells users which compiled kernels they have."""

from jaxops._core import cpu_library, cuda_library
from jaxops._core.op import with_bare_signature

_LIBRARIES = {"cpu": cpu_library, "gpu": cuda_library, "cuda": cuda_library}


@with_bare_signature
def has_native_kernels(platform: str = "cpu") -> bool:
    """Whether the kernels for `platform` are loaded.

    Without them, ops run their portable path. The first call starts JAX's backends, as
    `jax.devices()` does.

    Args:
        platform: A name as from `jax.default_backend()`, such as "cpu" or "gpu". "cuda" means
            "gpu".

    Returns:
        A Python bool. It is False for any other platform, such as "tpu", since those have no
        kernels.
    """
    if not isinstance(platform, str):
        raise TypeError(
            f"has_native_kernels: platform must be a name such as 'cpu' or 'gpu', got {platform!r}"
        )
    library = _LIBRARIES.get(platform)
    return library is not None and library.load_failure() is None


has_native_kernels.__module__ = "jaxops"  # so that it pickles by its public name
