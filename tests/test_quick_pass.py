"""Whichever pass a CUDA thread takes, its results are right, over all the range of floats."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from tests import cuda_mode

pytestmark = pytest.mark.skipif(not cuda_mode.SETTING, reason="JAXOPS_TEST_CUDA is not set")

LONG = np.longdouble  # it reaches 2**16383
SHAPES = [(40, 70), (300, 9), (4500, 1)]  # of a warp, of several, and of several tiles


def wild(rng, shape, wanders):
    """Stretches of every size, with zeros. If it `wanders`, its products go far and come back."""
    stretches = np.cumsum(rng.random(shape) < rng.choice([0.02, 0.1, 0.5]), 0)
    spread = rng.choice([0.3, 2, 8, 30, 100])
    powers = np.take_along_axis(rng.normal(0, spread, (shape[0] + 1, shape[1])), stretches, 0)
    if wanders:
        reach = rng.choice([20, 140, 400])
        powers = np.diff(reach * np.sin(np.cumsum(powers, 0) / reach), axis=0, prepend=0)
    x = (
        np.exp2(np.clip(powers, -148, 126))
        * rng.uniform(0.99, 1.01, shape)
        * rng.choice([-1, 1], shape)
    )
    return np.float32(np.where(rng.random(shape) < rng.choice([0, 0.003, 0.1, 0.97]), 0, x))


def recurrence(a, b, grad, first, starts):
    """The states before and after each step, and the gradient of the latter."""
    before, after, adjoint = (np.empty(a.shape, LONG) for _ in range(3))
    for t in range(len(a)):
        before[t] = first if starts[t] else after[t - 1]
        after[t] = a[t] * before[t] + b[t]
    later = 0
    for t in reversed(range(len(a))):
        adjoint[t] = grad[t] + later
        later = 0 if starts[t] else a[t] * adjoint[t]
    return before, after, adjoint


def assert_right(result, exact, sizes):
    """To a share of the `sizes` of the terms that it adds, unless those are out of range."""
    result, fits = np.asarray(result).astype(LONG), sizes < 2.0**127
    assert (np.abs(result - exact) <= 1e-4 * sizes + 2.0**-144)[fits].all()
    overflows = (np.abs(exact) > 2.0**129) & (np.abs(exact) > 1e-3 * sizes)
    assert (result == exact * np.inf)[overflows].all()


@functools.cache
def with_gradients(op, reverse, **options):
    def run(grad, *arrays, **ids):
        flip = functools.partial(jax.tree.map, lambda x: x[::-1] if reverse else x)
        call = functools.partial(op, **flip(ids), axis=0, reverse=reverse, **options)
        result, pull = jax.vjp(call, *flip(arrays))
        return flip((result, *pull(flip(grad))))

    return jax.jit(run)


cases = given(st.integers(0, 2**32), st.sampled_from(SHAPES), st.booleans())
longer = settings(max_examples=10 * settings().max_examples)


@longer
@cases
@np.errstate(all="ignore")
def test_the_recurrence(seed, shape, reverse):
    rng, starts = np.random.default_rng(seed), np.arange(shape[0]) == 0
    arrays = wild(rng, shape, True), wild(rng, shape, False), wild(rng, shape, False)
    results = with_gradients(jaxops.linear_recurrence, reverse)(arrays[2], *arrays[:2])
    due = []
    for each in (arrays, np.abs(arrays)):
        before, after, adjoint = recurrence(*each, 0, starts)
        due.append((after, before * adjoint, adjoint))
    for compared in zip(results, *due, strict=True):
        assert_right(*compared)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@longer
@cases
@np.errstate(all="ignore")
def test_running_products(is_packed, exclusive, seed, shape, reverse):
    rng = np.random.default_rng(seed)
    x, grad = wild(rng, shape, True), wild(rng, shape, False)
    starts = (np.arange(shape[0]) == 0) | (rng.random(shape[0]) < 0.03 * is_packed)
    op = jaxops.segment_cumprod if is_packed else jaxops.cumprod
    ids = {"segment_ids": starts.cumsum(dtype="i")} if is_packed else {}
    results = with_gradients(op, reverse, exclusive=exclusive)(grad, x, **ids)
    if exclusive:
        grad = np.roll(np.where(starts[:, None], 0, grad), -1, 0)
    due = []
    for gates, sources in ((x, grad), np.abs([x, grad])):
        before, after, adjoint = recurrence(gates, 0 * x, sources, 1, starts)
        due.append((before if exclusive else after, before * adjoint))
    for compared in zip(results, *due, strict=True):
        assert_right(*compared)


@pytest.mark.parametrize("exclusive", [False, True])
@longer
@cases
@np.errstate(all="ignore")
def test_running_log_sum_exps(exclusive, seed, shape, reverse):
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.choice([0, -1000]), rng.choice([0.1, 5, 200]), shape)
    x = np.float32(np.where(rng.random(shape) < rng.choice([0, 0.5]), -np.inf, x))
    grad = wild(rng, shape, False)
    y, dx = with_gradients(jaxops.cumlogsumexp, reverse, exclusive=exclusive)(grad, x)
    weights = np.exp(x.astype(LONG))
    sums = weights.cumsum(0)
    if exclusive:
        sums = np.concatenate([0 * sums[:1], sums[:-1]])
    np.testing.assert_allclose(y, np.float64(np.log(sums)), 1e-6, 1e-6)
    due = []
    for sources in (grad, np.abs(grad)):
        shares = np.where(sums == 0, 0, sources / sums)
        shares = np.concatenate([shares[1:], 0 * shares[:1]]) if exclusive else shares
        due.append(weights * shares[::-1].cumsum(0)[::-1])
    # A weight under the smallest float counts as zero.
    assert_right(dx, due[0], due[1] + 2.0**-110 * np.abs(LONG(grad)).sum(0))
