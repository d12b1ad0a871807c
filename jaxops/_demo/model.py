"""A point-set classifier built on five ops, and its Adam step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.op import Implementation
from jaxops._demo.digits import Digits
from jaxops._ops.clip.api import clip_by_norm
from jaxops._ops.dot.api import reduce_dot, xw_plus_b
from jaxops._ops.scan.api import cumprod
from jaxops._ops.segment.api import unsorted_segment_max

Parameters = dict[str, Array]

_SIDE, _WIDTH, _CLASSES = 8, 64, 10
_FEATURES = 2 * _SIDE + 5  # a point's row and column, its ink, and how visible it is from each side
_LARGEST_NORM = 4.0
_LEARNING_RATE, _DECAYS = 0.01, (0.9, 0.99)


class State(NamedTuple):
    parameters: Parameters
    mean: Parameters
    mean_square: Parameters
    steps: Array


def initial_state(seed: int) -> State:
    rng = np.random.default_rng(seed)

    def normal(*shape: int, fan_in: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape) * np.sqrt(2 / fan_in), jnp.float32)

    parameters = {
        "opacity": jnp.full((), 2.0, jnp.float32),
        "w1": normal(_FEATURES, _WIDTH, fan_in=_FEATURES),
        "b1": jnp.zeros(_WIDTH, jnp.float32),
        "w2": normal(_WIDTH, _WIDTH, fan_in=_WIDTH),
        "b2": jnp.zeros(_WIDTH, jnp.float32),
        "classes": normal(_CLASSES, _WIDTH, fan_in=_WIDTH),
    }
    zeros = jax.tree.map(jnp.zeros_like, parameters)
    return State(parameters, zeros, zeros, jnp.zeros((), jnp.float32))


def logits(parameters: Parameters, digits: Digits, implementation: Implementation) -> Array:
    where = digits.image, digits.row, digits.column
    clear = 1 - jax.nn.sigmoid(parameters["opacity"]) * digits.ink
    visibilities = [
        cumprod(clear, axis, exclusive=True, reverse=reverse, implementation=implementation)[where]
        for axis in (1, 2)
        for reverse in (False, True)
    ]
    shades = jnp.stack([digits.ink[where], *visibilities], axis=1)
    places = [jax.nn.one_hot(index, _SIDE, dtype=shades.dtype) for index in where[1:]]
    points = jnp.concatenate([*places, 2 * shades - 1], axis=1)

    hidden = jax.nn.relu(xw_plus_b(points, parameters["w1"], parameters["b1"]))
    embedded = xw_plus_b(hidden, parameters["w2"], parameters["b2"])
    count = len(digits.labels)
    pooled = unsorted_segment_max(embedded, digits.image, count, implementation=implementation)
    centered = pooled - pooled.mean(axis=1, keepdims=True)
    clipped = clip_by_norm(centered, _LARGEST_NORM, axis=1, implementation=implementation)
    images, classes = jnp.broadcast_arrays(clipped[:, None], parameters["classes"][None])
    return reduce_dot(images, classes, axis=2)


def loss(parameters: Parameters, digits: Digits, implementation: Implementation) -> Array:
    log_odds = jax.nn.log_softmax(logits(parameters, digits, implementation))
    return -jnp.take_along_axis(log_odds, digits.labels[:, None], axis=1).mean()


@jax.jit
def accuracy(parameters: Parameters, digits: Digits) -> Array:
    return (logits(parameters, digits, None).argmax(axis=1) == digits.labels).mean()


@functools.partial(jax.jit, static_argnames="implementation")
def train_step(state: State, digits: Digits, implementation: Implementation) -> tuple[State, Array]:
    value, grads = jax.value_and_grad(loss)(state.parameters, digits, implementation)
    steps, (fast, slow) = state.steps + 1, _DECAYS
    mean = jax.tree.map(lambda m, g: fast * m + (1 - fast) * g, state.mean, grads)
    square = jax.tree.map(lambda v, g: slow * v + (1 - slow) * g * g, state.mean_square, grads)
    rate = _LEARNING_RATE * jnp.sqrt(1 - slow**steps) / (1 - fast**steps)
    parameters = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), state.parameters, mean, square
    )
    return State(parameters, mean, square, steps), value
