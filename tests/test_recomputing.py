"""Operands that XLA would compute again in each pass, and round differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.helpers import FORMS_OF, assert_close, optimised, random_like

pytestmark = pytest.mark.skipif(bool(FORMS_OF), reason="it is about what XLA does for a CPU")
each_path = pytest.mark.parametrize("implementation", [None, "xla"])
A, B = random_like([np.zeros(200, "f"), np.zeros(300, "f")])
IDS = np.arange(200) % 8


def expanded(a, b):
    return a[:, None] + 0.99 * b[None]


def run(function, *arrays):
    return optimised(function, *arrays)(*arrays)


@each_path
@pytest.mark.parametrize("name", ["max", "logsumexp"])
def test_each_row_moves_with_its_own_term(name, implementation):
    """At 1e9, the rounding of an element would change its weight by far more than a factor of e."""
    op = getattr(jaxops, f"reduce_{name}")

    def derivatives(a, b):
        def peaks(a):
            return op(expanded(a, b), 1, implementation=implementation)

        def looped(a):
            return lax.map(peaks, jnp.stack([a, -a])).sum()

        ones = jnp.ones_like(a)
        bp = getattr(jaxops, f"reduce_{name}_bp")
        pulled = bp(expanded(a, b), ones, 1, implementation=implementation).sum(1)
        gradient = jax.vjp(peaks, a)[1](ones)[0]
        return gradient, jax.jvp(peaks, [a], [ones])[1], pulled, jax.grad(looped)(a) + 1

    program = optimised(derivatives, A, B)
    for scale in np.float32([1, 1e9]):
        assert_close(program(scale * A, scale * B), [np.ones(200)] * 4)


@each_path
def test_ties_of_an_expanded_operand_share_evenly(implementation):
    def total(b, a):
        return jaxops.reduce_max(expanded(a, b), 1, implementation=implementation).sum()

    b = np.tile(B[:100], 3)
    assert_close(run(jax.grad(total), b, A), (b == b.max()) * 0.99 * 200 / 3)


def test_the_value_of_a_portable_logsumexp():
    def soft(a, b):
        return jaxops.reduce_logsumexp(expanded(a, b), 1, implementation="xla")

    due = np.logaddexp.reduce(expanded(3 * np.float64(A), 3 * np.float64(B)), 1)
    assert_close(run(soft, 3 * A, 3 * B), due, 1e-6)


@pytest.mark.parametrize("scale", [3, pytest.param(1e9, marks=pytest.mark.medium)])
def test_portable_softmaxes_add_up_to_one(scale):
    def shares(a, b):
        arguments, options = (expanded(a, b), IDS, 8), {"implementation": "xla"}
        logs = jaxops.segment_log_softmax(*arguments, **options)
        return jnp.stack([jnp.exp(logs), jaxops.segment_softmax(*arguments, **options)])

    totals = run(shares, scale * A, scale * B).reshape(2, 25, 8, 300).sum(1)
    assert_close(totals, np.ones((2, 8, 300)))


def test_the_gradient_of_a_portable_running_logsumexp():
    def total(a, b):
        return jaxops.cumlogsumexp(expanded(a, b[:40]), 1, implementation="xla").sum()

    assert_close(run(jax.grad(total), 1e9 * A, 1e9 * B), np.full(200, 40))


@pytest.mark.medium
@pytest.mark.parametrize("op", [jaxops.reduce_prod, jaxops.cumprod])
def test_a_factor_that_is_zero_or_a_rounding_error(op):
    """Either is right, but not a product that leaves the factor out."""

    def products(a, b):
        return op(a[:, None] - 0.99 * b[None], 1, implementation="xla").reshape(len(a), -1)[:, -1]

    b = np.abs(B[:16]) / 4
    assert np.abs(run(products, np.float32(0.99) * b, b)).max() < 1e-6


@pytest.mark.medium
def test_a_portable_clip_of_rounding_errors_keeps_its_bound():
    def clipped(a, b):
        return jaxops.clip_by_norm(a - 0.99 * b[None], 1e-12, 1, implementation="xla")

    a = np.tile(np.float32(0.99) * B, (200, 1))
    assert np.linalg.norm(np.float64(run(clipped, a, B)), axis=1).max() <= 1e-12 * (1 + 1e-6)


@pytest.mark.parametrize(
    ("producer", "may_differ"),
    [
        (lambda a, b: a, False),
        (lambda a, b: jnp.abs(a - b).T, False),
        (lambda a, b: jnp.where(b > 0, (a + b) * a, 0), False),
        (lambda a, b: jax.nn.relu(a @ b + b)[np.array([1, 0])], False),
        (lambda a, b: jaxops.cumsum(a * b + b, 0), False),
        (lambda a, b: a * b + b, True),
        (lambda a, b: jax.jit(jnp.add)(a * b, b), True),
        (lambda a, b: a[:, :1] @ b[:1] + b, True),
        (lambda a, b: jnp.where(a * b + b > 0, a, b), True),
        (lambda a, b: jnp.tanh(a), True),
        (lambda a, b: (a.astype("bfloat16") + 1) * 3, True),
        (lambda a, b: lax.optimization_barrier(a * b + b), True),
    ],
)
def test_only_what_may_differ_is_held_and_only_for_a_derivative(producer, may_differ):
    def peak(a, b):
        return jaxops.reduce_max(producer(a, b))

    def barriers(function):
        text = jax.jit(function).lower(*[np.ones((4, 4), "f")] * 2).as_text()
        return text.count("optimization_barrier")

    assert barriers(peak) == barriers(producer)
    plain = barriers(jax.value_and_grad(lambda a, b: producer(a, b).max()))
    assert barriers(jax.value_and_grad(peak)) == plain + may_differ
