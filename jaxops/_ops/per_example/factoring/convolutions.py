"""Runs the convolutions of one example's gradient in the form that suits the device."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._core.dtypes import is_float
from jaxops._core.steering import with_channels_last
from jaxops._ops.per_example.factoring import contractions
from jaxops._ops.per_example.factoring.primitives import Value
from jaxops._ops.per_example.factoring.terms import are_known

_MOST_TAPS, _MOST_TOKENS_PER_OUTPUT = 49, 16  # which bound the size of the patches


def convolved(eqn: JaxprEqn, image: Value, window: Value) -> Array:
    result: Any = eqn.outvars[0].aval

    def as_given(*arrays: Array) -> Array:
        return eqn.primitive.bind(*arrays, **eqn.params)

    def reordered(*arrays: Array) -> Array:
        return with_channels_last(eqn.primitive, *arrays, **eqn.params)

    def by_patches(*arrays: Array) -> Array:
        term = contractions.convolution(result.shape, *arrays, **eqn.params, is_kept=False)
        return term.multiplied_out(result.dtype).reshape(result.shape)

    arrays = jnp.asarray(image.array), jnp.asarray(window.array)
    if result.sharding.mesh.explicit_axes:  # whose types the other forms would not keep
        on_cpu = as_given if eqn.params.get("out_sharding") is not None else reordered
    else:
        on_cpu = by_patches if _is_gradient_of_filter(eqn, image, window) else reordered
    return lax.platform_dependent(*arrays, cpu=on_cpu, default=as_given)


def _is_gradient_of_filter(eqn: JaxprEqn, image: Value, grad: Value) -> bool:
    """And small enough to take as a matmul, which on a CPU is twice as fast for each example."""
    shape, numbers = list[Any](eqn.outvars)[0].aval.shape, eqn.params["dimension_numbers"]
    is_dense = eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1
    if not (grad.is_cotangent and is_dense and is_float(grad.array)):
        return False
    if not are_known([*shape, *image.array.shape, *grad.array.shape]):
        return False
    _, outputs, *taps = (shape[axis] for axis in numbers.out_spec)
    tokens = grad.array.size // outputs
    return math.prod(taps) <= _MOST_TAPS and tokens <= _MOST_TOKENS_PER_OUTPUT * outputs
