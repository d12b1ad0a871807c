"""The ways to compute one function, and the choice among them at lowering."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.interpreters import mlir

from jaxops._core.producers import Fusion, would_fuse
from jaxops._core.sharding import Shards, explicit_mesh, on_each_shard
from jaxops._core.target import current_target, tracing_for

Function = Callable[..., Sequence[Array]]
BatchAxes = Sequence[int | None]  # each is 0 or None


class KernelPath(NamedTuple):
    function: Function
    load_failure: Callable[[], str | None]
    shards: Shards | None  # None if one of the op's own axes is sharded on an Explicit mesh
    partitions: bool  # whether XLA can split it over the devices of an Auto mesh


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Paths:
    """The ways to compute one function from arrays to a list of arrays."""

    name: str
    # Gives results of the right types, and is far quicker to trace than `portable` may be.
    outline: Function
    portable: Function
    kernels: Mapping[str, KernelPath]  # by platform
    kernel_required: bool
    # Whether JAX's own transforms may take `portable` apart.
    transparent: bool
    fusion: Fusion | None
    # Each set of arguments, by position, in which the function is linear.
    linear_in: tuple[frozenset[int], ...] = ()
    # How many of the first arguments `portable` needs to be the same in each of its passes.
    n_reread: int = 0
    follows_producers: bool = False  # as in `Portable`

    def __repr__(self) -> str:
        return self.name

    def vmap(self, axes: BatchAxes) -> "Paths":
        return self.map(lambda function: functools.partial(_vmapped, function, tuple(axes)))

    def map(self, transform: Callable[..., Function], *others: "Paths") -> "Paths":
        """These paths, with each function transformed, beside its like in any `others`."""
        every = self, *others
        return dataclasses.replace(
            self,
            outline=transform(*(paths.outline for paths in every)),
            portable=transform(*(paths.portable for paths in every)),
            kernels={
                platform: kernel._replace(
                    function=transform(*(paths.kernels[platform].function for paths in every))
                )
                for platform, kernel in self.kernels.items()
            },
        )

    def rounded_to(self, types: Sequence[Any]) -> "Paths":
        """A kernel's results may still be added over devices, so lowering rounds those."""
        return dataclasses.replace(
            self, outline=rounding(self.outline, types), portable=rounding(self.portable, types)
        )


def _vmapped(function: Function, axes: tuple[int | None, ...], *args: Array) -> Sequence[Array]:
    size, target = args[axes.index(0)].shape[0], current_target()
    examples = target.examples * (1 if jax.export.is_symbolic_dim(size) else max(size, 1))
    with tracing_for(dataclasses.replace(target, examples=examples)):
        return jax.vmap(function, axes)(*args)


def rounding(function: Function, types: Sequence[Any]) -> Function:
    """`function`, with results in the dtypes of `types`."""
    return lambda *args: [y.astype(t.dtype) for y, t in zip(function(*args), types, strict=True)]


def count_devices(module: mlir.ModuleContext) -> int:
    """Over how many an array may be split."""
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return context.num_devices


@functools.cache
def _warn_once(platform: str, failure: str) -> None:
    warnings.warn(
        f"jaxops runs its slower portable path, as its {platform.upper()} kernels did not load: "
        f"{failure}.",
        RuntimeWarning,
        stacklevel=2,
    )


def native_refusal(name: str, cause: str) -> NotImplementedError:
    return NotImplementedError(f"{name}: implementation='native' {cause}; use None or 'xla'")


def is_better_fused(paths: Paths, ctx: mlir.LoweringRuleContext, arguments: Sequence[Any]) -> bool:
    """Whether to pass over a kernel for the sake of what made the `arguments`."""
    module = ctx.module_context
    if not paths.fusion or not paths.kernels or paths.kernel_required:
        return False
    return not module.lowering_parameters.for_export and would_fuse(paths.fusion, arguments, module)


def choose_path(
    paths: Paths, ctx: mlir.LoweringRuleContext, platform: str | None
) -> tuple[Function, bool]:
    """The function to lower, and whether it is a kernel that XLA is to split over devices."""
    module, portable = ctx.module_context, (paths.portable, False)
    if not paths.kernels:
        return portable
    # Under `compute_on("device_host")`, a GPU's program lowers for the CPU but lacks its kernels.
    kernel = paths.kernels.get(platform) if platform and platform in module.platforms else None
    exporting = module.lowering_parameters.for_export
    if paths.kernel_required:
        if exporting:
            raise native_refusal(paths.name, "cannot be exported")
        if kernel is None:
            platforms = " or ".join(map(str.upper, paths.kernels))
            raise native_refusal(paths.name, f"runs only on a {platforms} device")
        if failure := kernel.load_failure():
            raise native_refusal(paths.name, f"needs the kernels, which did not load: {failure}")
        return _on_every_device(kernel, ctx) or (kernel.function, False)
    if kernel is None or exporting or not (chosen := _on_every_device(kernel, ctx)):
        return portable
    if failure := kernel.load_failure():
        _warn_once(platform, failure)
        return portable
    return chosen


def _on_every_device(
    kernel: KernelPath, ctx: mlir.LoweringRuleContext
) -> tuple[Function, bool] | None:
    """As `choose_path`, or None if XLA would gather the kernel's arrays."""
    if count_devices(ctx.module_context) == 1:
        return kernel.function, False
    if not kernel.shards or isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext):
        return None
    mesh = explicit_mesh([*ctx.avals_in, *ctx.avals_out])
    if mesh and not mesh.auto_axes:
        return on_each_shard(kernel.function, kernel.shards, mesh, ctx.avals_out), False
    return (kernel.function, True) if kernel.partitions else None
