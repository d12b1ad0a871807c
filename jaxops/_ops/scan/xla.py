"""The portable path of the scans. The arithmetic is in `monoids.py`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results, Rule
from jaxops._core.dtypes import compute_dtype, upcast, upcast_as_stored
from jaxops._numerics.scan_axis import ScanAxis, Steps, each, run_boundaries
from jaxops._numerics.views import View
from jaxops._ops.scan.contract import ScanOptions


class _Scan:
    """An exclusive scan is the inclusive scan of shifted data, which cannot cancel."""

    def __init__(self, options: ScanOptions, x: Array, ids: Array | None) -> None:
        self.view, self.exclusive = View(x.shape, options.axes), options.exclusive
        boundaries = None if ids is None else run_boundaries(ids, self.view)
        self.axis = ScanAxis(self.view.axis, self.view.length, options.reverse, boundaries)
        if ids is not None or not options.monoid.is_linear:  # see `running_sum`
            self.axis = self.axis.in_blocks()
        self.data = self.read_input(x, options.monoid.identity, upcast_as_stored)

    def read_input(self, x: Array, fill: float, widen: Callable[[Array], Array]) -> Steps[Array]:
        def prepare(x: Array) -> Array:
            return self.axis.shift(widen(x), fill) if self.exclusive else widen(x)

        return self.axis.read(self.view.merge(x), fill, prepare)


class PortableScan(Portable[ScanOptions]):
    def rereading_rules(self, options: ScanOptions) -> Collection[Rule]:
        return options.monoid.rereading_rules

    def forward(self, options: ScanOptions, x: Array, ids: Array | None) -> Results:
        scan = _Scan(options, x, ids)
        is_one = scan.view.length == 1
        scanned = scan.data if is_one else options.monoid.forward(scan.axis, scan.data)
        return scan.view.restore(scan.axis.write(scanned, x.dtype)), {}

    def backward(
        self, options: ScanOptions, grad: Array, residuals: Residuals, x: Array, ids: Array | None
    ) -> Gradients:
        scan, monoid = _Scan(options, x, ids), options.monoid
        grads = scan.axis.read(scan.view.merge(grad), 0, upcast)
        if scan.view.length == 1:
            pulled = each(monoid.backward_of_one, scan.data, grads)
        else:
            pulled = monoid.backward(scan.axis, scan.data, grads)
        dx = scan.axis.write(pulled, x.dtype)
        return scan.view.restore(scan.axis.backwards().shift(dx, 0) if scan.exclusive else dx), None

    def tangent(
        self, options: ScanOptions, tangents: Sequence[Any], x: Array, ids: Array | None
    ) -> Array | None:
        if options.monoid.tangent is None:
            return None
        scan = _Scan(options, x, ids)
        moved = options.monoid.tangent(
            scan.axis, scan.data, scan.read_input(tangents[0], 0, upcast)
        )
        return scan.view.restore(scan.axis.write(moved, compute_dtype(x.dtype)))
