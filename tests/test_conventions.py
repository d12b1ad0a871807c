"""The promises of docs/conventions.md that no generic test holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import (
    FORMS_OF,
    assert_close,
    kernel_calls,
    paths,
    run_python,
    split,
    value_and_vjp,
)
from tests.records import (
    BY_COLUMN,
    BY_NAME,
    IS_GPU,
    RECORDS,
    WITH_BP,
    WITH_KERNELS,
    both_paths,
    each,
)

inf, nan = np.inf, np.nan
needs_kernels = pytest.mark.skipif("native" not in paths(), reason="it is about the CPU kernels")


@both_paths
def test_the_gradients_of_a_bound_and_a_fill(implementation):
    options = {"implementation": implementation}
    assert_close(
        jax.grad(lambda c: jaxops.clip_by_norm([3.0, 4.0], c, **options).sum())(1.0), np.array(1.4)
    )

    def filled(fill):
        return jaxops.segment_max([1.0], [1], 4, fill_value=fill, **options).sum()

    assert jax.grad(filled)(0.5) == 3


@needs_kernels
def test_what_the_default_leaves_to_xla():
    def calls(function, shape=(4, 3), dtype="bfloat16"):
        return kernel_calls(jax.jit(function).lower(jnp.ones(shape, dtype)).as_text())

    assert calls(lambda x: jaxops.reduce_prod(x, 1))
    assert not calls(lambda x: jaxops.reduce_prod(x, 1), (4, 1), "float32")
    assert not calls(lambda x: jaxops.cumsum(x, 1), (4, 1), "float32")
    assert not calls(lambda x: jaxops.clip_by_norm(x, 1.0, 1), (4, 1), "float32")
    assert not calls(lambda x: jaxops.linear_recurrence(x, x, 1), (4, 1), "float32")
    with jax.enable_x64():
        assert calls(lambda x: jaxops.linear_recurrence(x, x, 1), (4, 1), "float64")

    def scan(x):
        return jaxops.cumprod(x, implementation="native")

    assert not calls(lambda x: jax.jvp(jax.grad(lambda x: scan(x).sum()), [x], [x])[1])


@each(WITH_KERNELS)
def test_implementation_chooses_both_directions(record):
    sample = record.samples[0].astype("float32")
    for implementation, directions in [("xla", set()), ("native", {False, record.has_bp_kernel})]:
        run = value_and_vjp(record.op, sample, implementation=implementation)
        calls = kernel_calls(run.lower(*split(sample)).as_text())
        assert {name.endswith("_bp") for name in calls} == directions


@both_paths
def test_what_may_be_traced(implementation):
    @jax.jit
    def run(x, scalar, ids):
        options = {"implementation": implementation}
        return [
            jaxops.clip_by_norm(x, scalar, **options),
            jaxops.segment_max(x, ids, 3, fill_value=scalar, **options),
            jaxops.reduce_prod(x, where=ids, **options),
            jaxops.gather_segment_reduce(x, ids, ids, 2, weights=x, **options),
            jaxops.linear_recurrence(x, x, initial=scalar, **options),
        ]

    expected = [[1.5, 2], [3, 4, 2.5], 4, [9, 16], [10.5, 46]]
    assert_close(run(np.float32([3, 4]), 2.5, np.array([0, 1])), list(map(np.array, expected)))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_narrow_integers_are_widened_in_sums_and_products(implementation):
    x, ids, options = np.int8([100, 100]), [0, 0], {"implementation": implementation}
    for result, value, dtype in [
        (jaxops.reduce_sum(x, **options), 200, "int32"),
        (jaxops.reduce_prod(x, **options), 10_000, "int32"),
        (jaxops.reduce_dot(x, x, **options), 20_000, "int32"),
        (jaxops.reduce_max(x, **options), 100, "int8"),
        (jaxops.cumsum(np.ones(300, np.int8), **options)[-1], 300, "int32"),
        (jaxops.cumprod(jnp.uint8(x), **options)[1], 10_000, "uint32"),
        (jaxops.segment_cumsum(x, ids, **options)[1], 200, "int32"),
        (jaxops.segment_cumprod(np.int16(x) * 3, ids, **options)[1], 90_000, "int32"),
        (jaxops.segment_sum(x, ids, **options)[0], 200, "int32"),
        (jaxops.unsorted_segment_prod(x, ids, **options)[0], 10_000, "int32"),
        (jaxops.gather_segment_reduce(x, ids, ids, **options)[0], 200, "int32"),
        (jaxops.gather_segment_reduce(x, ids, ids, reduction="min", **options)[0], 100, "int8"),
        (jaxops.segment_max(x, ids, **options)[0], 100, "int8"),
        (jaxops.reduce_sum(np.int32([2**31 - 1, 1]), **options), -(2**31), "int32"),
    ]:
        assert (result, result.dtype) == (value, dtype)


def test_the_range_of_a_dense_layer():
    x, w = jnp.float16([300, 300, 2]), jnp.float16([[300], [-300], [4]])
    assert jaxops.xw_plus_b(x, w) == 8
    assert not np.isfinite(jaxops.xw_plus_b([1e30, 1e30], [[1e10], [-1e10]]))


SUBNORMALS = """
import numpy as np, jaxops
for path in ("xla", "native"):
    print(np.asarray(jaxops.cumsum(np.float32([1e-40, 1e-40]), implementation=path))[1] != 0)
"""


@pytest.mark.slow
@needs_kernels
def test_subnormals():
    assert run_python(SUBNORMALS, XLA_FLAGS="").split() == ["False", "False"]
    if jax.__version_info__ >= (0, 12):  # XLA aborts on a flag that it does not know
        assert run_python(SUBNORMALS, XLA_FLAGS="--xla_cpu_ftz=false").split() == ["True", "True"]


@both_paths
def test_zero_times_infinity_in_a_sum_of_products(implementation):
    assert np.isnan(jaxops.reduce_dot([0.0, 1.0], [inf, 1.0]))
    options = {"weights": [0.0], "implementation": implementation}
    assert np.isnan(jaxops.gather_segment_reduce([inf], [0], [0], **options))


@both_paths
def test_where_a_recurrence_erases_nan(implementation):
    options = {"implementation": implementation}
    assert jaxops.linear_recurrence([1.0, 0.0], [nan, 1.0], **options)[1] == 1
    assert jaxops.linear_recurrence_bp([1.0, 1.0], [nan, 1.0], [1.0, 0.0], **options)[0][1] == 0
    assert jaxops.linear_recurrence_bp([1.0, 1.0], [0.0, 1.0], [1.0, nan], **options)[0][1] == 0


@both_paths
def test_what_is_left_to_the_path(implementation):
    options = {"implementation": implementation}
    assert not np.isfinite(jaxops.linear_recurrence(1.0, [inf, 1.0, -inf], **options)).any()
    assert not np.isfinite(jaxops.cumprod_bp([1.0, inf, -1.0], [1.0, 2.0, 1.0], **options)[0])
    state = jaxops.linear_recurrence([1.0, 1.0, inf], [1.0, -1.0, 0.0], **options)[2]
    assert state == 0 or np.isnan(state)


@pytest.mark.skipif(FORMS_OF == "tpu", reason="a TPU adds in float32")
@both_paths
def test_a_sum_of_non_negative_terms_does_not_go_down(implementation):
    rng, options = np.random.default_rng(0), {"implementation": implementation}
    x = rng.random(50_000, "f") * (rng.random(50_000) < 0.5)
    for sums in (
        jaxops.cumsum(x, **options),
        jaxops.cumsum_bp(x, x, **options)[::-1],
        jaxops.segment_cumsum(x, np.zeros(len(x), int), **options),
    ):
        assert (np.diff(sums) >= 0).all()


@both_paths
def test_a_gradient_is_right_beside_its_largest_entry(implementation):
    dx = jaxops.reduce_norm2_bp([1e30, 1e20, 1e-20], 1e30, implementation=implementation)
    assert_close(dx[:2], np.array([1e30, 1e20]), of_largest=0)
    assert 0 <= dx[2] <= 1.00001e-20


@needs_kernels
def test_a_float32_state_drifts_no_more_than_a_loop():
    x, ones = np.full((100_000, 1), 0.1, "f"), np.ones((100_000, 1), "f")
    exact = x.sum(dtype=float)
    drift = abs(np.cumsum(x)[-1] - exact)
    assert abs(jaxops.selective_scan(x, ones, [[0.0]], ones, ones)[-1, 0] - exact) <= drift
    assert abs(jaxops.linear_recurrence(1 + 0j, x)[-1, 0] - exact) <= drift


def lowered_for(platform, name):
    record = BY_NAME[name]
    sample = record.realistic.astype("float32")
    traced = value_and_vjp(record.op, sample, implementation="xla").trace(*split(sample))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
@pytest.mark.skipif(bool(FORMS_OF), reason="every platform is given one platform's forms")
def test_the_precision_of_each_accelerator():
    names = ["segment_sum", "cumlogsumexp", "cumprod"]
    for platform, in_float64 in [("cpu", names), ("cuda", names[:2]), ("tpu", [])]:
        assert [name for name in names if "xf64>" in lowered_for(platform, name)] == in_float64


def test_what_a_gpu_leaves_inexact_is_still_close():
    """This holds on any device."""
    x = np.random.default_rng(0).random(3000, "f")
    for _ in range(3):
        total = jaxops.segment_sum(x, np.zeros(len(x), int), implementation="xla")
        assert_close(total, x.sum(dtype=float, keepdims=True), 1e-6)
    shares = jaxops.reduce_max_bp(np.ones(3, "f"), 1.0, implementation="xla")
    assert_close(shares, np.full(3, np.float32(1 / 3)), 3e-7 if IS_GPU else 0)


@each([r for r in RECORDS if "num_segments" in r.samples[0].options and r.plain])
def test_a_dropped_row_has_no_effect_and_no_gradient(record):
    ids, is_kept = np.int32([1, -1, 0, 2, 1, -7, 0]), np.array([1, 0, 1, 0, 1, 0, 1], bool)
    clean = record.down_columns(np.arange(1, 15, dtype="f").reshape(7, 2))
    clean = clean.replace(segment_ids=ids, num_segments=2)
    data = clean.arrays["data"].copy()
    data[~is_kept] = [[nan], [inf], [-inf]]
    for implementation in record.implementations:
        run = value_and_vjp(record.op, clean, implementation=implementation)
        output, gradients = run(*split(clean.replace(data=data)))
        assert_close(output, record.reference(**clean.arrays, **clean.options))
        assert_close(gradients, run(*split(clean))[1], 0)
        assert not np.asarray(gradients["data"])[~is_kept].any()


def test_jit_cuts_64_bit_ids_before_an_op_sees_them():
    total = jax.jit(lambda ids: jaxops.segment_sum([1.0], ids, 1))
    assert total(np.array([2**32])) == 1
    with jax.enable_x64():
        assert total(np.array([2**32])) == 0


@pytest.mark.slow
@each([record for record in BY_COLUMN if record.over_nothing], None)
def test_over_no_elements(record):
    x, has_ddof = np.ones(1, "f"), record.deviates
    for implementation in record.implementations:
        options = {"implementation": implementation}
        if record.by_segment:
            results = [record.op(x, [1], 2, **options)[0]]
            results += [record.op(x, [0], ddof=1, **options)[0]] if has_ddof else []
        else:
            results = [record.op(x[:0], **options), record.op(x, where=[False])]
            results += [record.op(x, ddof=1, **options)] if has_ddof else []
        expected = record.over_nothing[record.by_segment]
        np.testing.assert_array_equal(results, [expected] * len(results))
    if record.keeps_integers and not record.by_segment:
        assert record.op(np.int8([])) == np.clip(expected, -128, 127)


@each(WITH_BP, quick=None)
def test_where_grad_stands(record):
    names = list(record.bp.__signature__.parameters)
    before = names[: names.index("grad")]
    assert before == [name for name in record.samples[0].arrays if name in before]
    assert not {"axis", "num_segments", "clip_value"} & set(before)
