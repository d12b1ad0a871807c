"""Calls a compiled kernel through XLA's FFI. Arrays and options all go by name."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import ArrayType


def can_count(size: int) -> bool:
    """Whether a group may have this many elements: the kernels count in int32."""
    return jax.export.is_symbolic_dim(size) or size < 2**31


def call_kernel(
    name: str,
    operands: Mapping[str, Array],
    results: Mapping[str, ArrayType],
    shareable: Collection[str] = (),
    **options: bool | int | float,
) -> dict[str, Array]:
    """Run the kernel `name`, whose `results` each have a shape and a dtype of their own.

    Every kernel takes extra leading axes as a batch, so `vmap` stays one call. An operand that the
    examples share is copied for each, unless it is `shareable`: the kernel then reads one copy.
    """

    @jax.custom_batching.custom_vmap
    def call(operands: dict[str, Array]) -> dict[str, Array]:
        arrays = jax.ffi.ffi_call(f"jaxops_{name}", list(results.values()))(
            *operands.values(),
            kernel=name,
            operands="".join(f"{key} " for key in operands),
            results="".join(f"{key} " for key in results),
            options=options,
        )
        return dict(zip(results, arrays, strict=True))

    @call.def_vmap
    def call_on_batch(
        size: int, is_batched: list[dict[str, bool]], operands: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, bool]]:
        stacked = {
            key: x
            if is_batched[0][key]
            else jnp.broadcast_to(x, (1 if key in shareable else size, *x.shape))
            for key, x in operands.items()
        }
        types = {key: ArrayType((size, *t.shape), t.dtype) for key, t in results.items()}
        return call_kernel(name, stacked, types, shareable, **options), dict.fromkeys(results, True)

    return call(dict(operands))
