"""Each op and bp op under vmap."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close, kernel_calls, split, squash
from tests.subjects import each_subject

pytestmark = pytest.mark.usefixtures("x64")


def stacked(tree, axis, size):
    """Different examples along a new axis: floats are scaled, and ids are rotated."""

    def stack(x):
        examples = [
            x * (1 + 0.1 * i) if x.dtype.kind == "f" else np.roll(x, i) for i in range(size)
        ]
        return np.stack(examples, axis)

    return jax.tree.map(stack, tree)


def gradient_of(function, names):
    def gradient(arrays):
        return jax.grad(lambda floats: squash(function({**arrays, **floats})))(
            {n: arrays[n] for n in names}
        )

    return gradient


@each_subject()
def test_each_subset_of_arguments(subject):
    arrays, names = subject.sample.arrays, list(subject.sample.floats)
    plain = jax.jit(
        lambda arrays: (subject.plain(arrays), gradient_of(subject.plain, names)(arrays))
    )
    subsets = [s for n in range(len(arrays)) for s in itertools.combinations(arrays, n + 1)]
    for subset, axis in zip(subsets, itertools.cycle([-1, 0])):
        batch = {k: stacked(v, axis, 2) if k in subset else v for k, v in arrays.items()}
        axes = {k: axis if k in subset else None for k in arrays}
        examples = [
            {
                k: jax.tree.map(lambda x, i=i, axis=axis: x.take(i, axis), v) if k in subset else v
                for k, v in batch.items()
            }
            for i in range(2)
        ]
        expected = jax.tree.map(lambda *xs: np.stack(xs), *map(plain, examples))
        lowered = jax.jit(jax.vmap(subject.ours, [axes])).lower(batch)
        assert_close(lowered.compile()(batch), expected[0])
        calls = kernel_calls(lowered.as_text())
        assert len(calls) == len(set(calls))
        assert bool(calls) == subject.has_kernel
        assert "stablehlo.while" not in lowered.as_text()

        if len(subset) == 1 and subject.name.endswith("_bp") <= (subset[0] == "grad"):
            gradients = jax.jit(gradient_of(jax.vmap(subject.ours, [axes]), names))(batch)
            for name in names:  # a shared argument's gradient is the sum of the examples'
                join = (
                    (lambda x, axis=axis: np.moveaxis(x, 0, axis))
                    if name in subset
                    else (lambda x: x.sum(0))
                )
                assert_close(gradients[name], jax.tree.map(join, expected[1][name]))


@each_subject()
def test_nested_around_and_inside_grad(subject):
    floats, others = split(subject.sample)
    batch = {**stacked(stacked(floats, -1, 2), 0, 3), **stacked(others, 0, 3)}
    inner = {name: -1 if name in floats else None for name in batch}

    def nested(function):
        return jax.jit(jax.vmap(gradient_of(jax.vmap(function, [inner]), list(floats))))

    lowered = nested(subject.ours).lower(batch)
    assert_close(lowered.compile()(batch), nested(subject.plain)(batch))
    assert (
        any(name.endswith("_bp") for name in kernel_calls(lowered.as_text())) == subject.has_kernel
    )


def test_a_shared_weight_builds_no_gradient_for_each_example():
    x, w, b = jnp.ones((13, 5)), jnp.ones((5, 7)), jnp.ones(7)
    layer = jax.vmap(jaxops.xw_plus_b, (0, None, None))
    text = jax.jit(jax.grad(lambda w: squash(layer(x, w, b)))).lower(w).as_text()
    assert "dot_general" in text
    assert not any(
        f"<{'x'.join(shape)}x" in text for shape in itertools.permutations(["13", "5", "7"])
    )


def test_winners():
    data, ids = jnp.array([[1.0, 3.0, 2.0], [5.0, 4.0, 6.0]]), jnp.array([[0, 0, 1], [1, 1, 9]])
    assert jax.vmap(lambda x, i: jaxops.segment_argmax(x, i, 2))(data, ids).tolist() == [
        [1, 2],
        [-1, 0],
    ]
    assert jax.vmap(lambda x: jaxops.segment_argmin(x, ids[0]))(data).tolist() == [[0, 2], [1, 2]]


def test_an_empty_batch():
    x = jnp.ones((0, 3))
    assert jax.vmap(jax.grad(lambda x: jaxops.cumprod(x).sum()))(x).shape == (0, 3)
    assert jax.vmap(lambda x: jaxops.segment_max(x, [0, 1, 1]))(x).shape == (0, 2)
