"""`clipped_grad` equals `vmap(grad)` with clipping, and holds its bound under hostile examples."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxops
from tests.helpers import assert_close, optimised
from tests.per_example import (
    assert_matches_vmap,
    clipped_sum,
    factored_names,
    gradients_and_losses,
    norm_of,
)

medium = pytest.mark.medium


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f")


def conv(x, w, *args, **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, *args, dimension_numbers=numbers, **options)


def rows_of(w, ids):
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes  # JAX then asks for a sharding
    return w.at[ids].get(mode="fill", fill_value=0, out_sharding=jax.P() if is_explicit else None)


def recur(w, x):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), x[0], x)[0]


SQUARE, WIDE, TABLE = (48, 48), (48, 60), (200, 48)
# The name of each use of a parameter: its shape, whether it is factored, and the use itself.
# `x` is 3 tokens of 48, and `ids` are 6 ids with repeats, some of them out of range.
USES = {
    "matmul": (WIDE, True, lambda w, x, ids: x @ w),
    "one token": (WIDE, True, lambda w, x, ids: x[0] @ w),
    "lookup": (TABLE, True, lambda w, x, ids: rows_of(w, ids)),
    "tied": (TABLE, True, lambda w, x, ids: jnp.tanh(rows_of(w, ids)) @ w.T),
    "xw_plus_b": (WIDE, True, lambda w, x, ids: jaxops.xw_plus_b(x, w)),
    "scanned": (SQUARE, False, lambda w, x, ids: recur(w, x)),
}
MORE_USES = {
    "on the left": ((60, 48), True, lambda w, x, ids: w @ x[0]),
    "transposed": ((60, 48), True, lambda w, x, ids: jaxops.xw_plus_b(x, w, transpose_b=True)),
    "vmapped": (WIDE, True, lambda w, x, ids: jax.vmap(jaxops.xw_plus_b, (0, None))(x, w)),
    "einsum": (
        (5, 6, 7, 8),
        True,
        lambda w, x, ids: jnp.einsum("tij,aibj->tba", x.reshape(3, 6, 8), w),
    ),
    "for each head": (
        (24, 2, 30),
        True,
        lambda w, x, ids: jnp.einsum("thi,iho->tho", x.reshape(3, 2, 24), w),
    ),
    "rearranged": ((6, 48, 10), True, lambda w, x, ids: x @ w.transpose(1, 2, 0).reshape(WIDE)),
    "with a new axis": (WIDE, True, lambda w, x, ids: x[None] @ w[None]),
    "used twice": (SQUARE, True, lambda w, x, ids: jnp.tanh(x @ w) @ w.T + x @ w),
    "indexed": (TABLE, True, lambda w, x, ids: w[ids.reshape(2, 3)]),
    "jnp.take": (TABLE, True, lambda w, x, ids: jnp.take(w, ids, axis=0, fill_value=0)),
    "clamped": (TABLE, True, lambda w, x, ids: jnp.take(w, ids, axis=0, mode="clip")),
    "small ids": (TABLE, True, lambda w, x, ids: jnp.take(w, ids.astype("uint8"), 0, mode="clip")),
    "columns": ((4, 200, 5), True, lambda w, x, ids: w[:, ids]),
    "one id": (TABLE, True, lambda w, x, ids: w[ids[0]]),
    "each id": (TABLE, True, lambda w, x, ids: jax.vmap(lambda i: w[i])(ids)),
    "gather": (TABLE, True, lambda w, x, ids: jaxops.gather(w, ids)),
    "two lookups": (TABLE, True, lambda w, x, ids: w[ids] * w[ids[::-1]]),
    "scalars": ((200,), True, lambda w, x, ids: w[ids]),
    "convolved": (
        (3, 2, 4, 40),
        True,
        lambda w, x, ids: conv(x.reshape(1, 6, 6, 4), w, (3, 2), "SAME"),
    ),
    "dilated": (
        (2, 3, 12, 64),
        True,
        lambda w, x, ids: conv(
            x.reshape(2, 2, 3, 12),
            w,
            (2, 1),
            [(1, 2), (-1, 1)],
            lhs_dilation=(1, 2),
            rhs_dilation=(2, 1),
        ),
    ),
    "grouped": (
        (2, 2, 6, 64),
        False,
        lambda w, x, ids: conv(x.reshape(1, 3, 4, 12), w, (2, 2), "VALID", feature_group_count=2),
    ),
    "many tokens": ((4, 5), False, lambda w, x, ids: x.reshape(36, 4) @ w),
    "checkpointed": (WIDE, False, lambda w, x, ids: jax.checkpoint(lambda w: jnp.sin(x @ w))(w)),
    "in a branch": (
        WIDE,
        False,
        lambda w, x, ids: lax.cond(ids[0] > 99, jnp.dot, lambda x, w: 2 * x @ w, x, w),
    ),
    "decayed": (WIDE, False, lambda w, x, ids: x @ w + (w**2).mean()),
    "masked": (WIDE, False, lambda w, x, ids: x @ jnp.triu(w)),
    "sliced": (WIDE, False, lambda w, x, ids: x @ w[:, :50]),
    "broadcast": (WIDE, False, lambda w, x, ids: x[:, None] @ jnp.broadcast_to(w, (3, *WIDE))),
    "split two ways": (
        (48, 48, 2),
        False,
        lambda w, x, ids: (x @ w.reshape(48, 96)).sum() * (jnp.tile(x, 48) @ w.reshape(-1, 2)),
    ),
    "rows and columns": ((200, 200), False, lambda w, x, ids: w[ids] * w[:, ids].T),
    "elements": (TABLE, False, lambda w, x, ids: w[ids, ids % 48]),
    "windows": (TABLE, False, lambda w, x, ids: lax.dynamic_slice_in_dim(w, ids[0], 2)),
    "unused": (WIDE, False, lambda w, x, ids: x),
}
X = normal(4, 3, 48)
IDS = np.array([[3, 7, 3, 3, 199, 0], [250, 1, 2, -1, 5, 5], [120, 120, -300, 9, 8, 7], [4] * 6])


def model(name):
    """A loss that also has a layer which can always be factored, and its parameters."""
    shape, _, use = (USES | MORE_USES)[name]

    def loss(params, x, ids):
        hidden = jnp.tanh(x @ params["first"] + params["bias"])
        output = use(params["w"], hidden, ids)
        weights = normal(*output.shape)
        return (jnp.sin(output) * weights).sum() ** 2 + (hidden**2).mean()

    return loss, {"first": normal(*SQUARE) / 7, "bias": normal(48), "w": normal(*shape, seed=1) / 7}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*USES, *(pytest.param(n, marks=medium) for n in MORE_USES)])
def test_each_use_of_a_parameter(name):
    loss, params = model(name)
    assert_matches_vmap(loss, params, X, IDS)
    is_factored = (USES | MORE_USES)[name][1]
    assert factored_names(loss, params, X, IDS) == {"first", *["w"] * is_factored}


@pytest.mark.parametrize("name", ["matmul", "lookup", "tied"])
def test_no_gradient_is_formed_for_each_example(name):
    loss, params = model(name)
    rows, columns = params["w"].shape
    text = jax.jit(jaxops.clipped_grad(loss, 1.0)).lower(params, X, IDS).as_text()
    assert f"<{rows}x{columns}x" in text
    assert f"<4x{rows}x{columns}x" not in text
    assert f"<4x{columns}x{rows}x" not in text


def bilinear(w, left, right):
    """Its gradient is `left.T @ right`."""
    return ((left @ w) * right).sum()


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
    step = jaxops.clipped_grad(bilinear, 1.0)
    w = np.zeros((40, 50), "f")
    with_it, without = (step(w, left, right, where=np.arange(9) != i).grads for i in (-1, 4))
    assert norm_of(with_it - without) < 1e-3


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
    assert added_by_each(left, right, 1e-12)[0] <= 1e-12


@pytest.mark.slow
@given(st.integers(0, 2**32), st.floats(0, 30), st.floats(0, 8), st.floats(-6, 6))
def test_no_example_adds_more_than_the_bound(seed, size, depth, bound):
    left = normal(1, 40, seed=seed) * np.array([[1], [1], [-2]]) * 10**size
    right = normal(1, 50, seed=seed) + normal(3, 50, seed=seed) / 10**depth
    assert 0 < added_by_each(left[None], right[None], 10**bound)[0] <= 10**bound * (1 + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one token", "tied", pytest.param("lookup", marks=medium)])
@pytest.mark.parametrize("bound", [1.0, np.inf])
def test_what_is_left_out_or_not_finite_adds_nothing(name, bound):
    loss, params = model(name)
    x = X.copy()
    x[1, 0, 0], x[2, 0, 5] = np.nan, np.inf
    result = jaxops.clipped_grad(loss, bound)(params, x, IDS, where=[2, 0, 1, 0])
    grads, _ = gradients_and_losses(loss, params, X[:1], IDS[:1])
    assert_close(result.grads, clipped_sum(grads, bound), 5e-5)
    assert np.isfinite(result.norms).tolist() == [True, False, False, True]


def test_a_traced_bound():
    loss, params = model("matmul")
    step = jax.jit(lambda bound: jaxops.clipped_grad(loss, bound)(params, X, IDS).grads)
    assert_close(step(2.0), clipped_sum(gradients_and_losses(loss, params, X, IDS)[0], 2), 5e-5)
    assert norm_of(step(0.0)) == 0
    assert np.isnan(step(-1.0)["w"]).all()


@medium
@pytest.mark.parametrize("name", ["matmul", "tied"])
def test_other_dtypes(name):
    loss, params = model(name)

    def mixed(params, x, ids):
        halves = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, x))
        return loss(*halves, ids)

    assert factored_names(mixed, params, X, IDS) == {"first", "w"}
    assert_matches_vmap(mixed, params, X, IDS, tolerance=0.02)
    assert_matches_vmap(mixed, jax.tree.map(jnp.bfloat16, params), X, IDS, tolerance=0.02)
    with jax.enable_x64():
        assert_matches_vmap(loss, jax.tree.map(np.float64, params), X, IDS, tolerance=1e-11)


def test_strict_promotion():
    left, right, w = normal(2, 3, 40), normal(2, 3, 50), normal(40, 50)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_matches_vmap(
            lambda w, left, right, ids: bilinear(w, left, right) + w[ids].sum(),
            w,
            left,
            right,
            np.array([[1, 1], [2, 3]], np.int32),
        )


def test_batches_as_people_give_them():
    def loss(w, example, key, flag):
        noise = jax.random.normal(key, w.shape)
        return jnp.where(flag, w @ (example["x"] + 0 * noise), 0) * example["y"]

    batch = {"x": [[6, 8], [1, 0], [5, 5]], "y": np.ones(6)[::2]}
    keys = jax.random.split(jax.random.key(0), 3)
    result = jaxops.clipped_grad(loss, 5)(np.zeros(2), batch, keys, [True, True, False])
    assert_close(result, ([4.0, 4.0] * np.ones(2), np.array([10, 1, 0]), np.zeros(3)))
    assert pickle.dumps(result, protocol=0).count(b"cjaxops\nClippedGrad\n") == 1


def test_nothing_to_clip():
    loss, params = model("tied")
    result = jaxops.clipped_grad(loss, 1.0)(params, X[:0], IDS[:0])
    assert (norm_of(result.grads), result.norms.shape) == (0, (0,))
    result = jaxops.clipped_grad(lambda _, x: x.sum(), 1.0)({}, X)
    assert (result.grads, result.norms.tolist()) == ({}, [0] * 4)


@pytest.mark.parametrize(
    ("error", "words", "loss", "bound", "arguments"),
    [
        (ValueError, r"scalar for one example, got shape \(2,\)", jnp.multiply, 1, (1.0, [[1, 2]])),
        (TypeError, "must return a scalar, got tuple", lambda w, x: (w, x), 1, (1.0, [1.0])),
        (TypeError, "floating-point scalar, got int32", lambda w, x: x, 1, (1.0, [1])),
        (ValueError, r"2 in batch\[0\], 1 in batch\[1\]", bilinear, 1, (1.0, [1, 2], [1])),
        (ValueError, r"batch\[0\] must have the examples along axis 0", jnp.add, 1, (1.0, 2.0)),
        (ValueError, "got no array", jnp.sin, 1, (1.0,)),
        (ValueError, "does not fit int32", jnp.add, 1, (1.0, np.array([2**40]))),
        (TypeError, r"params\['n'\] must be floating-point", jnp.add, 1, ({"n": 1}, [1.0])),
        (ValueError, "clip_value must be from 0 to inf", jnp.add, -1, ()),
        (ValueError, "clip_value must be from 0 to inf", jnp.add, np.nan, ()),
        (ValueError, "clip_value must be a scalar", jnp.add, [1, 2], ()),
        (TypeError, "loss must be a function", 1.0, jnp.add, ()),
    ],
)
def test_refusals(error, words, loss, bound, arguments):
    with pytest.raises(error, match=f"^clipped_grad: .*{words}"):
        jaxops.clipped_grad(loss, bound)(*arguments)


def test_where_needs_a_flag_for_each_example():
    with pytest.raises(ValueError, match=r"^clipped_grad: where must .*\(2,\), got \(1,\)"):
        jaxops.clipped_grad(jnp.multiply, 1)(1.0, [1.0, 2.0], where=[True])
