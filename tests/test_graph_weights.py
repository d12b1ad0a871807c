"""Weights that broadcast over a row, or have a factor for each of its columns."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests import plain_ops
from tests.helpers import assert_close, paths, random_like

EDGES, NODES = 300, 40
# A row, and the weights' part of one. Vectors have 4 or 8 lanes.
LAYOUTS = [
    ((64,), (64,)),
    ((3, 16), (1, 16)),
    ((2, 3, 2), (2, 1, 2)),
    *(
        pytest.param(*layout, marks=pytest.mark.full)
        for layout in [
            ((5,), (1,)),
            ((3,), (3,)),
            ((43,), (43,)),
            ((4, 5), (4, 1)),
            ((3, 9), (1, 9)),
            ((3, 2), (1, 2)),
            ((2, 3, 8), (1, 3, 1)),
            ((0, 4), (1, 4)),
        ]
    ),
]


def graph(row, weights, dtype, edges=EDGES):
    rng = np.random.default_rng(0)
    ends = rng.integers(-1, NODES + 1, size=(2, EDGES), dtype="i")
    return *random_like([np.zeros((NODES, *row), dtype), np.zeros((edges, *weights), dtype)]), *ends


def with_gradients(op, data, weights, sources, targets, **options):
    def apply(data, weights):
        return op(data, sources, targets, num_segments=NODES, weights=weights, **options)

    result, pull = jax.vjp(apply, data, weights)
    return result, pull(np.round(random_like(np.zeros(result.shape))).astype(result.dtype))


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        ("sum", "float32"),
        pytest.param("max", "float32", marks=pytest.mark.medium),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("mean", "bfloat16"), ("sum", "float64"), ("min", "float64")]
        ),
    ],
)
@pytest.mark.parametrize(("row", "weights"), LAYOUTS)
def test_against_float64(row, weights, reduction, dtype, x64):
    data, factors, *ends = graph(row, weights, jax.numpy.dtype(dtype))
    options = {"reduction": reduction} | ({"fill_value": 0} if reduction in ("max", "min") else {})
    plain = jax.jit(functools.partial(with_gradients, plain_ops.gather_segment_reduce, **options))
    expected = plain(np.float64(data), np.float64(factors), *ends)
    for implementation in paths():
        op = functools.partial(jaxops.gather_segment_reduce, implementation=implementation)
        assert_close(
            jax.jit(functools.partial(with_gradients, op, **options))(data, factors, *ends),
            expected,
        )


def test_weights_that_all_the_edges_share():
    data, factors, sources, targets = graph((2, 8), (1, 8), "f", edges=1)
    expected = with_gradients(plain_ops.gather_segment_reduce, data, factors, sources, targets)
    assert_close(
        with_gradients(jaxops.gather_segment_reduce, data, factors, sources, targets), expected
    )
    grad = np.round(random_like(np.zeros(data.shape))).astype("f")
    assert_close(
        jaxops.gather_segment_reduce_bp(data, sources, targets, grad, NODES, weights=factors),
        expected[1],
    )


@pytest.mark.skipif("native" not in paths(), reason="it is about the kernels")
def test_they_are_not_written_out():
    arrays = graph((3, 16), (1, 16), "f")
    run = jax.jit(functools.partial(with_gradients, jaxops.gather_segment_reduce))
    text = run.lower(*arrays).as_text()
    assert [size in text for size in (f"<{EDGES}x16x", f"<{EDGES}x3x16x", f"<{EDGES}x48x")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.medium)])
def test_repeats_that_overflow_and_cancel(dtype, x64):
    big = float(np.finfo(dtype).max) / 4
    data, grad = np.full((1, 2, 8), big, dtype), np.tile(np.array([[[10], [-9]]], dtype), 8)
    for implementation in paths():
        options = {"weights": np.ones((1, 1, 8), dtype), "implementation": implementation}
        _, dweights = jaxops.gather_segment_reduce_bp(data, [0], [0], grad, **options)
        assert_close(dweights, np.full((1, 1, 8), big))
