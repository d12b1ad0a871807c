"""No example adds more than the bound, or much less than exact clipping would add."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxops
from jaxops._core import primitives
from jaxops._core.target import Target
from jaxops._ops.per_example.clipping import cancelling as careful_path
from tests.helpers import FORMS_OF, assert_close, optimised
from tests.per_example import bilinear, cancelling, clipped_sum, factored_names, norm_of, normal


@pytest.fixture(params=["own", "tpu"])
def each_form(request, monkeypatch):
    """This device's, and a TPU's, which has no float64."""
    if request.param == "tpu":
        monkeypatch.setattr(primitives, "Target", lambda _, **flags: Target("tpu", **flags))
    jax.clear_caches()
    yield
    jax.clear_caches()


def added_by_each(left, right, bound, dtype="float32"):
    """The norm that each example adds alone, with the whole batch still present."""
    step = jaxops.clipped_grad(bilinear, bound)
    arrays = [
        jnp.asarray(x, dtype) for x in (np.zeros((left.shape[-1], right.shape[-1])), left, right)
    ]
    assert factored_names(bilinear, *arrays)
    flags = np.eye(len(left), dtype=bool)
    run = optimised(lambda where, *arrays: step(*arrays, where=where).grads, flags[0], *arrays)
    return np.array([norm_of(run(where, *arrays)) for where in flags])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_bound_holds_where_tokens_cancel(dtype):
    sizes = 10.0 ** np.arange(12)[:, None, None, None]
    gaps = 10.0 ** -np.arange(9)[:, None, None]
    left = np.tile(normal(1, 40), (12, 9, 4, 1)) * np.array([1, 3, -7, 3])[:, None] * sizes
    right = normal(1, 50) + gaps * normal(12, 9, 4, 50)
    added = added_by_each(left.reshape(-1, 4, 40), right.reshape(-1, 4, 50), 1.0, dtype)
    assert added.max() <= 1 + 1e-6
    assert added[::9].min() > 0.99  # those that barely cancel


def test_the_bound_holds_where_the_sum_rounds_one_way():
    """Beside the first token, each 9 rounds up to 16 and each -7 to 0."""
    steps = np.array([2**27, *[9, -7] * 14, -(2**27)], "f")
    left, right = np.ones((1, 30, 200)), np.tile(steps[:, None], (1, 1, 200))
    assert 0 < added_by_each(left, right, 28.0 * 200)[0] <= 28 * 200


def test_cancelling_tokens_leave_the_other_examples_alone():
    left, right = normal(9, 2, 40), normal(9, 2, 50) / 50
    left[4, 1], right[4] = left[4, 0], right[4, 0] * np.array([[1e12], [-1e12]])
    step, is_it = jaxops.clipped_grad(bilinear, 1.0), np.arange(9) == 4
    everyone, alone, others = (
        step(np.zeros((40, 50), "f"), left, right, where=where).grads
        for where in (is_it | ~is_it, is_it, ~is_it)
    )
    assert norm_of(alone) <= 1 + 1e-6  # it is rounding, as an ordinary gradient would be
    assert norm_of(everyone - alone - others) < 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("each_form")
def test_a_gradient_that_is_formed_is_clipped_exactly():
    left, right = cancelling(4, 200, 300, [1e-5, 1e-6, 1e-7])
    bound = min(map(norm_of, left.mT.astype(float) @ right)) / 2
    assert_close(added_by_each(left, right, bound), np.full(3, bound), 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("each_form")
def test_norms_are_as_good_as_those_of_an_ordinary_gradient():
    """Whether an example is clipped, far under the bound or left out."""
    left, right = cancelling(4, 200, 300, [0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
    exact, ordinary = (left.mT.astype(dtype) @ right for dtype in (float, "f"))
    norms, room = (np.linalg.norm(x, axis=(1, 2)) for x in (exact, ordinary - exact))
    step = jax.jit(lambda bound, *xs, **kw: jaxops.clipped_grad(bilinear, bound)(*xs, **kw))
    for bound, flag in [(1e-6, True), (1e6, True), (np.inf, True), (1.0, False)]:
        result = step(bound, np.zeros((200, 300), "f"), left, right, where=np.full(6, flag))
        assert (np.abs(result.norms - norms) < room + 1e-4 * norms).all()
        assert result.grads.any() == flag


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lookups_in_a_half_table_do_not_stall(dtype):
    def loss(table, ids):
        return sum(jaxops.gather(table, ids + k).astype("f").sum() for k in (0, 1))

    table, ids = jnp.zeros((9000, 2), dtype), np.zeros((1, 3072), int)
    assert not factored_names(loss, table, ids)
    assert_close(jaxops.clipped_grad(loss, np.inf)(table, ids).grads[:2], np.full((2, 2), 3072))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 3])
def test_squares_that_overflow_or_underflow(tokens):
    powers = np.array([[30, 0], [0, 30], [17, 17], [-30, 35], [35, -30], [-12, -12], [35, 0]])
    left, right = (
        normal(7, tokens, n) * 10.0 ** p[:, None, None]
        for n, p in zip((40, 50), powers.T, strict=True)
    )
    left, right = left.astype("f"), right.astype("f")
    grads = list(np.einsum("btm,btn->bmn", left, right, dtype=float))
    result = jaxops.clipped_grad(bilinear, 1e-3)(np.zeros((40, 50), "f"), left, right)
    assert_close(result.norms, np.array(list(map(norm_of, grads))), of_largest=0)
    assert_close(result.grads, clipped_sum(grads, 1e-3))


@pytest.mark.slow
def test_cancelling_tokens_whose_sizes_lie_in_opposite_factors():
    left, right = normal(1, 1, 40) * [[1e30], [-1]], normal(1, 1, 50) * [[1e-10], [1e20]]
    assert_close(added_by_each(left, right, 1e-12), np.full(1, 1e-12), 1e-6)


@pytest.mark.slow
@given(st.integers(0, 2**32), st.floats(0, 30), st.floats(0, 8), st.floats(-6, 6))
def test_no_example_adds_more_than_the_bound(seed, size, depth, bound):
    left = normal(1, 40, seed=seed) * np.array([[1], [1], [-2]]) * 10**size
    right = normal(1, 50, seed=seed) + normal(3, 50, seed=seed) / 10**depth
    assert 0 < added_by_each(left[None], right[None], 10**bound)[0] <= 10**bound * (1 + 1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("each_form")
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(2, 48, 60), (16, 100, 9000), pytest.param(400, 1900, 2100, marks=pytest.mark.full)],
)
def test_an_example_keeps_its_share_however_its_tokens_cancel(tokens, rows, columns):
    left, right = cancelling(tokens, rows, columns, [0.03, 1e-2, 2e-3, 1e-3, 2e-4])
    w, flags = np.zeros((rows, columns), "f"), np.eye(len(left), dtype=bool)
    assert factored_names(bilinear, w, left, right)
    step = jax.jit(lambda bound, *xs, **kw: jaxops.clipped_grad(bilinear, bound)(*xs, **kw))
    for index, where in enumerate(flags):
        exact = left[index].T.astype(float) @ right[index]
        norm = norm_of(exact)
        for bound in (norm / 7, norm * 1.001):  # one just under the bound is not shrunk either
            grads, norms, _ = step(bound, w, left, right, where=where)
            assert norm_of(grads) <= bound * (1 + 1e-6)
            assert norm_of(grads - exact * min(1, bound / norm)) < 0.005 * min(bound, norm)
            assert_close(norms[index], norm, 2e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("each_form")
def test_examples_in_doubt_among_others_and_with_tied_weights():
    def loss(params, x, ids, grad):
        hidden = (x + params["table"][ids]) * params["scale"]
        return bilinear(params["table"].T, hidden, grad) + x[0] @ params["head"] @ grad[0] * 1e-5

    x, grad = cancelling(4, 48, 300, [0.3, 2e-4, 0.1, 3e-4, 5e-4, 0.2])
    params = {"table": np.zeros((300, 48), "f"), "head": np.zeros((48, 300), "f")}
    params["scale"], ids = np.ones(48, "f"), np.tile([5, 7, 5, 7], (6, 1))
    where = np.arange(6) != 3
    assert factored_names(loss, params, x, ids, grad) == {"table", "head"}
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, (params, x, grad))
        each = [jax.grad(loss)(wide[0], wide[1][i], ids[i], wide[2][i]) for i in range(6)]
    expected = clipped_sum([jax.device_get(each[i]) for i in np.flatnonzero(where)], 0.01)
    grads = jaxops.clipped_grad(loss, 0.01)(params, x, ids, grad, where=where).grads
    assert_close(grads, expected, 3e-3)


@pytest.mark.slow
def test_no_example_changes_how_another_is_scaled():
    """The first is nearly in doubt, and the others are. Tensor cores need more allowance."""
    left, right = cancelling(2, 400, 400, [0.17 if FORMS_OF else 0.1, 1e-2, 2e-4])
    right[0, :, 200:] = right[1:, :, :200] = 0  # so that their gradients do not overlap
    step, w = jaxops.clipped_grad(bilinear, 1e-3), np.zeros((400, 400), "f")
    alone, together = (step(w, left, right, where=[1, flag, flag]).grads for flag in (0, 1))
    assert 0.9975e-3 < norm_of(alone) < 0.9995e-3
    np.testing.assert_array_equal(alone[:, :200], together[:, :200])


@pytest.mark.slow
def test_a_wide_output_layer_is_measured_closely_at_once(monkeypatch):
    """Its inputs share a mean, as a language model's do. A second look would cost time."""
    monkeypatch.setattr(careful_path, "_LEAST_SHARE_KEPT", 0)
    states, labels = 3 + normal(1, 128, 320), np.arange(128)[None] * 389

    def loss(w, states, labels):
        return -jax.nn.log_softmax(states @ w)[np.arange(128), labels].mean()

    grads = jaxops.clipped_grad(loss, 1.0)(np.zeros((320, 50_257), "f"), states, labels).grads
    jax.clear_caches()
    assert 0.9975 < norm_of(grads) <= 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_sum_for_half_parameters_is_float32(dtype):
    step, ones = jaxops.clipped_grad(lambda w, x: w * x, 1.0), np.ones(4096, "f")
    sums = [step(jnp.zeros((), dtype), x).grads for x in (ones, ones[1:])]
    assert [(x.dtype, x.item()) for x in sums] == [(np.float32, 4096), (np.float32, 4095)]


_ROOT = np.float32(1.2345)
# Each takes the parameters, 4 tokens of 40, and an id for each token.
_LAYERS = {
    "dense": lambda p, x, ids: jnp.tanh(x @ p["w"] + p["b"]),
    "twice": lambda p, x, ids: x + jnp.sin(x @ p["w"]) @ p["w"].T,
    "scaled": lambda p, x, ids: x * p["b"] * x,
    "lookup": lambda p, x, ids: x + p["table"][ids],
    "tied": lambda p, x, ids: (x @ p["table"].T)[:, :40] * p["table"][ids],
    # At the root, this gradient is zero or a rounding error, as XLA happens to round it.
    "root": lambda p, x, ids: x + p["c"] @ (x[0, :3] ** 3 - _ROOT**3) * jnp.arange(4)[:, None],
}


@pytest.mark.slow
@settings(max_examples=settings().max_examples ** 2 // 6)  # 2 models in the gate, 66 in full
@given(
    layers=st.lists(st.sampled_from(sorted(_LAYERS)), min_size=1, max_size=3),
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    depth=st.integers(0, 8),
    bound=st.sampled_from([1e-12, 1e-3, 1.0]),
    seed=st.integers(0, 999),
)
@example(layers=["tied", "twice"], dtype="bfloat16", depth=2, bound=1e-3, seed=0)
def test_removing_an_example_moves_the_sum_by_no_more_than_the_bound(
    layers, dtype, depth, bound, seed
):
    """The loss ranks two tokens against two others, which differ in their `depth`-th digit."""

    def loss(params, x, ids):
        for name in layers:
            x = _LAYERS[name](params, x, ids)
        return np.float32([1, 1, -1, -1]) @ x.astype("f") @ normal(40)

    shapes = {"w": (40, 40), "b": (40,), "c": (3,), "table": (90, 40)}
    params = {
        key: jnp.asarray(normal(*shape, seed=seed) / 6, dtype) for key, shape in shapes.items()
    }
    x = np.tile(normal(4, 2, 40, seed=seed), (1, 2, 1)) + normal(4, 4, 40, seed=seed) * 0.1**depth
    x[:2, 0, :3] = x[:2, 2, :3] = _ROOT
    ids = np.tile(np.random.default_rng(seed).integers(90, size=(4, 2), dtype=np.int32), 2)
    step, everyone = jaxops.clipped_grad(loss, bound), np.ones(4, bool)
    batch = jnp.asarray(x, dtype), ids
    run = optimised(lambda where, *xs: step(*xs, where=where).grads, everyone, params, *batch)
    whole = run(everyone, params, *batch)
    for own in np.eye(4, dtype=bool):
        assert norm_of(run(own, params, *batch)) <= bound * (1 + 1e-6)
        rest = run(~own, params, jnp.where(own[:, None, None], np.nan, batch[0]), ids)
        # The others are rounded anew, by up to 2**-24 of tokens that are 2**10 times the bound.
        assert norm_of(jax.tree.map(np.subtract, whole, rest)) <= bound * (1 + 4 * 2**-14)


own_forms_only = pytest.mark.skipif(
    bool(FORMS_OF), reason="a CPU fuses across the barrier of the other platforms"
)


@own_forms_only
@pytest.mark.parametrize("size", [3, 8])
def test_a_gradient_that_is_only_rounding(size):
    """Measured as zero in one pass and rounded otherwise in the next, it would go unclipped."""
    step = jaxops.clipped_grad(lambda w, x: w @ (x**3 - _ROOT**3), 1e-12)
    arrays = np.arange(4) == 0, np.zeros(size, "f"), np.full((4, size), _ROOT)
    run = optimised(lambda where, *xs: step(*xs, where=where).grads, *arrays)
    assert norm_of(run(*arrays)) <= 1e-12 * (1 + 1e-6)


@own_forms_only
@pytest.mark.parametrize(("columns", "copies"), [(0, 1), (30, 2), (50, 2)])
def test_what_is_measured_is_not_computed_again_to_be_added(columns, copies):
    """XLA may round each copy in its own way. A factor has one more, which only finds its peak."""

    def loss(w, x, y):
        cheap = jnp.floor(x)
        return (cheap @ w * y).sum() if columns else cheap[0] @ w[:, 0]

    arrays = np.zeros((40, columns or 1), "f"), normal(4, 1, 40), normal(4, 1, columns or 1)
    step = jaxops.clipped_grad(loss, 1.0)
    text = optimised(lambda *xs: step(*xs).grads, *arrays).as_text()
    assert 1 <= len(re.findall(r"\[4,[\d,]*40[\d,]*\]\S* floor\(", text)) <= copies
