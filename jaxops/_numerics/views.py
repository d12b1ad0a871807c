"""Any set of axes, seen as one."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class View:
    """Arrays of `shape`, with the sorted `axes` merged in row-major order where the last stood."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def axis(self) -> int:
        """Where the merged axis is."""
        return self.axes[-1] + 1 - len(self.axes) if self.axes else len(self.shape)

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def other_sizes(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    @property
    def kernel_shape(self) -> tuple[int, int, int]:
        """`(outer, length, inner)`, the one layout that the kernels know."""
        # Slices of one element are columns, which the kernels read fastest.
        others, split = self.other_sizes, 0 if self.length == 1 else self.axis
        return math.prod(others[:split]), self.length, math.prod(others[split:])

    @property
    def slices_shape(self) -> tuple[int, int]:
        """`(outer, inner)`, the kernels' layout for one value to a slice."""
        return self.kernel_shape[::2]

    def _places(self) -> range:
        return range(self.axis, self.axis + len(self.axes))

    def _shape_with(self, *sizes: int) -> tuple[int, ...]:
        return (*self.other_sizes[: self.axis], *sizes, *self.other_sizes[self.axis :])

    def merge(self, x: Array) -> Array:
        return jnp.moveaxis(x, self.axes, self._places()).reshape(self._shape_with(self.length))

    def for_kernel(self, x: Array) -> Array:
        return self.merge(x).reshape(self.kernel_shape)

    def restore(self, x: Array) -> Array:
        """The inverse of `merge` and of `for_kernel`."""
        unmerged = x.reshape(self._shape_with(*(self.shape[axis] for axis in self.axes)))
        return jnp.moveaxis(unmerged, self._places(), self.axes)


def to_rank(x: Array, ndim: int) -> Array:
    """With trailing axes of size 1, to broadcast against an array of `ndim` axes."""
    return jnp.expand_dims(x, range(x.ndim, ndim))
