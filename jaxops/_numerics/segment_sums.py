"""Sums of float64 rows by id. A GPU is slow to scatter those, and devices to share their table.

Ids are int32, and one that is out of range drops its row.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import compute_dtype, largest_exponent
from jaxops._core.target import current_target
from jaxops._numerics.floats import exponent_of, power_of_two
from jaxops._numerics.prefixes import step_along
from jaxops._numerics.views import to_rank

_GROUP = 16  # the rows that are gathered and added at once: a power of two
# Below these, the work on the ids would cost more than it saves.
_NARROWEST, _LEAST_WORK = 32, 1 << 25
_NARROWEST_TO_SHARE = 4


def scatter(method: str, x: Array, ids: Array, count: int, start: Any = 0) -> Array:
    table = jnp.full((count, *x.shape[1:]), np.array(start, x.dtype))
    if count == 0:
        return table
    return getattr(table.at[ids], method)(x, mode="drop", wrap_negative_indices=False)


def segment_sums(x: Array, ids: Array, count: int, dtype: np.dtype) -> Array:
    """For sums that are at most scaled before they are rounded to `dtype`."""
    shape = count, *x.shape[1:]
    if x.dtype == np.float64 and _has_choice(ids, shape):
        if are_gathered(ids, shape):
            return _by_gathering(x, ids, count)
        is_shared = current_target().devices > 1 and math.prod(shape[1:]) >= _NARROWEST_TO_SHARE
        if is_shared and compute_dtype(dtype) != dtype:
            # So many float32 additions lose at most a unit in the last place of a half type.
            longest = 1 << int(jnp.finfo(np.float32).nmant - jnp.finfo(dtype).nmant)
            if math.prod(_further_rows(len(ids), count, longest)) <= count:
                return _in_float32(x, ids, count, longest)
    return scatter("add", x, ids, count)


def are_gathered(ids: Array, shape: tuple[int, ...]) -> bool:
    """Whether sums of `shape` gather their rows. Over several devices, the ids cannot be sorted."""
    target = current_target()
    if not target.is_gpu or target.devices > 1 or not _has_choice(ids, shape):
        return False
    rows, count, width = len(ids), shape[0], math.prod(shape[1:])
    # A scatter's work is to add each row, and to clear and round the table.
    work = max(rows, 8 * count) * width * target.examples
    return rows >= _GROUP and width >= _NARROWEST and work >= _LEAST_WORK


def _has_choice(ids: Array, shape: tuple[int, ...]) -> bool:
    sizes = *ids.shape, *shape
    is_known = not any(map(jax.export.is_symbolic_dim, sizes))
    return is_known and 0 not in sizes and not current_target().is_differentiated


def _by_gathering(x: Array, ids: Array, count: int) -> Array:
    """Cuts each segment into groups of rows, which are gathered and added in registers."""
    places, segments = lax.iota(np.int32, len(ids)), lax.iota(np.int32, count)
    ids, order = lax.sort_key_val(ids, places)
    begins = scatter("add", places, jnp.where(ids != step_along(ids, -1, 0, False), ids, -1), count)

    def row_at(place: Array, owner: Array) -> Array:
        """Or -1, past the end of the segment."""
        is_owned = (place < len(ids)) & (_rows(ids, place) == owner)
        return jnp.where(is_owned, _rows(order, place), -1)

    def totals(starts: Array, owners: Array, slots: Array) -> tuple[Array, Array]:
        """Of the groups that start there, and their `slots`, with -1 for an empty group."""
        rows = row_at(starts[None] + lax.iota(np.int32, _GROUP)[:, None], owners[None])
        # Looked up once, not for each column.
        rows, is_real = lax.optimization_barrier((rows, rows >= 0))
        slots = jnp.where(is_real[0], slots, -1)
        terms = jnp.where(to_rank(is_real, x.ndim + 1), _rows(x, rows), 0)
        # As a reduction, this would be a loop whose terms may spill out of the registers.
        return functools.reduce(lax.add, jnp.unstack(terms)), slots

    # A full group holds just one of these places, which stands for the group that follows it.
    marks, owners = places[::_GROUP], ids[::_GROUP]
    later = marks + _GROUP - (-_rows(begins, owners) & (_GROUP - 1))
    if count <= len(marks):
        starts, owners = jnp.concatenate([begins, later]), jnp.concatenate([segments, owners])
        return scatter("add", *totals(starts, owners, owners), count)

    # Most segments are one group, so only the later groups meet in a table, which is smaller.
    slots = jnp.where((owners >= 0) & (owners < count), _rows(begins, owners) // _GROUP, -1)
    table = scatter("add", *totals(later, owners, slots), len(marks))
    own_slots = jnp.where(row_at(begins + _GROUP, segments) < 0, -1, begins // _GROUP)
    firsts, own_slots = totals(begins, segments, own_slots)
    return firsts + jnp.where(to_rank(own_slots >= 0, x.ndim), _rows(table, own_slots), 0)


def _rows(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="clip", wrap_negative_indices=False)


def _in_float32(x: Array, ids: Array, count: int, longest: int) -> Array:
    """Each segment is scaled to fit float32's range."""
    magnitudes = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(range(1, x.ndim))
    exponents = scatter("max", exponent_of(magnitudes).astype(np.float32), ids, count, -np.inf)
    # The largest term comes as near to overflow as the sum of `longest` of them allows.
    shifts = (largest_exponent(np.float32) - math.log2(longest) - exponents).astype(x.dtype)
    terms = (x * to_rank(power_of_two(shifts[ids]), x.ndim)).astype(np.float32)
    return _in_short_runs(terms, ids, count, longest) * to_rank(power_of_two(-shifts), x.ndim)


def _further_rows(rows: int, count: int, longest: int) -> tuple[int, int]:
    """How many segments can be too long, and the runs of the data. Each has a row for each run."""
    return min(count, rows // (longest + 1)), -(-rows // longest)


def _in_short_runs(x: Array, ids: Array, count: int, longest: int) -> Array:
    """In float64, from float32 sums of at most `longest` rows each."""
    most, runs = _further_rows(len(ids), count, longest)
    if not most:
        return scatter("add", x, ids, count).astype(np.float64)
    is_long = scatter("add", jnp.ones_like(ids), ids, count) > longest
    ranks = jnp.cumsum(is_long, dtype=np.int32) - 1
    further = count + ranks[ids] * runs + lax.iota(np.int32, len(ids)) // longest
    slots = jnp.where((ids >= 0) & (ids < count), jnp.where(is_long[ids], further, ids), -1)
    table = scatter("add", x, slots, count + most * runs).astype(np.float64)
    of_long = table[count:].reshape(most, runs, *x.shape[1:]).sum(1)
    return jnp.where(to_rank(is_long, x.ndim), of_long[ranks], table[:count])
