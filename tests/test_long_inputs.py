"""Long inputs that rise, fall or stay constant: rounding errors of one sign must not compound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import plain_ops
from tests.helpers import assert_close, paths, random_like, split, value_and_vjp
from tests.records import BY_COLUMN, HAS_FLOAT64, IS_GPU, each
from tests.samples import Sample, state_space

LENGTH = 300_000
ULP = 2.0**-23
MEDIUM = ("cumsum", "reduce_prod", "segment_mean", "segment_softmax")

pytestmark = pytest.mark.skipif(not HAS_FLOAT64, reason="a TPU adds in float32")


def trends(record, width):
    """Products need factors near 1 to stay in range, and exponentials a small spread."""
    rise = np.linspace(0, 1, LENGTH)[:, None] + np.zeros(width)
    if record.multiplies:
        start, span, level = 1 - 2e-5, 3e-5, 1 - 1e-5
    elif record.exponentiates:
        start, span, level = 0, 0.01, 0.1
    else:
        start, span, level = 100, 1, 100.1
    yield start + span * rise
    yield start + span * (1 - rise)
    constant = np.full_like(rise, level)
    constant[0] = start  # or every element ties for the peak, and has no deviation
    yield constant


def two_levels(tree):
    """A direction whose errors add up too. A constant one would change no softmax or variance."""

    def like(x):
        rows = lax.broadcasted_iota(int, x.shape, 0)
        return jnp.where(rows < len(x) // 2, np.float32(0.1), np.float32(0.7)).astype(x.dtype)

    return jax.tree.map(like, tree)


@pytest.mark.parametrize("width", [1, pytest.param(9, marks=pytest.mark.full)])
@each([r for r in BY_COLUMN if r.plain], quick=("segment_logsumexp",), medium=MEDIUM)
def test_value_gradient_and_tangent_to_a_few_units_in_the_last_place(record, width, x64):
    if IS_GPU and record.multiplies:
        pytest.skip("a GPU multiplies in float32")
    samples = [record.down_columns(x.astype("f")) for x in trends(record, width)]
    options = samples[0].options

    def derivatives(function, **more):
        def run(floats, others):
            def apply(floats):
                return function(**floats, **others, **options, **more)

            output, pull = jax.vjp(apply, floats)
            gradients = pull(two_levels(output))
            return output, gradients, jax.jvp(apply, [floats], [two_levels(floats)])[1]

        return jax.jit(run)

    plain = derivatives(record.plain)
    expected = [plain(*split(sample.astype(np.float64))) for sample in samples]
    for implementation in record.implementations:
        run = derivatives(record.op, implementation=implementation)
        for sample, want in zip(samples, expected, strict=True):
            got = run(*split(sample))
            # Deviations from the mean pass through zero, so they are held to the largest.
            assert_close(got, want, 12 * ULP, of_largest=record.deviates or record.clips)


def _geometric(rate, counts):
    """The sum of `exp(rate * k)` for k below each count."""
    return np.where(rate == 0, counts, np.expm1(rate * counts) / np.expm1(rate + (rate == 0)))


@pytest.mark.skipif(IS_GPU, reason="a GPU keeps a float32 state")
@pytest.mark.parametrize("length", [2048, 2049, 8192, pytest.param(10**6, marks=pytest.mark.slow)])
def test_a_selective_scan_does_not_drift(length):
    """From a state that grows, by one that stays, to those that decay too soon to drift."""
    rates = np.float32([8 / length, 0, *-np.geomspace(1e-7, 1e-2, 9)])
    x, ones = np.full((length, len(rates)), 0.1, "f"), np.ones((length, 1), "f")
    counts = np.arange(1, length + 1)[:, None]
    states = x * _geometric(np.float64(rates), counts)
    later = _geometric(np.float64(rates), counts[::-1]) * x  # the gradient of each state
    da = (later[1:] * states[:-1]).sum(0) * np.exp(np.float64(rates))

    def run(x, a, implementation):
        def scan(x, a):
            return jaxops.selective_scan(x, 1 + 0 * x, a, ones, ones, implementation=implementation)

        y, pull = jax.vjp(scan, x, a)
        return y, pull(x)

    for implementation in paths():
        result = jax.jit(run, static_argnums=2)(x, rates[:, None], implementation)
        assert_close(result, (states, (later, da[:, None])), 2e-4, of_largest=0)


@pytest.mark.skipif("native" not in paths() or IS_GPU, reason="it is about a CPU's kernel")
def test_a_long_selective_scan_with_restarts_and_padding(x64):
    rng = np.random.default_rng(0)
    arrays = state_space(rng, (2,), 2500, 11, 3) | {"initial": rng.standard_normal((2, 11, 3))}
    arrays["a"] *= 10.0 ** rng.integers(-5, 1, (11, 3))
    ids = np.where(rng.random((2, 2500)) < 0.1, -1, np.arange(2500) // [[2500], [999]])
    sample = Sample(**arrays, segment_ids=ids.astype("i"), return_state=True)
    sample = sample.astype("f").astype(float)
    grad = random_like((arrays["x"], arrays["initial"]))
    expected = value_and_vjp(plain_ops.selective_scan, sample, grad)(*split(sample))
    sample, grad = sample.astype("f"), list(map(np.float32, grad))
    run = value_and_vjp(lambda **xs: list(jaxops.selective_scan(**xs)), sample, grad)
    assert_close(run(*split(sample)), expected, 2e-5)


@pytest.mark.skipif("native" not in paths() or IS_GPU, reason="it is about a CPU's kernel")
@pytest.mark.parametrize("width", [1, 9])
@pytest.mark.parametrize("length", [8192, 8193, pytest.param(10**6, marks=pytest.mark.slow)])
def test_a_complex_recurrence_does_not_drift(length, width):
    gates = np.complex64(np.exp(np.linspace(0, -1 + 1j, width) / length))
    b, counts = np.full((length, width), 0.1 + 0.7j, "complex64"), np.arange(1, length + 1)[:, None]
    sums = b * _geometric(np.log(np.complex128(gates)), counts)
    y, pull = jax.vjp(jaxops.linear_recurrence, gates, b)
    due = sums, ((sums[-2::-1] * sums[:-1]).sum(0), sums[::-1])
    assert_close((y, pull(b)), due, 2e-4, of_largest=0)
