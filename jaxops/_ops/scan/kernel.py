"""What the scans' kernels share, on every platform."""

import numpy as np
from jax import Array

from jaxops._core.backends import Gradients, Kernel, Residuals, Results
from jaxops._ops.scan.contract import ScanOptions


class ScanKernel(Kernel[ScanOptions]):
    def scan(
        self,
        name: str,
        result: tuple[str, np.dtype],
        options: ScanOptions,
        ids: Array | None,
        **arrays: Array,
    ) -> Array:
        """Run the kernel `name` on `arrays`. They and the one result have the data's shape."""
        raise NotImplementedError

    def partitions(self, options: ScanOptions, x: Array, ids: Array | None) -> bool:
        return ids is None and len(options.axes) == 1 < x.ndim

    def forward(self, options: ScanOptions, x: Array, ids: Array | None) -> Results:
        return self.scan(options.monoid.name, ("value", x.dtype), options, ids, x=x), {}

    def backward(
        self, options: ScanOptions, grad: Array, residuals: Residuals, x: Array, ids: Array | None
    ) -> Gradients:
        name = f"{options.monoid.name}_bp"
        if options.monoid.is_linear:  # the same scan of `grad`, the other way round
            flipped = options._replace(reverse=not options.reverse)
            return self.scan(name, ("value", x.dtype), flipped, ids, x=grad), None
        return self.scan(name, ("dx", x.dtype), options, ids, x=x, grad=grad), None
