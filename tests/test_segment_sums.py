"""The portable sums by id that make no float64 table: on a GPU, and over several devices."""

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
from jaxops._core.target import Target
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


def as_on_a_gpu(function, *arrays):
    """At any size, what a GPU does with large arrays."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(primitives, "Target", lambda _, **flags: Target("cuda", **flags))
        patch.setattr(segment_sums, "_LEAST_WORK", 0)
        lowered = jax.jit(lambda *xs: function(*xs, implementation="xla")).lower(*arrays)
    assert "stablehlo.sort" in lowered.as_text()
    return lowered.compile()(*arrays)


@pytest.mark.parametrize("is_table_small", [False, True])
@given(data=st.data())
def test_gathered_sums_of_segments_of_any_length(is_table_small, data):
    lengths = st.sampled_from([0, 1, 2, 15, 16, 17, 31, 32, 33, 70])
    sizes = [160 if is_table_small else 16, *data.draw(st.lists(lengths, min_size=3, max_size=8))]
    rng, count = np.random.default_rng(sum(sizes)), 10 if is_table_small else sum(sizes)
    owners = rng.choice(count, len(sizes), replace=False)
    dropped = [-(2**31), -1, count, 2**31 - 1] * data.draw(st.sampled_from([0, 1, 40]))
    ids = rng.permutation([*np.repeat(owners, sizes), *dropped]).astype("i")
    x = rng.standard_normal((len(ids), 2, 16)).astype("f")
    x[(ids < 0) | (ids >= count)] = nan
    sums = as_on_a_gpu(functools.partial(jaxops.segment_sum, num_segments=count), x, ids)
    assert units_off(sums, exact_sums(x, ids, count)) <= 0.501


@pytest.mark.parametrize("count", [5, 13])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gathered_gradients_keep_their_range_and_their_nans_apart(dtype, count):
    ids = np.int32([3, 3, *[0] * 81, 1, 1, 2, 2])
    column = [nan, 1, *[3e38] * 41, *[-3e38] * 40, 1e-36, 1e-36, inf, 1]
    grad, table = np.tile(np.c_[column], 32).astype(jnp.dtype(dtype)), np.zeros((count, 32), dtype)
    pulled = as_on_a_gpu(jaxops.gather_bp, table, ids, grad)
    assert_close(pulled, exact_sums(grad, ids, count), 0, of_largest=0)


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
