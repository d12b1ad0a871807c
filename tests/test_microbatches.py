"""How `clipped_grad` divides a batch when it is given no size, and what it keeps in factors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxops
from jaxops._ops.per_example import microbatches
from tests.helpers import FORMS_OF, assert_close, optimised
from tests.per_example import assert_matches_vmap, factored_names, normal

medium = pytest.mark.medium
on_a_cpu = pytest.mark.skipif(bool(FORMS_OF), reason="it is about a CPU's compiler")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def deep(layers, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, layers)[0].sum()


def chosen_size(loss, *arrays, **options):
    table = jaxops.clipped_grad(loss, 1.0, **options).explain(*arrays)
    return int(table.rpartition("microbatch_size=")[2])


@pytest.fixture
def small_microbatches(monkeypatch):
    """Four examples of one token on a CPU, and eight on other devices."""
    for name, value in {"_USES_ON_CPU": 24, "_USES_ON_ACCELERATOR": 48}.items():
        monkeypatch.setattr(microbatches, name, value)
        monkeypatch.setattr(microbatches, name.replace("USES", "LEAST"), 0)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the sizes are a CPU's")
@pytest.mark.parametrize(("tokens", "size"), [(16, 64), (128, 8), (512, 2), (2048, 1)])
def test_a_microbatch_has_about_as_many_tokens_whatever_the_batch(tokens, size):
    for examples in (128, 1280):
        assert chosen_size(deep, floats(12, 1024, 1024), floats(examples, tokens, 1024)) == size


def test_a_small_model_stays_whole_and_frozen_weights_count():
    assert chosen_size(deep, floats(2, 32, 32), floats(4096, 4, 32)) == 4096

    def adapted(scale, layers, x):
        return deep(layers, x * scale)

    arrays = floats(12, 1024, 1024), floats(1000, 128, 1024)
    assert chosen_size(adapted, floats(), *arrays, in_axes=(None, 0)) == chosen_size(deep, *arrays)


@pytest.mark.parametrize("examples", [11, *(pytest.param(x, marks=medium) for x in (4, 5))])
def test_the_chosen_size_gives_the_same_result(examples, small_microbatches):
    arrays = normal(2, 24, 24) / 5, normal(examples, 1, 24)
    assert chosen_size(deep, *arrays) <= 8
    assert_matches_vmap(deep, *arrays)


def test_each_platform_gets_its_own_size(small_microbatches):
    traced = jax.jit(jaxops.clipped_grad(deep, 1.0)).trace(floats(2, 24, 24), floats(64, 1, 24))
    for platform, size in {"cpu": 4, "cuda": 8}.items():
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert set(re.findall(r"tensor<([48])x1x24xf32>", text)) == {str(size)}


@medium
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_takes_the_chosen_size(kind, small_microbatches):
    layers, x = normal(2, 24, 24) / 5, normal(40, 1, 24)
    expected = jaxops.clipped_grad(deep, 1.0, microbatch_size=40)(layers, x)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType[kind],))):
        arrays = jax.device_put((layers, x), (P(), P("a")))
        program = jax.jit(jaxops.clipped_grad(deep, 1.0)).lower(*arrays).compile()
        assert_close(program(*arrays), expected, 5e-5)
    assert not re.findall("all-gather|all-to-all", program.as_text())


@medium
@on_a_cpu
def test_the_batch_is_not_copied():
    def held(examples):
        step = jaxops.clipped_grad(deep, 1.0, microbatch_size=3)
        program = optimised(step, floats(2, 64, 64), floats(examples, 16, 64))
        return program.memory_analysis().temp_size_in_bytes

    assert held(1000) < 1.2 * held(100)


def test_one_example_at_a_time_needs_no_vmap():
    def loss(w, x):
        return lax.ragged_dot(x, w, jnp.array([1, 3])).sum()

    step, w, x = (
        jaxops.clipped_grad(loss, np.inf, microbatch_size=1),
        normal(2, 3, 5),
        normal(2, 4, 3),
    )
    due = np.stack([x[:, :1].sum((0, 1)), x[:, 1:].sum((0, 1))])[..., None] * np.ones(5)
    assert_close(step(w, x).grads, due)
    assert "`ragged_dot_general`, whose factors" in step.explain(w, x)


def convolved(window, image):
    return jnp.sin(
        jax.jit(lax.conv, static_argnums=(2, 3))(image[None], window, (1, 1), "SAME")
    ).sum()


@on_a_cpu
def test_convolutions_in_the_loop_have_their_channels_last():
    arrays = normal(3, 2, 3, 3), normal(4, 2, 8, 8)
    step = jax.jit(jaxops.clipped_grad(convolved, 1.0, microbatch_size=2))
    orders = re.findall(
        r"convolution\(.*dim_numbers = (\S.*?->\[.*?\])", step.lower(*arrays).as_text()
    )
    assert set(orders) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
    assert_matches_vmap(convolved, *arrays, microbatch_size=2)


@medium
@pytest.mark.parametrize("size", [8, 9], ids=["by patches", "by a convolution"])
def test_a_formed_filter_on_both_sides_of_the_size_of_its_patches(size):
    assert_matches_vmap(convolved, normal(4, 2, 3, 3), normal(3, 2, size, 8))


@medium
def test_a_transposed_convolution_stays_in_factors():
    def loss(params, x):
        return jnp.sin(
            lax.conv_transpose(x[None], params["w"], (2,), "SAME", transpose_kernel=True)
        ).sum()

    params, x = {"w": normal(3, 40, 40) / 6}, normal(4, 2, 40)
    assert factored_names(loss, params, x) == {"w"}
    assert_matches_vmap(loss, params, x)


@pytest.mark.parametrize("custom", [jax.custom_jvp, jax.custom_vjp])
def test_a_matmul_under_a_custom_call_in_a_custom_gradient(custom):
    inner = custom(jnp.matmul)
    if custom is jax.custom_jvp:
        inner.defjvps(lambda t, _, x, y: t @ y, lambda t, _, x, y: x @ t)
    else:
        inner.defvjp(lambda x, y: (x @ y, (x, y)), lambda xs, g: (g @ xs[1].T, xs[0].T @ g))
    layer = jax.custom_vjp(lambda x, w: x @ w)
    layer.defvjp(lambda x, w: (x @ w, x), lambda x, g: (None, inner(x.T, g)))

    def loss(params, x):
        return jnp.sin(layer(x, params["w"])).sum()

    assert factored_names(loss, {"w": normal(40, 40)}, normal(3, 2, 40)) == {"w"}


@medium
@on_a_cpu
def test_a_frozen_output_layer_keeps_to_its_chunks():
    def loss(scale, table, x, labels):
        return jaxops.linear_cross_entropy(x * scale, table.T, labels)

    step = jaxops.clipped_grad(loss, 1.0, in_axes=(None, 0, 0), microbatch_size=16)
    arrays = floats(8), floats(8000, 8), floats(16, 256, 8), np.zeros((16, 256), np.int32)
    assert optimised(step, *arrays).memory_analysis().temp_size_in_bytes < 16 * 256 * 8000 * 4 / 4


@medium
@pytest.mark.parametrize("tokens", [2, 30])
@pytest.mark.parametrize("size", [1, 3])
def test_an_output_layer_on_both_sides_of_being_formed(tokens, size):
    def loss(params, x, labels):
        return jaxops.linear_cross_entropy(x, params["table"].T, labels, b=params["b"])

    params = {"table": normal(50, 20) / 4, "b": normal(50)}
    batch = normal(5, tokens, 20), np.random.default_rng(0).integers(0, 50, (5, tokens))
    assert factored_names(loss, params, *batch) == ({"table"} if tokens == 2 else set())
    assert_matches_vmap(loss, params, *batch, microbatch_size=size, tolerance=1e-3)


@medium
def test_bounds_for_many_leaves_take_memory_in_proportion():
    def held(leaves):
        step = jaxops.clipped_grad(lambda ws, x: sum(jnp.sin(w @ x) for w in ws), [1.0] * leaves)
        program = optimised(step, [floats(3)] * leaves, floats(256, 3))
        return program.memory_analysis().temp_size_in_bytes

    assert held(32) < 5 * held(8)


def test_sensitivity():
    assert jaxops.clipped_grad(jnp.dot, 2).sensitivity == 2.0
    assert jaxops.clipped_grad(jnp.dot, {"a": 3.0, "b": [4.0, 0]}).sensitivity == 5.0
    assert jaxops.clipped_grad(jnp.dot, [1.0, np.inf]).sensitivity == np.inf
    traced = jax.jit(lambda bound: jaxops.clipped_grad(jnp.dot, [bound, 4e30]).sensitivity)
    assert_close(traced(3e30), 5e30)
