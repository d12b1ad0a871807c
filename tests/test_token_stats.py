"""The statistics of `linear_cross_entropy`, against a dense softmax in float64."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from tests.helpers import FORMS_OF, assert_close, optimised, random_like
from tests.per_example import assert_matches_vmap
from tests.test_cross_entropy import (
    OPTIONS,
    chunks_of_four_tokens,  # noqa: F401
    full,
    in_float64,
    layer,
    matmuls,
    medium,
    plain,
)

ours = functools.partial(jaxops.linear_cross_entropy, return_stats=True)


def dense(x, w, labels, b=0, **options):
    cap, z = options.get("soft_cap"), x @ w + b
    z = (z if cap is None else cap * jnp.tanh(z / cap)) / options.get("temperature", 1)
    logs = jax.nn.log_softmax(z)
    chosen = jnp.take_along_axis(logs, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    stats = chosen, -(jnp.exp(logs) * logs).sum(-1), jax.nn.logsumexp(z, -1)
    stats = [jnp.where(labels >= 0, each, 0) for each in stats]
    predictions = jnp.where(labels >= 0, z.argmax(-1), -1)
    return plain(x, w, labels, b, **options), jaxops.TokenStats(*stats, predictions)


def objective(function, used, floats, labels, **options):
    """A function of the outputs that `used` names, with every output beside it."""
    loss, stats = function(**floats, labels=labels, **options)
    outputs = {"loss": loss, **stats._asdict()}
    return sum(jnp.sin(outputs[name] + place).sum() for place, name in enumerate(used)), outputs


def step(function, used, floats, labels, **options):
    run = functools.partial(objective, function, used, **options)
    return jax.grad(run, has_aux=True)(floats, labels)


EVERY = "loss", "log_probs", "entropy", "logsumexp"


@pytest.mark.parametrize(
    ("used", "tokens", "options"),
    [
        (EVERY, (11,), OPTIONS),
        *(pytest.param([name], (2, 7), {"temperature": 2.0}, marks=medium) for name in EVERY),
        pytest.param(EVERY, (3,), {"reduction": "none"}, marks=medium),
        pytest.param(EVERY, (), {"reduction": "sum"}, marks=full),
    ],
)
def test_values_and_gradients(used, tokens, options):
    floats, labels = layer(*tokens)
    labels.flat[0] = 1
    run = functools.partial(step, ours, used, **options)
    result = optimised(run, floats, labels)(floats, labels)
    assert result[1]["predictions"].dtype == np.int32
    assert_close(
        result, in_float64(functools.partial(step, dense, used), floats, labels, **options), 3e-5
    )


@medium
def test_second_derivatives():
    floats, labels = layer(11)

    def derivatives(function, floats):
        def gradients(floats):
            return step(function, EVERY[1:], floats, labels, **OPTIONS)[0]

        def value(floats):
            return objective(function, EVERY, floats, labels, **OPTIONS)[0]

        direction = random_like(floats)
        forward = (jax.jvp(f, [floats], [direction])[1] for f in (value, gradients))
        return *forward, jax.vjp(gradients, floats)[1](direction)

    expected = in_float64(functools.partial(derivatives, dense), floats)
    assert_close(jax.jit(functools.partial(derivatives, ours))(floats), expected, 1e-4)


@medium
@pytest.mark.parametrize("how", ["vmap", "Auto", "Explicit", "export"])
def test_under_transforms(how):
    floats, labels = layer(4, 7)
    labels[:, 0] = 1

    def mapped(function):
        def each(x, w, labels, b, weights):
            return jax.vmap(lambda *xs: function(xs[0], w, xs[1], b=b, weights=xs[2]))(
                x, labels, weights
            )

        return each if how == "vmap" else function

    expected = in_float64(functools.partial(step, mapped(dense), EVERY), floats, labels)
    run = jax.jit(functools.partial(step, mapped(ours), EVERY))
    if how == "export":
        run = jax.export.deserialize(jax.export.export(run)(floats, labels).serialize()).call
    if how in ("vmap", "export"):
        return assert_close(run(floats, labels), expected, 3e-5)
    specs = {"x": P("a"), "w": P(None, "b"), "b": P("b"), "weights": P("a")}, P("a")
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType[how],) * 2)):
        assert_close(run(*jax.device_put((floats, labels), specs)), expected, 3e-5)


@medium
def test_an_entropy_bonus_under_clipped_grad():
    def loss(w, x, labels):
        value, stats = ours(x, w, labels)
        return value - stats.entropy.mean()

    floats, labels = layer(3, 2, features=40, classes=60)
    assert_matches_vmap(loss, floats["w"] / 6, floats["x"], labels, tolerance=1e-3)


def test_ties_ruled_out_classes_and_a_small_entropy():
    x, w = np.eye(3, dtype="f"), np.float32([[9, 1, 1, 0], [0, 0, 40, 0], [0, 0, 0, 0]])
    b = np.float32([-np.inf, 0, 0, -np.inf])
    stats = ours(x, w, [2, 1, -1], b=b)[1]
    assert stats.predictions.tolist() == [1, 2, -1]
    assert_close(stats.entropy, np.array([np.log(2), 41 * np.exp(-40), 0]), of_largest=0)
    assert_close(stats.log_probs, np.array([-np.log(2), -40, 0]), of_largest=0)
    slope = jax.grad(lambda w: ours(x, w, [0, 1, -1], b=b)[1].entropy.sum())(w)
    assert_close(slope, 40 * np.exp(-40) * np.array([[0] * 4, [0, 1, -1, 0], [0] * 4]))
    assert type(pickle.loads(pickle.dumps(stats))) is jaxops.TokenStats


@pytest.mark.parametrize("temperature", [1e-30, 1e30])
def test_an_extreme_temperature(temperature):
    x, w = np.float32([[1]]), np.float32([[1e10, 3e10]])
    loss, stats = ours(x, w, [1], temperature=temperature)
    due = np.log(2) * (temperature > 1)
    assert_close((loss, stats.entropy), (due, np.array([due])))


def test_a_prediction_among_many_classes():
    w = np.zeros((1, 10_000), "f")
    w[0, 8193] = 1
    assert ours(np.ones((1, 1), "f"), w, [0])[1].predictions.tolist() == [8193]


@medium
@pytest.mark.parametrize(("used", "count"), [(["loss"], 3), (["loss", "entropy"], 4)])
def test_only_statistics_that_train_cost_a_matmul(used, count):
    floats, labels = layer(12)
    assert matmuls(functools.partial(step, ours, used), floats, labels) == count


@medium
@pytest.mark.skipif(bool(FORMS_OF), reason="it is about a CPU's memory")
def test_an_entropy_bonus_holds_one_chunk_of_logits_and_their_gradient():
    floats, labels = layer(40, features=2, classes=20_000)
    run = functools.partial(step, ours, ["loss", "entropy"])
    held = optimised(run, floats, labels).memory_analysis().temp_size_in_bytes
    assert held < 3 * 4 * 20_000 * 4
