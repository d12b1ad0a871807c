"""Keeps the sharding in JAX's types out of the ops' rules."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxops._core.sums import guarded_sum

Spec = tuple[Any, ...]  # the mesh axes of each array axis


def spec_of(array: Array) -> Spec:
    return tuple(jax.typeof(array).sharding.spec)


def reduced_spec(spec: Spec, axes: Sequence[int], keepdims: bool) -> Spec:
    if keepdims:
        return tuple(None if axis in axes else names for axis, names in enumerate(spec))
    return tuple(names for axis, names in enumerate(spec) if axis not in axes)


def are_whole(spec: Spec, axes: Iterable[int]) -> bool:
    return not any(spec[axis] for axis in axes)


def broadcast_spec(spec: Spec, array: Array | None) -> Spec:
    """The spec of an array that broadcasts to one of `spec`."""
    shape = () if array is None else array.shape
    trailing = spec[len(spec) - len(shape) :]
    return tuple(None if size == 1 else names for size, names in zip(shape, trailing, strict=True))


def explicit_mesh(types: Iterable[Any]) -> AbstractMesh | None:
    meshes = (type_.sharding.mesh for type_ in types)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


class Shards(NamedTuple):
    """How to shard a function's arrays so that each device can run it on its own part."""

    arguments: Sequence[Spec]
    results: Sequence[Spec]


def lacking_axes(spec: Iterable[Any], others: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    """The mesh axes that are in one of the `others`, and not in `spec`."""
    names = set(jax.tree.leaves(list(map(tuple, others))))
    return tuple(sorted(names - set(jax.tree.leaves(tuple(spec)))))


def on_each_shard(
    function: Callable[..., Sequence[Array]], shards: Shards, mesh: AbstractMesh, due: Sequence[Any]
) -> Callable[..., list[Array]]:
    """`function` under `shard_map`, with results of the types that are `due`.

    The axes that `vmap` has put in front stay sharded as they are. A result is summed over the mesh
    axes that it lacks: it is the gradient of something that the devices share.
    """

    def with_batch(type_: Any, spec: Spec) -> PartitionSpec:
        return PartitionSpec(*type_.sharding.spec[: type_.ndim - len(spec)], *spec)

    def summed(part: Array, axes: tuple[Any, ...]) -> Array:
        return guarded_sum(lambda x: lax.psum(x, axes), part) if axes else part

    def mapped(*arrays: Array) -> list[Array]:
        in_specs = tuple(map(with_batch, map(jax.typeof, arrays), shards.arguments))
        out_specs = list(map(with_batch, due, shards.results))

        def run(*parts: Array) -> list[Array]:
            lacking = (lacking_axes(spec, in_specs) for spec in out_specs)
            return list(map(summed, function(*parts), lacking))

        with jax.sharding.use_abstract_mesh(mesh):
            each = jax.shard_map(run, in_specs=in_specs, out_specs=out_specs, check_vma=False)
            results = each(*jax.reshard(arrays, in_specs))
            return jax.reshard(results, [type_.sharding.spec for type_ in due])

    return mapped


def shard_shape(shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
    """Within `on_each_shard`, the shape of one device's part of an array. Elsewhere, `shape`."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {name: mesh.shape[name] for name in mesh.manual_axes}
    parts = [math.prod(sizes.get(name, 1) for name in jax.tree.leaves(names)) for names in spec]
    return tuple(size // count for size, count in zip(shape, parts, strict=True))


def _varying(array: Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def vary_alike(arrays: Sequence[Array], others: Sequence[Array] = ()) -> list[Array]:
    """Under `shard_map`, make `arrays` vary over each axis that they or `others` vary over.

    The cast transposes to the `psum` that the gradient of a replicated argument needs.
    """
    every = frozenset().union(*map(_varying, [*arrays, *others]))
    return [
        lax.pcast(array, tuple(sorted(missing)), to="varying")
        if (missing := every - _varying(array))
        else array
        for array in arrays
    ]


def is_refused(array: Array) -> bool:
    """Whether it is a part of a sum over a `shard_map`'s devices, which only the user can add."""
    return bool(jax.typeof(array).manual_axis_type.unreduced)


def without_deferred_sums(op: str, array: Array) -> Array:
    """`array` as a plain value, where its type puts off a sum over devices.

    An `unreduced` array is summed now. A `reduced` one is already whole, and the transpose of this
    gives its gradient the `unreduced` type that is due.
    """
    type_ = jax.typeof(array)
    manual, spec = type_.manual_axis_type, type_.sharding.spec
    if is_refused(array):
        axes = tuple(sorted(manual.unreduced))
        raise ValueError(
            f"{op}: an array is unreduced over {axes}; add up its parts with "
            f"jax.lax.psum(array, {axes}) first"
        )
    if manual.reduced:
        array = lax.pcast(array, tuple(sorted(manual.reduced)), to="varying")
    if spec.reduced or spec.unreduced:
        whole = jax.NamedSharding(type_.sharding.mesh, PartitionSpec(*spec.partitions))
        array = jax.reshard(array, whole)
    return array


def with_result_specs(
    function: Callable[..., Sequence[Array]], specs: Sequence[Spec]
) -> Callable[..., list[Array]]:
    """Type the results of `function`: they vary as its arguments do, and are sharded by `specs`.

    An Explicit mesh rejects scatters, slices and reshapes that XLA can partition well, so the
    function runs with those axes set to Auto.
    """

    def typed(*arrays: Array, **options: Any) -> list[Array]:
        def run(*arrays: Array) -> list[Array]:
            return vary_alike(function(*arrays, **options), arrays)

        mesh = explicit_mesh(map(jax.typeof, arrays))
        if mesh is None:
            return run(*arrays)
        shardings = [PartitionSpec(*spec) for spec in specs]
        with jax.sharding.use_abstract_mesh(mesh):
            auto = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
            return auto(*arrays)

    return typed
