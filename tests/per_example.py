"""The reference for `clipped_grad`, and a view of what it has left in factors."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

import jaxops
from jaxops._ops.per_example.clipping.gradients import in_factors, laid_out
from jaxops._ops.per_example.factoring.interpreter import Program
from jaxops._ops.per_example.factoring.layouts import blocks_of, settled
from tests.helpers import assert_close


def with_layouts(function, *arguments):
    return Program.of(function, *arguments).with_layouts(*arguments)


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


def assert_matches_vmap(loss, params, *batch, tolerance=5e-5, **options):
    """With a bound that clips half of the examples."""
    grads, losses = gradients_and_losses(loss, params, *batch)
    norms = np.array(list(map(norm_of, grads)))
    bound = float(np.median(norms))
    result = jaxops.clipped_grad(loss, bound, **options)(params, *batch)
    assert_close((result.norms, result.losses), (norms, losses), tolerance, of_largest=0)
    due = jax.tree.map(lambda x: (x.shape, np.dtype(f"f{max(x.itemsize, 4)}")), params)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), result.grads) == due
    expected = clipped_sum(grads, bound)
    errors = jax.tree.map(lambda x, y: np.asarray(x, np.float64) - y, result.grads, expected)
    assert norm_of(errors) < tolerance * norm_of(expected)


def multiplied_out(layout):
    """One example's gradient, from the very factors that would be measured."""

    def formed(block):
        batch = jax.tree.map(lambda x: x[None], block)
        if block.terms[0].is_formed:
            return laid_out(batch, batch.terms[0].factors[0].array)
        part = in_factors(batch, dtype=np.dtype("f"))
        total = np.zeros(part.matrix_shape, "f")
        if part.products:
            left, right, weights = jax.tree.map(lambda x: x[:, 0], part.products)
            total = left.mT @ (right if weights is None else right * weights[..., None])
        if part.lookups:
            total = jnp.asarray(total[0]).at[part.lookups.ids].add(part.lookups.rows)
        return part.laid_out(total)

    return layout.assembled(map(formed, blocks_of(layout)))


def assert_factors_give_the_gradient(loss, params, *example):
    """Far quicker to compile than the whole of `clipped_grad`."""

    def gradient(cotangent, params, example):
        return jax.vjp(lambda params: loss(params, *example), params)[1](cotangent)[0]

    def run(params, example):
        values = with_layouts(gradient, np.float32(1), params, example)
        layouts = jax.tree.map(lambda x, value: settled(value.laid_out(), x.dtype), params, values)
        return jax.tree.map(lambda _, layout: multiplied_out(layout), params, layouts)

    due = jax.jit(jax.grad(loss))(params, *example)
    assert_close(jax.jit(run)(params, example), due, 5e-5)


def kinds(loss, params, *batch, **options):
    """What `explain` says of each parameter, by its path."""
    lines = jaxops.clipped_grad(loss, 1.0, **options).explain(params, *batch).splitlines()
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    return {
        keystr(path, simple=True, separator="/"): line.removeprefix(keystr(path)).split()[0]
        for path, line in zip(paths, lines[:-1], strict=True)
    }


def factored_names(loss, params, *batch):
    return {name for name, kind in kinds(loss, params, *batch).items() if kind == "factored"}
