import os

# Nearly all of the tests' time goes to compiling tiny programs. The conformance cases, the demo,
# the docs' examples and the notebooks cover XLA's optimised code.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_disable_hlo_passes=fusion"
)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import pytest
from hypothesis import HealthCheck, settings


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every generic test on every op")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=8 if config.getoption("--full") else 3,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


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
