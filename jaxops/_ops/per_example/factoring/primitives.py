"""How each of JAX's primitives changes the layout of a gradient.

A rule takes the shape of its result, the operands and the primitive's parameters. It returns the
result's layout, or None if an operand has none. Or it raises `FormedError`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import is_float, upcast
from jaxops._ops.per_example.factoring import contractions
from jaxops._ops.per_example.factoring.layouts import (
    Block,
    Layout,
    Tiles,
    blocks_of,
    plus,
    tiled,
    whole,
)
from jaxops._ops.per_example.factoring.terms import FormedError, Shape, Term

_NO_FACTORS = "no matmul, convolution or lookup takes it as its weight: nothing to change"
_PENALTY = (
    "it is also used in another way, as in a penalty or a norm: put weight decay in the optimiser"
)


class Value(NamedTuple):
    array: Array
    layout: Layout | None = None
    reason: str = ""  # why it has no layout
    is_cotangent: bool = False  # whether the backward pass made it
    is_weight: bool = False  # whether only the parameters did
    # In a scan's body: the carry to which the layout is added. Only a sum may use such a layout.
    carry: int | None = None
    # For each equation that went into the layout, how many terms it made or changed.
    history: Mapping[object, int] = {}

    @property
    def is_zero(self) -> bool:
        return self.layout is not None and self.carry is None and not blocks_of(self.layout)

    @property
    def has_factors(self) -> bool:
        return any(not block.terms[0].is_formed for block in blocks_of(self.layout))

    def laid_out(self) -> Layout:
        """Its layout, or else the array as one formed block."""
        if self.layout and self.carry is None:
            return self.layout
        array = jnp.asarray(self.array)
        return Block((Term.formed(array, self.reason or _NO_FACTORS),), array.shape)


def _unchanged(shape: Shape, /, x: Value, *_: Value, **__: Any) -> Layout | None:
    return x.layout


def _each_unchanged(shape: Shape, /, *arrays: Value, output: int, **_: Any) -> Layout | None:
    return arrays[output].layout


def _reverse(shape: Shape, /, x: Value, *, dimensions: Shape) -> Layout | None:
    return x.layout and x.layout.flipped(tuple(map(int, dimensions)))


def _convert(shape: Shape, /, x: Value, *, new_dtype: np.dtype, **_: Any) -> Layout | None:
    """A formed gradient is held as it was before a cast made it larger."""
    is_widened = x.is_cotangent and is_float(x.array) and x.array.itemsize < new_dtype.itemsize
    return x.laid_out() if is_widened else x.layout


def _reshaped(shape: Shape, /, x: Value, **_: Any) -> Layout | None:
    return x.layout and x.layout.reshaped(shape)


def _reshape(shape: Shape, /, x: Value, *, dimensions: Shape | None, **_: Any) -> Layout | None:
    layout = x.layout and (x.layout.transposed(dimensions) if dimensions else x.layout)
    return layout and layout.reshaped(shape)


def _transpose(shape: Shape, /, x: Value, *, permutation: Shape) -> Layout | None:
    return x.layout and x.layout.transposed(tuple(map(int, permutation)))


def _broadcast(
    shape: Shape, /, x: Value, *, broadcast_dimensions: Shape, **_: Any
) -> Layout | None:
    """One that repeats nothing may still put the axes in another order."""
    if x.is_zero:
        return Tiles.zeros(shape)
    if math.prod(shape) != jnp.size(x.array):
        return None
    order = tuple(map(int, np.argsort(broadcast_dimensions)))
    return _reshape(shape, x, dimensions=None if order == tuple(sorted(order)) else order)


def _sum(shape: Shape, /, x: Value, *, axes: Shape, **_: Any) -> Layout | None:
    summed = tuple(int(axis) for axis in axes if jnp.shape(x.array)[axis] != 1)
    if not x.layout or (summed and not (x.has_factors or x.is_zero)):
        return None
    return (x.layout.summed(summed) if summed else x.layout).reshaped(shape)


def _add(shape: Shape, /, x: Value, y: Value, **_: Any) -> Layout | None:
    parts = [each for each in (x, y) if not each.is_zero]
    layouts = [each.layout for each in parts if each.layout and each.layout.shape == shape]
    has_factors = any(each.has_factors for each in parts)
    if len(layouts) < len(parts):
        if has_factors and not any(each.reason for each in parts):
            raise FormedError(_PENALTY)
        return None
    if not has_factors and sum(isinstance(layout, Block) for layout in layouts) == 2:
        return None
    return functools.reduce(plus, layouts) if layouts else Tiles.zeros(shape)


def _subtract(shape: Shape, /, x: Value, y: Value, **_: Any) -> Layout | None:
    return _add(shape, x, y._replace(layout=_negate(shape, y)))


def _negate(shape: Shape, /, x: Value, **_: Any) -> Layout | None:
    return _scaled(shape, x, lambda: jnp.asarray(-1, x.array.dtype))


def _multiply(shape: Shape, /, x: Value, y: Value, **_: Any) -> Layout | None:
    x, y = (y, x) if y.has_factors or not x.layout else (x, y)
    return _scaled(shape, x, lambda: jnp.asarray(y.array))


def _divide(shape: Shape, /, x: Value, y: Value, **_: Any) -> Layout | None:
    return _scaled(shape, x, lambda: 1 / upcast(jnp.asarray(y.array)))


def _scaled(shape: Shape, x: Value, weights: Callable[[], Array]) -> Layout | None:
    if x.is_zero:
        return Tiles.zeros(shape)
    if not x.layout or x.layout.shape != shape:
        return None
    by = weights()
    return x.layout.times(by) if x.has_factors or by.size == 1 else None


def _slice(
    shape: Shape, /, x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Layout | None:
    box = tuple(map(range, start_indices, limit_indices, strides or [1] * len(shape)))
    return x.layout and x.layout.sliced(box)


def _split(shape: Shape, /, x: Value, *, axis: int, sizes: Shape, output: int) -> Layout | None:
    start, box = int(sum(sizes[:output])), whole(jnp.shape(x.array))
    box = (*box[:axis], range(start, start + sizes[output]), *box[axis + 1 :])
    return x.layout and x.layout.sliced(box).reshaped(shape)


def _unstack(shape: Shape, /, x: Value, *, axis: int, output: int) -> Layout | None:
    return _split(shape, x, axis=axis, sizes=(1,) * (output + 1), output=output)


def _joined(shape: Shape, axis: int, parts: Sequence[Layout]) -> Layout:
    box, ends = whole(shape), itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    boxes = [(*box[:axis], range(*each), *box[axis + 1 :]) for each in itertools.pairwise(ends)]
    return tiled(shape, list(zip(boxes, parts, strict=True)))


def _concatenate(shape: Shape, /, *parts: Value, dimension: int) -> Layout | None:
    if not any(part.layout for part in parts):
        return None
    return _joined(shape, dimension, [part.laid_out() for part in parts])


def _stack(shape: Shape, /, *parts: Value, axis: int) -> Layout | None:
    if not any(part.layout for part in parts):
        return None
    each = (*shape[:axis], 1, *shape[axis + 1 :])
    return _joined(shape, axis, [part.laid_out().reshaped(each) for part in parts])


def _pad(shape: Shape, /, x: Value, fill: Value, *, padding_config: Any) -> Layout | None:
    if not fill.is_zero:
        return None
    kept, placed = [], []
    for (low, _, gap), size, full in zip(padding_config, jnp.shape(x.array), shape, strict=True):
        places = range(low, low + size * (gap + 1), gap + 1)
        kept.append(range(len(range(low, 0, gap + 1)), min(size, len(range(low, full, gap + 1)))))
        placed.append(places[kept[-1].start : kept[-1].stop])
    if not all(kept):
        return Tiles.zeros(shape)
    return tiled(shape, [(tuple(placed), x.laid_out().sliced(tuple(kept)))])


def _dot(
    shape: Shape, /, x: Value, y: Value, *, dimension_numbers: Any, precision: Any, **_: Any
) -> Layout | None:
    left, right = jnp.asarray(x.array), jnp.asarray(y.array)
    if not (is_float(left) and is_float(right)):
        return None
    try:
        return Block((contractions.product(left, right, dimension_numbers, precision),), shape)
    except FormedError:
        # A weight that is itself a product, as in LoRA, can take the other matrix into a factor.
        (own, theirs), (shared, _) = dimension_numbers
        block = x.layout
        if shared or y.is_cotangent or not isinstance(block, Block) or block.why_formed():
            if x.is_weight or y.is_weight:  # so this is the gradient of a layer's input
                return None
            raise
        return Block(
            tuple(t.contracted(block.shape, own, right, theirs) for t in block.terms), shape
        )


def _convolve(shape: Shape, /, image: Value, grad: Value, **params: Any) -> Layout | None:
    arrays = jnp.asarray(image.array), jnp.asarray(grad.array)
    if not all(map(is_float, arrays)):
        return None
    return Block((contractions.convolution(shape, *arrays, **params),), shape)


def _scatter_add(
    shape: Shape, /, table: Value, indices: Value, rows: Value, **params: Any
) -> Layout | None:
    modes = lax.GatherScatterMode
    is_known = params["mode"] in (modes.CLIP, modes.FILL_OR_DROP, modes.PROMISE_IN_BOUNDS)
    if table.layout is None or not is_known:
        return None
    if rows.is_zero:
        return table.layout
    arrays = jnp.asarray(indices.array), jnp.asarray(rows.array)
    term = contractions.lookup(
        shape, *arrays, params["dimension_numbers"], params["mode"] == modes.CLIP
    )
    if reason := Block((term,), shape).why_formed():
        raise FormedError(reason)
    return plus(table.layout, Block((term,), shape))


def _update_slice(shape: Shape, /, table: Value, row: Value, *starts: Value) -> Layout | None:
    """The gradient of a lookup of one id, or of one window."""
    if not (table.is_zero and starts):
        return None
    indices, axes = Value(jnp.stack([start.array for start in starts])), tuple(range(len(shape)))
    numbers, mode = lax.ScatterDimensionNumbers(axes, (), axes), lax.GatherScatterMode.CLIP
    return _scatter_add(shape, table, indices, row, dimension_numbers=numbers, mode=mode)


Rule = Callable[..., Layout | None]

# These only move their operand's elements, so they serve zeros too.
MOVES: dict[str, Rule] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshaped,
    "rev": _reverse,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _convert,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "reduce_sum": _sum,
    **dict.fromkeys(["copy", "name", "pvary", "reshard", "sharding_constraint"], _unchanged),
}
# Their result is their first operand plus something, or their second for a plain sum.
SUMS: dict[str, Rule] = {
    "add": _add,
    "add_any": _add,
    "sub": _subtract,
    "scatter-add": _scatter_add,
}
RULES: dict[str, Rule] = {
    **MOVES,
    **SUMS,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "dynamic_update_slice": _update_slice,
    **dict.fromkeys(["device_put", "optimization_barrier"], _each_unchanged),
    "neg": _negate,
    "mul": _multiply,
    "div": _divide,
}
