"""The graph ops on graphs large enough to reach each of their kernels' layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import numpy_ops
from tests.helpers import assert_close, kernel_calls
from tests.records import both_paths

# A head narrower than a vector, as wide as one, with a tail, and wider than a staged block.
HEADS = [(5, 1), (7, 3), (3, 4), (8, 8), (2, 12), (4, 32), (2, 300)]


def graph(heads, nodes=300, edges=4000, dtype="float32", is_sorted=False):
    """Small whole numbers, so that every sum is exact in any order. Some edges are dropped."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(-2, 3, (2, nodes, *heads)).astype(dtype)
    sources, targets = rng.integers(-1, nodes + 1, (2, edges), np.int32)
    weights = rng.integers(-2, 3, (edges, *heads[:-1])).astype(dtype)
    return x, y, sources, np.sort(targets) if is_sorted else targets, weights


def summed(data, sources, targets, weights):
    kept = (np.minimum(sources, targets) >= 0) & (np.maximum(sources, targets) < len(data))
    total = np.zeros(data.shape)
    messages = data[sources[kept]].astype(float) * weights[kept, ..., None].astype(float)
    np.add.at(total, targets[kept], messages)
    return total


def assert_rounded_once(results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.float64(got), np.float64(want.astype(got.dtype)))


def check_scores_and_sums(x, y, sources, targets, weights, **options):
    scores = numpy_ops.gather_dot(x.astype(float), y.astype(float), sources, targets)
    along, against = summed(x, sources, targets, weights), summed(y, targets, sources, weights)

    def aggregate(x, weights):
        return jaxops.gather_segment_reduce(x, sources, targets, len(x), weights=weights, **options)

    result, backward = jax.vjp(aggregate, x, weights)
    assert_rounded_once([result, *backward(y)], [along, against, scores])
    result, backward = jax.vjp(lambda *t: jaxops.gather_dot(*t, sources, targets, **options), x, y)
    assert_rounded_once([result, *backward(weights)], [scores, against, along])


@pytest.mark.slow
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_heads_of_each_width(heads, dtype, x64):
    check_scores_and_sums(*graph(heads, dtype=jnp.dtype(dtype)), implementation="native")


@pytest.mark.parametrize("heads", [(7, 3), (2, 2, 8)], ids=str)
def test_heads_on_the_portable_path(heads):
    check_scores_and_sums(*graph(heads), implementation="xla")


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_graph_too_large_for_private_tables(is_sorted):
    check_scores_and_sums(*graph((2, 8), 9000, 150_000, is_sorted=is_sorted))


@pytest.mark.parametrize("order", ["random", "sorted", "sorted but for the last"])
def test_a_large_graph_with_no_dropped_edge(order):
    rng = np.random.default_rng(0)
    data = rng.integers(9, size=(9000, 8)).astype("f")
    sources, targets = rng.integers(9000, size=(2, 250_000))
    if order != "random":
        targets = np.roll(np.sort(targets), 0 if order == "sorted" else -1)
    expected = summed(data, sources, targets, np.ones(len(sources)))
    assert np.array_equal(jaxops.gather_segment_reduce(data, sources, targets), expected)
    assert np.array_equal(jaxops.gather_bp(data, targets, data[sources]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["max", "min", "mean"])
@pytest.mark.parametrize("heads", [(7, 3), (8, 8), (2, 12)], ids=str)
def test_each_head_is_an_op_of_its_own(reduction, heads):
    """Whole numbers tie often, so the gradients' shares are compared too."""
    x, grad, sources, targets, weights = graph(heads)
    fill = {} if reduction == "mean" else {"fill_value": 0.0}

    def run(x, weights, grad, implementation):
        options = {"reduction": reduction, "implementation": implementation, **fill}
        result, backward = jax.vjp(
            lambda x, w: jaxops.gather_segment_reduce(
                x, sources, targets, len(x), weights=w, **options
            ),
            x,
            weights,
        )
        return result, *backward(grad)

    apart = [run(x[:, h], weights[:, h], grad[:, h], "xla") for h in range(heads[0])]
    expected = tuple(np.stack(parts, 1) for parts in zip(*apart, strict=True))
    assert_close(run(x, weights, grad, "native"), expected)


@both_paths
def test_products_that_overflow_and_cancel(implementation):
    x = np.float32([[2.0**100, 2.0**100, 0, 0]] * 2).reshape(2, 1, 4)
    y = np.float32([[2.0**30, -(2.0**30), 0, 0], [2.0**-90, 2.0**-90, 1, 1]]).reshape(2, 1, 4)
    scores = jaxops.gather_dot(x, y, [0, 1], [0, 1], implementation=implementation)
    assert_close(scores, np.array([[0], [2048]]), 0)


@both_paths
def test_a_dropped_edge_keeps_nan_out(implementation):
    table = np.float32([[np.nan, np.inf], [1, 2]])
    options = {"implementation": implementation}
    ends = [0, 1, -1], [2, 1, 0]
    assert_close(jaxops.gather(table, [-1, 1, 2], **options), np.array([[0, 0], [1, 2], [0, 0]]), 0)
    assert_close(jaxops.gather_dot(table, table, *ends, **options), np.array([0, 5, 0]), 0)
    for gradient in jaxops.gather_dot_bp(table, table, *ends, [np.nan, 3, np.inf], **options):
        assert_close(gradient, np.array([[0, 0], [3, 6]]), 0)


@both_paths
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_gradient_of_a_hub_does_not_stall_in_half_precision(dtype, implementation):
    table, hub = jnp.ones((2, 8), dtype), np.zeros(8192, np.int32)
    options = {"implementation": implementation}
    expected = np.float32([[8192] * 8, [0] * 8])
    gradients = (
        jaxops.gather_bp(table, hub, jnp.ones((8192, 8), dtype), **options),
        *jaxops.gather_dot_bp(table, table, hub, hub, jnp.ones(8192, dtype), **options),
    )
    assert_rounded_once(gradients, [expected] * 3)


def test_a_table_shared_under_vmap_gets_one_gradient():
    table, _, sources, _, _ = graph((8,), nodes=301, edges=13 * 20)

    def loss(table):
        return jnp.square(jax.vmap(jaxops.gather, (None, 0))(table, sources.reshape(13, 20))).sum()

    step = jax.jit(jax.grad(loss)).lower(table).compile()
    assert_close(step(table), 2 * summed(table, sources, sources, np.ones(len(sources))), 0)
    assert "13,301,8" not in step.as_text()


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_attention_holds_no_array_of_edges_by_features(reduction):
    nodes, edges, heads, width = 20_000, 250_000, 4, 16

    def loss(x, sources, targets):
        scores = jaxops.gather_dot(x, jnp.sin(x), sources, targets)
        weights = jaxops.segment_softmax(scores, targets, nodes)
        options = {"reduction": reduction, "weights": weights}
        return jnp.sin(jaxops.gather_segment_reduce(x, sources, targets, nodes, **options)).sum()

    x = jax.ShapeDtypeStruct((nodes, heads, width), "float32")
    ids = jax.ShapeDtypeStruct((edges,), "int32")
    step = jax.jit(jax.grad(loss)).lower(x, ids, ids).compile()
    assert kernel_calls(step.as_text())
    assert f"[{edges},{heads}]" in step.as_text()
    assert f"[{edges},{heads},{width}]" not in step.as_text()
    assert f"[{edges},{heads * width}]" not in step.as_text()
