"""The kernels load lazily, and their absence leaves a working library that says so."""

import shutil
from pathlib import Path

import pytest

import jaxops
from tests.helpers import run_python

WITHOUT_KERNELS = """
import warnings, jax, pytest, jaxops
assert not jaxops.has_native_kernels()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert jaxops.cumsum([1.0, 2.0]).tolist() == [1, 3]
    assert jaxops.reduce_max([1.0, 2.0]) == 2
with pytest.raises(NotImplementedError, match="did not load"):
    jaxops.cumsum([1.0], implementation="native")
(warning,) = caught
print(warning.message)
"""


def test_importing_starts_no_backend():
    code = (
        "import jaxops, jax; jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    )
    assert run_python(code).strip() == "3"


def test_without_a_library(tmp_path):
    source = Path(jaxops.__file__).parent
    shutil.copytree(source, tmp_path / "jaxops", ignore=shutil.ignore_patterns("*.so"))
    # An editable install finds the package through a hook that comes before the path.
    setup = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'jaxops' not in f.__module__]"
    )
    assert "no compiled library" in run_python(setup + WITHOUT_KERNELS, cwd=tmp_path)


def test_when_jax_refuses_the_library():
    setup = """
import jax
def refuse(*args, **kwargs):
    raise jax.errors.JaxRuntimeError("unsupported FFI version")
jax.ffi.register_ffi_target = refuse"""
    assert "unsupported FFI version" in run_python(setup + WITHOUT_KERNELS)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(AssertionError, match="JAXOPS_INSTRUCTION_SET is 'mmx'; this machine has"):
        run_python("import jaxops; jaxops.cumsum([1.0, 2.0])", JAXOPS_INSTRUCTION_SET="mmx")
