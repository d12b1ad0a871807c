"""What `linear_cross_entropy` skips, saves and copies, on both sides of each choice."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from jaxops._ops.cross_entropy import sweep
from tests.helpers import FORMS_OF, assert_close, optimised
from tests.test_cross_entropy import (
    chunks_of_four_tokens,  # noqa: F401
    in_float64,
    layer,
    medium,
    ours,
    plain,
)

on_a_cpu = pytest.mark.skipif(bool(FORMS_OF), reason="it is about a CPU's memory")


def temporary_bytes(function, *arrays):
    return optimised(function, *arrays).memory_analysis().temp_size_in_bytes


@pytest.fixture
def rows_multiplied(monkeypatch):
    """How many tokens each matmul for logits has taken."""
    rows, logits = [], sweep._Layer.logits

    def counted(layer, x):
        jax.debug.callback(functools.partial(rows.append, x[..., 0].size))
        return logits(layer, x)

    monkeypatch.setattr(sweep._Layer, "logits", counted)
    jax.clear_caches()
    yield rows
    jax.clear_caches()


def test_any_number_of_real_tokens_in_whole_chunks_and_thirds(monkeypatch):
    monkeypatch.setattr("jaxops._ops.cross_entropy.sweep.most_tokens", lambda classes: 9)
    floats, labels = layer(3, 9)

    def step(function, floats, labels):
        def loss(xs):
            return function(jnp.tanh(xs["x"]), xs["w"], labels, b=xs["b"], reduction="sum")

        return jax.value_and_grad(loss)(floats)

    labels, order = np.abs(labels), np.random.default_rng(0).permutation(27).reshape(3, 9)
    every = np.stack([np.where(order < count, labels, -100) for count in range(28)])
    expected = in_float64(jax.vmap(functools.partial(step, plain), (None, 0)), floats, every)
    run = optimised(functools.partial(step, ours), floats, labels)
    for count, own in enumerate(every):
        assert_close(run(floats, own), jax.tree.map(lambda x, at=count: x[at], expected), 2e-5)


@medium
@pytest.mark.parametrize("how", ["whole", "vmap", "two vmaps"])
def test_padding_takes_no_matmul(how, rows_multiplied):
    floats, labels = layer(2, 3, 8)
    labels[:] = -1
    labels[0, 1] = 1  # one example has all the real tokens
    loss = functools.partial(ours, reduction="none")
    for _ in range(["whole", "vmap", "two vmaps"].index(how)):
        loss = jax.vmap(loss, (0, None, 0))
    value = jax.jit(lambda *xs: loss(*xs).sum())(floats["x"], floats["w"], labels)
    assert_close(value, plain(floats["x"], floats["w"], labels, reduction="sum"))
    jax.effects_barrier()
    assert rows_multiplied == [4, 4]


@medium
@pytest.mark.parametrize("tokens", [3, 7, 8, 9])
@pytest.mark.parametrize("how", ["jit", "inner jit", "loop", "eager", "jacrev"])
def test_a_tied_table_with_fewer_or_more_tokens_than_features(how, tokens):
    floats, labels = layer(2, tokens, features=8)
    labels[:, 0] = 1

    def gradients(function, floats, labels):
        def loss(table, x, labels):
            return jnp.sin(function(1.5 * x + 1, table.T, labels, b=floats["b"]))

        table, x = floats["w"].T * 0.5, floats["x"]
        if how == "loop":
            return jax.grad(lambda t: lax.map(lambda xs: loss(t, *xs), (x, labels)).sum())(table)
        if how == "jacrev":
            return jax.jacrev(lambda t: loss(t, x[0], labels[0]) * jnp.arange(3.0))(table)
        return jax.grad(jax.jit(loss) if how == "inner jit" else loss, (0, 1))(
            table, x[0], labels[0]
        )

    run = functools.partial(gradients, ours)
    result = (run if how == "eager" else optimised(run, floats, labels))(floats, labels)
    assert_close(result, in_float64(functools.partial(gradients, plain), floats, labels), 2e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=medium)])
def test_a_saved_gradient_of_half_logits_keeps_a_small_gradient(dtype):
    x, w = jnp.ones((9, 16), dtype) / 16, jnp.asarray([[100, 116, 100]] * 16, dtype)
    dw = jax.vjp(lambda w: ours(x, w, np.ones(9, int)), w)[1](jnp.float32(2**14))[0]
    assert_close(dw, 2.0**10 * np.exp(-16.0) * np.array([[1, -2, 1]] * 16), of_largest=0)


@medium
@on_a_cpu
def test_the_gradient_of_the_logits_is_saved_only_where_it_travels():
    x, table, labels = np.zeros((64, 256), "f"), np.zeros((2000, 256), "f"), np.zeros(64, np.int32)
    logits = 64 * 2000 * 4

    def loss(table, x, labels):
        return jnp.sin(ours(x, table.T, labels))

    def looped(table, *batch):
        return lax.map(lambda xs: ours(xs[0], table, xs[1]), batch).sum()

    assert temporary_bytes(jax.grad(loss), table, x, labels) < logits / 2
    assert temporary_bytes(jax.grad(jax.jit(loss)), table, x, labels) < 1.5 * logits
    batch = np.stack([x] * 16), np.stack([labels] * 16)
    assert temporary_bytes(jax.grad(looped), table.T, *batch) < 20 * logits + table.nbytes


@medium
@on_a_cpu
def test_a_vmap_of_single_tokens_holds_a_chunk_of_logits():
    def loss(w, b, x, labels):
        return jax.vmap(lambda x, label: ours(x, w, label, b=b))(x, labels).sum()

    floats, labels = layer(400, classes=3000)
    arrays = floats["w"], floats["b"], floats["x"], labels
    assert temporary_bytes(jax.grad(loss, (0, 1)), *arrays) < 400 * 3000 * 4 / 20


@medium
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_table_on_two_mesh_axes_is_gathered_once(kind, is_tied):
    floats, labels = layer(4, 20, features=32, classes=50)
    arrays = floats["x"], floats["w"].T if is_tied else floats["w"]

    def step(function, arrays, labels):
        return jax.grad(lambda xs: function(xs[0], xs[1].T if is_tied else xs[1], labels))(arrays)

    expected = in_float64(functools.partial(step, plain), arrays, labels)
    specs = (P("d"), P("m", "d") if is_tied else P("d", "m")), P("d")
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType[kind],) * 2)):
        placed = jax.device_put((arrays, labels), specs)
        program = optimised(functools.partial(step, ours), *placed)
        assert_close(program(*placed), expected, 2e-5)
    assert not re.findall(r"\S+ all-gather\(", program.as_text().partition("\nENTRY ")[0])
