"""Small programs around an op: what makes its input, and the transforms that it runs under.

A program maps the stacked parameters of some examples to their outputs and a derivative.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.helpers import optimised, random_like

# Each producer takes an array, and gives parameters and a function of them whose result is like
# that array in shape and range. Its slopes are positive.


def _multiply_add(x, rng):
    return [0.45 * x, rng.permuted(x)], lambda a, b: a + 0.55 * b


def _broadcast(x, rng):
    """Of a column and a row, which XLA expands anew in each pass that reads their sum."""
    column, row = x[..., :1], x[(slice(1),) * (x.ndim - 1)]
    if x.ndim > 2:
        column, row = x[:, :1], x[:1, :, :1]
    return [0.45 * column, row], lambda a, b: jnp.broadcast_to(a + 0.55 * b, x.shape)


def _cast(x, rng):
    return [x / 0.7], lambda a: (0.7 * a).astype(jnp.bfloat16)


def _transpose(x, rng):
    parameters, produce = _broadcast(x.T, rng)
    return parameters, lambda a, b: produce(a, b).T


def _gather(x, rng):
    """Rows come up more than once, so there are ties."""
    (parameters, produce), rows = _broadcast(x, rng), rng.integers(len(x), size=len(x))
    return parameters, lambda a, b: produce(a, b)[rows]


PRODUCERS = {
    "broadcast": _broadcast,
    "multiply-add": _multiply_add,
    "cast": _cast,
    "transpose": _transpose,
    "gather": _gather,
}


def _each(function):
    return lambda *stacked: jax.tree.map(lambda y: y[None], function(*(x[0] for x in stacked)))


def _scanned(function):
    return lambda *stacked: lax.map(lambda xs: function(*xs), stacked)


def _mesh(axis_type):
    return jax.make_mesh((4,), ("devices",), axis_types=(axis_type,))


def _on_each_device(function):
    specs = {"in_specs": PartitionSpec("devices"), "out_specs": PartitionSpec("devices")}
    return jax.shard_map(_each(function), mesh=_mesh(AxisType.Auto), **specs)


def _compiled(program, *arrays):
    return optimised(program, *arrays)(*arrays)


def _on_a_mesh(program, *arrays):
    def place(x):
        spec = PartitionSpec(None, None if x.shape[1] % 4 else "devices")
        return jax.device_put(x, NamedSharding(_mesh(AxisType.Auto), spec))

    return _compiled(program, *map(place, arrays))


def _exported(program, *arrays):
    stored = jax.export.export(jax.jit(program))(*arrays).serialize()
    return _compiled(jax.export.deserialize(stored).call, *arrays)


@dataclasses.dataclass(frozen=True)
class Transform:
    over_examples: Callable = _each  # inside the derivative
    examples: int = 1
    run: Callable = _compiled


TRANSFORMS = {
    "jit": Transform(),
    "scan": Transform(_scanned, 3),
    "mesh": Transform(run=_on_a_mesh),
    "export": Transform(run=_exported),
    "vmap of several": Transform(jax.vmap, 3),
    "vmap of one": Transform(jax.vmap),
    "checkpoint": Transform(lambda function: _each(jax.checkpoint(function))),
    "inner jit": Transform(lambda function: _each(jax.jit(function))),
    "shard_map": Transform(_on_each_device, 4),
}


def differentiated(derivative, function):
    """`function`, with its "grad", its "jvp" or "none". Both kinds take seeded directions."""

    def program(*arrays):
        if derivative == "jvp":
            return jax.jvp(function, arrays, jax.tree.map(jnp.asarray, random_like(arrays)))
        if derivative == "none":
            return function(*arrays), ()
        output, pull = jax.vjp(function, *arrays)
        return output, pull(random_like(output))

    return program


def in_float64(derivative, produce, plain, stacked, dtype):
    """What the program should give, and the size of the terms that each gradient adds up.

    `plain` reads its input from memory, so that nothing is computed twice.
    """
    x, pull_produced = jax.vjp(jax.vmap(produce), *stacked)
    moved = jax.jvp(jax.vmap(produce), stacked, random_like(stacked))[1]
    with jax.enable_x64():
        wide, each = np.asarray(x, float), jax.vmap(plain)
        output = jax.jit(each)(wide)
        if derivative == "none":
            return output, (), ()
        if derivative == "jvp":
            tangent = jax.jit(lambda *xs: jax.jvp(each, xs[:1], xs[1:])[1])
            return output, tangent(wide, np.asarray(moved, float)), ()
        grad = random_like(jax.tree.map(lambda y: np.zeros(y.shape, dtype), output))
        gradient = jax.jit(lambda x, grad: jax.vjp(each, x)[1](grad)[0])
        dx = np.asarray(gradient(wide, jax.tree.map(np.float64, grad))).astype(x.dtype)
    return output, pull_produced(dx), pull_produced(abs(dx))
