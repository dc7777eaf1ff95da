"""Chooses a back end."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from accel_emu.backend.base import Backend
from accel_emu.backend.timing import TimingBackend
from accel_emu.errors import ArgumentError, BackendError

_VARIABLE = "ACCEL_EMU_BACKEND"
_local_rank: list[int] = []  # under MPI


def select(choice: str | Backend) -> Backend:
    if isinstance(choice, Backend):
        return choice
    asked = f"backend={choice!r}"
    if choice == "auto" and (choice := os.environ.get(_VARIABLE) or "auto") != "auto":
        asked = f"{_VARIABLE}={choice}"
    if choice == "auto":
        return _automatic()
    if choice not in (makers := {"cpu": _cpu, "cuda": _cuda, "timing": _timing}):
        raise ArgumentError(f"{asked} names no back end; use 'auto', 'cuda', 'cpu' or 'timing'")
    return makers[choice](f"{asked} asks for it")


def share_host(local_rank: int, gather: Callable[[Any], list[Any]]) -> None:
    """Takes one process's share of the host: some cores, and the GPU of its local rank."""
    from accel_emu.backend.cpu import workers

    workers.share_cores(gather)
    _local_rank[:] = [local_rank]


@cache
def _cpu(reason: str) -> Backend:
    from accel_emu.backend.cpu.backend import CpuBackend

    return CpuBackend(reason)


_timing = cache(TimingBackend)


@cache
def _cuda(reason: str) -> Backend:
    if importlib.util.find_spec("cupy") is None:
        raise BackendError("CuPy is not installed; install accel-emu's extra cuda12 or cuda13")
    from accel_emu.backend.cuda.backend import CudaBackend
    from accel_emu.backend.cuda.cupy_device import open_device

    return CudaBackend(open_device(*_local_rank), reason)


def gpu_count() -> int:
    """How many GPUs the NVIDIA driver shows this process, or -1 if it is there and broken."""
    import ctypes

    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    no_device, stub_library = 100, 34
    return 0 if status in (no_device, stub_library) else -1 if status else count.value


@cache
def _automatic() -> Backend:
    if gpu_count() == 0:
        return _cpu("no NVIDIA GPU was found")
    try:
        return _cuda("a usable GPU was found")
    except BackendError as error:
        reason = f"the GPU is unusable: {error.message}"
        warnings.warn(f"accel-emu runs on the CPU because {reason}", RuntimeWarning, stacklevel=5)
        return _cpu(reason)


if hasattr(os, "register_at_fork"):
    # A child cannot use its parent's CUDA context, so it must choose again.
    os.register_at_fork(after_in_child=_automatic.cache_clear)
    os.register_at_fork(after_in_child=_cuda.cache_clear)
