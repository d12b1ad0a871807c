"""Calls a compiled kernel through XLA's FFI. Arrays and options all go by name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxops._core.backends import ArrayType
from jaxops._core.batching import register_batcher
from jaxops._core.dtypes import is_half

PARTITIONED_PREFIX = "partitioned_"


class Partitioning(NamedTuple):
    """Lets XLA split a call over devices, along the `rank` leading axes that its arrays share.

    An array has at most one more axis. In memory, that comes before the last `inner_rank` of them.
    """

    rank: int
    inner_rank: int


class _Call(NamedTuple):
    name: str
    operands: tuple[str, ...]
    results: tuple[tuple[str, ArrayType], ...]
    options: tuple[tuple[str, bool | int | float], ...]
    batch_rank: int
    inner_rank: int | None  # None unless it is partitioned


def can_count(size: int) -> bool:
    """Whether a group may have this many elements: the kernels count in int32."""
    return jax.export.is_symbolic_dim(size) or size < 2**31


def kernel_dtype(own: np.dtype, promoted: np.dtype) -> np.dtype:
    """The dtype of an array of a call. Only half types and float32 can be mixed."""
    return promoted if promoted.itemsize > 4 else own


def call_kernel(
    name: str,
    operands: Mapping[str, Array],
    results: Mapping[str, ArrayType],
    partitioning: Partitioning | None = None,
    **options: bool | int | float,
) -> dict[str, Array]:
    """Run the kernel `name`, whose `results` each have a shape and a dtype of their own.

    Every kernel takes extra leading axes as a batch, so `vmap` stays one call. An operand that the
    examples share has size 1 along that axis.
    """
    names = name, tuple(operands), tuple(results.items()), tuple(options.items())
    call = _Call(*names, *partitioning) if partitioning else _Call(*names, 0, None)
    return dict(zip(results, _kernel_p.bind(*operands.values(), call=call), strict=True))


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, call: _Call
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    copies = 1 if call.inner_rank is None else size
    stacked = [
        jnp.broadcast_to(x, (copies, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    results = tuple((key, ArrayType((size, *t.shape), t.dtype)) for key, t in call.results)
    call = call._replace(results=results, batch_rank=call.batch_rank + 1)
    return _kernel_p.bind(*stacked, call=call), [0] * len(results)


def _partitioned(ctx: mlir.LoweringRuleContext, rank: int, inner_rank: int) -> dict[str, Any]:
    """The layouts of a call's arrays, and what tells XLA that their leading axes are alike."""
    operands, results = (
        [_shape(aval) for aval in avals] for avals in (ctx.avals_in, ctx.avals_out)
    )
    outer, inner = range(rank - inner_rank), range(rank - inner_rank, rank)

    def layouts(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
        return [[*outer, *range(rank, len(shape)), *inner][::-1] for shape in shapes]

    # Shardy names the axes i, j, k and so on. Each array's last one has a name of its own.
    factors = [*"ijklmnopqrstuvwxyz", *(f"z_{number}" for number in range(1, 99))]
    sizes = list(results[0][:rank])

    def named(shape: tuple[int, ...]) -> str:
        own = factors[len(sizes) : len(sizes) + len(shape) - rank]
        sizes.extend(shape[rank:])
        return f"[{', '.join(factors[:rank] + own)}]"

    rule = "->".join(f"({', '.join(map(named, shapes))})" for shapes in (operands, results))
    listed = ", ".join(f"{factor}={size}" for factor, size in zip(factors, sizes, strict=False))
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
        "sdy.sharding_rule": ir.Attribute.parse(
            f"#sdy.op_sharding_rule<{rule} {{{listed}}}, custom>"
        ),
    }
    return {
        "operand_layouts": layouts(operands),
        "result_layouts": layouts(results),
        "extra_attributes": attributes,
    }


def _row_major(aval: Any) -> list[int]:
    """XLA copies a half type unless its axes of size 1 are outermost, where a reshape puts them."""
    minor_to_major = range(aval.ndim - 1, -1, -1)
    return sorted(minor_to_major, key=lambda axis: is_half(aval) and aval.shape[axis] == 1)


def _shape(aval: Any) -> tuple[int, ...]:
    return aval.shape


def _lower(ctx: mlir.LoweringRuleContext, *arrays: Any, call: _Call) -> Any:
    if call.inner_rank is None:
        layouts = list(map(_row_major, ctx.avals_in))
        lower = jax.ffi.ffi_lowering(f"jaxops_{call.name}", operand_layouts=layouts)
    else:
        settings = _partitioned(ctx, call.batch_rank, call.inner_rank)
        lower = jax.ffi.ffi_lowering(f"jaxops_{PARTITIONED_PREFIX}{call.name}", **settings)
    return lower(
        ctx,
        *arrays,
        kernel=call.name,
        operands="".join(f"{key} " for key in call.operands),
        results="".join(f"{key} " for key, _ in call.results),
        batch_rank=call.batch_rank,
        inner_rank=-1 if call.inner_rank is None else call.inner_rank,
        options=dict(call.options),
    )


_kernel_p = Primitive("jaxops_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(t.shape, t.dtype) for _, t in call.results]
)
register_batcher(_kernel_p, _batch)
mlir.register_lowering(_kernel_p, _lower)
