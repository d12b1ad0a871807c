"""Input as people give it has the same result as clean input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close
from tests.records import RECORDS, each

FORMS = {
    "list": lambda x: x.tolist(),
    "jax": jnp.asarray,
    "column-major": lambda x: x.copy(order="F"),
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "64-bit": lambda x: x.astype(f"{x.dtype.kind}8"),
}


@each([record for record in RECORDS if "global" not in record.name])
def test_array_likes(record):
    sample = record.samples[0].astype("float32")
    expected = record.op(**sample.arrays, **sample.options)
    for form in FORMS.values():
        result = record.op(**jax.tree.map(form, sample.arrays), **sample.options)
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "axis",
    [
        (2, 0),
        [-1, 0],
        np.array([0, 2]),
        jnp.array([2, -3]),
        range(0, 3, 2),
        (np.int8(0), jnp.array(2)),
    ],
)
def test_forms_of_axis(axis):
    x = np.arange(24.0).reshape(2, 3, 4)
    assert_close(jaxops.reduce_dot(x, x, axis), (x * x).sum((0, 2)))


@pytest.mark.parametrize(
    "dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_ids_of_any_integer_type(dtype, convert, x64):
    ids = convert(np.array([1, np.iinfo(dtype).max, 1, 0], dtype))
    result = jaxops.unsorted_segment_max([1.0, 9.0, 3.0, 2.0], ids, 100, fill_value=0)
    assert result.tolist() == [2, 3] + [0] * 98


def test_64_bit_host_ids_do_not_wrap():
    data, ids = [1.0, 2.0, 4.0], np.array([0, 2**32, -(2**32)])
    assert jaxops.segment_sum(data, ids, 1).tolist() == [1]
    assert jaxops.segment_sum(data, ids.tolist(), 1).tolist() == [1]
    assert jaxops.segment_cumsum(data, ids).tolist() == data
    assert jaxops.gather_segment_reduce(data, ids, [0, 0, 0]).tolist() == [1]
    assert jax.jit(lambda x: jaxops.segment_sum(x, ids, 1))(jnp.array(data)).tolist() == [1]


def test_num_segments_is_read_from_concrete_ids():
    ids = jnp.array([2, 0])
    assert jax.jit(lambda x: jaxops.segment_sum(x, ids))(jnp.ones(2)).tolist() == [1, 0, 1]
    assert jaxops.segment_sum([1.0], [-5]).shape == jaxops.segment_sum([], []).shape == (0,)


def test_lists_and_scalars_take_the_float_type_beside_them():
    x = jnp.ones(2, jnp.bfloat16)
    assert jaxops.xw_plus_b(x, [[1], [2]], [0.5]).dtype == jnp.bfloat16
    assert jaxops.linear_recurrence(0.5, x, initial=1).dtype == jnp.bfloat16
    assert jax.jit(jaxops.linear_recurrence)(0.5, x).dtype == jnp.bfloat16


def test_lists_of_tracers_and_booleans():
    assert jax.grad(lambda x: jaxops.reduce_prod([x, x, 3.0]))(2.0) == 12
    assert jaxops.cumsum([True, True, False]).tolist() == [1, 2, 2]
    assert jaxops.reduce_mean(np.array([2**40, 0])) == 2.0**39
