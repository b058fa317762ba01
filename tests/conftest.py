import os
import signal
import sys
import tempfile

os.environ["JAX_PLATFORMS"] = os.environ.get("TEST_PLATFORMS", "cpu")

# The tests compile much and compute little. Each worker shares a cache with the processes it starts.
COMPILED = tempfile.TemporaryDirectory(prefix="compiled-")
os.environ |= {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_COMPILATION_CACHE_DIR": COMPILED.name,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
}

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.support.project import Project, standard

jax.config.update("jax_num_cpu_devices", 4)

# A shell starts a background job with SIGINT ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, which is the working directory."""
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    before = set(sys.modules)
    yield Project(root)
    for name in sys.modules.keys() - before:
        if str(root) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


@pytest.fixture(params=["cpu", "accelerator"])
def side(request, monkeypatch):
    """Each side of the one branch on the platform. A real accelerator is always on its own."""
    from schemagen.checkpoint.save import snapshot

    def is_on_accelerator(value):
        if not isinstance(value, jax.Array):
            return False
        return request.param == "accelerator" or jax.default_backend() != "cpu"

    monkeypatch.setattr(snapshot, "is_on_accelerator", is_on_accelerator)
    return request.param


@pytest.fixture(scope="session")
def module():
    return standard()


@pytest.fixture(scope="session", params=["native", "maxtext", "linen"])
def any_layout(request):
    return standard(request.param)
