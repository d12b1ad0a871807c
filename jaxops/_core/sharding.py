"""Keeps the sharding in JAX's types out of the ops' rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

Spec = tuple[Any, ...]  # the mesh axes of each array axis


def spec_of(array: Array) -> Spec:
    return tuple(jax.typeof(array).sharding.spec)


def reduced_spec(spec: Spec, axes: Sequence[int], keepdims: bool) -> Spec:
    if keepdims:
        return tuple(None if axis in axes else names for axis, names in enumerate(spec))
    return tuple(names for axis, names in enumerate(spec) if axis not in axes)


def vary_alike(arrays: Sequence[Array], others: Sequence[Array] = ()) -> list[Array]:
    """Under `shard_map`, make `arrays` vary over each axis that they or `others` vary over.

    The cast transposes to the `psum` that the gradient of a replicated argument needs.
    """

    def varying(array: Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    every = frozenset().union(*map(varying, [*arrays, *others]))
    return [
        lax.pcast(array, tuple(sorted(missing)), to="varying")
        if (missing := every - varying(array))
        else array
        for array in arrays
    ]


def with_result_specs(
    function: Callable[..., Sequence[Array]], specs: Sequence[Spec]
) -> Callable[..., list[Array]]:
    """Type the results of `function`: they vary as its arguments do, and are sharded by `specs`.

    An Explicit mesh rejects scatters, slices and reshapes that XLA can partition well, so the
    function runs with those axes set to Auto.
    """

    def typed(*arrays: Array) -> list[Array]:
        def run(*arrays: Array) -> list[Array]:
            return vary_alike(function(*arrays), arrays)

        meshes = (jax.typeof(array).sharding.mesh for array in arrays)
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return run(*arrays)
        shardings = [PartitionSpec(*spec) for spec in specs]
        with jax.sharding.use_abstract_mesh(mesh):
            auto = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
            return auto(*arrays)

    return typed
