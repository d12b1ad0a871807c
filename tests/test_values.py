"""Every op, on both paths, against float64 NumPy and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import TOLERANCE, assert_close, kernel_calls, random_like, split, value_and_vjp
from tests.records import BY_NAME, DIFFERENTIABLE, FEW, RECORDS, REPRESENTATIVES, WITH_BP, each


def expected(record, sample):
    sample = sample.astype(np.float64)
    return record.reference(**sample.arrays, **sample.options)


def finite_differences(record, sample, grad, step=1e-6):
    floats = jax.tree.map(lambda x: np.array(x, np.float64), sample.floats)

    def weighted():
        outputs = jax.tree.leaves(expected(record, sample.replace(**floats)))
        pairs = zip(outputs, jax.tree.leaves(grad), strict=True)
        return sum((np.where(np.isfinite(y), y, 0) * g.astype(float)).sum() for y, g in pairs)

    def gradient(x):
        result = np.empty(x.shape)
        for index in np.ndindex(x.shape):
            middle = x[index]
            x[index] = middle + step
            above = weighted()
            x[index] = middle - step
            result[index] = (above - weighted()) / (2 * step)
            x[index] = middle
        return result

    return jax.tree.map(gradient, floats)


def flat(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def implementations(record, sample):
    is_masked = "where" in sample.arrays
    return ["xla"] if is_masked and record.masks_without_kernel else record.implementations


def check(record, sample, dtype):
    sample = sample.astype(dtype)
    for implementation in implementations(record, sample):
        if not record.plain:
            output = record.op(**sample.arrays, **sample.options, implementation=implementation)
            assert output.dtype == np.int32
            assert_close(output, expected(record, sample))
            continue
        run = value_and_vjp(record.op, sample, implementation=implementation)
        output, gradients = run(*split(sample))
        due = jnp.dtype("float32" if record.returns_float32 and dtype != "float64" else dtype)
        assert {x.dtype for x in jax.tree.leaves(output)} == {due}
        assert {x.dtype for x in jax.tree.leaves(gradients)} == {jnp.dtype(dtype)}
        assert_close(output, expected(record, sample))
        # Differences in float64 are good to about 1e-8, of values near 1.
        differences = finite_differences(record, sample, random_like(output))
        tolerance = max(TOLERANCE[dtype], 1e-7)
        for got, want in zip(jax.tree.leaves(gradients), jax.tree.leaves(differences), strict=True):
            assert got.shape == want.shape
            scale = np.abs(want).max(initial=1)
            np.testing.assert_allclose(np.asarray(got, float), want, 0, tolerance * scale)


def test_every_public_name_has_a_record():
    names = {r.name for r in RECORDS} | {f"{r.name}_bp" for r in WITH_BP}
    others = {"clipped_grad", "has_native_kernels", "ClippedGrad", "TokenStats"}
    assert set(jaxops.__all__) == names | others


def test_every_class_of_op_has_one_representative():
    classes = [type(BY_NAME[name].op) for name in REPRESENTATIVES]
    assert sorted(map(str, classes)) == sorted({str(type(record.op)) for record in RECORDS})


@each(RECORDS, quick=None)
def test_float32(record):
    check(record, record.samples[1], "float32")


@each(RECORDS, quick=(), medium=None)
def test_a_realistic_size(record):
    sample = record.realistic.astype("float32")
    if not record.plain:
        return check(record, sample, "float32")
    exact, step = sample.astype(np.float64), 1e-7
    direction = random_like(exact.floats, seed=2)

    def moved(by):
        floats = jax.tree.map(lambda x, d: x + by * d, exact.floats, direction)
        return flat(expected(record, exact.replace(**floats)))

    with np.errstate(invalid="ignore"):  # a dropped row of a log-softmax is -inf
        slopes = np.nan_to_num((moved(step) - moved(-step)) / (2 * step))
    for implementation in record.implementations:
        run = value_and_vjp(record.op, sample, implementation=implementation)
        output, gradients = run(*split(sample))
        assert_close(output, expected(record, sample))
        terms = flat(gradients) * flat(direction)
        error = terms.sum() - slopes @ flat(random_like(output))
        assert abs(error) <= TOLERANCE["float32"] * np.linalg.norm(terms)


@pytest.mark.slow
@each(RECORDS, medium=FEW)
def test_float64_on_odd_and_empty_shapes(record, x64):
    for sample in record.samples:
        check(record, sample, "float64")


@pytest.mark.slow
@each(RECORDS, medium=FEW)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_floats_with_x64_and_strict_promotion(record, dtype, x64):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check(record, record.samples[0], dtype)


@each(RECORDS)
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integer_data(record, dtype):
    sample = record.samples[0]
    whole = jax.tree.map(lambda x: np.asarray(np.ceil(abs(x))), sample.floats)
    sample = sample.replace(**whole)
    with jax.numpy_dtype_promotion("strict"):
        output = record.op(**sample.astype(dtype).arrays, **sample.options)
    for leaf in jax.tree.leaves(output):
        assert jnp.issubdtype(leaf.dtype, jnp.integer if record.keeps_integers else jnp.float32)
    assert_close(output, expected(record, sample))


@each(WITH_BP)
def test_bp_equals_vjp(record):
    sample = record.samples[1].astype("float32")
    for implementation in record.implementations:
        run = value_and_vjp(record.op, sample, implementation=implementation)
        output, gradients = run(*split(sample))
        options = {**sample.options, "implementation": implementation}
        result = record.bp(**sample.arrays, grad=random_like(output), **options)
        names = record.gradients_of(sample.arrays)
        assert isinstance(result, tuple if len(names) > 1 else jax.Array)
        assert_close(result, [gradients[name] for name in names], 1e-6)


@each(DIFFERENTIABLE, quick=None)
def test_kernels_are_the_default_in_both_directions(record):
    sample = record.samples[0].astype("float32")
    calls = kernel_calls(value_and_vjp(record.op, sample).lower(*split(sample)).as_text())
    assert {name.endswith("_bp") for name in calls} == (
        {False, record.has_bp_kernel} if record.has_kernel else set()
    )


@pytest.mark.parametrize("name", ["reduce_dot", "linear_recurrence"])
def test_mixed_floats_are_promoted_and_gradients_are_not(name):
    x, y = jnp.array([1, 2], jnp.bfloat16), jnp.array([3, 0.1], jnp.float32)
    with jax.numpy_dtype_promotion("strict"):
        output = getattr(jaxops, name)(x, y)
        dx, dy = getattr(jaxops, f"{name}_bp")(x, y, jnp.ones_like(output))
    assert (output.dtype, dx.dtype, dy.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    assert_close(output, np.array(3.2 if name == "reduce_dot" else [3, 6.1]))


def test_a_tree_keeps_its_structure_and_dtypes():
    tree = {"a": (jnp.array([3], jnp.bfloat16), None), "b": jnp.array(4, jnp.float16)}
    clipped = jaxops.clip_by_global_norm(tree, 2.5)
    assert jax.tree.map(lambda x: x.dtype, clipped) == jax.tree.map(lambda x: x.dtype, tree)
    assert (clipped["a"][0], clipped["b"]) == (1.5, 2)
    assert jaxops.clip_by_global_norm({}, 1.0) == {}
    assert jaxops.global_norm([]) == 0


def test_matmul_precision_is_captured_for_both_directions():
    def layer(x, w, b):
        with jax.default_matmul_precision("highest"):
            return jaxops.xw_plus_b(x, w, b).sum()

    arrays = jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.ones(4)
    text = jax.jit(jax.value_and_grad(layer, (0, 1))).lower(*arrays).as_text()
    dots = [line for line in text.splitlines() if "dot_general" in line]
    assert len(dots) == 3
    assert all("HIGHEST" in line for line in dots)
