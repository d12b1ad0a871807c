"""Forms that compute nothing new, and steer XLA away from a copy, a gather or a slow loop.

These other workarounds for XLA live beside the arithmetic that they guard:

| What XLA does | Remedy | Where |
| Rounds a cheap input anew in each pass | `recomputing.computed_once` | Everywhere |
| Skips the rounding of an input to a half type | `dtypes.upcast_as_stored` | Everywhere |
| Merges scalar factors out of range | `sums.opaque_product` | But for a CPU from 0.12 |
| Scatters in the type of the data | `sums.to_accumulator` | A CPU or GPU |
| Is slow at a float64 sum fused with its rounding | `sums.unfused_sum` | A CPU from 0.12 |
| Starts a scatter from what is added to it | `groups._kept_apart` | Everywhere |
| Skips NaN in an extreme of 4096 elements | `Groups.with_nans` | A CPU before 0.12.1 |
| Copies a half table to scatter into it | The kernel, in `graph/cpu.py` | A CPU before 0.12 |
| Regroups the factors of a window | A second use, in `state_space/xla.py` | A CPU |
| Transposes states in each trip of a loop | Flat states, in `state_space/xla.py` | One device |
| Writes out what a scan's passes share | `scan_axis.Passes` | Everywhere |
| Writes out a cheap array that passes share | `floats.unshared` | A GPU |
| Writes out float64 arrays for a `cumsum` | `ScanAxis.running_sum` | A GPU |
| Holds a whole float64 table of sums by id | Blocks, in `segment_sums.py` | A GPU |
| Has no all-reduce for extended numbers | Sums of exponents, in `products.py` | Several devices |
| Refuses to bitcast float64 | `floats.mantissa_and_exponent` | A TPU |
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jaxops._core.recomputing import computed_once
from jaxops._core.target import current_target


def unsharded_along(x: Array, axis: int) -> Array:
    """`x`, whole along one axis on an Auto mesh. XLA still chooses for the others."""
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    mesh = next((mesh for mesh in meshes if mesh.auto_axes and not mesh.explicit_axes), None)
    if mesh is None or current_target().devices == 1:
        return x
    spec = [
        None if each == axis % x.ndim else PartitionSpec.UNCONSTRAINED for each in range(x.ndim)
    ]
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, PartitionSpec(*spec)))


def overlapping_block(x: Array, index: Array, size: int) -> tuple[Array, Array]:
    """The start of a block of the last axis, and the block, with no padded copy of `x`.

    The last block overlaps the one before, and has zeros where it does.
    """
    first = index.astype(np.int32) * size  # under `vmap`, JAX cannot lower an update at an int64
    start = jnp.minimum(first, x.shape[-1] - size)
    block = lax.dynamic_slice_in_dim(x, start, size, -1)
    places = start + lax.broadcasted_iota(start.dtype, block.shape, block.ndim - 1)
    return start, jnp.where(places >= first, block, 0)


def after(norm: Array, x: Array) -> Array:
    """`x`, which XLA cannot compute before `norm`. It does not know that no norm is negative."""
    return jnp.where(norm < 0, 0, x)


def in_place_if(is_needed: Array, change: Callable[[Array], Array], x: Array) -> Array:
    """`change(x)` or `x`. A branch would copy `x`, where a loop of one trip or none does not."""
    return lax.fori_loop(0, jnp.where(is_needed, 1, 0), lambda _, x: change(x), x)


def computed_once_in_place(x: Array) -> Array:
    """On an older CPU compiler, `computed_once` writes a copy. Nothing fuses across a loop."""
    return in_place_if(jnp.isnan(x[(0,) * x.ndim]), computed_once, x)


def unmerged(x: Array) -> Array:
    """`x` for one of two matmuls that share it. XLA would merge them, and write `x` twice."""
    return lax.optimization_barrier(x)


def written_once(x: Array) -> Array:
    """`x` for both a sum and a matmul. A CPU would write it out for each, in another shape."""
    return lax.optimization_barrier(x) if current_target().is_one_cpu else x


def with_channels_last(convolution: Primitive, image: Array, window: Array, **params: Any) -> Array:
    """Within a loop, XLA runs any other order of axes some 30 times slower on a CPU."""
    (samples, inputs, *places), (outputs, own_inputs, *taps), result = params["dimension_numbers"]
    last = image.ndim - 1
    spec = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(spec, (last, last - 1, *range(last - 1)), spec)

    image = lax.transpose(image, (samples, *places, inputs))
    window = lax.transpose(window, (*taps, own_inputs, outputs))
    y = convolution.bind(image, window, **params | {"dimension_numbers": numbers})
    return lax.transpose(y, np.argsort([result[0], *result[2:], result[1]]).tolist())
