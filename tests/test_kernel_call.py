"""How arrays and options reach a kernel: by name, checked, and shared across a batch."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import cpu_library, kernel_call
from tests import numpy_ops
from tests.helpers import assert_close, kernel_calls

X = np.float32([3, 4, 0, 12]).reshape(1, 4, 1)
FORWARDS = {"exclusive": False, "reverse": False}


@pytest.fixture(autouse=True)
def _loaded():
    assert jaxops.has_native_kernels()


def call_kernel(name, operands, results, **options):
    return jax.jit(lambda xs: kernel_call.call_kernel(name, xs, results, **options))(operands)


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_the_order_of_the_names_does_not_matter():
    for names in itertools.permutations(["value", "scale", "root"]):
        results = call_kernel("reduce_norm2", {"x": X}, dict.fromkeys(names, like(1, 1)))
        assert {name: x.item() for name, x in results.items()} == {
            "value": 13,
            "scale": 8,
            "root": 13 / 8,
        }


def test_a_float_option_arrives_whole():
    operands = {"x": X, "bound": np.float32([[2]])}
    results = call_kernel("clip_by_norm", operands, {"value": like(1, 4, 1)}, norm_divisor=3.25)
    assert_close(results["value"], X / 2)


def test_the_packed_scan_of_a_stored_executable_still_restarts():
    """Its operands have these names and types."""
    operands = dict.fromkeys(["x", "delta", "b", "c"], np.ones((1, 4, 1), "f"))
    operands |= {"a": np.zeros((1, 1), "f"), "restarts": np.array([[False, False, True, False]])}
    results = call_kernel("selective_scan", operands, {"y": like(1, 4, 1)})
    assert results["y"].ravel().tolist() == [1, 2, 1, 2]


def _graph(data, batch):
    ids = np.zeros((*batch, 4), "i")
    return {"data": np.ones(data, "f"), "source_ids": ids, "segment_ids": ids}


@pytest.mark.parametrize(
    ("name", "operands", "value", "options", "cause"),
    [
        ("cumprod", {"x": X}, like(1, 9, 1), FORWARDS, "value has the wrong size"),
        ("cumprod", {"x": X}, like(1, 4, 1, dtype="int32"), FORWARDS, "value has the wrong dtype"),
        ("cumprod", {"x": X.ravel()}, like(4), FORWARDS, "x has too few axes"),
        ("cumprod", {"x": X.astype("i")}, like(1, 4, 1), FORWARDS, "x has the wrong dtype"),
        ("cumprod", {"y": X}, like(1, 4, 1), FORWARDS, "x is missing"),
        ("cumprod", {"x": X}, like(1, 4, 1), {"reverse": False}, "exclusive is missing"),
        ("cumprod", {"x": X, "restarts": X}, like(1, 4, 1), FORWARDS, "restarts is not known"),
        ("cumprod", {"x": X}, like(1, 4, 1), FORWARDS | {"ddof": 1}, "ddof is not known"),
        (
            "cumprod",
            {"x": X},
            like(1, 4, 1),
            FORWARDS | {"reverse": 0.5},
            "reverse has the wrong type",
        ),
        (
            "segment_sum",
            {"x": X[0], "segment_ids": np.zeros(9, "i")},
            like(1, 1),
            {"num_segments": 1},
            "x has the wrong size",
        ),
        (
            "gather_segment_sum",
            _graph((2, 5, 1), [3]),
            like(3, 1, 1),
            {"num_segments": 1},
            "data has the wrong size",
        ),
        (
            "gather_segment_sum",
            _graph((5, 1), [3]),
            like(3, 1, 1),
            {"num_segments": 1},
            "data has the wrong size",
        ),
    ],
)
def test_a_malformed_call_is_an_error(name, operands, value, options, cause):
    with pytest.raises(Exception, match=f"jaxops_{name}: {cause}"):
        jax.block_until_ready(call_kernel(name, operands, {"value": value}, **options))


def test_a_result_that_a_kernel_would_not_write_is_an_error():
    with pytest.raises(Exception, match="jaxops_cumprod: total is not known"):
        results = dict.fromkeys(["value", "total"], like(1, 4, 1))
        jax.block_until_ready(call_kernel("cumprod", {"x": X}, results, **FORWARDS))


@pytest.mark.parametrize("reduction", ["sum", "max"])
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0), (None, None)], ids=str)
def test_a_table_that_either_of_two_batches_shares_is_not_copied(axes, reduction):
    rng = np.random.default_rng(0)
    own_batch = [size for size, axis in zip((3, 2), axes, strict=True) if axis == 0]
    table, weights = rng.standard_normal((*own_batch, 7, 9), "f"), rng.random((3, 2, 6), "f")
    sources, targets = rng.integers(7, size=(3, 2, 6)), np.array([0, 1, 1, 0, -1, 1])

    def bags(op, table, sources, weights):
        return op(table, sources, targets, num_segments=2, reduction=reduction, weights=weights)

    def with_gradient(table, sources, weights):
        output, pull = jax.vjp(
            lambda w: bags(jaxops.gather_segment_reduce, table, sources, w), weights
        )
        return output, pull(jnp.ones_like(output))[0]

    nested = jax.vmap(jax.vmap(with_gradient, (axes[1], 0, 0)), (axes[0], 0, 0))
    lowered = jax.jit(nested).lower(table, sources, weights)
    outputs, gradients = lowered.compile()(table, sources, weights)
    for index in np.ndindex(3, 2):
        own = table[tuple(i for i, axis in zip(index, axes, strict=True) if axis == 0)]
        expected = bags(numpy_ops.gather_segment_reduce, own, sources[index], weights[index])
        rows = own[sources[index]]
        counts = (targets >= 0)[:, None] & (
            (reduction == "sum") | (rows * weights[index][:, None] == expected[targets])
        )
        assert_close((outputs[index], gradients[index]), (expected, (rows * counts).sum(1)))
    assert kernel_calls(lowered.as_text())
    calls = [line for line in lowered.as_text().splitlines() if kernel_calls(line)]
    passed = "x".join(
        str(size if axis == 0 else 1) for size, axis in zip((3, 2), axes, strict=True)
    )
    # The table is the one operand with 7 rows. It may have an axis for its one head.
    operands = "".join(line.rpartition("->")[0] for line in calls)
    tables = re.findall(r"tensor<([\dx]*)x7x(?:1x)?9xf32>", operands)
    assert len(tables) >= 2
    assert set(tables) <= {passed, f"{passed}x1"}


@pytest.mark.parametrize(("examples", "rows"), [(5000, 7), (3, 40_000)])
def test_shared_ids_are_not_copied_for_small_examples_or_for_large(examples, rows):
    rng = np.random.default_rng(0)
    data, ids = rng.integers(9, size=(examples, rows)).astype("f"), rng.integers(-1, 4, rows, "i")
    total = jax.jit(jax.vmap(lambda x, ids: jaxops.segment_sum(x, ids, 4), (0, None)))
    np.testing.assert_array_equal(total(data, ids), data @ (ids[:, None] == np.arange(4)))
    assert f"{examples}x{rows}xi32" not in total.lower(data, ids).as_text()


def test_a_batch_that_does_not_broadcast_is_an_error():
    operands = {"x": np.ones((2, 1, 4, 1), "f")}
    call = kernel_call._Call(
        "cumprod", ("x",), (("value", like(3, 1, 4, 1)),), tuple(FORWARDS.items()), 1, None
    )
    with pytest.raises(Exception, match="x does not broadcast to the batch"):
        jax.block_until_ready(
            jax.jit(lambda x: kernel_call._kernel_p.bind(x, call=call))(operands["x"])
        )


def test_working_memory_is_counted():
    data, ids = np.ones((1000, 8), "f"), np.arange(1000, dtype="i")
    cpu_library.take_peak_bytes()
    jaxops.segment_sum(data, ids).block_until_ready()
    assert data.size * 8 <= cpu_library.take_peak_bytes() < data.size * 9  # a table of doubles
    assert cpu_library.take_peak_bytes() == 0
