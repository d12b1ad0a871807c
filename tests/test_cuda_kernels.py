"""The CUDA kernels, at sizes that reach each of their plans. See `cuda_mode.py` for how to run."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops._core import kernel_call
from tests import cuda_mode
from tests.helpers import (
    assert_close,
    check_kernel_against_float64,
    kernel_calls,
    random_like,
    split,
    value_and_vjp,
)
from tests.records import BY_NAME
from tests.samples import Sample, state_space

pytestmark = pytest.mark.skipif(not cuda_mode.SETTING, reason="JAXOPS_TEST_CUDA is not set")
emulated = pytest.mark.skipif(not cuda_mode.IS_EMULATED, reason="it is about the emulator")

# (outer, length, inner). A tile has 4096 float32 elements, or 1024 of float64.
VIEWS = {
    "short columns, merged along the batch": (14_001, 3, 5),
    "short rows, merged": (20_001, 17, 1),
    "rows of a few warps": (5, 700, 1),
    "whole tiles": (2, 4096, 1),
    "a few long rows": (3, 6200, 1),
    "narrow columns": (2, 1300, 3),
    "strips": (1, 600, 37),
    "many rows of several tiles": (256, 2100, 1),
    "full strips of several tiles": (128, 135, 63),
    "short columns, merged along the width": (2, 3, 300_001),
    "a long row, split": (1, 100_003, 1),
    "long columns, split into parts of several tiles": (16, 8_700, 5),
}
SCANS = [name for name in cuda_mode.OPS if BY_NAME[name].is_scan]


def scan_sample(name, view, exclusive, reverse):
    return BY_NAME[name].over_view(np.random.default_rng(0), view, exclusive, reverse)


@pytest.mark.parametrize("plan", VIEWS)
@pytest.mark.parametrize("name", SCANS)
def test_each_plan_against_plain_jax_in_float64(name, plan, x64):
    turn = list(VIEWS).index(plan) + SCANS.index(name)
    check_kernel_against_float64(
        BY_NAME[name], scan_sample(name, VIEWS[plan], turn % 2 == 1, turn % 4 > 1)
    )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("plan", [plan for plan in VIEWS if "merged" in plan])
def test_a_recurrence_merges_if_it_has_no_initial_state(plan, reverse, x64):
    arrays = scan_sample("linear_recurrence", VIEWS[plan], False, reverse).arrays
    sample = Sample(a=arrays["a"], b=arrays["b"], axis=1, reverse=reverse)
    check_kernel_against_float64(BY_NAME["linear_recurrence"], sample, ["float32"])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("view", [(1, 1_200_000, 1), (2, 40_000, 16), (2, 50_000, 11)], ids=str)
@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cumlogsumexp"])
def test_a_split_scan_of_runs_that_end_near_its_parts_and_far_from_them(op, view, reverse, x64):
    rng, record = np.random.default_rng(0), BY_NAME[f"segment_{op}"]
    steps = np.arange(view[1]) + np.zeros((view[0], 1), int)
    kinds = [rng.random(steps.shape) < share for share in (1 / 16, 1 / 3000, 0)]
    kinds += [steps % 4096 == offset for offset in (0, 1, 4095)]
    starts = np.choose((steps * 12 // view[1] + np.arange(view[0])[:, None]) % len(kinds), kinds)
    data = rng.standard_normal(view)
    if op == "cumprod":  # exact, however long the run
        data = np.ldexp(np.sign(data), np.diff(rng.integers(4, size=view), axis=1, prepend=0))
    sample = Sample(data=data, segment_ids=starts.cumsum(1, np.int32), axis=1, reverse=reverse)
    check_kernel_against_float64(record, sample)


@given(data=st.data())
def test_any_shape_format_and_direction(data):
    sizes = st.integers(1, 5), st.integers(1, 2300), st.sampled_from([1, 2, 3, 7, 17, 33])
    view, flags = data.draw(st.tuples(*sizes)), data.draw(st.tuples(st.booleans(), st.booleans()))
    name = data.draw(st.sampled_from(SCANS))
    dtype = data.draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    with jax.enable_x64():
        check_kernel_against_float64(BY_NAME[name], scan_sample(name, view, *flags), [dtype])


# (batch, length, channels, states)
@pytest.mark.parametrize(
    "sizes",
    [
        (3, 5, 70, 3),
        (2, 27, 32, 16),
        (1, 208, 32, 32),
        (2, 128, 5, 1),
        (1, 203, 37, 5),
        (1, 8300, 2, 5),
        (2, 40, 3, 35),
    ],
)
@pytest.mark.parametrize("is_packed", [False, True])
def test_each_plan_of_the_selective_scan(sizes, is_packed, x64):
    rng = np.random.default_rng(0)
    sample = Sample(**state_space(rng, sizes[:1], *sizes[1:]), return_state=True)
    if is_packed:
        ids = np.sort(rng.integers(4, size=sizes[:2], dtype=np.int32))
        sample = sample.replace(segment_ids=ids, initial=rng.standard_normal(sizes[2:]))
    else:  # so that a state outlasts many tiles
        sample = sample.replace(a=sample.arrays["a"] / 300)
    check_kernel_against_float64(BY_NAME["selective_scan"], sample)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("length", [47, 48])
def test_a_selective_scan_of_half_types_in_whole_tiles_or_not(length, dtype, x64):
    sample = Sample(**state_space(np.random.default_rng(0), (2,), length, 32, 16))
    check_kernel_against_float64(BY_NAME["selective_scan"], sample, [dtype])


@pytest.mark.parametrize("shape", [(), (3,), (5, 1), (2, 1, 1), (2, 1, 3)])
def test_an_initial_state_that_broadcasts(shape, x64):
    rng = np.random.default_rng(0)
    sample = Sample(**state_space(rng, (2,), 20, 5, 3), return_state=True)
    sample = sample.replace(initial=np.asarray(rng.standard_normal(shape)))
    check_kernel_against_float64(BY_NAME["selective_scan"], sample)


@pytest.mark.parametrize("plan", [*list(VIEWS)[1:7], "a long row, split"])
@pytest.mark.parametrize(("dtype", "power"), [("float32", 100), ("float64", 900)])
def test_products_that_leave_the_range_for_half_of_a_sequence(plan, dtype, power, x64):
    outer, length, inner = VIEWS[plan]
    view, half = (outer, length // 2 * 2, inner), length // 2
    exponents = np.repeat([power, -power], half)[:, None] + np.zeros(view, int)
    x, grad = np.ldexp(1.0, exponents).astype(dtype), np.zeros(view, dtype)
    grad[:, -1] = 1
    with np.errstate(over="ignore"):
        expected = np.ldexp(1.0, exponents.cumsum(1)).astype(dtype)
    assert_close(jaxops.cumprod(x, 1), expected, 0)
    assert_close(jaxops.linear_recurrence(x, x * 0, 1, initial=1.0), expected, 0)
    assert_close(jaxops.cumprod_bp(x, grad, 1), 1 / x, 0)
    assert_close(jaxops.linear_recurrence_bp(x, x * 0, grad, 1, initial=1.0)[0], 1 / x, 0)


@pytest.mark.parametrize("plan", list(VIEWS)[-2:])
def test_a_split_recurrence_starts_from_its_initial_state(plan, x64):
    sample = scan_sample("linear_recurrence", VIEWS[plan], False, "row" in plan)
    slow = np.full(VIEWS[plan], 1 - 2.0**-16)
    sample = sample.replace(a=slow, initial=np.full(VIEWS[plan][::2], 1e3))
    check_kernel_against_float64(BY_NAME["linear_recurrence"], sample, ["float64"])


def test_subnormals_are_kept():
    x = np.float32([2.0**-140, 2.0**100, 2.0**-105])
    assert np.asarray(jaxops.cumprod(x)).view("i").tolist() == [1 << 9, 87 << 23, 1 << 4]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_is_read_and_ties_round_to_even(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype))
    pairs = np.stack([every, np.ones_like(every)])
    with np.errstate(all="ignore"):
        expected = pairs.astype(float).cumsum(0).astype("f").astype(dtype)
    np.testing.assert_array_equal(np.float32(jaxops.cumsum(pairs, 0)), np.float32(expected))


def test_gates_are_read_where_they_lie_however_they_broadcast(x64):
    shape, rng = (2, 3, 70, 2, 3), np.random.default_rng(0)
    for kept in list(itertools.product([False, True], repeat=5))[::3]:
        a = rng.uniform(0.5, 1, np.where(kept, shape, 1))
        initial = rng.standard_normal(np.delete(a.shape, 2))
        sample = Sample(a=a, b=rng.standard_normal(shape), initial=initial, axis=2, reverse=kept[1])
        check_kernel_against_float64(BY_NAME["linear_recurrence"], sample, ["float32"])
        text = value_and_vjp(jaxops.linear_recurrence, sample).lower(*split(sample)).as_text()
        passed = f": (tensor<{'x'.join(map(str, a.shape))}xf64>"
        assert {passed in line for line in text.splitlines() if kernel_calls(line)} == {True}


def test_examples_share_different_arrays_in_nested_vmaps():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.5, 1, (3, 2, 300, 9)), rng.standard_normal((4, 2, 300, 9))

    def nested(function):
        along_time = functools.partial(function, axis=1)
        output, pull = jax.vjp(jax.vmap(jax.vmap(along_time, (None, 0)), (0, None)), a, b)
        return output, pull(random_like(output))

    assert_close(nested(jaxops.linear_recurrence), nested(BY_NAME["linear_recurrence"].plain))


def _call(name, operands, **results):
    options = {"trailing": 0, "exclusive": False, "reverse": False}
    types = {key: jax.ShapeDtypeStruct(shape, "float32") for key, shape in results.items()}
    run = jax.jit(lambda xs: kernel_call.call_kernel(name, xs, types, **options))
    return jax.block_until_ready(run(operands))


@pytest.mark.parametrize(
    ("x", "workspace", "cause"),
    [
        (np.ones(5000, "f"), 1, "workspace is too small"),
        (np.ones(4999, "f"), 99, "x has the wrong size"),
        (np.ones((1, 5000), "f"), 99, "x has the wrong rank"),
        (np.ones(5000, "i"), 99, "x has the wrong dtype"),
    ],
)
def test_a_malformed_call_is_an_error(x, workspace, cause):
    jaxops.cumprod([1.0])  # loads the kernels
    with pytest.raises(Exception, match=f"jaxops_cuda_cumprod: {cause}"):
        _call("cuda_cumprod", {"x": x}, value=(5000,), workspace=(workspace,))


def test_the_same_bits_from_run_to_run():
    sample = scan_sample("linear_recurrence", (3, 6200, 1), False, False).astype("f")
    run = value_and_vjp(jaxops.linear_recurrence, sample)
    runs = [jax.tree.leaves(run(*split(sample))) for _ in range(3)]
    assert len({b"".join(np.asarray(x).tobytes() for x in results) for results in runs}) == 1


@pytest.mark.skipif(cuda_mode.IS_EMULATED, reason="it would take the emulator hours")
@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(axis):
    shape = (1 << 21) + 1, 2048
    last = jax.jit(lambda: jaxops.cumsum(jnp.ones(shape, jnp.bfloat16), axis)[-1, -1])()
    assert last == jnp.bfloat16(shape[axis])


@pytest.fixture
def use_only():
    """(order, flaw), as in `cuda_emulator/scheduler.h`."""
    yield cuda_mode.emulator().jaxops_use_only
    cuda_mode.emulator().jaxops_use_only(-1, 0)


@emulated
@pytest.mark.parametrize("flaw", [1, 2], ids=["block", "warp"])
@pytest.mark.parametrize("order", range(3))
def test_the_emulator_shows_a_missing_barrier(order, flaw, use_only):
    x = np.ones(2000, "f")
    use_only(order, 0)
    assert np.array_equal(jaxops.cumsum(x), x.cumsum())
    use_only(order, flaw)
    assert not np.array_equal(jaxops.cumsum(x), x.cumsum())


@emulated
def test_a_failed_launch_is_an_error(use_only):
    use_only(0, 3)
    with pytest.raises(Exception, match="INTERNAL: jaxops_cuda_cumsum: the launch failed"):
        jaxops.cumsum([1.0, 2.0]).block_until_ready()
