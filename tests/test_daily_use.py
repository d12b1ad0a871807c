"""What people do with any JAX function."""

import copy
import functools
import inspect
import pickle
import pydoc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops._ops.scan.contract import ScanOptions
from jaxops._ops.scan.monoids import Product
from tests.helpers import assert_close, run_python, split, squash, value_and_vjp
from tests.records import FEW, RECORDS, WITH_BP, both_paths, each
from tests.subjects import each_subject


@pytest.mark.parametrize("name", jaxops.__all__)
def test_pickles_by_name_and_shows_help(name):
    function = getattr(jaxops, name)
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert pickle.dumps(function, protocol=0).startswith(f"cjaxops\n{name}\n".encode())
    if isinstance(function, type):
        assert all(f"{field}: " in function.__doc__ for field in function._fields)
        return
    page = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert re.search(rf"^{name}\([^:|]*\)", page, re.MULTILINE)  # with no annotation
    assert function.__doc__.splitlines()[0] in page
    assert re.search(r"Returns:\n(.+\n)*.*(shape|bool)", page)


@each(WITH_BP, quick=None)
def test_a_bp_op_has_the_signature_of_its_op_with_grad(record):
    forward, backward = (dict(inspect.signature(f).parameters) for f in (record.op, record.bp))
    assert backward.pop("grad").kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    assert list(forward.values()) == list(backward.values())
    assert {*record.samples[0].arrays, "implementation"} <= forward.keys()


def test_the_custom_vjp_holds_the_real_rules():
    assert all(isinstance(record.op, jax.custom_vjp) for record in RECORDS)
    static = ScanOptions(Product(), (0,), False, False), None
    stock = jax.custom_vjp(jaxops.cumprod.fun, nondiff_argnums=(0,))
    stock.defvjp(jaxops.cumprod.fwd, jaxops.cumprod.bwd)
    gradient = jax.grad(lambda x: stock(static, x, None).sum())(jnp.array([2.0, 0.0, 4.0]))
    assert gradient.tolist() == [1, 10, 0]


@each(WITH_BP)
def test_profiles_show_the_bp_op(record):
    sample = record.samples[0].astype("float32")
    lowered = value_and_vjp(record.op, sample, implementation="xla").lower(*split(sample))
    assert f"{record.name}_bp" in lowered.as_text(debug_info=True)


def gradient_of(subject, function):
    floats, others = split(subject.sample.astype("float32"))
    return jax.grad(lambda floats: squash(function({**floats, **others})))(floats)


@each_subject()
def test_a_second_eager_call_does_not_trace_or_compile(subject):
    def work():
        return subject.ours(subject.sample.arrays), gradient_of(subject, subject.ours)

    events = []

    def listener(event, *_, **__):
        events.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        work()
        assert any("backend_compile" in event for event in events)
        events.clear()
        work()
        assert not events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.slow
@each_subject()
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_disable_jit_and_donation(subject):
    arrays = subject.sample.astype("float32").arrays
    expected = subject.ours(arrays), gradient_of(subject, subject.ours)
    with jax.disable_jit():
        assert_close((subject.ours(arrays), gradient_of(subject, subject.ours)), expected)
    donated = jax.tree.map(jnp.array, arrays)
    assert_close(jax.jit(subject.ours, donate_argnums=0)(donated), expected[0])


@pytest.mark.slow
@each([record for record in RECORDS if record.plain], medium=FEW)
def test_debug_nans_raises_no_false_alarm_at_kinks(record):
    """All zeros is a kink of norms, deviations and products, and a tie for extremes."""
    sample = record.samples[0].astype("float32")
    floats, others = split(sample)
    first = next(iter(floats))
    fills = [0, -np.inf] if record.exponentiates else [0]
    for implementation in record.implementations:

        def loss(floats, implementation=implementation):
            return squash(
                record.op(**floats, **others, **sample.options, implementation=implementation)
            )

        for fill in fills:
            floats[first] = jax.tree.map(lambda x, fill=fill: np.full_like(x, fill), floats[first])
            for is_disabled in (False, True):
                with jax.debug_nans(True), jax.disable_jit(is_disabled):
                    assert all(
                        np.isfinite(x).all() for x in jax.tree.leaves(jax.grad(loss)(floats))
                    )


def test_debug_nans_still_sees_a_real_nan():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="clip_by_norm"):
        jaxops.clip_by_norm(jnp.array([jnp.inf, 1.0]), 1.0)


@both_paths
def test_checkify_sees_a_nan_that_an_op_makes_and_none_that_it_drops(implementation):
    def error(function, *values):
        return checkify.checkify(function, checkify.all_checks)(jnp.array(values))[0].get()

    options = {"implementation": implementation}
    norm = functools.partial(jaxops.reduce_norm2, **options)
    assert "nan" in error(lambda x: jaxops.clip_by_norm(x, 1, **options), np.inf, 1.0)
    assert error(norm, np.inf, 1.0) is None
    assert "nan" in error(jax.grad(norm), np.inf, 1.0)
    assert "nan" in error(lambda x: jaxops.reduce_norm2_bp(x, 1.0, **options), np.inf, 1.0)
    assert error(jax.grad(norm), 0.0, 0.0) is None
    padded = jax.value_and_grad(lambda x: jaxops.segment_stdev(x, [0, -1], **options)[0])
    assert error(padded, 1.0, np.nan) is None


def test_jit_with_static_arguments_by_name():
    scan = jax.jit(jaxops.cumprod, static_argnames=("axis", "reverse"))
    assert scan(jnp.array([[2.0, 3.0]]), 1, reverse=True).tolist() == [[6, 3]]


CACHED_RUN = """
import jax, jax.numpy as jnp, jaxops
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
gradient = jax.jit(jax.grad(lambda x: jaxops.cumprod(x).sum()))(jnp.array([2.0, 0.0, 4.0]))
assert gradient.tolist() == [1, 10, 0]
print("cache_hits" in events, "cache_misses" in events)
"""


@pytest.mark.slow
def test_the_persistent_compilation_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python(CACHED_RUN, **settings).split() == ["False", "True"]
    assert run_python(CACHED_RUN, **settings).split() == ["True", "False"]


@pytest.mark.slow
def test_under_the_new_custom_vjp_implementation():
    code = "import jax, jaxops; print(jax.hessian(lambda x: jaxops.cumprod([x, x]).sum())(3.0))"
    assert run_python(code, JAX_CUSTOM_VJP3="1").strip() == "2.0"
