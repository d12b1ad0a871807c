"""`clipped_grad` under sharding, export, `vmap` and derivatives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxops
from tests.helpers import assert_close, kernel_calls, random_like
from tests.per_example import clipped_sum, gradients_and_losses
from tests.test_clipped_grad import IDS, X, model

pytestmark = pytest.mark.medium
each_model = pytest.mark.parametrize("name", ["one token", "lookup", "tied"])
BOUND = 3.0


def expected(loss, params):
    return clipped_sum(gradients_and_losses(loss, params, X, IDS)[0], BOUND)


def mesh_of(kind, **sizes):
    kinds = (jax.sharding.AxisType[kind],) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds)


@each_model
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_is_not_gathered(name, kind):
    loss, params = model(name)
    wanted = expected(loss, params)
    with jax.set_mesh(mesh_of(kind, batch=4)):
        arrays = jax.device_put(params, P()), *jax.device_put((X, IDS), P("batch"))
        step = jax.jit(jaxops.clipped_grad(loss, BOUND)).lower(*arrays).compile()
        result = step(*arrays)
    assert_close(result.grads, wanted, 5e-5)
    assert result.norms.sharding.spec == P("batch")
    assert not re.findall("all-gather|all-to-all|collective-permute", step.as_text())


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_parameters(kind):
    loss, params = model("matmul")
    wanted = expected(loss, params)

    def whole_hidden(params, *example):
        return loss(jax.reshard(params, P()) if kind == "Explicit" else params, *example)

    with jax.set_mesh(mesh_of(kind, batch=2, model=2)):
        params = jax.device_put(params, P("model"))
        step = jaxops.clipped_grad(whole_hidden, BOUND)
        grads = step(params, *jax.device_put((X, IDS), P("batch"))).grads
    assert_close(grads, wanted, 5e-5)
    assert jax.typeof(grads["w"]) == jax.typeof(params["w"])


@each_model
def test_under_shard_map_each_device_sums_its_own_examples(name):
    loss, params = model(name)

    def step(*arrays):
        return lax.psum(jaxops.clipped_grad(loss, BOUND)(*arrays).grads, "batch")

    specs = P(), P("batch"), P("batch")
    each = jax.shard_map(step, mesh=mesh_of("Auto", batch=2), in_specs=specs, out_specs=P())
    assert_close(jax.jit(each)(params, X, IDS), expected(loss, params), 5e-5)


@each_model
@pytest.mark.parametrize("tokens", ["3", "tokens"])
def test_export_with_any_number_of_examples(name, tokens):
    loss, params = model(name)
    x, ids = jax.export.symbolic_args_specs((X, IDS), (f"b, {tokens}, 48", "b, 6"))
    step = jax.jit(jaxops.clipped_grad(loss, BOUND))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(params, x, ids)
    assert not kernel_calls(exported.mlir_module())
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(params, X, IDS).grads, expected(loss, params), 5e-5)


@each_model
def test_a_tpu_gets_no_float64(name):
    loss, params = model(name)
    traced = jax.jit(jaxops.clipped_grad(loss, BOUND)).trace(params, X, IDS)
    assert "f64" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@each_model
def test_microbatches_under_vmap_and_scan(name):
    loss, params = model(name)
    batches = X.reshape(2, 2, 3, 48), IDS.reshape(2, 2, 6)

    def step(batch):
        return jaxops.clipped_grad(loss, BOUND)(params, *batch).grads

    for each in (jax.vmap(step)(batches), lax.map(step, batches)):
        assert_close(jax.tree.map(lambda x: x.sum(0), each), expected(loss, params), 5e-5)


@each_model
@pytest.mark.usefixtures("x64")
def test_derivatives_match_differences(name):
    loss, params = model(name)
    point = jax.tree.map(np.float64, (params, X, BOUND))
    direction, weights = random_like(point), random_like(params, seed=2)

    @jax.jit
    def outer(point):
        params, x, bound = point
        result = jaxops.clipped_grad(loss, bound)(params, x, IDS)
        return dot(result.grads, weights) + result.norms.sum()

    def dot(a, b):
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, a, b)))

    ahead, behind = (
        outer(jax.tree.map(lambda x, d, h=h: x + h * d, point, direction)) for h in (1e-6, -1e-6)
    )
    slope = (ahead - behind) / 2e-6
    assert_close(dot(jax.grad(outer)(point), direction), slope, 1e-5)
    assert_close(jax.jvp(outer, [point], [direction])[1], slope, 1e-5)
