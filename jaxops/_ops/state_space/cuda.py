"""The selective scan's calls to the CUDA kernels in `csrc/cuda/selective_scan.cu`."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cuda_library import WARP, WORD_STEPS, CudaKernel, is_worth_a_launch
from jaxops._core.kernel_call import call_kernel, kernel_dtype
from jaxops._core.sums import summed_to
from jaxops._core.target import current_target
from jaxops._numerics.marks import as_words
from jaxops._ops.state_space.contract import StateSpaceOptions, state_shape
from jaxops._ops.state_space.steps import RESTARTS, SKIPPED, step_kinds

_BLOCK_STATES, _TILE_BYTES = 16, 64  # as in csrc/cuda/sizes.h
_FLOATS_PER_TOTAL = 3  # an exponent, a state and a flag
_MULTIPROCESSORS, _RESIDENT_BLOCKS = 132, 3  # of an H200
# The roundings of the gates compound within a chunk. Across chunks, their exponents are added.
_LONGEST_CHUNK = 2048


def _chunk_steps(length: int, blocks: int) -> int:
    """More chunks keep more multiprocessors busy, but any split walks through time once more."""

    def cost(steps: int) -> float:
        chunks = -(-length // steps)
        queue = -(-blocks * chunks // _MULTIPROCESSORS)
        waits = -(-queue // _RESIDENT_BLOCKS)
        return (queue + waits) * (steps + 48) * (1.35 if chunks > 1 else 1)

    return min(range(WORD_STEPS, _LONGEST_CHUNK + 1, WORD_STEPS), key=cost)


class _Blocks(NamedTuple):
    """How the kernels divide the channels, the states and time."""

    strips: int
    groups: int
    chunks: int
    chunk_steps: int

    @classmethod
    def of(cls, x: Array, a: Array) -> Self:
        *batch, length, channels = x.shape
        strips, groups = -(-channels // WARP), max(1, -(-a.shape[1] // _BLOCK_STATES))
        steps = _chunk_steps(length, current_target().examples * math.prod(batch) * strips * groups)
        return cls(strips, groups, max(1, -(-length // steps)), steps)

    def shares(self, x: Any, dtype: np.dtype) -> ArrayType:
        """Each group's share of an array like `x`. A lone one is rounded at once."""
        shape = *x.shape[:-2], self.groups, *x.shape[-2:]
        return ArrayType(shape, x.dtype if self.groups == 1 else dtype)

    def total(self, shares: Array) -> Array:
        return shares.squeeze(-3) if self.groups == 1 else shares.sum(-3)


def _run(
    name: str,
    options: StateSpaceOptions,
    blocks: _Blocks,
    operands: tuple[Any, ...],
    results: dict[str, ArrayType],
    **grads: Array,
) -> dict[str, Array]:
    (x, delta, a, b, c, initial, ids), dtype = operands, options.state_dtype
    if initial is not None:  # the kernels broadcast only the axes of a batch
        initial = jnp.broadcast_to(initial, (*initial.shape[:-2], *a.shape))
    given = {"x": x, "delta": delta, "a": a, "b": b, "c": c, "initial": initial} | grads
    arrays = {
        key: lax.broadcast_to_rank(array, x.ndim).astype(kernel_dtype(array.dtype, dtype))
        for key, array in given.items()
        if array is not None
    }
    if ids is not None:
        kinds = step_kinds(ids)
        marks = jnp.where(kinds == SKIPPED, 1 << WORD_STEPS, (kinds == RESTARTS).astype(np.int32))
        arrays["marks"] = as_words(marks, ids.ndim - 1)[..., None]
    types = {key: ArrayType(t.shape, kernel_dtype(t.dtype, dtype)) for key, t in results.items()}
    size = _FLOATS_PER_TOTAL * blocks.chunks * a.size if blocks.chunks > 1 else 0
    if grads:
        tiles = -(-x.shape[-2] * dtype.itemsize // _TILE_BYTES)
        size = 2 * size + tiles * blocks.strips * WARP * blocks.groups * _BLOCK_STATES
    types["workspace"] = ArrayType((*x.shape[:-2], size), dtype)
    return call_kernel(name, arrays, types, None, chunk_steps=blocks.chunk_steps)


class CudaStateSpace(CudaKernel[StateSpaceOptions]):
    def is_faster(self, options: StateSpaceOptions, x: Array, *others: Any) -> bool:
        # A block walks through a whole tile, even for the one step of decoding.
        return is_worth_a_launch(x.shape, options.state_dtype) and x.shape[-2] >= WORD_STEPS

    def forward(self, options: StateSpaceOptions, *operands: Any) -> Results:
        x, _, a = operands[:3]
        blocks, dtype = _Blocks.of(x, a), options.state_dtype
        wanted = {"y": blocks.shares(ArrayType(x.shape, options.dtypes.each[0]), dtype)}
        if options.return_state:
            wanted["state"] = ArrayType(state_shape(x, a), dtype)
        results = _run("cuda_selective_scan", options, blocks, operands, wanted)
        results["y"] = blocks.total(results["y"])
        return [results[key] for key in wanted], {}

    def backward(
        self, options: StateSpaceOptions, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        x, delta, a, _, _, initial, _ = operands
        (*batch, length, _), blocks, dtype = x.shape, _Blocks.of(x, a), options.state_dtype
        of_strips = ArrayType((*batch, blocks.strips, length, a.shape[1]), dtype)
        wanted = {
            "dx": blocks.shares(x, dtype),
            "ddelta": blocks.shares(delta, dtype),
            "da": ArrayType((*batch, blocks.chunks, *a.shape), dtype),
            "db": of_strips,
            "dc": of_strips,
        }
        if initial is not None:
            wanted["dinitial"] = ArrayType(state_shape(x, a), dtype)
        grads = zip(["grad", "state_grad"], grad if options.return_state else [grad], strict=False)
        results = _run("cuda_selective_scan_bp", options, blocks, operands, wanted, **dict(grads))
        dx, ddelta = (blocks.total(results[key]) for key in ("dx", "ddelta"))
        db, dc = (results[key].sum(-3) for key in ("db", "dc"))
        dinitial = None if initial is None else summed_to(results["dinitial"], initial.shape)
        return dx, ddelta, summed_to(results["da"], a.shape), db, dc, dinitial, None
