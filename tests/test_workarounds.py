"""A small case for each fault of XLA that the portable path works around.

Each fails without its workaround, on the oldest JAX or the newest. What only a GPU's compiler shows
is held by `gpu_workarounds` in `.ci/run`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import primitives
from jaxops._core.target import Target, xla_may_be_before
from tests.helpers import FORMS_OF, assert_close, optimised, random_like
from tests.records import BY_NAME

pytestmark = pytest.mark.skipif(bool(FORMS_OF), reason="it is about what XLA does for a CPU")
XLA = {"implementation": "xla"}
IDS = np.arange(512) % 24


def _largest_message(data, ids, weights=None):
    return jaxops.gather_segment_reduce(data, ids, ids, 24, reduction="max", weights=weights, **XLA)


# The shape of an array, and what takes the peaks of 24 segments from it.
PEAKS = {
    "rows": ((512, 9), lambda x, ids: jaxops.segment_max(x, ids, 24, **XLA)),
    "one node": ((1, 9), _largest_message),  # XLA turns the gather into a cheap broadcast
    "weights": (
        (512,),
        lambda x, ids: _largest_message(random_like(np.zeros((24, 9), "f")), ids, x),
    ),
}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(("shape", "peaks"), PEAKS.values(), ids=PEAKS)
def test_what_is_compared_with_its_peak_is_computed_once(shape, peaks, platform, monkeypatch):
    """XLA may round each copy in its own way, and then no element equals the peak."""
    if platform != "cpu" and xla_may_be_before(0, 11, 2):
        pytest.skip("on a CPU, this XLA fuses across the barrier that a GPU is given")
    monkeypatch.setattr(primitives, "Target", lambda _, **flags: Target(platform, **flags))

    def run(x, ids):
        output, pull = jax.vjp(lambda x: peaks(x, ids), jnp.floor(x))
        return output, pull(jnp.ones_like(output))

    assert optimised(run, np.zeros(shape, "f"), IDS).as_text().count(" floor(") == 1


def test_a_peak_that_a_fused_producer_rounds_anew():
    def scaled(x):
        return jaxops.segment_logsumexp(x * 0.1, [0, 0, 0], **XLA)

    x = np.float32([1, 2, 3])
    assert_close(optimised(scaled, x)(x), np.array([1.3019428]))


def test_a_logsumexp_in_which_no_element_equals_the_peak():
    sample = BY_NAME["segment_logsumexp"].realistic.astype("float32")
    x, ids = sample.arrays["data"], sample.arrays["segment_ids"]

    def shifted(x):
        return jaxops.segment_logsumexp(x * 0.7 + 0.1, ids, 24, **XLA)

    sums = (ids == np.arange(24)[:, None]) @ np.exp(np.float64(x) * 0.7 + 0.1)
    assert_close(optimised(shifted, x)(x), np.log(sums))


def test_a_fused_product_leaves_no_gap_at_the_peak():
    """Fused into the difference, its rounding error would be large enough to overflow `exp`."""

    def weights(x):
        return jaxops.reduce_logsumexp_bp(x * 0.1, np.ones(64, "f"), 1, **XLA)

    x = random_like(np.zeros((64, 72), "f")) * np.float32(1e12)
    assert_close(optimised(weights, x)(x), np.eye(72)[x.argmax(1)])


@pytest.mark.parametrize("name", ["reduce_dot", "gather_segment_reduce"])
def test_a_constant_factor_does_not_merge_with_a_scale(name, x64):
    factors = np.array([2.0**513, -1.75 * 2.0**512])
    dot = {
        "reduce_dot": lambda x: jaxops.reduce_dot(x, factors),
        "gather_segment_reduce": lambda x: jaxops.gather_segment_reduce(
            x, [0, 1], [0, 0], weights=factors, **XLA
        )[0],
    }[name]
    x = np.full(2, 2.0**512)
    assert optimised(dot, x)(x) == 2.0**1022


@pytest.mark.parametrize("zeros", [0, 61, 5000])
def test_a_fused_factor_does_not_merge_with_a_scale_that_shrinks(zeros, x64):
    def dot(x, y):
        return jaxops.reduce_dot(x * 2.0**-508, y)

    x, y = np.full(2, 2.0**1020), np.array([2.0**513, -1.75 * 2.0**512])
    x, y = np.pad(x, (0, zeros)), np.pad(y, (0, zeros))
    assert optimised(dot, x, y)(x, y) == 2.0**1022


@pytest.mark.parametrize("zeros", [2, 61, 5000])
def test_a_fused_factor_does_not_merge_with_a_scale_that_grows(zeros, x64):
    def squares(x):
        return jaxops.reduce_sqnorm(x * 2.0**1000, **XLA)

    x = np.zeros(zeros)
    assert optimised(squares, x)(x) == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_large_maximum_keeps_its_nan(axis, dtype):
    x = np.ones((64, 72), jnp.dtype(dtype))
    x[20, 30] = np.nan
    peaks = optimised(lambda x: jaxops.reduce_max(x, axis, **XLA), x)(x)
    np.testing.assert_array_equal(np.float32(peaks), np.float32(x).max(axis))


def test_float32_is_added_in_float64():
    """A scatter adds one row after another, so in float32 it would stall at 2**24."""
    x = np.float32([2**24, *[1] * 100])
    assert jaxops.segment_sum(x, np.zeros(101, int), **XLA) == 2**24 + 100


def test_the_gradient_of_a_clip_writes_no_float64_copy():
    def run(x, grad):
        output, pull = jax.vjp(lambda x: jaxops.clip_by_norm(x, 1.0, 1, **XLA), x)
        return output, pull(grad)

    x = np.ones((512, 256), "f")
    assert optimised(run, x, x).memory_analysis().temp_size_in_bytes < x.nbytes / 2


def test_a_cross_entropy_holds_one_array_of_logits_and_no_second_gradient():
    def scaled(*arrays):
        return jnp.sin(jaxops.linear_cross_entropy(*arrays))

    arrays = np.zeros((800, 700), "f"), np.zeros((700, 40_000), "f"), np.zeros(800, np.int32)
    program = optimised(jax.value_and_grad(scaled, (0, 1)), *arrays)
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * 400 * 40_000 * 4


@pytest.mark.skipif(xla_may_be_before(0, 11, 2), reason="this XLA fuses across a barrier")
def test_one_chunk_of_logits_with_a_bias_takes_no_more_than_the_dense_loss():
    def dense(x, w, labels, b):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ w + b), labels[..., None], -1).mean()

    def memory(loss):
        step = jax.grad(lambda x, w, b, labels: loss(x, w, labels, b=b), (0, 1, 2))
        arrays = [np.zeros(shape, "f") for shape in [(8, 128, 32), (32, 1024), 1024]]
        return (
            optimised(step, *arrays, np.zeros((8, 128), "i")).memory_analysis().temp_size_in_bytes
        )

    assert memory(jaxops.linear_cross_entropy) < 1.05 * memory(dense)


def test_a_dense_layer_does_not_compute_its_input_again():
    def loss(w, x):
        return jnp.square(jaxops.xw_plus_b(jnp.floor(x), w)).sum()

    program = optimised(jax.grad(loss), np.zeros((128, 64), "f"), np.zeros((8, 16, 128), "f"))
    assert program.as_text().count(" floor(") == 1


@pytest.mark.skipif(xla_may_be_before(0, 12), reason="this XLA is no slower for the fusion")
def test_a_long_float64_sum_is_not_fused_with_its_rounding():
    def distances(a):
        return jaxops.reduce_sum((a[:, None] - a[None]) ** 2, -1)

    entry = optimised(distances, np.ones((512, 128), "f")).as_text().partition("ENTRY")[2]
    assert "= f64[512,512]" in entry
