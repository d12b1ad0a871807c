"""The kernels load lazily, and their absence leaves a working library that says so."""

import shutil
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxops
from jaxops._core import cpu_library, cuda_library, paths
from tests.helpers import kernel_calls, run_python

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


@pytest.mark.slow
def test_importing_starts_no_backend():
    code = (
        "import jaxops, jax; jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    )
    assert run_python(code).strip() == "3"


@pytest.mark.slow
def test_without_a_library(tmp_path):
    source = Path(jaxops.__file__).parent
    shutil.copytree(source, tmp_path / "jaxops", ignore=shutil.ignore_patterns("*.so"))
    # An editable install finds the package through a hook that comes before the path.
    setup = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'jaxops' not in f.__module__]"
    )
    assert "no compiled library" in run_python(setup + WITHOUT_KERNELS, cwd=tmp_path)


@pytest.mark.parametrize(
    ("platform", "tag", "cause"),
    [
        ("linux", "py3-none-any", "failed to compile.*compiler's error.*JAXOPS_REQUIRE_KERNELS=1"),
        ("linux", "py3-none-linux_x86_64", "no compiled library.*pip install -e"),
        ("win32", "py3-none-any", "not written for Windows"),
    ],
)
def test_the_cause_of_a_missing_library_is_named(platform, tag, cause, tmp_path, monkeypatch):
    (tmp_path / "WHEEL").write_text(f"Wheel-Version: 1.0\nTag: {tag}\n")
    monkeypatch.setattr(
        metadata, "distributions", lambda name: [metadata.Distribution.at(tmp_path)]
    )
    monkeypatch.setattr(cpu_library, "find_library", lambda name: None)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(OSError, match=cause):
        cpu_library._chosen_library.__wrapped__()


@pytest.mark.slow
def test_when_jax_refuses_the_library():
    setup = """
import jax
def refuse(*args, **kwargs):
    raise jax.errors.JaxRuntimeError("unsupported FFI version")
jax.ffi.register_ffi_target = refuse"""
    assert "unsupported FFI version" in run_python(setup + WITHOUT_KERNELS)


def test_a_gpu_takes_a_kernel_when_asked(monkeypatch):
    def calls(implementation):
        scan = jax.jit(lambda x: jaxops.cumprod(x, implementation=implementation))
        return kernel_calls(
            scan.trace(np.ones(9, "f")).lower(lowering_platforms=("cuda",)).as_text()
        )

    monkeypatch.setattr(cuda_library, "load_failure", lambda: None)
    assert jaxops.has_native_kernels("cuda")
    assert (calls(None), calls("native")) == ([], ["jaxops_cumprod"])
    monkeypatch.setattr(cuda_library, "load_failure", lambda: "no such file")
    jax.clear_caches()
    assert not jaxops.has_native_kernels("cuda")
    with pytest.raises(NotImplementedError, match=r"cumprod: .*did not load: no such file"):
        calls("native")


@pytest.mark.parametrize(
    ("driver", "capabilities", "failure"),
    [
        (0, [], None),
        (0, ["gfx942"], "there is no NVIDIA driver"),
        (12080, ["9.0"], "built with CUDA 13.1, and the NVIDIA driver has 12.8"),
        (13000, ["8.0", "8.9", "9.0"], None),
        (13000, ["9.0", "10.0"], "has 13.0, so it cannot compile them for the GPU 10.0"),
        (13010, ["10.0", "12.0"], None),
        (14000, ["12.1"], None),
        (13010, ["9.0", "9.1"], "the GPU 9.1 refused them: out of memory"),
        (13010, ["9.0", "7.5"], "they need compute capability 8.0, and the GPU 7.5 has 7.5"),
    ],
)
def test_cuda_kernels_load_only_where_they_can_launch(driver, capabilities, failure, monkeypatch):
    library = SimpleNamespace(
        jaxops_built_with_cuda=lambda: 13010,
        jaxops_driver_has_cuda=lambda: driver,
        jaxops_machine_code=lambda: b"sm_80,sm_90",
        jaxops_load_onto=lambda number: b"out of memory" if number == "9.1" else None,
    )
    gpus = [
        SimpleNamespace(
            platform="gpu",
            device_kind=f"GPU {number}",
            compute_capability=number,
            local_hardware_id=number,
        )
        for number in capabilities
    ]
    registered = []
    monkeypatch.setattr(jax, "local_devices", lambda: gpus or [SimpleNamespace(platform="cpu")])
    monkeypatch.setattr(cuda_library, "find_library", lambda _: True)
    monkeypatch.setattr(cuda_library, "open_library", lambda _: library)
    monkeypatch.setattr(cuda_library, "register_kernels", lambda *_: registered.append(True))
    found = cuda_library.load_failure.__wrapped__()
    assert found.endswith(failure) if failure else found is None
    assert bool(registered) == (failure is None)


@pytest.mark.parametrize("loads", [True, False])
def test_platforms_have_the_names_that_jax_gives_them(loads, monkeypatch):
    monkeypatch.setattr(cuda_library, "load_failure", lambda: None if loads else "no such file")
    answers = list(map(jaxops.has_native_kernels, [jax.default_backend(), "gpu", "cuda", "tpu"]))
    assert answers == [True, loads, loads, False]
    assert not any(map(jaxops.has_native_kernels, ["mps", "METAL", "rocm"]))
    with pytest.raises(TypeError, match=r"platform must be a name .* got CpuDevice"):
        jaxops.has_native_kernels(jax.devices("cpu")[0])


def test_the_version_is_that_of_the_install():
    assert jaxops.__version__ == metadata.version("jaxops")


@pytest.mark.slow
def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(AssertionError, match="JAXOPS_INSTRUCTION_SET is 'mmx'; this machine has"):
        run_python("import jaxops; jaxops.cumsum([1.0, 2.0])", JAXOPS_INSTRUCTION_SET="mmx")


@pytest.fixture
def choose(monkeypatch):
    """The library that a machine would load, given its processor and what was built."""

    def run(has_avx2, built, asked=""):
        probe = SimpleNamespace(jaxops_supports_avx2=lambda: has_avx2)
        monkeypatch.setattr(cpu_library, "open_library", lambda n: probe if n == "probe" else n)
        monkeypatch.setattr(cpu_library, "find_library", lambda name: name in ["probe", *built])
        monkeypatch.setenv("JAXOPS_INSTRUCTION_SET", asked)
        return cpu_library._chosen_library.__wrapped__()

    return run


@pytest.mark.filterwarnings("error")
def test_the_fastest_library_that_can_run_is_loaded(choose):
    both = ["baseline", "avx2"]
    assert choose(True, both) == choose(True, ["avx2"]) == "avx2"
    assert choose(False, both) == choose(True, ["baseline"]) == "baseline"
    assert choose(True, both, asked="baseline") == "baseline"


def test_a_library_that_cannot_run_is_never_opened(choose):
    with pytest.raises(OSError, match="built for another processor"):
        choose(False, ["avx2"])
    with pytest.raises(ValueError, match=r"'avx2'; this machine has \['baseline'\]"):
        choose(False, ["baseline", "avx2"], asked="avx2")


def test_asking_for_a_library_that_was_not_built_warns(choose):
    with pytest.warns(RuntimeWarning, match="only 'avx2' was built.*JAXOPS_EVERY_INSTRUCTION_SET"):
        assert choose(True, ["avx2"], asked="baseline") == "avx2"


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "is_default"),
    [
        ("cumsum", (1024, 4096), "float32", True),
        ("cumsum", (1023, 4096), "float32", False),
        ("cumsum", (1 << 20, 17), "bfloat16", True),
        ("cumsum", (1 << 20, 16), "bfloat16", False),
        ("cumprod", (1 << 15, 2), "float16", True),
        ("cumprod", (1 << 16, 1), "float16", False),
        ("cumprod", (255, 256), "float32", False),
        ("cumprod", (4096, 4096), "float64", False),
        ("linear_recurrence", (4096, 16), "float32", True),
        ("linear_recurrence", (8192, 15), "float32", False),
    ],
)
def test_unasked_a_gpu_takes_a_kernel_where_it_wins(
    name, shape, dtype, is_default, monkeypatch, x64
):
    monkeypatch.setattr(cuda_library, "load_failure", lambda: None)
    gates = [0.5] * (name == "linear_recurrence")
    traced = jax.jit(lambda x: getattr(jaxops, name)(*gates, x, 1)).trace(
        jax.ShapeDtypeStruct(shape, dtype)
    )
    assert ("@jaxops_cuda" in traced.lower(lowering_platforms=("cuda",)).as_text()) == is_default


def test_a_gpu_without_the_kernels_is_told_once_how_to_get_them(monkeypatch):
    monkeypatch.setattr(cuda_library, "find_library", lambda _: None)
    monkeypatch.setattr(cuda_library, "load_failure", cuda_library.load_failure.__wrapped__)
    paths._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="CUDA kernels.*has none.*JAXOPS_CUDA=1") as warned:
        for op in (jaxops.cumprod, jaxops.cumlogsumexp):
            traced = jax.jit(op).trace(jax.ShapeDtypeStruct((1 << 16,), "f"))
            assert not kernel_calls(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(warned) == 1


WITHOUT_WHAT_JAX_MAY_DROP = """
import sys, jax
from jax.interpreters import batching
sys.modules["jax.experimental.jet"] = None
vars(batching).pop("primitive_batchers", None)
import jaxops
print(jax.vmap(jaxops.cumprod)(jax.numpy.array([[2.0, 3.0]])).tolist())
"""


@pytest.mark.medium
def test_it_needs_neither_jet_nor_the_old_table_of_batchers():
    assert run_python(WITHOUT_WHAT_JAX_MAY_DROP) == "[[2.0, 6.0]]\n"
