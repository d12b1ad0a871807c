"""Exported programs run on any platform, and without jaxops."""

import pickle
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import target
from tests.helpers import assert_close, kernel_calls, random_like, run_python, squash
from tests.records import QUICK, REPRESENTATIVES
from tests.subjects import BP_OPS, REALISTIC_OPS, TINY_OPS

PLATFORMS = ["cpu", "cuda", "tpu"]

RUN_WITHOUT_JAXOPS = """
import pickle, sys
sys.modules["jaxops"] = None
import jax, numpy as np
with open(sys.argv[1], "rb") as file:
    jobs = pickle.load(file)
results = [jax.export.deserialize(program).call(arrays) for program, arrays in jobs]
with open(sys.argv[1], "wb") as file:
    pickle.dump(jax.tree.map(np.asarray, results), file)
"""


def value_and_gradient(function, subject):
    def run(arrays):
        def loss(floats):
            return squash(function({**arrays, **floats}))

        if subject.is_bp:  # it is a gradient already
            return function(arrays)
        return function(arrays), jax.grad(loss)(
            {name: arrays[name] for name in subject.sample.floats}
        )

    return jax.jit(run)


def with_symbolic_batch(subject, arrays):
    (batch,) = jax.export.symbolic_shape("batch")

    def describe(name, x):
        is_batched = name in subject.batched and len(x) % 4 == 0
        return jax.ShapeDtypeStruct((batch, *x.shape[1:]) if is_batched else x.shape, x.dtype)

    return {k: jax.tree.map(lambda x, k=k: describe(k, x), v) for k, v in arrays.items()}


_TINY_OF_EACH_CLASS = [s for s in TINY_OPS if s.name in REPRESENTATIVES and s.name not in QUICK]
_ALL = REALISTIC_OPS + BP_OPS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subjects", "also_static"),
    [
        ([s for s in TINY_OPS if s.name in QUICK], True),
        pytest.param(_TINY_OF_EACH_CLASS, False, marks=pytest.mark.medium),
        *(pytest.param(_ALL[i::5], False, marks=pytest.mark.full) for i in range(5)),
    ],
)
def test_value_and_gradient_run_in_a_process_without_jaxops(subjects, also_static, tmp_path):
    jobs, expected = [], []
    for subject in subjects:
        arrays = subject.sample.astype("float32").arrays
        wanted = value_and_gradient(subject.plain, subject)(arrays)
        for types in [with_symbolic_batch(subject, arrays)] + [arrays] * also_static:
            export = jax.export.export(
                value_and_gradient(subject.ours, subject), platforms=PLATFORMS
            )
            exported = export(types)
            assert not kernel_calls(exported.mlir_module())
            jobs.append((exported.serialize(), arrays))
            expected.append((subject.name, wanted))
    path = tmp_path / "jobs.pickle"
    path.write_bytes(pickle.dumps(jobs))
    run_python(RUN_WITHOUT_JAXOPS, path, cwd=tmp_path)
    for result, (name, wanted) in zip(pickle.loads(path.read_bytes()), expected, strict=True):
        print(name)
        assert_close(result, wanted, 1e-4)


def _cases_of_each_workaround():
    """Functions that an older XLA gets wrong without one, with their arrays and their results."""
    with_nan = np.ones((64, 72), "f")
    with_nan[20, 30] = np.nan
    yield lambda x: jaxops.reduce_max(x, 1), with_nan, with_nan.max(1)

    huge = np.float32([[3e38] * 4096, [1] * 4096])
    huge[1, 7] = np.nan
    yield lambda x: jaxops.clip_by_norm(x, 64.0, 1), huge, np.repeat([[1], [np.nan]], 4096, 1)

    def best(x):
        return jaxops.reduce_max(x[:200, None] + 0.99 * x[None, 200:], 1).sum()

    yield lambda x: jax.grad(best)(x)[:200], random_like(np.zeros(500, "f")), np.ones(200)

    root = np.float32(1.2345)
    step = jaxops.clipped_grad(lambda w, x: w @ (x**3 - root**3), 1e-12)

    def excess(x):
        return jnp.maximum(jnp.linalg.norm(1e12 * step(0 * x[0], x, where=[1, 0, 0, 0]).grads), 1)

    yield from ((excess, np.full((4, size), root), 1) for size in (3, 8))


@pytest.mark.medium
def test_a_function_is_right_where_an_older_jax_runs_it(request, tmp_path):
    functions, arrays, expected = zip(*_cases_of_each_workaround(), strict=True)
    programs = map(lambda f, x: jax.export.export(jax.jit(f))(x).serialize(), functions, arrays)
    path = tmp_path / "jobs.pickle"
    path.write_bytes(pickle.dumps(list(zip(programs, arrays, strict=True))))
    python = request.config.getoption("--older-python")
    run_python(RUN_WITHOUT_JAXOPS, path, cwd=tmp_path, python=python, XLA_FLAGS="")
    assert_close(pickle.loads(path.read_bytes()), expected)


def test_an_export_does_not_hang_on_the_version_of_xla(monkeypatch, x64):
    def exported(version):
        def run(x):
            return jaxops.reduce_max(x * 3 + 1), jaxops.reduce_sqnorm(x), jaxops.reduce_sum(x)

        monkeypatch.setattr(target, "jaxlib", SimpleNamespace(version=version))
        jax.clear_caches()
        text = jax.export.export(jax.jit(jax.jacrev(run)))(np.ones(20)).mlir_module()
        return re.findall(r"stablehlo\.\w+", text)

    oldest, newest = (SimpleNamespace(__version_info__=(0, minor, 0)) for minor in (10, 99))
    assert exported(oldest) == exported(newest)


def test_a_symbolic_scan_length_and_an_exported_vjp():
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jaxops.cumprod(x, reverse=True)))(types)
    call = jax.export.deserialize(exported.serialize(vjp_order=1)).call
    x = np.array([2, 3, 0, 1, 5], np.float32)
    assert_close(call(x), np.array([0, 0, 0, 5, 5]))
    assert_close(jax.grad(lambda x: call(x).sum())(x), np.array([0, 0, 50, 5, 2]))


def test_a_symbolic_number_of_segments():
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    exported = jax.export.export(jax.jit(lambda i: jaxops.segment_argmax(i, i, i.shape[0])))(types)
    assert exported.call(np.array([2, 0, 2], np.int32)).tolist() == [1, -1, 0]


def test_native_refuses_export_and_other_platforms():
    native, x = jax.jit(lambda x: jaxops.cumsum(x, implementation="native")), np.ones(3, np.float32)
    with pytest.raises(NotImplementedError, match=r"cumsum.*cannot be exported"):
        jax.export.export(native)(x)
    with pytest.raises(NotImplementedError, match=r"cumsum.*only on a CPU or CUDA device"):
        native.trace(x).lower(lowering_platforms=("tpu",))
    cpu_only = jax.jit(lambda x: jaxops.reduce_max(x, implementation="native"))
    with pytest.raises(NotImplementedError, match=r"reduce_max.*only on a CPU device"):
        cpu_only.trace(x).lower(lowering_platforms=("cuda",))
    assert not kernel_calls(
        jax.jit(jaxops.cumsum).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    )
