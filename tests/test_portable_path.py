"""The portable path has one form for each platform and dtype, with no branch on the data."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import compute_on
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core.target import Target, tracing_for
from jaxops._numerics import floats
from tests import numpy_ops
from tests.helpers import assert_close, kernel_calls, random_like, split, value_and_vjp
from tests.records import BY_NAME, DIFFERENTIABLE, FEW, each
from tests.samples import Sample, state_space

COLLECTIVES = r"all-(reduce|gather|to-all)|reduce-scatter|collective-(permute|broadcast)"


@pytest.mark.slow
@each(DIFFERENTIABLE, medium=None)
def test_no_branch_loop_or_kernel_and_no_64_bit_type_on_a_tpu(record):
    sample = record.realistic.astype("float32")
    traced = value_and_vjp(record.op, sample, implementation="xla").trace(*split(sample))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not kernel_calls(text)
        assert not re.search(r"stablehlo\.(case|if)", text)
        assert ("stablehlo.while" in text) == record.loops
    assert not re.search(r"[<x]f64>|bitcast_convert.*i64>", text)


@pytest.mark.slow
@each(DIFFERENTIABLE, medium=(*FEW, "reduce_prod", "reduce_stdev"))
def test_no_float64_is_bitcast_on_a_tpu(record, x64):
    sample = record.samples[0]
    traced = value_and_vjp(record.op, sample).trace(*split(sample))
    assert not re.search(
        "bitcast_convert.*f64>", traced.lower(lowering_platforms=("tpu",)).as_text()
    )


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_float64_is_taken_apart_exactly(platform, x64):
    exponents = np.arange(-1022.0, 1024)
    mantissas = np.resize([1, -1.5, np.nextafter(2, 0)], len(exponents))
    x = mantissas * 2**exponents
    with tracing_for(Target(platform, is_differentiated=False)):
        parts, powers = floats.mantissa_and_exponent(jnp.asarray(x)), floats.power_of_two(exponents)
    np.testing.assert_array_equal(parts, (mantissas, exponents))
    np.testing.assert_array_equal(powers, 2 ** np.minimum(exponents, 1022))


def _along_whole_axes(record):
    """The realistic sample's floats, and how to shard them so that the op's own axes are whole."""
    if "axis" in record.realistic.options:
        return record.realistic, P("batch")
    floats = {"data": np.tile(record.realistic.arrays["data"], 4)}
    return record.realistic.replace(**floats), P(None, "batch")


_WITH_AXES = [r for r in DIFFERENTIABLE if "axis" in r.realistic.options or r.by_segment]


@each(_WITH_AXES, quick=("clip_by_norm", "reduce_dot"))
def test_an_op_along_unsharded_axes_has_no_collective(record):
    sample, spec = _along_whole_axes(record)
    sample = sample.astype("float32")
    # The gradient of an operand that the shards share is rightly summed over them.
    sharded = {name: x for name, x in sample.floats.items() if x.ndim == 2}
    others = {name: x for name, x in sample.arrays.items() if name not in sharded}

    def run(sharded):
        output, pull = jax.vjp(lambda f: record.op(**f, **others, **sample.options), sharded)
        return output, pull(jnp.cos(jnp.nan_to_num(output, neginf=0)))

    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((4,), ("batch",), axis_types=(kind,))):
            compiled = jax.jit(run).lower(jax.device_put(sharded, spec)).compile()
        assert not re.search(COLLECTIVES, compiled.as_text())


def test_host_offload_in_a_gpu_program_calls_no_cpu_kernel():
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)  # its name in JAX 0.10
    offloaded = offload(
        lambda x: jaxops.cumsum(x),
        compute_type="device_host",
        out_memory_spaces=jax.memory.Space.Device,
    )
    traced = jax.jit(offloaded).trace(np.ones(9, "f"))
    assert not kernel_calls(traced.lower(lowering_platforms=("cuda",)).as_text())


@pytest.mark.parametrize("implementation", ["xla", None])
def test_x64_that_is_enabled_only_inside_jit(implementation):
    def precise(x):
        with jax.enable_x64(True):
            return jaxops.cumsum(x.astype("float64"), implementation=implementation).astype("f")

    assert jax.jit(precise)(np.float32([2**30, 1, -(2**30)]))[-1] == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["reduce_sum", "reduce_mean", "reduce_norm1", "reduce_dot"])
def test_a_fused_input_is_not_copied(name, dtype):
    def pairwise(a):
        gaps = a[:, None] - a[None]
        return getattr(jaxops, name)(*[gaps * gaps] * (1 + (name == "reduce_dot")), -1)

    compiled = jax.jit(pairwise).lower(jax.ShapeDtypeStruct((512, 128), dtype)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512 * 128 / 2


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 7, 8, 9, 64, 65, 600])
@pytest.mark.parametrize("reverse", [False, True])
def test_scans_on_each_side_of_a_block(length, reverse):
    """A recurrence does not commute, so a window that is folded out of order shows."""
    rng = np.random.default_rng(length)
    a, b = rng.uniform(-1.2, 1.2, (2, 2, length, 3)).astype("f")
    states = jaxops.linear_recurrence(a, b, 1, reverse=reverse, implementation="xla")
    assert_close(states, numpy_ops.linear_recurrence(a.astype(float), b.astype(float), 1, reverse))
    ids = np.sort(rng.integers(4, size=length))
    sums = jaxops.segment_cumsum(b[0], ids, reverse=reverse, implementation="xla")
    assert_close(sums, numpy_ops.segment_scan("cumsum", b[0].astype(float), ids, reverse=reverse))


@pytest.mark.slow
@pytest.mark.parametrize(("length", "reverse"), [(64, True), (67, False), (203, True)])
@each([r for r in DIFFERENTIABLE if r.is_scan], quick=(), medium=None)
def test_derivatives_across_blocks_and_a_last_one_that_is_not_full(record, length, reverse, x64):
    rng = np.random.default_rng(length)
    sample = record.over_view(rng, (2, length, 3), length == 203, reverse).astype("float64")
    (floats, others), moved = split(sample), random_like(sample.floats)

    def derivatives(function, **options):
        def apply(floats):
            return function(**floats, **others, **sample.options, **options)

        output, pull = jax.vjp(apply, floats)
        return output, pull(random_like(output)), jax.jvp(apply, [floats], [moved])[1]

    ours = jax.jit(lambda: derivatives(record.op, implementation="xla"))()
    assert_close(ours, jax.jit(lambda: derivatives(record.plain))())


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_products_leave_the_range_and_meet_a_zero_at_each_place_of_a_block(reverse):
    """Row `k` rises to 2**3500 and falls back to 1. Its zero, if it has one, is at 60 + k."""
    powers, zeros = np.tile(np.repeat([100, -100], 35), (11, 1)), np.eye(11, 70, 60, bool)
    x, last = np.where(zeros, 0, 2.0**powers).astype("f"), np.eye(1, 70, 69).repeat(11, 0)
    with np.errstate(over="ignore"):
        products = np.where(zeros.cumsum(1), 0, np.ldexp(1.0, powers.cumsum(1))).astype("f")
    others = np.where(zeros.any(1, keepdims=True) & ~zeros, 0, 2.0**-powers)
    way, options = np.s_[:, :: -1 if reverse else 1], {"reverse": reverse, "implementation": "xla"}
    x, last = x[way], last[way]
    assert_close(jaxops.cumprod(x, 1, **options)[way], products, 0)
    assert_close(jaxops.cumprod_bp(x, last, 1, **options)[way], others, 0)
    assert_close(jaxops.linear_recurrence(x, 0 * x, 1, initial=1.0, **options)[way], products, 0)
    da, _, dinitial = jaxops.linear_recurrence_bp(x, 0 * x, last, 1, initial=1.0, **options)
    assert_close((da[way], dinitial), (others, 1), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "length", [1, *(pytest.param(n, marks=pytest.mark.medium) for n in (27, 29)), 299, 300]
)
@pytest.mark.parametrize("is_packed", [pytest.param(False, marks=pytest.mark.medium), True])
def test_the_selective_scan_across_blocks_and_chunks(length, is_packed, x64):
    """Blocks of an unusual size divide 27 and 300, but 29 and 299 are padded."""
    rng, record = np.random.default_rng(0), BY_NAME["selective_scan"]
    sample = Sample(**state_space(rng, (2,), length, 5, 3), return_state=True)
    sample = sample.replace(a=sample.arrays["a"] / 300, initial=rng.standard_normal((5, 3)))
    if is_packed:
        ids = np.sort(rng.integers(4, size=(2, length), dtype=np.int32))
        sample = sample.replace(segment_ids=np.where(rng.random(ids.shape) < 0.1, -1, ids))
    ours = value_and_vjp(record.op, sample, implementation="xla")(*split(sample))
    assert_close(ours, value_and_vjp(record.plain, sample)(*split(sample)))
