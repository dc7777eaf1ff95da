"""One suite for every back end. ACCEL_EMU_TEST_BACKENDS, a comma-separated list, narrows them."""

import contextlib
import functools
import gc
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import accel_emu as ae
from accel_emu.backend.cuda.backend import CudaBackend
from accel_emu.backend.cuda.cupy_device import CupyDevice
from accel_emu.backend.select import gpu_count

from twin import Twin

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")

BACKENDS = os.environ.get("ACCEL_EMU_TEST_BACKENDS", "cpu,twin" + ",cuda" * (gpu_count() > 0))


def spread_over_ranks():
    """Under mpiexec, every context that has enough chips spreads them over the ranks."""
    from mpi4py import MPI

    def init(self, chips=1, plain=ae.Context.__init__, **options):
        is_enough = isinstance(chips, int) and chips >= MPI.COMM_WORLD.size
        plain(self, chips, **{"comm": MPI.COMM_WORLD if is_enough else None} | options)

    ae.Context.__init__ = init


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, which some tests press.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ.get("ACCEL_EMU_TEST_MPI"):
        spread_over_ranks()
    # Compiled kernels stay out of the user's cache, and downloaded models stay in it.
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("HF_HOME", str(Path(home, "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "kernels")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of PyTorch and JAX


@functools.cache
def twin_backend(architecture=90):
    return CudaBackend(Twin(architecture), "the tests ask for it")


@pytest.fixture(scope="session", params=BACKENDS.split(","))
def backend(request):
    return twin_backend() if request.param == "twin" else ae.Context(backend=request.param).backend


@pytest.fixture(scope="session")
def on_device(backend):
    """A context manager that gives the function which makes arrays that this back end runs on."""

    @contextlib.contextmanager
    def arrays():
        if isinstance(getattr(backend, "device", None), CupyDevice):
            import cupy

            yield cupy.asarray
            return
        # The twin's memory is the host's, so it can stand in for the CPU.
        with mock.patch("accel_emu.tiles.operands.select", return_value=backend):
            yield np.array

    return arrays


@pytest.fixture
def device_array(on_device):
    with on_device() as convert:
        yield convert


@pytest.fixture
def ctx(backend):
    return ae.Context(chips=4, backend=backend)
