"""`fill_value`: what the maximum or minimum of an empty segment is."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxops._core.arguments import Arguments, ArrayLike, Operand, cast
from jaxops._core.backends import Residuals
from jaxops._core.dtypes import compute_dtype, is_float, upcast
from jaxops._core.sums import guarded_sum
from jaxops._numerics.reducers import Reducer


def checked_fill(check: Arguments, value: ArrayLike | None, dtype: np.dtype) -> Operand | None:
    if value is None:
        return None
    fill = check.scalar("fill_value", value)
    if jnp.issubdtype(dtype, jnp.integer):
        if isinstance(fill, Tracer):
            fits = not is_float(fill)
        else:
            number = fill.item()
            fits = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)
        if not fits:
            raise ValueError(
                f"{check.op}: fill_value must be an integer that fits the data's {dtype}, "
                f"got {value}"
            )
    return cast(fill, compute_dtype(dtype))


def _is_empty(results: Residuals) -> Array:
    return (results["ties"] == 0) & ~jnp.isnan(results["value"])


def filled(reducer: Reducer, results: Residuals, fill: Array | None, dtype: np.dtype) -> Array:
    """The value in `dtype`, with `fill` or its default for the extreme of an empty segment."""
    value = results["value"].astype(dtype)
    if not reducer.is_extreme:
        return value
    return jnp.where(
        _is_empty(results),
        reducer.default_fill(dtype) if fill is None else fill.astype(dtype),
        value,
    )


def fill_gradient(residuals: Residuals, fill: Array | None, grad: Array) -> Array | None:
    if fill is None:
        return None
    return guarded_sum(jnp.sum, jnp.where(_is_empty(residuals), upcast(grad), 0))
