"""The two ways to group elements for a portable reduction: by axes, and by ids."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.sums import to_accumulator, unfused_sum
from jaxops._core.target import current_target, xla_may_be_before
from jaxops._numerics.number_scans import Numbers, evaluate_steps, products, running_products, times
from jaxops._numerics.prefixes import step_along
from jaxops._numerics.products import SplitProduct
from jaxops._numerics.scan_axis import ScanAxis, run_starts
from jaxops._numerics.segment_sums import Order, Rounding, scatter, segment_sums
from jaxops._numerics.views import View, to_rank


class Groups(Protocol):
    """Each element of an array belongs to one group, or is dropped and has no effect."""

    @property
    def undefined(self) -> float:
        """The mean or variance of too few elements."""

    def keep(self, x: Array, fill: float = 0) -> Array:
        """`x`, with `fill` for the dropped elements."""

    def spread(self, values: Array) -> Array:
        """Each group's value at its elements, and zero at the dropped ones."""

    def size(self, dtype: DTypeLike) -> Array:
        """How many elements each group has. It broadcasts to the groups' shape."""

    def count(self, chosen: Array, dtype: DTypeLike) -> Array: ...

    def sum(self, x: Array) -> Array: ...

    def split_exponentials(self, gaps: Array) -> tuple[Array, Array]:
        """The sum of `exp(gaps)`, in two parts. The second has the ones, and no term below 1/2."""

    def spread_sum(self, x: Array) -> Array:
        """`spread(sum(x))`."""

    def max(self, x: Array) -> Array: ...

    def min(self, x: Array) -> Array: ...

    def with_nans(self, extreme: Array, x: Array) -> Array:
        """`extreme`, with NaN for each group that holds one, which `max` and `min` may skip."""

    def product(self, x: Array) -> Array: ...

    def product_of_others(self, x: Array, factor: Array) -> Array:
        """For each element, the product of the rest of its group, times its own `factor`."""


@dataclasses.dataclass(frozen=True)
class Slices:
    """The slices of an array over some axes, less what `mask` leaves out."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    keepdims: bool = False
    mask: Array | None = None
    undefined = math.nan

    @property
    def view(self) -> View:
        return View(self.shape, self.axes)

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.keepdims:
            return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))
        return self.view.other_sizes

    def keep(self, x: Array, fill: float = 0) -> Array:
        if self.mask is None:
            return x
        return jnp.where(jnp.broadcast_to(self.mask, self.shape), x, np.array(fill, x.dtype))

    def spread(self, values: Array) -> Array:
        kept = values if self.keepdims else jnp.expand_dims(values, self.axes)
        return self.keep(jnp.broadcast_to(_for_spreading(kept), self.shape)).astype(values.dtype)

    def size(self, dtype: DTypeLike) -> Array:
        if self.mask is None:
            length = self.view.length  # as a float, since it may not fit int32
            value: Any = length if jax.export.is_symbolic_dim(length) else float(length)
            return jnp.full(self.result_shape, value, dtype)
        return self.count(jnp.ones(self.shape, bool), dtype)

    def count(self, chosen: Array, dtype: DTypeLike) -> Array:
        return self.sum(chosen.astype(dtype))

    def sum(self, x: Array) -> Array:
        total = jnp.sum(self.keep(x), self.axes, keepdims=self.keepdims)
        return unfused_sum(total, self.view.length)

    def split_exponentials(self, gaps: Array) -> tuple[Array, Array]:
        # The parts are continuous, so their sum holds even if two passes round the gaps apart.
        terms = jnp.exp(gaps)
        low, high = jnp.minimum(terms, 1 - terms), jnp.maximum(2 * terms - 1, 0)
        if not current_target().is_gpu:
            return self.sum(low), self.sum(high)
        # XLA may give two sums a pass each, or write out their operands. One complex sum is fused.
        both = self.sum(lax.complex(low, high))
        return both.real, both.imag

    def spread_sum(self, x: Array) -> Array:
        return self.spread(self.sum(x))

    def max(self, x: Array) -> Array:
        low = _limits(x.dtype)[0]
        return jnp.max(self.keep(x, low), self.axes, keepdims=self.keepdims, initial=low)

    def min(self, x: Array) -> Array:
        high = _limits(x.dtype)[1]
        return jnp.min(self.keep(x, high), self.axes, keepdims=self.keepdims, initial=high)

    def with_nans(self, extreme: Array, x: Array) -> Array:
        # This XLA skips NaN in the extremes of 4096 elements or more.
        skips_nans = current_target().platform == "cpu" and xla_may_be_before(0, 12, 1)
        if jnp.issubdtype(x.dtype, jnp.integer) or not skips_nans:
            return extreme
        # A sum of magnitudes is NaN only if one of them is, and is quicker than `any`.
        return jnp.where(jnp.isnan(self.sum(jnp.abs(x))), math.nan, extreme)

    def product(self, x: Array) -> Array:
        x = self.keep(x, 1)
        if jnp.issubdtype(x.dtype, jnp.integer) or self.view.length == 1:
            return jnp.prod(x, self.axes, keepdims=self.keepdims)
        return SplitProduct(x, self.axes).whole().value().reshape(self.result_shape)

    def product_of_others(self, x: Array, factor: Array) -> Array:
        if self.view.length == 1:
            return self.keep(factor)
        if not current_target().is_differentiated:
            others = SplitProduct(self.keep(x, 1), self.axes).without_each()
            return others.times(others.of(self.keep(factor))).value()
        view = self.view
        merged = view.merge(self.keep(x, 1)), view.merge(self.keep(factor))
        return view.restore(_product_of_others(ScanAxis(view.axis, view.length), *merged))


@dataclasses.dataclass(frozen=True)
class Segments:
    """The rows of an array that share an id. A row whose id is out of range is dropped."""

    ids: Array  # int32, one for each row
    num_segments: int
    ndim: int  # of the data
    rounding: Rounding | None = None
    order: Order = Order()  # noqa: RUF009
    undefined = 0.0

    def _scatter(self, method: str, x: Array, start: float, ids: Array | None = None) -> Array:
        return scatter(method, x, self.ids if ids is None else ids, self.num_segments, start)

    def keep(self, x: Array, fill: float = 0) -> Array:
        kept = (self.ids >= 0) & (self.ids < self.num_segments)
        return jnp.where(to_rank(kept, self.ndim), x, np.array(fill, x.dtype))

    def spread(self, values: Array) -> Array:
        if self.num_segments == 0:
            return jnp.zeros(self.ids.shape + values.shape[1:], values.dtype)
        table = _for_spreading(values)
        rows = table.at[self.ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return rows.astype(values.dtype)

    def size(self, dtype: DTypeLike) -> Array:
        return to_rank(self.count(jnp.ones(self.ids.shape, bool), dtype), self.ndim)

    def count(self, chosen: Array, dtype: DTypeLike) -> Array:
        # A GPU adds float32 four at a time. But one by one, that would stall at 2**24.
        rows = self.ids.shape[0]
        is_exact = not jax.export.is_symbolic_dim(rows) and rows <= 1 << 24
        counts = self._scatter("add", chosen.astype(np.float32 if is_exact else np.int32), 0)
        return _kept_apart(counts).astype(dtype)

    def sum(self, x: Array) -> Array:
        wide = to_accumulator(x)
        sums = segment_sums(wide, self.ids, self.num_segments, self.rounding, self.order)
        return sums.astype(x.dtype)

    def sums(self, *arrays: Array) -> Sequence[Array]:
        """The sum of each, in float64 where there is that."""
        arrays = tuple(map(to_accumulator, arrays))
        if not current_target().is_gpu:  # a CPU writes out what it scatters
            return [self.sum(x) for x in arrays]
        return jnp.unstack(self.sum(jnp.stack(arrays, -1)), axis=-1)

    def split_exponentials(self, gaps: Array) -> tuple[Array, Array]:
        return self.sum(jnp.where(gaps == 0, 0, jnp.exp(gaps))), self.count(gaps == 0, gaps.dtype)

    def spread_sum(self, x: Array) -> Array:
        # Rounding the table first would take a launch of its own.
        return self.spread(self.sum(to_accumulator(x))).astype(x.dtype)

    def max(self, x: Array) -> Array:
        return self._scatter("max", x, _limits(x.dtype)[0])

    def min(self, x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return self._scatter("min", x, _limits(x.dtype)[1])
        return -self.max(-x)  # a GPU has an atomic maximum of floats, but loops for a minimum

    def with_nans(self, extreme: Array, x: Array) -> Array:
        return extreme  # a scatter keeps them

    def _sorted(self) -> tuple[Array, Array, ScanAxis]:
        """The order that sorts the rows, their ids in that order, and the runs of those."""
        length = self.ids.shape[0]
        ids, order = lax.sort_key_val(self.ids, lax.iota(np.int32, length))
        runs = ScanAxis(0, length, boundaries=to_rank(run_starts(ids, 0), self.ndim))
        return order, ids, runs.in_blocks()

    def product(self, x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return self._scatter("multiply", x, 1)
        # A scatter cannot carry an exponent, so scan the sorted rows and keep each run's last.
        order, ids, runs = self._sorted()
        is_last = step_along(run_starts(ids, 0), True, 0, reverse=True)
        so_far = running_products(runs, runs.read(self.keep(x, 1)[order], 1))
        return self._scatter("set", runs.write(so_far, x.dtype), 1, jnp.where(is_last, ids, -1))

    def product_of_others(self, x: Array, factor: Array) -> Array:
        order, _, runs = self._sorted()
        others = _product_of_others(runs, self.keep(x, 1)[order], self.keep(factor)[order])
        return others[jnp.zeros_like(order).at[order].set(lax.iota(np.int32, order.shape[0]))]


def _kept_apart(counts: Array) -> Array:
    """XLA would start the scatter from what is added to it, and so round `tiny + (count - 1)`."""
    return jnp.abs(counts)


def _for_spreading(values: Array) -> Array:
    """Forward mode transposes a spread into a sum, which would drift in float32."""
    return to_accumulator(values) if current_target().is_differentiated else values


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    return -math.inf, math.inf


def _product_of_others(scan_axis: ScanAxis, x: Array, factor: Array) -> Array:
    """What came before, times what follows. Unlike a division, it has derivatives at a zero."""

    def formula(x: Numbers, factor: Numbers) -> list[Numbers]:
        ways = scan_axis, scan_axis.backwards()
        return [times(times(*(products(way, x, exclusive=True) for way in ways)), factor)]

    (others,) = evaluate_steps(formula, scan_axis.read(x, 1), scan_axis.read(factor, 0))
    return scan_axis.write(others, x.dtype)
