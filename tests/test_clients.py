"""Flax and Equinox models that use the ops train with Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxops
from tests.helpers import assert_close

pytestmark = pytest.mark.medium

# Sets of six points, each labelled with the largest first coordinate in it.
POINTS = np.random.default_rng(0).standard_normal((96, 3), "f")
IDS = np.arange(96) % 16
TARGETS = POINTS[:, 0].reshape(6, 16).max(axis=0)

OPTIMIZER = optax.chain(
    optax.stateless(lambda updates, _: jaxops.clip_by_global_norm(updates, 1.0)), optax.adam(0.03)
)


def initial_weights():
    rng = np.random.default_rng(1)
    return [jnp.asarray(rng.standard_normal(shape, "f") / 2) for shape in [(3, 8), 8, 8]]


def error(w, b, readout, pool):
    hidden = jaxops.clip_by_norm(jaxops.xw_plus_b(POINTS, w, b), 10.0, axis=1)
    gates = jaxops.cumprod(jax.nn.sigmoid(hidden + 4), axis=1, exclusive=True)
    predictions = jax.vmap(jaxops.reduce_dot, (0, None))(pool(hidden * gates, IDS, 16), readout)
    return jnp.mean((predictions - TARGETS) ** 2)


@pytest.fixture
def nnx():
    """NNX imports private names of JAX, so it may not load on a JAX newer than itself."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_flax_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            weights = self.param("weights", lambda _: initial_weights())
            return error(*weights, jaxops.unsorted_segment_max)

    @jax.jit
    def step(weights, state):
        loss, grads = jax.value_and_grad(Model().apply)(weights)
        updates, state = OPTIMIZER.update(grads, state)
        return optax.apply_updates(weights, updates), state, loss

    weights = Model().init(jax.random.key(0))
    state, losses = OPTIMIZER.init(weights), []
    for _ in range(150):
        weights, state, loss = step(weights, state)
        losses.append(loss)
    assert losses[-1] < 0.05 * TARGETS.var() < losses[0]


def test_flax_nnx(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.b, self.readout = map(nnx.Param, initial_weights())

        def __call__(self):
            return error(self.w[...], self.b[...], self.readout[...], jaxops.unsorted_segment_max)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(Model.__call__)(model)
        optimizer.update(model, grads)
        return loss

    model = Model()
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    losses = [step(model, optimizer) for _ in range(150)]
    assert losses[-1] < 0.05 * TARGETS.var() < losses[0]


def test_flax_parameters_are_array_like(nnx):
    assert jax.jit(lambda x: jaxops.reduce_sum(nnx.Param(x)))(jnp.ones(3)) == 3


def test_equinox():
    class Model(eqx.Module):
        weights: list
        pool: object  # an op as a leaf

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: error(*m.weights, m.pool))(model)
        updates, state = OPTIMIZER.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    model = Model(initial_weights(), jaxops.unsorted_segment_max)
    state, losses = OPTIMIZER.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(150):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert losses[-1] < 0.05 * TARGETS.var() < losses[0]


def test_per_example_clipping_matches_optax():
    grads = [jnp.asarray(POINTS[:16]), jnp.asarray(TARGETS)]
    clipped = jax.vmap(jaxops.clip_by_global_norm, (0, None))(grads, 1.5)
    expected, _ = optax.per_example_global_norm_clip(grads, 1.5)
    assert_close([leaf.sum(axis=0) for leaf in clipped], expected)
