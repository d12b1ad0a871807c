"""The portable path of the scans. The arithmetic is in `monoids.py`."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import upcast, upcast_as_stored
from jaxops._numerics.scan_axis import ScanAxis, run_boundaries
from jaxops._numerics.views import View
from jaxops._ops.scan.contract import ScanOptions


def _lay_out(options: ScanOptions, x: Array, ids: Array | None) -> tuple[View, ScanAxis, Array]:
    """An exclusive scan is the inclusive scan of shifted data, which cannot cancel."""
    view = View(x.shape, options.axes)
    x = view.merge(upcast_as_stored(x))
    boundaries = None if ids is None else run_boundaries(ids, view)
    scan_axis = ScanAxis(view.axis, options.reverse, boundaries)
    return view, scan_axis, scan_axis.shift(x, options.monoid.identity) if options.exclusive else x


class PortableScan(Portable[ScanOptions]):
    def forward(self, options: ScanOptions, x: Array, ids: Array | None) -> Results:
        view, scan_axis, data = _lay_out(options, x, ids)
        scanned = data if view.length == 1 else options.monoid.forward(scan_axis, data)
        return view.restore(scanned), {}

    def backward(
        self, options: ScanOptions, grad: Array, residuals: Residuals, x: Array, ids: Array | None
    ) -> Gradients:
        view, scan_axis, data = _lay_out(options, x, ids)
        monoid, grad = options.monoid, view.merge(upcast(grad))
        if view.length == 1:
            dx = monoid.backward_of_one(data, grad)
        else:
            dx = monoid.backward(scan_axis, data, grad)
        return view.restore(scan_axis.backwards().shift(dx, 0) if options.exclusive else dx), None

    def tangent(
        self, options: ScanOptions, tangents: Sequence[Any], x: Array, ids: Array | None
    ) -> Array | None:
        if options.monoid.tangent is None:
            return None
        view, scan_axis, data = _lay_out(options, x, ids)
        moved = view.merge(upcast(tangents[0]))
        moved = scan_axis.shift(moved, 0) if options.exclusive else moved
        return view.restore(options.monoid.tangent(scan_axis, data, moved))
