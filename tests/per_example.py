"""The reference for `clipped_grad`, and a view of what it has left in factors."""

import jax
import numpy as np

import jaxops
from jaxops._ops.per_example.factoring import Value, with_factors
from jaxops._ops.per_example.terms import Factored
from tests.helpers import assert_close


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f")


def bilinear(w, left, right):
    """Its gradient is `left.T @ right`."""
    return ((left @ w) * right).sum()


def cancelling(tokens, rows, columns, shares):
    """For each share, factors whose gradient is that much of the sum of its tokens' sizes."""
    first = 3 + normal(len(shares), tokens // 2, rows)
    change = normal(len(shares), tokens // 2, rows, seed=1)
    grad = normal(len(shares), tokens // 2, columns)
    sizes = 2 * (np.linalg.norm(first, axis=2) * np.linalg.norm(grad, axis=2)).sum(1)
    gaps = np.array(shares) * sizes / np.linalg.norm(change.mT @ grad, axis=(1, 2))
    second = first + np.float32(gaps)[:, None, None] * change
    return np.concatenate([first, second], 1), np.concatenate([grad, -grad], 1)


def norm_of(tree):
    return np.sqrt(sum(np.square(np.asarray(x, np.float64)).sum() for x in jax.tree.leaves(tree)))


def examples_of(batch):
    size = len(jax.tree.leaves(batch)[0])
    return [jax.tree.map(lambda x, i=i: x[i], batch) for i in range(size)]


def gradients_and_losses(loss, params, *batch):
    """By `vmap(grad)`, with a float64 NumPy gradient for each example."""
    each = jax.vmap(jax.value_and_grad(loss), (None, *[0] * len(batch)))
    losses, grads = jax.jit(each)(params, *batch)
    return examples_of(jax.tree.map(lambda x: np.asarray(x, np.float64), grads)), losses


def clipped_sum(grads, bound):
    scales = [min(1, bound / norm) if (norm := norm_of(grad)) else 1 for grad in grads]
    return jax.tree.map(lambda *xs: np.tensordot(scales, np.stack(xs), 1), *grads)


def assert_matches_vmap(loss, params, *batch, tolerance=5e-5):
    """With a bound that clips half of the examples."""
    grads, losses = gradients_and_losses(loss, params, *batch)
    norms = np.array(list(map(norm_of, grads)))
    bound = float(np.median(norms))
    result = jaxops.clipped_grad(loss, bound)(params, *batch)
    assert_close((result.norms, result.losses), (norms, losses), tolerance, of_largest=0)
    due = jax.tree.map(lambda x: (x.shape, np.dtype(f"f{max(x.itemsize, 4)}")), params)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), result.grads) == due
    expected = clipped_sum(grads, bound)
    errors = jax.tree.map(lambda x, y: np.asarray(x, np.float64) - y, result.grads, expected)
    assert norm_of(errors) < tolerance * norm_of(expected)


def factored_names(loss, params, *batch):
    """The parameters whose gradients are not formed for each example."""
    names = set()

    def trace(params, example):
        values = with_factors(jax.grad(loss), params, *example)
        for path, value in jax.tree.leaves_with_path(values, lambda x: isinstance(x, Value)):
            if isinstance(value.cheapest(), Factored):
                names.add(jax.tree_util.keystr(path, simple=True, separator="/"))

    jax.eval_shape(trace, params, examples_of(batch)[0])
    return names
