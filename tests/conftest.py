import gc
import os
import sys
from importlib import metadata

# Nearly all of the tests' time goes to tracing and compiling tiny programs. The conformance cases,
# the demo and the notebooks run on XLA's optimised code. Fusion stays on: XLA 0.10 needs it.
_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import pytest
from hypothesis import HealthCheck, settings

from jaxops._core import primitives
from jaxops._core.backends import Definition
from jaxops._core.target import Target
from tests import cuda_mode
from tests.helpers import FORMS_OF

if FORMS_OF:
    primitives.Target = lambda _, **flags: Target(FORMS_OF, **flags)
if cuda_mode.SETTING:
    cuda_mode.turn_on()
elif FORMS_OF:
    Definition.kernels_for = lambda *_: {}

# A test that is marked with a depth runs at that depth and beyond.
DEPTHS = {
    "quick": "every op's values and refusals, and the other generic tests on five ops",
    "medium": "every op at a realistic size, and each class of op under each kind of transform",
    "full": "every generic test on every op and bp op",
}


def pytest_addoption(parser):
    parser.addoption("--depth", choices=DEPTHS, default="quick", help=str(DEPTHS))
    parser.addoption("--examples", type=int, help="of each property test, in place of 4 or 20")
    parser.addoption("--older-python", default=sys.executable, help="runs exported functions")
    parser.addoption("--machine-code", action="store_true", help="also run nvcc's, on the CPU")
    parser.addoption("--pretrained", action="store_true", help="also download and test distilgpt2")


def pytest_configure(config):
    gc.set_threshold(100_000, 50, 50)  # tracing makes many objects, and few cycles
    for depth, meaning in DEPTHS.items():
        config.addinivalue_line("markers", f"{depth}: {meaning}")
    config.addinivalue_line("markers", "slow: left out of the README's five-minute command")
    examples = 20 if config.getoption("--depth") == "full" else 4
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=config.getoption("--examples") or examples,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Flax and Equinox are slow to install, so the quick depth does without them."""
    is_left_out = {
        "test_clients.py": config.getoption("--depth") == "quick",
        "test_machine_code.py": not config.getoption("--machine-code"),
        "test_pretrained.py": not config.getoption("--pretrained"),
    }
    return is_left_out.get(collection_path.name) or None


def pytest_collection_modifyitems(config, items):
    deeper = list(DEPTHS)[list(DEPTHS).index(config.getoption("--depth")) + 1 :]
    left_out = {item for item in items if any(map(item.get_closest_marker, deeper))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError as refusal:
        if cuda_mode.SETTING and cuda_mode.is_about_another_op(refusal):
            pytest.skip("this op has no CUDA kernel")
        raise


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _bounded_caches(request):
    """Each compiled program maps memory, and Linux limits how many maps a process has."""
    yield
    request.session.tests_run = getattr(request.session, "tests_run", 0) + 1
    if request.session.tests_run % 100 == 0:
        jax.clear_caches()
