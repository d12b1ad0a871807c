"""Each op and bp op on four devices, with its batch sharded."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import primitives
from jaxops._core.target import Target
from tests import plain_ops
from tests.helpers import assert_close, kernel_calls, squash
from tests.records import FEW
from tests.subjects import each_realistic_subject, each_subject

pytestmark = pytest.mark.usefixtures("x64")


def make_mesh(kind, shape=(4,), names=("batch",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def specs_of(subject):
    def spec(name, x):
        return P("batch") if name in subject.batched and len(x) % 4 == 0 else P()

    return {k: jax.tree.map(lambda x, k=k: spec(k, x), v) for k, v in subject.sample.arrays.items()}


def placed(arrays, mesh, specs):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), arrays, specs)


def largest_gather(compiled):
    lines = [line for line in compiled.as_text().splitlines() if "all-gather(" in line]
    shapes = [re.search(r"\[([\d,]*)\]", line)[1] for line in lines]
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def with_gradients(function, subject):
    def run(arrays):
        def loss(floats):
            output = function({**arrays, **floats})
            return squash(output), output

        return jax.grad(loss, has_aux=True)({name: arrays[name] for name in subject.sample.floats})

    return jax.jit(run)


@each_realistic_subject()
def test_auto_and_explicit_meshes(subject):
    expected = with_gradients(subject.plain, subject)(subject.sample.arrays)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = make_mesh(kind)
        arrays = placed(subject.sample.arrays, mesh, specs_of(subject))
        with jax.set_mesh(mesh):
            compiled = with_gradients(subject.ours, subject).lower(arrays).compile()
            results = compiled(arrays)
        assert_close(results, expected)
        # The batch of a segment op is its rows, which are its own axis.
        record = subject.record
        splits = kind is AxisType.Explicit or record.splits_on_auto_mesh
        runs_kernels = (
            subject.has_kernel and splits and not (record.by_segment or record.takes_tree)
        )
        assert bool(kernel_calls(compiled.as_text())) == bool(runs_kernels)
        if record.by_segment and record.is_scan:  # its axis is sharded: each device has a carry
            assert largest_gather(compiled) <= mesh.size * arrays["data"].shape[1]
        elif not (record.by_segment and record.multiplies):  # XLA gathers the rows that it sorts
            assert "all-gather" not in compiled.as_text()


@each_realistic_subject(medium=FEW)
def test_shard_map_runs_the_kernels(subject):
    mesh, specs = make_mesh(AxisType.Explicit), specs_of(subject)

    def on_shard(arrays):
        return jax.tree.map(lambda y: y[None], subject.ours(arrays))

    def shard_by_shard(arrays):
        shards = jax.tree.map(
            lambda x, s: x.reshape(4, -1, *x.shape[1:]) if s else jnp.stack([x] * 4), arrays, specs
        )
        return jax.vmap(subject.plain)(shards)

    arrays = placed(subject.sample.arrays, mesh, specs)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(on_shard, in_specs=(specs,), out_specs=P("batch"))
        compiled = with_gradients(mapped, subject).lower(arrays).compile()
        results = compiled(arrays)
    assert_close(results, with_gradients(shard_by_shard, subject)(subject.sample.arrays))
    assert (
        any(name.endswith("_bp") for name in kernel_calls(compiled.as_text()))
        == subject.record.has_bp_kernel
    )
    assert "all-gather" not in compiled.as_text()


def _packed(op):
    return lambda x, **options: op(x, np.arange(8) // 3, **options)


# Each runs along axis 0 of an array of (8, 4, 6).
_ALONG_ROWS = {
    "cumprod": lambda x, **options: jaxops.cumprod(x, 0, exclusive=True, **options),
    "recurrence": lambda x, **options: jaxops.linear_recurrence(
        x[:, :1], x, initial=x[0], **options
    ),
    "norm": lambda x, **options: jaxops.reduce_norm2(x, 0, where=np.arange(6) > 1, **options),
    "clip": lambda x, **options: jaxops.clip_by_norm(x, x.max(), 0, **options),
    "packed": _packed(jaxops.segment_cumsum),
    "softmax": _packed(jaxops.segment_softmax),
    "maximum": _packed(jaxops.segment_max),
    "messages": lambda x, **options: jaxops.gather_segment_reduce(
        x, [7, 0, 3], [0, 0, 1], weights=x[:3].sum((1, 2)), **options
    ),
    "heads": lambda x, **options: jaxops.gather_segment_reduce(
        x, [7, 0, 3], [0, 0, 1], weights=x[:3].sum(2), **options
    ),
    "gather": lambda x, **options: jaxops.gather(x, [7, -1, 3, 7], **options),
    "scores": lambda x, **options: jaxops.gather_dot(x, x * x, [7, 0, 3], [0, 9, 1], **options),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, AxisType.Explicit) for name in _ALONG_ROWS]
    + [("cumprod", AxisType.Auto), ("recurrence", AxisType.Auto)],
    ids=str,
)
def test_kernels_run_where_the_later_axes_are_sharded(name, kind):
    def run(x, implementation=None):
        function = functools.partial(_ALONG_ROWS[name], implementation=implementation)
        return function(x), jax.grad(lambda x: squash(function(x)))(x)

    x = np.random.default_rng(0).uniform(0.5, 1, (8, 4, 6))
    mesh = make_mesh(kind, (2, 2), ("a", "b"))
    specs = {"recurrence": P(None, None, "b"), "scores": P(None, "a", None)}
    spec = specs.get(name, P(None, "a", "b"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(placed(x, mesh, spec)).compile()
        results = compiled(placed(x, mesh, spec))
    assert_close(results, jax.jit(run, static_argnums=1)(x, "xla"))
    assert any(name.endswith("_bp") for name in kernel_calls(compiled.as_text()))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_vmap_over_a_sharded_batch_runs_the_kernels(kind):
    gates, b = np.float64([0.5, 0.9, 1.0]), np.random.default_rng(0).random((8, 5, 3))

    def gradients(function):
        scan = jax.vmap(function, (None, 0))
        return jax.jit(jax.grad(lambda *xs: squash(scan(*xs)), (0, 1)))

    with jax.set_mesh(make_mesh(kind)):
        sharded = jax.device_put(b, P("batch"))
        compiled = gradients(jaxops.linear_recurrence).lower(gates, sharded).compile()
        results = compiled(gates, sharded)
    assert_close(results, gradients(plain_ops.linear_recurrence)(gates, b))
    assert kernel_calls(compiled.as_text())
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_product_over_a_sharded_axis(platform, monkeypatch):
    monkeypatch.setattr(primitives, "Target", lambda _, **flags: Target(platform, **flags))
    jax.clear_caches()
    x = np.float32([[2, 3, 1, 2], [2, 0, 5, 1], [0, 3, 0, 1]])
    sharding = jax.NamedSharding(make_mesh(AxisType.Auto), P(None, "batch"))
    value, pull = jax.vjp(lambda x: jaxops.reduce_prod(x, 1), jax.device_put(x, sharding))
    expected = np.array([12, 0, 0]), np.array([[6, 4, 12, 6], [0, 10, 0, 0], [0, 0, 0, 0]])
    assert_close((value, pull(np.ones(3, "f"))[0]), expected)
    jax.clear_caches()


def test_a_scan_along_an_explicitly_sharded_axis_takes_the_portable_path():
    x = placed(np.ones((8, 3)), make_mesh(AxisType.Explicit), P("batch"))
    assert not kernel_calls(jax.jit(lambda x: jaxops.cumsum(x, 0)).lower(x).as_text())


def test_a_partly_manual_mesh_takes_the_portable_path():
    mesh = make_mesh(AxisType.Auto, (2, 2), ("a", "b"))
    x = placed(np.arange(16.0).reshape(4, 4), mesh, P("a", "b"))
    mapped = jax.shard_map(
        lambda x: jaxops.cumsum(x, 1),
        mesh=mesh,
        in_specs=P("a"),
        out_specs=P("a"),
        axis_names={"a"},
    )
    assert not kernel_calls(jax.jit(mapped).lower(x).as_text())
    assert_close(jax.jit(mapped)(x), np.cumsum(x, 1))


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (lambda x: jaxops.cumsum(x, 0), P("a", "b")),
        (lambda x: jaxops.clip_by_norm(x, 1.0), P("a", "b")),
        (lambda x: jaxops.reduce_stdev(x, 0), P("b")),
        (lambda x: jaxops.reduce_dot(x, x, 1, keepdims=True), P("a", None)),
        (lambda x: jaxops.segment_max(x, [0, 1, 1, 0]), P(None, "b")),
        (lambda x: jaxops.segment_argmax(x, [0, 1, 1, 0]), P(None, "b")),
        (lambda x: jaxops.xw_plus_b(x, x, np.ones(4)), P("a", "b")),
        (lambda x: jax.vmap(jaxops.reduce_norm2)(x), P("a")),
    ],
)
def test_explicit_result_types_with_no_mesh_in_context(function, spec):
    x = np.arange(16.0).reshape(4, 4)
    result = function(placed(x, make_mesh(AxisType.Explicit, (2, 2), ("a", "b")), P("a", "b")))
    assert jax.typeof(result).sharding.spec == spec
    assert_close(result, function(x))


@each_subject(quick=("xw_plus_b", "unsorted_segment_max"))
def test_forward_mode_and_vmap_on_an_explicit_mesh(subject):
    mesh = make_mesh(AxisType.Explicit)
    batch = jax.tree.map(lambda x: np.stack([x] * 4), subject.sample.arrays)

    def tangents(function):
        def run(arrays):
            floats = {name: arrays[name] for name in subject.sample.floats}
            return jax.jvp(
                lambda f: jax.vmap(function)({**arrays, **f}),
                [floats],
                [jax.tree.map(jnp.cos, floats)],
            )

        return jax.jit(run)

    with jax.set_mesh(mesh):
        results = tangents(subject.ours)(jax.device_put(batch, P("batch")))
    assert_close(results, tangents(subject.plain)(batch))


@each_subject(quick=("xw_plus_b", "cumprod"))
def test_reduced_and_unreduced_arrays(subject):
    """JAX gives the gradient of each kind the other's type."""
    expected = with_gradients(subject.plain, subject)(subject.sample.arrays)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        for own, dual in itertools.permutations(["reduced", "unreduced"]):
            spec = P(**{own: {"batch"}})
            floats = jax.reshard(jax.device_put(subject.sample.floats, P()), spec)
            gradients, output = with_gradients(subject.ours, subject)(
                subject.sample.arrays | floats
            )
            for gradient in jax.tree.leaves(gradients):
                assert getattr(jax.typeof(gradient).sharding.spec, dual) == {"batch"}
            assert_close((jax.reshard(gradients, P()), output), expected)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_reduced_weight_beside_a_sharded_batch(is_mapped):
    specs = P(None, None, reduced={"batch"}), P("batch")

    def layer(w, x):
        return jaxops.xw_plus_b(x, w) * jaxops.reduce_max(w)

    def private(w, x):
        grads = jaxops.clipped_grad(lambda w, x: (x @ w).sum(), 4.0)(w, x).grads
        return jax.lax.psum(grads, "batch") if is_mapped else grads

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        arrays = jax.device_put((np.ones((8, 8)), np.ones((8, 8))), specs)
        if is_mapped:
            layer = jax.shard_map(layer, in_specs=specs, out_specs=P("batch"))
            private = jax.shard_map(private, in_specs=specs, out_specs=P())
        dw = jax.jit(jax.grad(lambda *xs: layer(*xs).sum()))(*arrays)
        assert_close(jax.reshard(dw, P()), np.full((8, 8), 8 + 8**3 / 64))
        assert_close(jax.jit(private)(*arrays), np.full((8, 8), 4.0))


def test_an_unreduced_array_under_shard_map_is_refused():
    def peak(x):
        return jaxops.reduce_max(jax.lax.pcast(x, "batch", to="unreduced"))

    mapped = jax.shard_map(
        peak, mesh=make_mesh(AxisType.Explicit), in_specs=P("batch"), out_specs=P()
    )
    with pytest.raises(ValueError, match=r"^reduce_max: .*unreduced.*psum\(array, \('batch',\)\)"):
        mapped(placed(np.ones(4), make_mesh(AxisType.Explicit), P("batch")))
