"""One suite for every back end. ACCEL_EMU_TEST_BACKENDS, a comma-separated list, narrows them."""

import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import accel_emu as ae
from accel_emu.backend.cuda.backend import CudaBackend
from accel_emu.backend.select import gpu_count

from twin import Twin

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")

BACKENDS = os.environ.get("ACCEL_EMU_TEST_BACKENDS", "cpu,twin" + ",cuda" * (gpu_count() > 0))


def pytest_configure(config):
    # Compiled kernels stay out of the user's cache, and downloaded models stay in it.
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("HF_HOME", str(Path(home, "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "kernels")


@functools.cache
def twin_backend(architecture=90):
    return CudaBackend(Twin(architecture), "the tests ask for it")


@pytest.fixture(scope="session", params=BACKENDS.split(","))
def backend(request):
    return twin_backend() if request.param == "twin" else ae.Context(backend=request.param).backend


@pytest.fixture
def ctx(backend):
    return ae.Context(chips=4, backend=backend)
