"""`clipped_grad` under sharding, export, `vmap` and derivatives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxops
from tests.helpers import assert_close, kernel_calls, random_like
from tests.per_example import bilinear, cancelling, clipped_sum, gradients_and_losses, normal
from tests.test_clipped_grad import IDS, X, layers, model

pytestmark = pytest.mark.medium
full = pytest.mark.full
each_model = pytest.mark.parametrize(
    "name", ["tied", *(pytest.param(x, marks=full) for x in ("one token", "lookup", "stacked"))]
)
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
@pytest.mark.parametrize(("examples", "size"), [(20, 8), pytest.param(8, 1, marks=full)])
def test_microbatches_do_not_gather_a_sharded_batch(kind, examples, size):
    loss, params = model("one token")
    x, ids, where = normal(examples, 1, 48), np.resize(IDS, (examples, 6)), np.arange(examples) != 5
    grads, losses = gradients_and_losses(loss, params, x, ids)
    with jax.set_mesh(mesh_of(kind, batch=4)):
        x, ids, where = jax.device_put((x, ids, where), P("batch"))
        step = jax.jit(jaxops.clipped_grad(loss, BOUND, microbatch_size=size))
        compiled = step.lower(params, x, ids, where=where).compile()
        result = compiled(params, x, ids, where=where)
    assert_close(result.grads, clipped_sum(grads[:5] + grads[6:], BOUND), 5e-5)
    assert_close(result.losses, losses)
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_layers_that_are_split_over_devices(kind):
    """The first weight is split by its columns and the second by its rows, as Megatron does."""

    def loss(params, x):
        def layer(x, w):
            whole = jax.P() if jax.sharding.get_abstract_mesh().explicit_axes else None
            return x + jnp.dot(jnp.tanh(x @ (w[0] / 2)), w[1], out_sharding=whole), None

        return jnp.square(lax.scan(jax.checkpoint(layer), x, params)[0]).sum()

    params = normal(2, 48, 64) / 7, normal(2, 64, 48) / 7
    wanted = clipped_sum(gradients_and_losses(loss, params, X)[0], BOUND)
    with jax.set_mesh(mesh_of(kind, batch=2, model=2)):
        params = jax.device_put(params, (P(None, None, "model"), P(None, "model")))
        grads = jaxops.clipped_grad(loss, BOUND)(params, jax.device_put(X, P("batch"))).grads
    assert_close(grads, wanted, 5e-5)
    assert list(map(jax.typeof, grads)) == list(map(jax.typeof, params))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    "name",
    [
        "split",
        *(pytest.param(x, marks=full) for x in ("matmul", "a low-rank update", "concatenated")),
    ],
)
def test_sharded_parameters(kind, name):
    loss, params = model(name)
    wanted = expected(loss, params)

    def whole_hidden(params, *example):
        return loss(jax.reshard(params, P()) if kind == "Explicit" else params, *example)

    with jax.set_mesh(mesh_of(kind, batch=2, model=2)):
        params = jax.tree.map(
            lambda x: jax.device_put(x, P(None if len(x) % 2 else "model")), params
        )
        step = jaxops.clipped_grad(whole_hidden, BOUND)
        grads = step(params, *jax.device_put((X, IDS), P("batch"))).grads
    assert_close(grads, wanted, 5e-5)
    assert jax.typeof(grads["w"]) == jax.typeof(params["w"])


@pytest.mark.parametrize(("name", "size"), [("stacked", 1), pytest.param("tied", None, marks=full)])
def test_under_shard_map_each_device_sums_its_own_examples(name, size):
    loss, params = model(name)

    def step(*arrays):
        clipped = jaxops.clipped_grad(loss, BOUND, microbatch_size=size)
        return lax.psum(clipped(*arrays).grads, "batch")

    specs = P(), P("batch"), P("batch")
    each = jax.shard_map(step, mesh=mesh_of("Auto", batch=2), in_specs=specs, out_specs=P())
    assert_close(jax.jit(each)(params, X, IDS), expected(loss, params), 5e-5)


@each_model
@pytest.mark.parametrize("tokens", ["3", pytest.param("tokens", marks=full)])
def test_export_with_any_number_of_examples(name, tokens):
    loss, params = model(name)
    if name == "stacked":  # its own loss has a weight for each token
        loss, params = lambda w, x, _: jnp.sin(layers(w, x)).sum(), params["w"]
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


@pytest.mark.parametrize(
    "name", ["one token", *(pytest.param(x, marks=full) for x in ("tied", "lookup", "stacked"))]
)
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


def _with_a_summed_gradient(w):
    same = jax.custom_vjp(lambda w: w)
    same.defvjp(lambda w: (w, None), lambda _, g: (0 * g + lax.psum(g, "d"),))
    return same(w)


def _in_a_solver(x):
    def solve(_, guess):
        return 0 * guess + lax.pmean(guess, "d")

    return lax.custom_root(lambda y: y - x, x, solve, lambda _, y: y)


def _in_a_linear_solver(x):
    return lax.custom_linear_solve(lambda y: y, x, lambda _, y: 0 * y + lax.pmean(y, "d"))


def _mixed(x):
    return 0 * x + lax.pmean(x, "d")


def _in_a_custom_vjp(x):
    mixed = jax.custom_vjp(_mixed)
    mixed.defvjp(lambda x: (_mixed(x), None), lambda _, g: (g,))
    return mixed(x)


def _in_a_custom_jvp(x):
    mixed = jax.custom_jvp(_mixed)
    mixed.defjvps(lambda t, *_: t)
    return mixed(x)


# These are not differentiated, so they are still whole in the traced gradient.
_HIDDEN = {
    "custom_root": _in_a_solver,
    "custom_linear_solve": _in_a_linear_solver,
    "checkpoint": lambda x: jax.checkpoint(_mixed)(x),
    "custom_vjp": _in_a_custom_vjp,
    "custom_jvp": _in_a_custom_jvp,
    "scan": lambda x: lax.map(_mixed, x),
    "cond": lambda x: lax.cond(x[0] > 0, _mixed, jnp.sin, x),
}
_COLLECTIVES = {
    **{name: lambda w, x, mix=mix: (mix(x) @ w).sum() for name, mix in _HIDDEN.items()},
    "psum": lambda w, x: lax.psum((x @ w).sum(), "d"),
    "all_gather": lambda w, x: (x @ lax.all_gather(w, "d", axis=1, tiled=True)).sum(),
    "ppermute": lambda w, x: (lax.ppermute(x, "d", [(0, 1), (1, 0)]) @ w).sum(),
    "backward": lambda w, x: (x @ _with_a_summed_gradient(w)).sum(),
    "nested": lambda w, x: lax.map(
        jax.checkpoint(lambda x: lax.pmean(jnp.sin(x @ w), "d")), x[None]
    ).sum(),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", _COLLECTIVES)
def test_a_collective_in_the_loss_is_refused(name, check_vma):
    step, mesh = jaxops.clipped_grad(_COLLECTIVES[name], 1.0), mesh_of("Auto", d=2)
    specs = {"in_specs": (P(None, "d"), P("d")), "out_specs": P(None, "d"), "check_vma": check_vma}
    with pytest.raises(ValueError, match=r"^clipped_grad: .* axis 'd'.*Shard under jax.jit"):
        jax.shard_map(lambda *xs: step(*xs).grads, mesh=mesh, **specs)(normal(8, 8), normal(4, 8))


def test_derivatives_beside_an_example_of_zeros():
    step = jaxops.clipped_grad(lambda p, x: jnp.sin(x @ p[0] * p[1]).sum(), 1.0)
    params, x = (normal(48, 56), np.float32(0.5)), normal(3, 4, 48)
    x[1] = 0
    derivative = jax.grad(lambda p, x: step(p, x).grads[0].sum())
    assert_close(derivative(params, x), derivative(params, x[::2]), 5e-5)


def test_vmap_with_a_weight_that_is_sliced():
    def loss(w, x):
        return jnp.sin(x @ w[0]).sum() + jnp.cos(x @ w[2]).sum()

    w, x = normal(3, 48, 56) / 7, normal(2, 3, 2, 48)
    grads = jax.vmap(jaxops.clipped_grad(loss, BOUND), (None, 0))(w, x).grads
    due = [clipped_sum(gradients_and_losses(loss, w, batch)[0], BOUND) for batch in x]
    assert_close(list(grads), due, 5e-5)


def test_a_collective_over_an_outer_vmap_is_refused():
    step = jax.vmap(jaxops.clipped_grad(_COLLECTIVES["psum"], 1.0), (None, 0), axis_name="d")
    with pytest.raises(ValueError, match=r"^clipped_grad: .* axis 'd'"):
        step(normal(8, 8), normal(2, 4, 8))


def test_named_axes_that_mix_no_examples_are_taken():
    mesh, (w, x) = mesh_of("Auto", d=2), (normal(8, 8), normal(4, 8))
    expected = clipped_sum([np.outer(row, np.ones(8)) for row in x], 1.0)

    def by_place(w, x):
        return jax.checkpoint(lambda w: (x @ w).sum() + lax.axis_index("d"))(w)

    def on_each(*arrays):
        return lax.psum(jaxops.clipped_grad(by_place, 1.0)(*arrays).grads, "d")

    outside = jax.shard_map(on_each, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    assert_close(jax.jit(outside)(w, x), expected)
    specs = {"in_specs": (P(None, "d"), P()), "out_specs": P()}
    inside = jax.shard_map(_COLLECTIVES["psum"], mesh=mesh, **specs)
    assert_close(jaxops.clipped_grad(inside, 1.0)(w, x).grads, expected)


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map", "vmap", "export", "jvp"])
def test_examples_in_doubt(how):
    """Their gradients are formed in a loop, which must not gather them."""
    left, right = cancelling(4, 48, 60, [0.1, 2e-4, 1e-2, 0.1, 3e-4, 2e-4, 0.1, 0.1])
    arrays, step = (np.zeros((48, 60), "f"), left, right), jaxops.clipped_grad(bilinear, 0.01)
    wanted, specs = clipped_sum(list(left.mT.astype(float) @ right), 0.01), (P(), P("d"), P("d"))
    if how == "shard_map":
        mapped = {"mesh": mesh_of("Auto", d=4), "in_specs": specs, "out_specs": P()}
        grads = jax.jit(jax.shard_map(lambda *xs: lax.psum(step(*xs).grads, "d"), **mapped))(
            *arrays
        )
    elif how == "vmap":
        halves = (x.reshape(2, 4, 4, -1) for x in (left, right))
        grads = jax.vmap(step, (None, 0, 0))(arrays[0], *halves).grads.sum(0)
    elif how == "export":
        types = jax.export.symbolic_args_specs(arrays, (None, "b, ...", "b, ..."))
        grads = jax.export.export(jax.jit(step))(*types).call(*arrays).grads
    elif how == "jvp":  # every example is clipped, so the sum is in proportion to the bound
        grads = jax.jvp(lambda c: jaxops.clipped_grad(bilinear, c)(*arrays).grads, [0.01], [0.01])[
            1
        ]
    else:
        with jax.set_mesh(mesh_of(how, d=4)):
            compiled = jax.jit(step).lower(*jax.device_put(arrays, specs)).compile()
            grads = compiled(*jax.device_put(arrays, specs)).grads
        assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert_close(grads, wanted, 2e-3)
