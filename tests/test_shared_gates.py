"""The recurrence with gates that broadcast, real and complex, in each layout of its kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests import numpy_ops
from tests.helpers import assert_close, kernel_calls
from tests.records import both_paths

# The shapes of the gates and of the inputs, and the axis of time.
LAYOUTS = [
    ((), (700,), 0),
    ((), (70, 139), 0),
    ((139,), (5, 70, 139), 1),  # a gate for each channel, over strips with a tail
    ((3,), (2, 300, 3), 1),
    ((40, 1), (40, 300), 1),
    ((300,), (40, 300), 1),  # a gate for each step
    ((70, 1), (70, 5), 0),
    ((3, 70, 1), (3, 70, 43), 1),
    ((70, 19), (9, 70, 19), 1),  # shared by the batch alone
    ((70, 1, 19), (70, 9, 19), 0),
    ((2, 40, 3, 1), (2, 40, 3, 16), 1),  # a gate for each head
    ((3, 1, 1), (2, 3, 40, 9), 2),
    ((3, 1), (40, 3, 32), 0),
    ((2, 70, 11), (2, 70, 11), 1),
    ((11,), (2, 1, 11), 1),
    ((), (19, 531), 1),  # a discount, on rows that end within a vector, in both directions
    ((19, 1), (19, 531), 1),
    ((), (141, 3), 1),
    ((3,), (141, 3), 1),
    ((), (141, 1), 1),
]


def arrays_of(layout, is_complex, seed=0):
    rng = np.random.default_rng(seed)
    gates, inputs, axis = layout

    def normal(shape):
        return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if is_complex else 0)

    a = rng.uniform(0.5, 1, gates) * (np.exp(1j * rng.uniform(0, 6, gates)) if is_complex else 1)
    return np.asarray(a), normal(inputs), normal(np.delete(inputs, axis)), normal(inputs)


def by_loops(a, b, initial, grad, axis, reverse):
    """The states, and the three gradients from the adjoint recurrence."""
    if reverse:
        a = a.reshape((1,) * (b.ndim - a.ndim) + a.shape)
        flipped = [np.flip(x, axis) for x in (a, b, grad)]
        h, da, db, dinitial = by_loops(*flipped[:2], initial, flipped[2], axis, False)
        return *(np.flip(x, axis) for x in (h, da, db)), dinitial
    gates = np.broadcast_to(a, b.shape)
    h = numpy_ops.linear_recurrence(gates, b, axis, initial=initial)
    db = numpy_ops.linear_recurrence(np.roll(gates, -1, axis), grad, axis, reverse=True)
    before = np.concatenate([np.expand_dims(initial, axis), np.delete(h, -1, axis)], axis)
    padded = (1,) * (b.ndim - a.ndim) + a.shape
    da = (db * before).sum(tuple(np.flatnonzero(np.equal(padded, 1))), keepdims=True)
    return h, da, db, (gates * db).take(0, axis)


def check(layout, dtype, reverse, implementation, seed=0):
    dtype, axis = jnp.dtype(dtype), layout[2]
    arrays = [np.asarray(x).astype(dtype) for x in arrays_of(layout, dtype.kind == "c", seed)]
    exact = [x.astype(complex if dtype.kind == "c" else float) for x in arrays]
    h, da, db, dinitial = by_loops(*exact, axis, reverse)
    options = {"reverse": reverse, "initial": arrays[2], "implementation": implementation}
    results = (
        jaxops.linear_recurrence(*arrays[:2], axis, **options),
        *jaxops.linear_recurrence_bp(*arrays[:2], arrays[3], axis, **options),
    )
    assert {x.dtype for x in results} == {dtype}
    assert_close(results, (h, da.reshape(layout[0]), db, dinitial))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "complex64",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("float64", "complex128", "bfloat16")),
    ],
)
def test_each_layout(layout, dtype, x64):
    check(layout, dtype, LAYOUTS.index(layout) % 2 == (dtype == "float32"), "native")


@pytest.mark.parametrize("layout", [LAYOUTS[2], LAYOUTS[9]], ids=str)
def test_complex_data_on_the_portable_path(layout):
    check(layout, "complex64", layout == LAYOUTS[9], "xla")


@given(data=st.data())
def test_any_way_to_broadcast(data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 5, 9, 33]), min_size=1, max_size=4)))
    gates = tuple(size if data.draw(st.booleans()) else 1 for size in shape)
    layout = gates, shape, data.draw(st.integers(0, len(shape) - 1))
    dtype = data.draw(st.sampled_from(["float32", "complex64"]))
    check(layout, dtype, data.draw(st.booleans()), "native")


@pytest.mark.parametrize("gates", [(128,), (256, 1), (256, 128), (8, 1, 1)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_neither_a_shared_gate_nor_its_gradient_is_broadcast_into_memory(gates, dtype):
    a, b = jax.ShapeDtypeStruct(gates, dtype), jax.ShapeDtypeStruct((8, 256, 128), dtype)
    bp = jax.jit(lambda a, b, grad: jaxops.linear_recurrence_bp(a, b, grad, 1))
    compiled = bp.lower(a, b, b).compile()
    assert kernel_calls(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < b.size * b.dtype.itemsize / 4


@pytest.mark.parametrize("gates", [(), (64, 1), (512,)], ids=str)
def test_a_discount_over_rows_is_not_broadcast_into_memory(gates):
    a, b = jax.ShapeDtypeStruct(gates, "float32"), jax.ShapeDtypeStruct((64, 512), "float32")
    bp = jax.jit(lambda a, b, grad: jaxops.linear_recurrence_bp(a, b, grad, 1))
    assert bp.lower(a, b, b).compile().memory_analysis().temp_size_in_bytes < b.size


def test_each_example_of_a_batch_has_rows_and_a_discount_of_its_own():
    examples = [arrays_of(((), (11, 37), 1), False, seed) for seed in range(3)]
    a, b, _, grad = (np.stack(x).astype("f") for x in zip(*examples, strict=True))
    da, db = jax.vmap(lambda *arrays: jaxops.linear_recurrence_bp(*arrays, 1))(a, b, grad)
    for i in range(3):
        expected = by_loops(a[i], b[i].astype(float), np.zeros(11), grad[i].astype(float), 1, False)
        assert_close((da[i], db[i]), (expected[1].reshape(()), expected[2]))


@both_paths
@pytest.mark.parametrize("width", [1, 9])
def test_a_zero_gate_resets_a_complex_state(width, implementation):
    a = np.complex64([1j, 0, 1j])[:, None]
    b = np.complex64([complex(np.nan, np.inf), 2, 1])[:, None].repeat(width, 1)
    h = jaxops.linear_recurrence(a, b, implementation=implementation)
    assert_close(h[1:], np.array([[2], [1 + 2j]]).repeat(width, 1), 0)


@pytest.mark.parametrize("width", [1, 3, 9])
def test_shared_gates_bring_back_a_state_that_underflowed(width):
    """Halfway, the state is 2**-1200, which is below the doubles."""
    length, zeros = 1200, np.zeros((1200, width), "f")
    gates = np.repeat(np.float32([2.0**-2, 2.0**2]), length // 2)[:, None]
    states = jaxops.linear_recurrence(gates, zeros, initial=3.0)
    assert_close(states[-1], np.full(width, 3), 0)
    # 2**1200 overflows the doubles on the way back, and meets a state of zero.
    grad = zeros.copy()
    grad[-1] = 1
    da, db = jaxops.linear_recurrence_bp(np.float32(2), zeros, grad)
    assert da == 0
    assert_close(db[-100], np.full(width, 2.0**99), 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gates", [(), (2, 1), (1, 1)], ids=str)
def test_terms_of_a_shared_gradient_that_overflow_and_cancel(gates, dtype, x64):
    large = np.finfo(dtype).max / 2
    grad = np.array([[large] * 3 + [-large] * 3 + [0, 0]] * 2, dtype)
    ones = np.ones_like(grad)
    da = jaxops.linear_recurrence_bp(np.zeros(gates, dtype), ones, grad, initial=ones[0])[0]
    assert np.all(np.abs(da) <= large * 1e-6)


def test_a_discount_over_rows_brings_back_a_state_that_underflowed():
    gates, zeros = np.repeat(np.float32([2.0**-2, 2.0**2]), 600), np.zeros((9, 1200), "f")
    states = jaxops.linear_recurrence(gates, zeros, 1, initial=np.arange(9.0))
    assert_close(states[:, -1], np.arange(9), 0)


def test_a_real_gate_on_complex_inputs_has_a_real_gradient():
    _, b, initial, grad = arrays_of(LAYOUTS[3], True)
    a = np.array([0.5, 0.9, -1.0])
    da, db = jaxops.linear_recurrence_bp(a, b, grad, 1)
    _, expected_da, expected_db, _ = by_loops(a, b, 0 * initial, grad, 1, False)
    assert (da.dtype, db.dtype) == (np.float32, np.complex64)
    assert_close((da, db), (expected_da.real.ravel(), expected_db))
