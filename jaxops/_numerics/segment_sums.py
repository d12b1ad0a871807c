"""Sums of rows by id that neither drift nor overflow. An id that is out of range drops its row.

A scatter adds one row at a time, so in float32 a long segment would drift. There are two remedies:

- Add in float64. One GPU sorts the rows first, since its atomic additions of float64 are slow.
- Spread each long segment over further rows of a float32 table. That serves a TPU, which has no
  float64, and several devices, which cannot sort their rows and must add up their tables.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import is_float
from jaxops._core.target import current_target
from jaxops._numerics.views import to_rank

# A sort costs a GPU about as much as scattering this many float64 numbers, and so many more for
# each row. It is usually shared by two sums or more.
_NUMBERS_PER_SORT, _NUMBERS_PER_SORTED_ROW = 1_500_000, 3
# The rows that meet in one row of a float32 table, on average at most. Each may lose 6e-8 of the
# terms' magnitudes. Without float64, the further rows are spread again, so their losses add.
_LONGEST, _LONGEST_WITHOUT_FLOAT64 = 192, 48
_BLOCKS, _NARROWEST_BLOCK = 4, 64
_GOLDEN_RATIO = np.uint32(2654435769)  # its multiples deal out rows evenly, whatever their period
_ROOM = 2.0**160  # over this, any sum of products of two float32 numbers fits float32


def scatter(method: str, x: Array, ids: Array, count: int, start: Any = 0, **hints: bool) -> Array:
    table = jnp.full((count, *x.shape[1:]), np.array(start, x.dtype))
    if count == 0:
        return table
    return getattr(table.at[ids], method)(x, mode="drop", wrap_negative_indices=False, **hints)


class Order(NamedTuple):
    """What is known of the order of the rows."""

    may_be_sorted: bool = False  # only a hint
    # The ids as the user gave them, if some have since been set to -1. Other ops sort those too.
    keys: Array | None = None


class Rounding(NamedTuple):
    """What becomes of sums that do not need all their digits."""

    dtype: np.dtype
    is_next: bool  # or they are scaled first


def segment_sums(
    x: Array, ids: Array, count: int, rounding: Rounding | None, order: Order
) -> Array:
    """`x` is in float64 where there is that, and the ids are int32."""
    target, sizes = current_target(), (*x.shape, count)
    if not is_float(x) or any(map(jax.export.is_symbolic_dim, sizes)) or 0 in sizes:
        return scatter("add", x, ids, count)
    if x.dtype == np.float32 and not target.is_before_lowering:
        return _spread(x, ids, count, _LONGEST_WITHOUT_FLOAT64)
    if target.is_differentiated:
        return scatter("add", x, ids, count)
    if target.devices > 1:
        # A CPU promises float32 sums to their last places.
        is_rough = rounding and rounding.dtype.itemsize <= (4 if target.is_gpu else 2)
        if is_rough and _further_rows(len(ids), _LONGEST) <= count:  # or float64 is smaller
            return _spread_with_range(x, ids, count)
    elif target.is_gpu and _is_worth_sorting(x, order.may_be_sorted):
        if order.keys is not None:
            x, ids = jnp.where(to_rank(ids == order.keys, x.ndim), x, 0), order.keys
        add = _in_given_order if order.may_be_sorted else _in_sorted_order
        if rounding and rounding.is_next and len(x) * rounding.dtype.itemsize < count * x.itemsize:
            return _by_blocks_of_columns(lambda x: add(x, ids, count), x, rounding.dtype)
        return add(x, ids, count)
    return scatter("add", x, ids, count)


def _is_worth_sorting(x: Array, may_be_sorted: bool) -> bool:
    rows, width = len(x) * current_target().examples, math.prod(x.shape[1:])
    return rows * (width - _NUMBERS_PER_SORTED_ROW * (not may_be_sorted)) >= _NUMBERS_PER_SORT


def _by_blocks_of_columns(add: Callable[[Array], Array], x: Array, dtype: np.dtype) -> Array:
    """Where the float64 table would be larger than the rows, only a part is held at a time."""
    columns, sums = x.reshape(len(x), -1), []
    size = max(-(-columns.shape[1] // _BLOCKS), _NARROWEST_BLOCK)
    for first in range(0, columns.shape[1], size):
        sums.append(lax.optimization_barrier(add(columns[:, first : first + size]).astype(dtype)))
    return jnp.concatenate(sums, 1).reshape(-1, *x.shape[1:])


def _in_sorted_order(x: Array, ids: Array, count: int) -> Array:
    """XLA adds each run of one id in registers. Sums with the same ids share their sort."""
    ids, order = lax.sort_key_val(ids, lax.iota(np.int32, len(ids)))
    return scatter("add", _rows(x, order), ids, count, indices_are_sorted=True)


def _in_given_order(x: Array, ids: Array, count: int) -> Array:
    """Any row that is out of order is added apart, so a false hint costs only time."""
    highest = lax.cummax(ids)
    in_order = jnp.where(to_rank(ids == highest, x.ndim), x, 0)
    sums = scatter("add", in_order, highest, count, indices_are_sorted=True)
    return _with_rare_rows(sums, x, jnp.where(ids == highest, -1, ids))


def _with_rare_rows(table: Array, x: Array, ids: Array) -> Array:
    with jax.named_scope("redo"):  # the estimate for an H100 takes it to drop every row
        return table.at[ids].add(x, mode="drop", wrap_negative_indices=False)


def _rows(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="clip", wrap_negative_indices=False)


def _further_rows(rows: int, longest: int) -> int:
    return 2 * rows // longest if rows > longest else 0


def _slots(ids: Array, count: int, longest: int) -> tuple[Array, Array]:
    """Each row's place in a table with further rows, and the segment that owns each of those."""
    sizes = scatter("add", jnp.ones_like(ids), ids, count)
    parts = jnp.where(sizes > longest, -(-sizes // longest), 0)
    ends = jnp.cumsum(parts, dtype=np.int32)
    mixed = (lax.iota(np.uint32, len(ids)) * _GOLDEN_RATIO >> np.uint32(8)).astype(np.int32)
    own_parts = _rows(parts, ids)
    further = count + _rows(ends, ids) - 1 - mixed % jnp.maximum(own_parts, 1)
    slots = jnp.where((ids >= 0) & (ids < count), jnp.where(own_parts > 0, further, ids), -1)
    places = lax.iota(np.int32, _further_rows(len(ids), longest))
    firsts = jnp.where(parts > 0, ends - parts, -1)
    owners = lax.cummax(scatter("max", lax.iota(np.int32, count), firsts, len(places)))
    return slots, jnp.where(places < ends[-1], owners, count)


def _spread(x: Array, ids: Array, count: int, longest: int) -> Array:
    if not (further := _further_rows(len(ids), longest)):
        return scatter("add", x, ids, count)
    slots, owners = _slots(ids, count, longest)
    table = scatter("add", x, slots, count + further)
    return table[:count] + _spread(table[count:], owners, count, longest)


def _spread_with_range(x: Array, ids: Array, count: int) -> Array:
    """A sum that overflows on the way is taken again, scaled down."""
    further = _further_rows(len(ids), _LONGEST)
    slots, owners = _slots(ids, count, _LONGEST) if further else (ids, ids[:0])
    table = scatter("add", x.astype(np.float32), slots, count + further)
    is_spoilt = ~jnp.isfinite(table)
    rare = jnp.where(_rows(is_spoilt.any(range(1, x.ndim)), slots), slots, -1)
    again = _with_rare_rows(jnp.zeros_like(table), (x / _ROOM).astype(np.float32), rare)
    wide = jnp.where(is_spoilt, again.astype(np.float64) * _ROOM, table.astype(np.float64))
    return wide[:count] + scatter("add", wide[count:], owners, count, indices_are_sorted=True)
