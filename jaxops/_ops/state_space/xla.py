"""The portable path of the selective scan: a loop over chunks of time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import is_float
from jaxops._core.sharding import vary_alike
from jaxops._core.target import Target, current_target, tracing_for
from jaxops._numerics.extended import Plain
from jaxops._numerics.scan_axis import ScanAxis, run_starts
from jaxops._ops.state_space.contract import StateSpaceOptions, state_shape


def restarts_of(ids: Array) -> Array:
    """Where the state goes back to zero. The first step takes the initial state."""
    is_later = lax.broadcasted_iota(np.int32, ids.shape, ids.ndim - 1) > 0
    return run_starts(ids, ids.ndim - 1) & is_later


class _Steps(NamedTuple):
    """Each has the axes (time, ..., channels, states), with size 1 for those that it lacks."""

    x: Array
    delta: Array
    b: Array
    c: Array
    restarts: Array | None
    has_gate: Array  # a restart has none, and nor has the padding


def _chunk_length(length: int) -> int:
    """A chunk's states and the checkpoints then take about the same memory."""
    if jax.export.is_symbolic_dim(length):
        return 16
    return max(min(length, 4), 2 ** round(math.log2(max(length, 1) / 2) / 2))


def _scan_chunk(a: Array, state: Array, steps: _Steps) -> tuple[Array, Array]:
    exponents = steps.delta * jnp.broadcast_to(a, (1, *state.shape))
    gates = jnp.exp(jnp.where(steps.has_gate, exponents, 0))
    inputs = steps.delta * steps.x * steps.b
    if steps.restarts is not None:
        state = jnp.where(steps.restarts[0], 0, state)
    inputs = jnp.concatenate([gates[:1] * state[None] + inputs[:1], inputs[1:]])
    _, states = ScanAxis(0, boundaries=steps.restarts).recurrence(Plain(gates), Plain(inputs))
    return states.value()[-1], (states.value() * steps.c).sum(-1)


def _scan(options: StateSpaceOptions, ids: Array | None, *floats: Any) -> Any:
    x, delta, a, b, c, initial = floats
    dtype, length = options.state_dtype, x.shape[-2]
    size = _chunk_length(length)
    count = -(-length // size)

    def in_chunks(array: Array) -> Array:
        steps = jnp.moveaxis(array, -3, 0)
        padding = [(0, count * size - length, 0)] + [(0, 0, 0)] * (steps.ndim - 1)
        padded = lax.pad(steps, np.zeros((), steps.dtype), padding)
        return padded.reshape(count, size, *steps.shape[1:])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(state: Array, steps: _Steps) -> tuple[Array, Array]:
        wide = jax.tree.map(lambda each: each.astype(dtype) if is_float(each) else each, steps)
        state, y = _scan_chunk(a.astype(dtype), state, wide)
        return state, y.astype(options.dtypes.each[0])

    restarts = None if ids is None else restarts_of(ids)[..., None, None]
    has_gate = jnp.ones((*x.shape[:-1], 1, 1), bool) if restarts is None else ~restarts
    steps = _Steps(
        x[..., None], delta[..., None], b[..., None, :], c[..., None, :], restarts, has_gate
    )
    start = jnp.broadcast_to(0 if initial is None else initial, state_shape(x, a)).astype(dtype)
    with tracing_for(Target(current_target().platform, is_differentiated=True)):
        state, y = lax.scan(chunk, vary_alike([start], [x])[0], jax.tree.map(in_chunks, steps))
    y = lax.slice_in_dim(y.reshape(count * size, *y.shape[2:]), 0, length)
    y = jnp.moveaxis(y, 0, -2)
    return [y, state] if options.return_state else y


def _of_floats(options: StateSpaceOptions, operands: Sequence[Any]) -> Callable[..., Any]:
    return functools.partial(_scan, options, operands[-1])


class PortableStateSpace(Portable[StateSpaceOptions]):
    def forward(self, options: StateSpaceOptions, *operands: Any) -> Results:
        return _of_floats(options, operands)(*operands[:-1]), {}

    def backward(
        self, options: StateSpaceOptions, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        # A grad that is wider than `y` must not be rounded to it.
        y_dtype = jax.tree.leaves(grad)[0].dtype
        dtypes = options.dtypes._replace(each=(y_dtype, options.state_dtype))
        scan = _of_floats(options._replace(dtypes=dtypes), operands)
        return *jax.vjp(scan, *operands[:-1])[1](grad), None

    def tangent(self, options: StateSpaceOptions, tangents: Sequence[Any], *operands: Any) -> Any:
        live = [index for index, tangent in enumerate(tangents) if tangent is not None]

        def of_live(*arrays: Array) -> Any:
            moved = dict(enumerate(operands[:-1])) | dict(zip(live, arrays, strict=True))
            return _of_floats(options, operands)(*moved.values())

        return jax.jvp(of_live, [operands[i] for i in live], [tangents[i] for i in live])[1]
