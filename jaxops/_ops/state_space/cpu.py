"""The selective scan's calls to the CPU kernels in `csrc/state_space`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import ArrayType, Gradients, Residuals, Results
from jaxops._core.cpu_library import CpuKernel
from jaxops._core.kernel_call import call_kernel, kernel_dtype
from jaxops._core.sums import summed_to
from jaxops._ops.state_space.contract import StateSpaceOptions, state_shape
from jaxops._ops.state_space.steps import step_kinds


class _Call:
    """A kernel's arrays have one axis for the batch."""

    def __init__(self, options: StateSpaceOptions, *operands: Any) -> None:
        x, delta, a, b, c, initial, ids = operands
        self.dtype, self.batch = options.state_dtype, x.shape[:-2]
        self.state = ArrayType(state_shape(x, a), self.dtype)
        per_step = {"x": x, "delta": delta, "b": b, "c": c}
        self.operands = {key: self.stored(array) for key, array in per_step.items()}
        self.operands["a"] = a.astype(kernel_dtype(a.dtype, self.dtype))
        if initial is not None:
            self.operands["initial"] = self.stored(jnp.broadcast_to(initial, self.state.shape))
        if ids is not None:
            self.operands["restarts"] = step_kinds(ids)

    def stored(self, array: Array) -> Array:
        type_ = self._stored_type(array)
        return array.reshape(type_.shape).astype(type_.dtype)

    def _stored_type(self, like: Any) -> ArrayType:
        shape = math.prod(self.batch), *like.shape[-2:]
        return ArrayType(shape, kernel_dtype(like.dtype, self.dtype))

    def run(self, name: str, **like: Any) -> list[Array]:
        types = {key: self._stored_type(array) for key, array in like.items()}
        results = call_kernel(name, self.operands, types)
        return [results[key].reshape(array.shape) for key, array in like.items()]


class CpuStateSpace(CpuKernel[StateSpaceOptions]):
    def forward(self, options: StateSpaceOptions, *operands: Any) -> Results:
        call, y = _Call(options, *operands), ArrayType(operands[0].shape, options.dtypes.each[0])
        if options.return_state:
            return call.run("selective_scan", y=y, state=call.state), {}
        return call.run("selective_scan", y=y)[0], {}

    def backward(
        self, options: StateSpaceOptions, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        x, delta, a, b, c, initial, _ = operands
        call = _Call(options, *operands)
        grads = grad if options.return_state else [grad]
        call.operands |= zip(["grad", "state_grad"], map(call.stored, grads), strict=False)
        wanted = {"dx": x, "ddelta": delta, "da": call.state, "db": b, "dc": c}
        wanted |= {} if initial is None else {"dinitial": call.state}
        dx, ddelta, da, db, dc, *start = call.run("selective_scan_bp", **wanted)
        dinitial = summed_to(start[0], initial.shape) if start else None
        return dx, ddelta, summed_to(da, a.shape), db, dc, dinitial, None
