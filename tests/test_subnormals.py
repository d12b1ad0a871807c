"""The kernels keep subnormals where XLA is told to, and flush them where it does."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import FORMS_OF, assert_close, paths, run_python
from tests.records import RECORDS, each

pytestmark = pytest.mark.skipif(
    bool(FORMS_OF) or jax.default_backend() != "cpu", reason="only a CPU has the choice"
)


@pytest.fixture(scope="module")
def kept():
    if not hasattr(jax.config, "jax_cpu_flush_subnormals"):
        pytest.skip("this JAX has no such setting")
    jax.config.update("jax_cpu_flush_subnormals", False)
    yield
    jax.config.update("jax_cpu_flush_subnormals", True)


# Scaling their first array scales their result. Clipping does so if its bound is scaled too.
_HOMOGENEOUS = [
    r
    for r in RECORDS
    if r.has_kernel and not r.is_alias and not (r.multiplies or r.exponentiates)
    if not r.name.endswith(("sqnorm", "variance", "selective_scan"))
]


@pytest.mark.usefixtures("kept", "x64")
@pytest.mark.parametrize(("dtype", "power"), [("float32", -130), ("float64", -1026)])
@each(_HOMOGENEOUS, quick=("reduce_norm2",), medium=None)
def test_subnormal_data(record, dtype, power):
    sample = record.realistic.astype(dtype)
    names = [next(iter(sample.floats)), *{"clip_value"} & sample.arrays.keys()]
    scaled = {name: sample.arrays[name] for name in names}
    small = sample.replace(**jax.tree.map(lambda x: np.asarray(np.ldexp(x, power)), scaled))
    exact = sample.astype(float)
    expected = record.reference(**exact.arrays, **exact.options)
    for implementation in record.implementations:
        result = record.op(**small.arrays, **small.options, implementation=implementation)
        result = jax.tree.map(lambda y: np.ldexp(np.asarray(y, float), -power), result)
        assert_close(result, expected, 1e-3)


@pytest.mark.usefixtures("kept", "x64")
@pytest.mark.parametrize("implementation", paths())
@pytest.mark.parametrize(("dtype", "power"), [("float32", 70), ("float64", 530)])
def test_a_subnormal_factor(dtype, power, implementation):
    x = np.ldexp(np.array([3, 1, 1, 1, 1], dtype), np.array([-2, -2, 1, 1, 1]) * power)
    products = np.ldexp(np.array(3, dtype), np.array([-2, -4, -3, -2, -1]) * power)
    options = {"implementation": implementation}
    np.testing.assert_array_equal(jaxops.cumprod(x, **options), products)
    assert np.asarray(jaxops.reduce_prod(x, **options)) == products[-1]
    states = jaxops.linear_recurrence(x, 0 * x, initial=1.0, **options)
    np.testing.assert_array_equal(states, products)


ON_EVERY_THREAD = """
import jaxops, numpy as np
sums = jaxops.cumsum(np.full((256, 4096), 1e-39, "f"), 1, implementation="native")
print(np.count_nonzero(np.asarray(sums).view("i")) / sums.size)
"""


@pytest.mark.medium
@pytest.mark.parametrize(("flushes", "share"), [("true", 0), ("false", 1)])
def test_the_kernels_follow_the_flag_of_xla(flushes, share):
    if share and not hasattr(jax.config, "jax_cpu_flush_subnormals"):
        pytest.skip("this XLA flushes them whatever the flag says")
    assert float(run_python(ON_EVERY_THREAD, XLA_FLAGS=f"--xla_cpu_ftz={flushes}")) == share
