"""Threads, forks, the disk cache and the choice of back end."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import accel_emu as ae
from accel_emu.backend import select
from accel_emu.machine import shape

from helpers import refused

PRELUDE = """
import os, threading, numpy as np, accel_emu as ae
def work():
    a = np.arange(1024 * 1024).reshape(1024, 1024) % 5
    assert (ae.workloads.matmul(ae.Context(2, backend="cpu"), a, a.T) == a * 1.0 @ a.T).all()
"""


def start(script, cache):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1])


def test_processes_share_the_cache_and_repair_it(tmp_path):
    assert [p.wait(120) for p in [start("work()", tmp_path) for _ in range(2)]] == [0, 0]
    files = sorted((tmp_path / "accel-emu").iterdir())
    contents = [file.read_bytes() for file in files]
    no_compiling = "from accel_emu.backend.cpu import jit; jit.host().assemble = None; work()"
    assert len(files) >= 3 and start(no_compiling, tmp_path).wait(120) == 0

    files[0].write_bytes(contents[0][:100])
    files[1].write_bytes(contents[2])
    files[2].write_bytes(contents[2][:-50] + b"\xcc" * 50)
    assert start("work()", tmp_path).wait(120) == 0
    assert [file.read_bytes() for file in files] == contents


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert start("work()", tmp_path / "file").wait(120) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork and CPU affinity")
def test_affinity_and_fork():
    script = """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    work()
    assert threading.active_count() == 1
    os.sched_setaffinity(0, cores)
    work()
    assert (threading.active_count() > 1) == (len(cores) > 1)
    if os.fork() == 0:
        work()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """
    assert start(script, os.environ["XDG_CACHE_HOME"]).wait(120) == 0


def test_contexts_in_several_threads_leave_blas_as_it_was():
    def work(seed):
        a = np.random.default_rng(seed).integers(-9, 9, (300 + seed, 700))
        return (ae.workloads.matmul(ae.Context(3, backend="cpu"), a, a.T) == a * 1.0 @ a.T).all()

    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))
    assert threadpoolctl.threadpool_info() == before


def test_a_shape_stays_one_object_when_its_cache_forgets_it(ctx):
    x = ae.DmTensor.new(ctx, ae.i32, cluster="1", slice="1 # 64", element=ae.axes(Kept=8)("Kept"))
    shape._interned.cache_clear()
    ctx.main.begin(x).fetch(time="1", packet="Kept").collect().commit_trim().commit_view(
        x.view_mut()
    )
    assert x._ref.shape.with_zeros_live is x._ref.shape


def test_choosing_a_back_end(monkeypatch):
    monkeypatch.setenv("ACCEL_EMU_BACKEND", "cpu")
    assert "ACCEL_EMU_BACKEND=cpu" in ae.Context().backend.reason
    monkeypatch.setenv("ACCEL_EMU_BACKEND", "tpu")
    assert ae.Context(backend="cpu").backend.name == "cpu"
    with refused(ae.ArgumentError, "ACCEL_EMU_BACKEND=tpu names no back end"):
        ae.Context()
    with refused(ae.ArgumentError, "at least one chip"):
        ae.Context(0)


@pytest.mark.skipif(select.gpu_count() > 0, reason="needs a machine on which CUDA fails")
def test_an_unusable_gpu_warns_once(monkeypatch):
    with refused(ae.BackendError, "CuPy"):
        ae.Context(backend="cuda")
    monkeypatch.delenv("ACCEL_EMU_BACKEND", raising=False)
    monkeypatch.setattr(select, "gpu_count", lambda: 1)
    select._automatic.cache_clear()
    with pytest.warns(RuntimeWarning, match="GPU is unusable: CuPy") as warned:
        assert [ae.Context().backend.name for _ in range(2)] == ["cpu", "cpu"]
    select._automatic.cache_clear()
    assert [each.filename for each in warned] == [__file__]
