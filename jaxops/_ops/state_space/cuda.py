"""The selective scan's calls to the CUDA kernels in `csrc/cuda/state_space.cu`."""

from typing import Any

from jax import Array, lax

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cuda_library import WARP, CudaKernel, most_tiles
from jaxops._core.kernel_call import call_kernel, kernel_dtype
from jaxops._core.sums import summed_to
from jaxops._ops.state_space.contract import StateSpaceOptions, state_shape
from jaxops._ops.state_space.steps import step_kinds

_FLOATS_PER_CHECKPOINT = 3  # a gain, a state and a flag


def _run(
    name: str,
    options: StateSpaceOptions,
    operands: tuple[Any, ...],
    results: dict[str, Any],
    **grads: Array,
) -> dict[str, Array]:
    *floats, ids = operands
    x, a, dtype = floats[0], floats[2], options.state_dtype
    given = dict(zip(["x", "delta", "a", "b", "c", "initial"], floats, strict=True)) | grads
    arrays = {
        key: lax.broadcast_to_rank(array, x.ndim).astype(kernel_dtype(array.dtype, dtype))
        for key, array in given.items()
        if array is not None
    }
    if ids is not None:
        arrays["restarts"] = step_kinds(ids)[..., None]
    types = {key: ArrayType(t.shape, kernel_dtype(t.dtype, dtype)) for key, t in results.items()}
    tiles = most_tiles(x.shape[-2], WARP, dtype)
    size = tiles * _FLOATS_PER_CHECKPOINT * (1 + bool(grads)) if tiles > 1 else 0
    types["workspace"] = ArrayType((*state_shape(x, a), size), dtype)
    return call_kernel(name, arrays, types)


class CudaStateSpace(CudaKernel[StateSpaceOptions]):
    def forward(self, options: StateSpaceOptions, *operands: Any) -> Results:
        x, _, a = operands[:3]
        wanted = {"y": ArrayType(x.shape, options.dtypes.each[0])}
        if options.return_state:
            wanted["state"] = ArrayType(state_shape(x, a), options.state_dtype)
        results = _run("cuda_selective_scan", options, operands, wanted)
        return [results[key] for key in wanted], {}

    def backward(
        self, options: StateSpaceOptions, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        x, delta, a, _, _, initial, _ = operands
        (*batch, length, channels), states, dtype = x.shape, a.shape[1], options.state_dtype
        of_tiles = ArrayType((*batch, most_tiles(length, WARP, dtype), states, channels), dtype)
        of_strips = ArrayType((*batch, -(-channels // WARP), states, length), dtype)
        wanted = {"dx": x, "ddelta": delta, "da": of_tiles, "db": of_strips, "dc": of_strips}
        if initial is not None:
            wanted["dinitial"] = ArrayType(state_shape(x, a), dtype)
        grads = zip(["grad", "state_grad"], grad if options.return_state else [grad], strict=False)
        results = _run("cuda_selective_scan_bp", options, operands, wanted, **dict(grads))
        da = summed_to(results["da"], (states, channels)).T
        db, dc = (results[key].sum(-3).mT for key in ("db", "dc"))
        dinitial = None if initial is None else summed_to(results["dinitial"], initial.shape)
        return results["dx"], results["ddelta"], da, db, dc, dinitial, None
