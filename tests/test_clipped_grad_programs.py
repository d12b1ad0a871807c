"""What the compiled program holds and multiplies. Each workaround for memory has a case here."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import jaxops
from jaxops._core.target import xla_may_be_before
from tests.helpers import FORMS_OF, optimised
from tests.per_example import bilinear

pytestmark = [
    pytest.mark.medium,
    pytest.mark.skipif(bool(FORMS_OF), reason="it is about each platform's own forms"),
]


def floats(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def held_bytes(loss, *types, **options):
    step = jaxops.clipped_grad(loss, 1.0, **options)
    return optimised(lambda *xs: step(*xs).grads, *types).memory_analysis().temp_size_in_bytes


def test_the_factors_of_nested_scans_are_not_copied_for_each_matmul():
    def loss(w, inputs):
        def step(state, x):
            return lax.scan(lambda state, w: (jnp.tanh(state @ w + x), None), state, w)

        return lax.scan(step, inputs[0], inputs)[0].sum()

    factor = 3 * 64 * 16 * 256 * 4
    assert held_bytes(loss, floats(3, 256, 256), floats(64, 16, 256)) < 7 * factor


def test_what_must_be_formed_is_held_once():
    types = floats(256, 256), floats(16, 600, 256), floats(16, 600, 256)
    step = jaxops.clipped_grad(bilinear, 1.0)
    assert "formed" in step.explain(*types).splitlines()[0]
    each = optimised(jax.vmap(jax.grad(bilinear), (None, 0, 0)), *types).memory_analysis()
    assert held_bytes(bilinear, *types) < each.temp_size_in_bytes + 1.3 * each.output_size_in_bytes


@pytest.mark.skipif(xla_may_be_before(0, 11), reason="it puts off each sum until all are formed")
def test_an_example_in_doubt_is_formed_a_few_parameters_at_a_time():
    def loss(ws, x):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x.sum()

    assert held_bytes(loss, [floats(512, 512)] * 8, floats(2, 2, 512)) < 4 * 512 * 512 * 4


def _smoothed(u):
    return 0.25 * u[:-2] + 0.5 * u[1:-1] + 0.25 * u[2:]


def _shuffled(u):
    return jnp.concatenate([u[::2] + u[1::2], u[::2] - u[1::2]])


@pytest.mark.parametrize("mix", [_smoothed, _shuffled, lambda u: u + u / 3, lambda u: u + u])
@pytest.mark.parametrize("of_weights", [False, True])
def test_the_trace_grows_as_the_program_does(mix, of_weights):
    def count(jaxpr):
        return sum(1 + sum(map(count, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)

    def equations(steps):
        def mixed(u):
            return functools.reduce(lambda u, _: mix(u), range(steps), u)

        def loss(w, x):
            return jnp.square(mixed(w) @ x.T if of_weights else mixed(jnp.tanh(x @ w))).sum()

        types = floats(512, 512), floats(4, 2 if of_weights else 64, 512)
        ordinary, ours = jax.vmap(jax.grad(loss), (None, 0)), jaxops.clipped_grad(loss, 1.0)
        return [count(jax.make_jaxpr(function)(*types).jaxpr) for function in (ordinary, ours)]

    (_, few), (ordinary, many) = equations(1), equations(7)
    assert many < few + 12 * ordinary


def test_a_weight_that_many_unrolled_steps_share_stays_in_factors():
    def loss(w, inputs):
        state, gates = inputs[0], jnp.concatenate([w[0].T / 2, w[1].T], 1).astype("bfloat16")
        for x in inputs:
            state = jnp.tanh(((state + x) @ gates).reshape(2, -1).prod(0))
        return state.sum()

    assert "factored" in jaxops.clipped_grad(loss, 1.0).explain(
        floats(2, 512, 512), floats(4, 60, 512)
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_accelerator_measures_and_adds_in_bfloat16_matmuls(dtype, platform):
    types = (floats(*shape, dtype=dtype) for shape in [(200, 300), (4, 16, 200), (4, 16, 300)])
    step = jax.jit(lambda *xs: jaxops.clipped_grad(bilinear, 1.0)(*xs).grads)
    text = step.trace(*types).lower(lowering_platforms=(platform,)).as_text()
    matmuls = re.findall(r"dot_general.*\(tensor<(\w+)x(\w+)>, .*-> tensor<(\w+)xf32>", text)
    grams = {dtype for _, dtype, result in matmuls if result.endswith("16x16")}
    # The matmul over one example's 16 tokens is for examples in doubt.
    sums = {t for x, t, result in matmuls if result == "1x200x300" and x != "1x16x200"}
    assert grams == sums == {"bf16"}
