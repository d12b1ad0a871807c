"""The portable sums by id as a GPU, a TPU and several devices take them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import primitives
from jaxops._core.target import Target, tracing_for
from jaxops._numerics import segment_sums
from tests.helpers import assert_close

pytestmark = pytest.mark.slow
inf, nan = np.inf, np.nan


def exact_sums(x, ids, count):
    table, kept = np.zeros((count, *x.shape[1:])), (ids >= 0) & (ids < count)
    with np.errstate(invalid="ignore"):
        np.add.at(table, ids[kept], np.float64(x[kept]))
    return table


def units_off(actual, expected):
    info = jnp.finfo(actual.dtype)
    exponents = np.floor(np.log2(np.maximum(np.abs(expected), float(info.tiny))))
    return (np.abs(np.float64(actual) - expected) / 2 ** (exponents - int(info.nmant))).max()


def as_on(platform, function, *arrays, **options):
    """At any size, what that platform does with large arrays. Also whether it sorts them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(primitives, "Target", lambda _, **flags: Target(platform, **flags))
        patch.setattr(segment_sums, "_NUMBERS_PER_SORT", 0)
        run = jax.jit(lambda *xs: function(*xs, implementation="xla", **options))
        lowered = run.lower(*arrays)
    return lowered.compile()(*arrays), "stablehlo.sort" in lowered.as_text()


@pytest.mark.parametrize("hint", [False, True])
@pytest.mark.parametrize("is_table_small", [False, True])
@given(data=st.data())
def test_sorted_sums_of_segments_of_any_length(is_table_small, hint, data):
    lengths = st.sampled_from([0, 1, 2, 15, 33, 70])
    sizes = [160 if is_table_small else 16, *data.draw(st.lists(lengths, min_size=3, max_size=8))]
    rng, count = np.random.default_rng(sum(sizes)), 10 if is_table_small else 2 * sum(sizes)
    owners = rng.choice(count, len(sizes), replace=False)
    dropped = [-(2**31), -1, count, 2**31 - 1] * data.draw(st.sampled_from([0, 1, 40]))
    ids = rng.permutation([*np.repeat(owners, sizes), *dropped]).astype("i")
    ids[: data.draw(st.sampled_from([0, 20, None]))].sort()  # so the hint may be false, or true
    x = rng.standard_normal((len(ids), 2, 75)).astype("f")
    x[(ids < 0) | (ids >= count)] = nan
    options = {"num_segments": count, "indices_are_sorted": hint}
    sums, sorts = as_on("cuda", jaxops.segment_sum, x, ids, **options)
    assert sorts != hint
    assert units_off(sums, exact_sums(x, ids, count)) <= 0.501


@pytest.mark.parametrize("count", [5, 130])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sorted_gradients_keep_their_range_and_their_nans_apart(dtype, count):
    ids = np.int32([3, 3, *[0] * 81, 1, 1, 2, 2])
    column = [nan, 1, *[3e38] * 41, *[-3e38] * 40, 1e-36, 1e-36, inf, 1]
    grad, table = np.tile(np.c_[column], 32).astype(jnp.dtype(dtype)), np.zeros((count, 32), dtype)
    pulled, sorts = as_on("cuda", jaxops.gather_bp, table, ids, grad)
    assert sorts
    assert_close(pulled, exact_sums(grad, ids, count), 0, of_largest=0)


@pytest.mark.parametrize("hint", [False, True])
def test_a_sorted_graph_drops_an_edge_with_either_end_out_of_range(hint):
    data, weights = np.full((3, 8), 2, "f"), np.float32([1, nan, 3, inf, 5])
    ends = np.int32([[0, -1, 2, 1, 1], [0, 0, 1, 7, 1]])

    def with_gradient(data, weights, sources, targets, **options):
        options |= {"weights": weights, "indices_are_sorted": hint}
        sums, pull = jax.vjp(
            lambda x: jaxops.gather_segment_reduce(x, sources, targets, 2, **options), data
        )
        return sums[:, 0], pull(jnp.ones_like(sums))[0][:, 0]

    assert_close(
        as_on("cuda", with_gradient, data, weights, *ends)[0], (np.r_[2, 16], np.r_[1, 5, 3])
    )


SKEWS = {
    "one segment": lambda rows: np.zeros(rows),
    "Zipf": lambda rows: np.random.default_rng(0).zipf(1.3, rows) % 1002 - 1,
    "periodic": lambda rows: np.arange(rows) % 1000,
}


@pytest.mark.parametrize("skew", SKEWS)
def test_a_tpu_adds_a_million_rows_without_drift(skew):
    ids, x = SKEWS[skew](10**6).astype("i"), np.full((10**6, 1), 0.1, "f")
    sums, sorts = as_on("tpu", jaxops.segment_sum, x, ids, num_segments=1000)
    assert not sorts
    assert_close(sums, exact_sums(x, ids, 1000), 2e-5, of_largest=0)


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize(
    "target", [Target("cuda", False), Target("cuda", False, devices=4), Target("tpu", False)]
)
def test_no_address_meets_more_atomic_additions_than_in_plain_jax(target, skew, monkeypatch, x64):
    ids, most = SKEWS[skew](400_000).astype("i"), []
    scatter = segment_sums.scatter

    def counted(method, x, places, count, start=0, indices_are_sorted=False):
        places = np.asarray(places)
        if indices_are_sorted:  # a thread adds each run in registers, of 32 rows or more at a time
            places = places[(np.diff(places, prepend=-1) != 0) | (np.arange(len(places)) % 32 == 0)]
        most.append(np.bincount(places[(places >= 0) & (places < count)]).max(initial=0))
        return scatter(method, x, np.resize(places, len(x)), count, start)

    monkeypatch.setattr(segment_sums, "scatter", counted)
    x = jnp.ones((len(ids), 8), "float32" if target.platform == "tpu" else "float64")
    rounding = segment_sums.Rounding(np.dtype("f"), is_next=True)
    with tracing_for(target):
        segment_sums.segment_sums(x, jnp.asarray(ids), 5000, rounding, segment_sums.Order())
    assert 0 < max(most) <= np.bincount(ids[(ids >= 0) & (ids < 5000)]).max()


def on_four_devices(kind, function, whole, sharded):
    """The result, and the types of the tables that the devices add up."""
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), axis_types=(kind,))):
        arrays = *jax.device_put(whole, P()), *jax.device_put(sharded, P("batch"))
        compiled = (
            jax.jit(functools.partial(function, implementation="xla")).lower(*arrays).compile()
        )
        result = np.asarray(compiled(*arrays))
    shared = " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", compiled.as_text()))
    return result, set(re.findall(r"(\w+)\[\d+,\d+\]", shared))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("dtype", "level"), [("bfloat16", 1 + 2**-5), ("float16", 2**-6 + 2**-14), ("float32", 1.1)]
)
def test_devices_share_float32_tables_of_half_types_on_skewed_ids(kind, dtype, level):
    """Equal terms round the same way each time, so one float32 sum of them would drift."""
    rng, rows, count = np.random.default_rng(0), 1 << 20, 20_000
    ids = np.where(rng.random(rows) < 0.8, 7, rng.zipf(1.5, rows) % (count + 2) - 1).astype("i")
    x = np.c_[np.full(rows, level), level * rng.random((rows, 3))].astype(jnp.dtype(dtype))
    expected, table = exact_sums(x, ids, count), np.zeros((count, 4), x.dtype)
    summed = functools.partial(jaxops.segment_sum, num_segments=count)
    for sums, types in (
        on_four_devices(kind, summed, [], [x, ids]),
        on_four_devices(kind, jaxops.gather_bp, [table], [ids, x]),
    ):
        assert types == {"f64" if dtype == "float32" else "f32"}
        assert units_off(sums, expected) <= (0.501 if dtype == "float32" else 1.5)


@pytest.mark.parametrize("skew", SKEWS)
def test_gpus_share_float32_tables_of_float32(skew, monkeypatch):
    monkeypatch.setattr(primitives, "Target", lambda _, **flags: Target("cuda", **flags))
    ids, x = SKEWS[skew](1 << 19).astype("i"), np.full((1 << 19, 2), 0.1, "f")
    x[:, 1] = np.where(np.arange(len(x)) < len(x) // 2, 3e38, -3e38)
    summed = functools.partial(jaxops.segment_mean, num_segments=6000)
    means, types = on_four_devices(AxisType.Auto, summed, [], [x, ids])
    assert types == {"f32"}
    sizes = np.maximum(exact_sums(np.ones_like(x), ids, 6000), 1)
    assert (np.abs(means - exact_sums(x, ids, 6000) / sizes) <= 2e-5 * np.abs(x[0])).all()


def test_devices_share_a_float64_table_of_a_few_very_long_segments():
    ids = np.int32(np.arange(1 << 20) % 8 == 0)
    x = np.full((len(ids), 4), 1 + 2**-5, jnp.bfloat16)
    summed = functools.partial(jaxops.segment_sum, num_segments=2)
    sums, types = on_four_devices(AxisType.Auto, summed, [], [x, ids])
    assert types == {"f64"}
    assert units_off(sums, exact_sums(x, ids, 2)) <= 0.501


def test_float32_tables_keep_the_range_of_each_segment():
    ids = np.int32([0] * 5 + [1, 1, 2, 2, 3, 3, -1])
    column = [3e38, 3e38, 3e38, -3e38, -3e38, 2e-38, 2e-38, inf, 1, nan, 1, nan]
    x = np.tile(np.c_[column], 4).astype(jnp.bfloat16)
    x[7:11, 1:] = 3e38, 1, 1e-20  # beside the infinity and the NaN
    mean = functools.partial(jaxops.segment_mean, num_segments=5)
    means, types = on_four_devices(AxisType.Auto, mean, [], [x, ids])
    assert types == {"f32"}
    assert_close(means, exact_sums(x, ids, 5) / np.c_[[5, 2, 2, 2, 1]], 2**-8, of_largest=0)
