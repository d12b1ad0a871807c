"""The layout that each rule gives, multiplied out, is what JAX's own primitive gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxops
from jaxops._ops.per_example.factoring import contractions, layouts
from tests.helpers import assert_close
from tests.per_example import multiplied_out, normal, with_layouts

many_examples = settings(max_examples=3 * settings().max_examples)


def check(function, *arrays, is_factored=True):
    def run(*arrays):
        value = with_layouts(lambda arrays, *_: function(*arrays), arrays, (), ())
        layout = layouts.settled(value.laid_out(), value.array.dtype)
        assert value._replace(layout=layout).has_factors == is_factored
        return multiplied_out(layout)

    with pytest.MonkeyPatch.context() as patch:  # so that small arrays will do
        for module, name in [
            (layouts, "too_many_lookups"),
            (layouts, "too_many"),
            (contractions, "too_many"),
        ]:
            patch.setattr(module, name, lambda *_: "")
        assert_close(jax.jit(run)(*arrays), jax.jit(function)(*arrays))


def product(a, b):
    return jnp.einsum("tij,tk->ijk", a, b)


def pad(x, before, after):
    return lax.pad(x, 0.0, [(before, after, 0), (0, 0, 0)])


_FACTORS = normal(5, 2, 3), normal(5, 4)


@pytest.mark.parametrize("places", list(itertools.permutations([0, 1, 3])), ids=str)
def test_a_broadcast_in_any_order(places):
    shape = np.ones(4, int)
    shape[list(places)] = 2, 3, 4
    check(lambda *xs: lax.broadcast_in_dim(product(*xs), shape.tolist(), places), *_FACTORS)


@pytest.mark.parametrize(
    ("is_factored", "after"),
    [
        (True, lambda x: x.transpose(2, 0, 1).reshape(8, 3).T),
        (True, lambda x: lax.broadcast_in_dim(x.reshape(4, 6), (6, 1, 4), (2, 0))),
        (True, lambda x: x[:, None].sum(1)[None].squeeze(0)),
        (True, lambda x: (jnp.zeros((3, 2, 4)).swapaxes(0, 1) + x - 0.0).copy() + x),
        (True, lambda x: lax.reshape(x, (4, 6), (2, 0, 1))),
        (True, lambda x: x.sum(0)),
        (True, lambda x: x.reshape(2, 6, 2).sum(2)),
        (True, lambda x: 0.0 - x / 3),
        (True, lambda x: -x * np.arange(4.0) * np.arange(3.0)[:, None]),
        (True, lambda x: x[1, 1:, ::2]),
        (True, lambda x: x.reshape(6, 4)[3:]),
        (True, lambda x: jnp.stack(jnp.unstack(x, axis=2)[::-1], 1)),
        (True, lambda x: jnp.concatenate([*jnp.split(x, [1], 1)[::-1], jnp.sin(x)], 1)[:, 1:5]),
        (True, lambda x: lax.pad(x, 0.0, [(1, 0, 1), (-1, 2, 0), (-2, -1, 2)])),
        (True, lambda x: pad(x[0], 0, 2) + pad(x[1], 1, 1) + pad(x[0], 2, 0)),
        (True, lambda x: jnp.stack([pad(x[0], 0, 1), pad(x[1], 1, 0)]).sum(0) * np.arange(4.0)),
        (True, lambda x: (pad(x[0], 0, 3).reshape(2, 12) + x.reshape(2, 12)).T * 2),
        (True, lambda x: lax.pad(x, 0.0, [(0, 1, 1)] * 3) + lax.pad(x, 0.0, [(1, 0, 1)] * 3)),
        (True, lambda x: jnp.flip(x.reshape(6, 4)) + x.reshape(6, 4)),
        (True, lambda x: jnp.flip(lax.pad(x, 0.0, [(1, 0, 1), (0, 2, 0), (0, 0, 0)]), (0, 1))),
        (True, lambda x: lax.optimization_barrier((jnp.sin(x), jax.device_put(x)))[1]),
        (False, lambda x: jnp.flip(x.reshape(3, 8), 0)),
        (False, lambda x: x.reshape(6, 4)[1:]),
        (False, lambda x: x * normal(2, 3, 4)),
        (False, lambda x: (x * normal(2, 3, 4)).sum()),
        (False, lambda x: x.reshape(6, 4) + x.reshape(4, 6).T),
        (False, lambda x: jnp.broadcast_to(x, (2, 2, 3, 4))),
        (False, lambda x: x[None] + jnp.zeros((2, 1, 1, 1))),
        (False, lambda x: x + 1.0),
        (False, lambda x: x.astype(int).astype(float)),
        (False, lambda x: lax.pad(x, 1.0, [(1, 0, 0)] * 3)),
        (False, lambda x: lax.dynamic_update_slice(x, x[:1], (1, 0, 0))),
    ],
)
def test_what_follows_a_product(is_factored, after):
    check(lambda *xs: after(product(*xs)), *_FACTORS, is_factored=is_factored)


def test_a_flipped_lookup():
    ids = np.array([0, 4, 4])
    check(lambda rows: jnp.flip(jnp.zeros((6, 4)).at[ids].add(rows)), normal(3, 4))


def test_a_transposing_broadcast_in_a_custom_gradient():
    flip = jax.custom_vjp(lambda w: w.T)
    flip.defvjp(lambda w: (w.T, None), lambda _, g: (lax.broadcast_in_dim(g, (32, 48), (1, 0)),))
    x, out = normal(5, 48), normal(32)
    step = jaxops.clipped_grad(lambda w, x: x @ flip(w) @ out, np.inf)
    assert_close(step(np.zeros((32, 48), "f"), x).grads, np.outer(out, x.sum(0)))


@pytest.mark.slow
@many_examples
@given(st.permutations("abstij"), st.permutations("abstk"), st.permutations("abijk"))
def test_a_matmul_in_any_layout(left, right, result):
    sizes = {"a": 2, "b": 2, "s": 3, "t": 3, "i": 2, "j": 3, "k": 2}
    numbers = [[[side.index(c) for c in kind] for side in (left, right)] for kind in ("ts", "ba")]
    order = ["abijk".index(c) for c in result]
    arrays = (normal(*(sizes[c] for c in side)) for side in (left, right))
    check(lambda x, y: lax.dot_general(x, y, numbers).transpose(order), *arrays)


def _pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.slow
@many_examples
@given(
    st.tuples(*[st.permutations(range(4)).map(tuple)] * 3),
    _pairs(1, 3),
    st.tuples(_pairs(-1, 2), _pairs(-1, 2)),
    _pairs(1, 2),
    _pairs(1, 2),
    st.sampled_from([(1, 1), (2, 1), (1, 2)]),
)
def test_a_convolution_in_any_layout(specs, strides, padding, lhs_dilation, rhs_dilation, groups):
    image = normal(2 * groups[1], 3 * groups[0], 8, 7).transpose(np.argsort(specs[0]))
    window = normal(4, 3, 3, 2).transpose(np.argsort(specs[1]))
    options = strides, padding, lhs_dilation, rhs_dilation, lax.ConvDimensionNumbers(*specs)
    check(lambda *xs: lax.conv_general_dilated(*xs, *options, *groups), image, window)

    def convolve(*arrays):
        return lax.conv_general_dilated(*arrays, *options, *groups)

    reordered = jax.jit(lambda *xs: with_layouts(lambda _, __, xs: convolve(*xs), (), (), xs).array)
    assert_close(reordered(image, window), convolve(image, window))


@pytest.mark.slow
@many_examples
@given(
    axis=st.integers(0, 2),
    indexed=st.permutations(range(3)),
    keeps_axis=st.booleans(),
    place=st.integers(0, 2),
    mode=st.sampled_from(["clip", "drop"]),
    dtype=st.sampled_from(["int8", "uint8", "int32", "uint32"]),
)
def test_a_scatter_of_rows_in_any_layout(axis, indexed, keeps_axis, place, mode, dtype):
    shape, rng = (3, 4, 5), np.random.default_rng(0)
    window = [1 if a == axis else n for a, n in enumerate(shape) if keeps_axis or a != axis]
    rows = normal(*window[:place], 20, *window[place:])
    row_axes = tuple(a for a in range(rows.ndim) if a != place)
    numbers = lax.ScatterDimensionNumbers(row_axes, () if keeps_axis else (axis,), tuple(indexed))
    indices = rng.integers(-1, 2, (20, 3)) * (rng.random((20, 3)) < 0.2)  # a few are out of range
    indices[:, indexed.index(axis)] = rng.integers(-2, 7, 20)

    def scatter(indices, rows):
        return lax.scatter_add(jnp.zeros(shape), indices, rows, numbers, mode=mode)

    check(scatter, indices.astype(dtype), rows)


@pytest.mark.parametrize(
    "after",
    [
        lambda x: x[1:4, :, 1:],
        lambda x: x[::2].sum(1),
        lambda x: x.reshape(2, 3, 4, 3).transpose(1, 3, 0, 2)[1:],
        lambda x: x[2] * np.arange(3.0),
        lambda x: x.reshape(24, 3) + normal(24, 2) * x[0, 0, 0] @ normal(2, 3),
    ],
)
def test_what_follows_a_lookup_with_two_indices(after):
    def scatter(first, second, rows):
        return after(jnp.zeros((6, 4, 3)).at[first, second].add(rows))

    check(scatter, *np.random.default_rng(0).integers(-1, 6, (2, 30)), normal(30, 3))


def test_a_scatter_of_windows_into_a_batch_of_tables():
    numbers = lax.ScatterDimensionNumbers((2, 3), (), (1,), (0,), (1,))
    starts = np.random.default_rng(0).integers(-1, 7, (5, 2, 1))

    def scatter(starts, windows):
        return lax.scatter_add(jnp.zeros((2, 7, 4)), starts, windows, numbers, mode="drop")

    check(scatter, starts, normal(5, 2, 3, 4))


@pytest.mark.parametrize("start", [-9, 2, 9])
def test_one_row_that_is_written_into_zeros(start):
    def write(row, at):
        zeros = jnp.zeros((3, 4, 5))
        return lax.dynamic_update_slice(zeros, row, (at, at, at), allow_negative_indices=False)

    check(write, normal(3, 1, 5), start)
