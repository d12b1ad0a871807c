"""The shortcuts that the kernels take for some values and shapes, and leave for others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import numpy_ops
from tests.helpers import (
    assert_close,
    check_kernel_against_float64,
    kernel_calls,
    random_like,
    split,
    value_and_vjp,
)
from tests.records import BY_NAME, WITH_KERNELS, each
from tests.samples import Sample

inf, nan = np.inf, np.nan
SPARSE = ["segment_sum", "segment_mean", "segment_max", "segment_softmax", "gather_segment_reduce"]


def assert_like_plain_jax(record, sample):
    ours, plain = (value_and_vjp(f, sample)(*split(sample)) for f in (record.op, record.plain))
    assert_close(ours, plain)


@pytest.mark.parametrize(("rows", "width"), [(300, 1), (3000, 35)])
@each(map(BY_NAME.get, SPARSE), quick=["segment_max"])
def test_far_more_segments_than_rows(record, rows, width, x64):
    rng, count = np.random.default_rng(0), 7 * rows
    ids = rng.choice([-1, count, *rng.integers(count, size=rows // 3)], rows)
    assert_like_plain_jax(record, record.over_ids(rng, ids, width, count))


def test_each_example_numbers_its_own_sparse_segments():
    rng = np.random.default_rng(0)
    data, ids = rng.standard_normal((3, 20, 9), "f"), rng.integers(-1, 8, (3, 20)) * 30
    means, pull = jax.vjp(lambda x: jax.vmap(jaxops.segment_mean, (0, 0, None))(x, ids, 200), data)
    grad = random_like(means)
    members = ids[:, None] == np.arange(200)[:, None]
    shares = members / np.maximum(members.sum(2, keepdims=True), 1)
    assert_close((means, pull(grad)), (shares @ data, shares.transpose(0, 2, 1) @ grad))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 3, 9])
def test_softmax_on_each_side_of_the_scores_that_need_no_shift(width, dtype, x64):
    rng = np.random.default_rng(0)
    ids = rng.integers(6, size=200)
    scores = rng.uniform(-1, 1, (200, width))
    scores[::7] = -inf
    for size in (0, 26, 30, 54, 58, 64, 87, 100, 234, 238, 468, 474, 708, 800, 1e9):
        for offset in (size, -size):
            data = (scores + offset * (ids == 2)[:, None]).astype(dtype)
            double = data.astype(float)
            peaks = np.array([double[ids == index].max(0) for index in range(6)])
            expected = numpy_ops.segment_softmax(double - peaks[ids], ids, 6)
            assert_close(jaxops.segment_softmax(data, ids, 6), expected, of_largest=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_logsumexp_on_each_side_of_the_peaks_that_need_no_shift(axis, dtype, x64):
    """One odd slice sends its whole task to the careful pass, so each gets a call of its own."""
    rows = np.random.default_rng(0).uniform(-3, 0, (9, 77))
    odd_rows = [rows[4] + peak for peak in (-800, -100, -86, -41, -39, 2, 63, 65, 88, 100, 800)]
    for peak in (0, 1e-4, -0.9, 1.1, -39, 63):  # each with a rest far below it, and with none
        odd_rows += [np.r_[peak, rest + peak + rows[4, 1:]] for rest in (-12, -25, -inf)]
    odd_rows += [np.r_[rows[4, 1:], nan], np.r_[nan, rows[4, 1:]]]
    for odd in odd_rows:
        rows[4] = odd
        double = rows.astype(dtype).astype(float)
        ordered = np.sort(double, 1)
        expected = ordered[:, -1] + np.log1p(np.exp(ordered[:, :-1] - ordered[:, -1:]).sum(1))
        shares = np.exp(double - expected[:, None])
        x = np.moveaxis(double, 1, axis).astype(dtype)
        result, pull = jax.vjp(lambda x: jaxops.reduce_logsumexp(x, axis), x)
        assert_close(result, expected, of_largest=0)
        assert_close(pull(np.ones(9, dtype))[0], np.moveaxis(shares, 1, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_logsumexp_of_long_slices_with_a_late_peak(axis):
    rows = np.zeros((9, 1000))
    rows[0] = np.arange(1000)  # each run of elements has a new peak
    rows[1, [3, 700, 999]] = 200
    rows[2, [3, 700]] = inf
    rows[3, 700] = nan
    rows[4] = -inf
    rows[5, :900] = -inf
    rows[6, 1:] = -30
    expected = [999 - np.log1p(-1 / np.e), 200 + np.log(3), inf, nan, -inf, np.log(100)]
    expected += [np.log1p(999 * np.exp(-30)), np.log(1000), np.log(1000)]
    result = jaxops.reduce_logsumexp(np.float32(rows if axis else rows.T), axis)
    assert_close(result, np.array(expected), of_largest=0)


@pytest.mark.parametrize(("width", "backwards"), [(1, False), (11, True)])
@each(map(BY_NAME.get, ["segment_cumprod", "segment_cumlogsumexp"]), quick=["segment_cumprod"])
def test_runs_of_every_short_length(record, width, backwards, x64):
    ids = np.repeat(np.arange(10), [1, 7, 2, 8, 3, 1, 9, 4, 6, 5])
    data = np.random.default_rng(0).standard_normal((len(ids), width))
    options = {"exclusive": backwards, "reverse": backwards}
    assert_like_plain_jax(record, Sample(data=data, segment_ids=ids, **options))


@pytest.mark.parametrize("op", [jaxops.cumprod, jaxops.reduce_norm2])
def test_an_axis_of_one_element_stays_in_xla_unless_the_kernel_is_asked_for(op):
    def calls(implementation):
        lowered = jax.jit(lambda x: op(x, 1, implementation=implementation)).lower(jnp.ones((9, 1)))
        return kernel_calls(lowered.as_text())

    assert not calls(None)
    assert calls("native")


@pytest.mark.parametrize("width", range(2, 8))
def test_long_narrow_columns_keep_apart(width):
    """Whole numbers sum exactly, so a lane that joins the wrong column shows."""
    x = np.random.default_rng(0).integers(-99, 99, (2, 2048 + 8 + width, width)).astype("f")
    grad = random_like(x[:, 0])
    squares, pull = jax.vjp(lambda x: jaxops.reduce_sqnorm(x, 1, implementation="native"), x)
    np.testing.assert_array_equal(squares, np.square(x, dtype=float).sum(1))
    assert_close(pull(grad)[0], 2 * x * np.asarray(grad)[:, None])


@pytest.mark.parametrize("width", [1, 4, 9])
def test_a_masked_or_huge_score_changes_no_bit_of_another_segment(width):
    rng = np.random.default_rng(0)
    scores, ids = rng.standard_normal((500, width), "f"), rng.integers(-1, 20, 500)
    clean = np.asarray(jaxops.segment_softmax(scores, ids, 20))
    for spoiled in (np.flatnonzero(ids == 3)[:1], np.flatnonzero(ids == 3)):
        for score in (-1e9, 1e9, nan):
            data = scores.copy()
            data[spoiled] = score
            result = np.asarray(jaxops.segment_softmax(data, ids, 20))
            np.testing.assert_array_equal(result[ids != 3], clean[ids != 3])
            own = data[ids == 3].astype(float)
            terms = np.exp(own - own.max(0))
            assert_close(result[ids == 3], terms / terms.sum(0), of_largest=0)


def test_the_careful_pass_repeats_the_right_tasks():
    """Rows far apart leave the range of doubles and come back, among rows that do not."""
    exponents = np.zeros((3000, 100), int)
    exponents[:, ::2], exponents[:, 1::2] = 1, -1
    exponents[[0, 1700, 2999], :24] = [-100] * 12 + [100] * 12
    x, sums = np.ldexp(np.float32(1), exponents), exponents.cumsum(1)
    assert_close(jaxops.cumprod(x, 1), np.ldexp(1.0, sums) * (sums >= -126), 0)
    assert_close(jaxops.reduce_prod(x, 1), np.ones(3000), 0)
    packed = jaxops.segment_cumprod(x.ravel(), np.arange(x.size) // 100)
    assert_close(packed[99::100], np.ones(3000), 0)


@pytest.mark.parametrize("width", range(1, 8))
@each(
    [r for r in WITH_KERNELS if r.by_segment and not r.is_alias],
    quick=["gather_segment_reduce"],
    medium=["segment_softmax", "segment_cumprod", "segment_variance"],
)
def test_narrow_rows_with_padding(record, width, x64):
    sample = record.realistic
    sample = sample.replace(data=sample.arrays["data"][:, :width])
    check_kernel_against_float64(record, sample, ["float32"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", range(1, 9))
def test_scans_of_short_rows_write_only_their_own(length, dtype):
    """Rows move as vectors that overhang them, in blocks, and in tasks that run at once."""
    x = np.random.default_rng(0).integers(1, 3, (70_001 // length, length)).astype(float)
    for exclusive, reverse in [(False, False), (False, True), (True, False), (True, True)]:
        options = {"exclusive": exclusive, "reverse": reverse}
        expected = BY_NAME["cumprod"].reference(x, 1, **options)
        result = jaxops.cumprod(jnp.asarray(x, dtype), 1, **options, implementation="native")
        np.testing.assert_array_equal(np.asarray(result, float), expected)


SPECIAL = [0.0, -3.0, 0.5, 2.0**100, -(2.0**-100), inf, -inf, nan]


@pytest.mark.parametrize("path", ["native", "xla"])
def test_one_step_of_the_recurrence_on_special_values(path):
    a, b, h, grad = (x.ravel() for x in np.meshgrid(*[SPECIAL] * 4))

    def step(a, b, h):
        return jaxops.linear_recurrence(a[None], b[None], 0, initial=h, implementation=path)[0]

    def gated(x):  # a zero gate erases anything, and a zero anything but a gate of NaN
        return np.where((a == 0) | ((x == 0) & ~np.isnan(a)), 0, a * x)

    result, pull = jax.vjp(step, *np.float32([a, b, h]))
    with np.errstate(all="ignore"):
        da = np.where((grad == 0) | (h == 0), 0, grad * h)
        expected = np.float32([gated(h) + b, da, grad, gated(grad)])
    np.testing.assert_allclose([result, *pull(np.float32(grad))], expected, 1e-6)


@pytest.mark.parametrize("bound", [0.0, 0.5, 2.0, inf])
@pytest.mark.parametrize("path", ["native", "xla"])
def test_clipping_slices_of_one_element(path, bound):
    x = np.float32(SPECIAL)[:, None]
    fault = np.where(np.isfinite(x) | (bound == inf), 1, nan)

    def clip(x, bound):
        return jaxops.clip_by_norm(x, bound, 1, implementation=path)

    result, pull = jax.vjp(lambda x: clip(x, bound), x)
    np.testing.assert_allclose(result, np.clip(x, -bound, bound) * fault, 1e-6)
    np.testing.assert_allclose(pull(np.ones_like(x))[0][:5], np.abs(x[:5]) <= bound, atol=1e-12)
    assert np.isnan(pull(np.ones_like(x))[0][5:]).all() == (bound != inf)
    dbound = jax.grad(lambda bound: clip(x[:5], bound).sum())(bound)
    np.testing.assert_allclose(dbound, np.sign(x[:5])[np.abs(x[:5]) > bound].sum(), atol=1e-6)


@pytest.mark.parametrize("path", ["native", "xla"])
def test_the_norm_of_one_element(path):
    x, grad = np.float32(SPECIAL), np.arange(1, len(SPECIAL) + 1, dtype="f")
    result, pull = jax.vjp(lambda x: jaxops.reduce_norm2(x[:, None], 1, implementation=path), x)
    np.testing.assert_array_equal(result, np.abs(x))
    np.testing.assert_allclose(pull(grad)[0], np.where(np.isinf(x), nan, np.sign(x) * grad), 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_step_of_a_short_logsumexp_on_special_values(reverse):
    """It takes no `exp`. The same rows, padded with -inf, take the general loop."""
    special = [*SPECIAL, np.finfo("f").min]
    rows = np.float32(np.meshgrid(*[special] * 3)).reshape(3, -1).T
    padding, own = ((0, 0), (9, 0) if reverse else (0, 9)), slice(-3, None) if reverse else slice(3)

    def with_gradient(x, grad):
        options = {"reverse": reverse, "implementation": "native"}
        return jaxops.cumlogsumexp(x, 1, **options), jaxops.cumlogsumexp_bp(x, grad, 1, **options)

    value, dx = with_gradient(rows, np.ones_like(rows))
    with np.errstate(invalid="ignore"):
        assert_close(value, BY_NAME["cumlogsumexp"].reference(np.float64(rows), 1, reverse=reverse))
    padded = np.pad(rows, padding, constant_values=-inf), np.pad(np.ones_like(rows), padding)
    assert_close(dx, with_gradient(*padded)[1][:, own])
