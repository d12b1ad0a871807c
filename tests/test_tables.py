"""A few rows of a large table cost what those rows do, and give what indexing gives."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import plain_ops
from tests.helpers import (
    FORMS_OF,
    assert_close,
    check_kernel_against_float64,
    optimised,
    random_like,
    squash,
)
from tests.records import BY_NAME, both_paths
from tests.samples import Sample

on_a_cpu = pytest.mark.skipif(bool(FORMS_OF), reason="it is about what XLA does for a CPU")
ROWS = 4000
TABLE = random_like(np.zeros((ROWS, 6), "f"))
IDS = np.int32([[7, ROWS - 1, 7, -1, 0, 7], [ROWS, 3, 0, -(2**31), 3, 7]])
SEGMENTS, WEIGHTS = np.int32([0, 1, 1, 0, 0, 1]), np.linspace(-1, 2, 6, dtype="f")


def _messages(reduction):
    return lambda function, table, other, ids: function("gather_segment_reduce")(
        table, ids, SEGMENTS, num_segments=2, reduction=reduction, weights=other[0] + WEIGHTS
    )


# Each takes a function from a name to an op, two tables, and ids.
READERS = {
    "gather": lambda function, table, other, ids: function("gather")(table, ids),
    "gather_dot": lambda function, table, other, ids: function("gather_dot")(
        table, other, ids, ids[::-1]
    ),
    "mean": _messages("mean"),
    "max": _messages("max"),
}
each_reader = pytest.mark.parametrize(
    "read",
    [
        pytest.param(f, id=k, marks=[] if k == "gather" else pytest.mark.medium)
        for k, f in READERS.items()
    ],
)


def _in_a_loop(read):
    def loss(table):
        return lax.scan(lambda total, ids: (total + squash(read(table, ids)), None), 0.0, IDS)[0]

    return jax.value_and_grad(loss)


@both_paths
@each_reader
def test_repeated_and_dropped_ids_in_a_loop_and_under_vmap(read, implementation):
    def run(function, table):
        def bound(table, ids):
            return read(function, table, table, ids)

        batched = jax.grad(lambda table: squash(jax.vmap(bound, (None, 0))(table, IDS)))
        return _in_a_loop(bound)(table), batched(table)

    with jax.enable_x64():
        expected = jax.jit(lambda table: run(partial(getattr, plain_ops), table))(np.float64(TABLE))

    def ours(name):
        return partial(getattr(jaxops, name), implementation=implementation)

    assert_close(jax.jit(partial(run, ours))(TABLE), expected)


@both_paths
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_a_repeated_row_is_rounded_once(dtype, implementation):
    grad = np.array([[3e38], [3e38], [-3e38], [256], [1], [1]]).astype(dtype)
    table, ids = np.zeros((ROWS, 1), dtype), [5, 5, 5, 9, 9, 9]
    expected = table.copy()
    expected[[5, 9], 0] = grad[0, 0], 258
    assert np.array_equal(
        jaxops.gather_bp(table, ids, grad, implementation=implementation), expected
    )


def _temporary_bytes(function, table):
    return optimised(function, table).memory_analysis().temp_size_in_bytes


@on_a_cpu
@each_reader
def test_a_table_that_is_computed_is_computed_only_where_it_is_read(read):
    def run(table):
        return read(partial(getattr, jaxops), table.astype(jnp.bfloat16), TABLE[:9], IDS[0])

    assert _temporary_bytes(run, TABLE) < TABLE.nbytes / 10


@on_a_cpu
@both_paths
def test_a_loop_holds_no_table_for_each_step(implementation):
    def read(table, ids):
        return jaxops.gather(table, ids, implementation=implementation)

    assert _temporary_bytes(_in_a_loop(read), TABLE) < TABLE.nbytes / 10


@on_a_cpu
def test_neither_a_complex_table_nor_the_gradient_of_a_half_type_is_copied():
    def gradient(table):
        return jax.grad(lambda table: abs(jaxops.gather(table, IDS)).sum())(table)

    for dtype in (np.complex64, jnp.bfloat16):
        assert _temporary_bytes(gradient, TABLE.astype(dtype)) < TABLE.nbytes / 10


_AXES = [(None, None), (0, None), (None, 0)]  # of the two tables


@both_paths
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        pytest.param(*pair, marks=[] if pair == (_AXES[2], _AXES[0]) else pytest.mark.full)
        for pair in itertools.product(_AXES, _AXES)
    ],
)
def test_the_tables_of_gather_dot_under_two_vmaps(outer, inner, implementation):
    shapes = [
        (*[2] * (first is not None), *[3] * (second is not None), rows, 4)
        for first, second, rows in zip(outer, inner, (5, 6), strict=True)
    ]
    tables = random_like([np.zeros(shape, "f") for shape in shapes])
    ids = np.random.default_rng(0).integers(-1, 7, (2, 2, 3, 9), np.int32)

    def derivatives(dot):
        batched = jax.vmap(jax.vmap(dot, (*inner, 0, 0)), (*outer, 0, 0))
        gradient = jax.grad(lambda tables: squash(batched(*tables, *ids)))
        return jax.jit(lambda tables: jax.jvp(gradient, [tables], [jax.tree.map(jnp.cos, tables)]))

    with jax.enable_x64():
        expected = derivatives(plain_ops.gather_dot)(jax.tree.map(np.float64, tables))
    ours = derivatives(lambda *arrays: jaxops.gather_dot(*arrays, implementation=implementation))
    assert_close(ours(tables), expected)


@on_a_cpu
@pytest.mark.parametrize("shared", [0, 1])
def test_a_batch_of_gather_dot_gives_a_shared_table_one_gradient(shared):
    own, ids = random_like(np.zeros((50, 3, 6), "f")), np.ones((50, 4), np.int32)

    def loss(table):
        def scores(own, ids):
            return jaxops.gather_dot(*[table, own][:: 1 - 2 * shared], ids, ids)

        return squash(jax.vmap(scores)(own, ids))

    assert _temporary_bytes(jax.grad(loss), TABLE) < TABLE.nbytes


@on_a_cpu
@pytest.mark.parametrize("count", [96, 97])
@pytest.mark.parametrize(
    "name",
    [
        "segment_max",
        *(
            pytest.param(f"segment_{name}", marks=pytest.mark.medium)
            for name in ("prod", "stdev", "logsumexp")
        ),
    ],
)
def test_few_rows_on_both_sides_of_an_eighth_of_the_segments(name, count, x64):
    rng = np.random.default_rng(0)
    ids = np.int32([5, 90, 5, -1, 0, 97, 5, 0, 95, 90, 2**30, 0])
    sample = Sample(data=rng.standard_normal((12, 2)), segment_ids=ids, num_segments=count)
    if name == "segment_max":
        sample = sample.replace(fill_value=np.array(3.0))
    check_kernel_against_float64(BY_NAME[name], sample, ["float32"])
