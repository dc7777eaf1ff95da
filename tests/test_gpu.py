"""What only a real GPU can show. None of it has run."""

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube
from accel_emu.backend.select import gpu_count

from helpers import upload

pytestmark = pytest.mark.skipif(gpu_count() <= 0, reason="needs an NVIDIA GPU")


@pytest.fixture
def ctx():
    return ae.Context(backend="cuda")


def test_pytorch_on_another_stream_waits_for_queued_work(ctx):
    torch, m = pytest.importorskip("torch"), ae.axes(A=8192, B=8192)
    x = upload(ctx, np.arange(1 << 26, dtype="i4"), m("A, B"))
    with torch.cuda.stream(torch.cuda.Stream()):
        for element in ["B, A", "A, B"] * 20:
            x = x.to_hbm(ctx.tdma, element=element)
        shared = torch.from_dlpack(x).clone().ravel()
        assert torch.equal(shared, torch.arange(1 << 26, dtype=torch.int32, device="cuda"))


def test_a_context_works_after_the_gpus_memory_runs_out():
    ctx = ae.Context(backend="cuda", spec=ae.ChipSpec(hbm_bytes=1 << 44))
    with pytest.raises(ae.OutOfMemoryError, match="the GPU cannot allocate"):
        ae.HbmTensor.new(ctx, ae.u8, element=ae.axes(E=1 << 42)("E"))
    assert upload(ctx, np.arange(4), ae.axes(E=4)("E")).peek().tolist() == [0, 1, 2, 3]


@cube.kernel
def halve(x):
    x[cube.UNIT_POS] *= 0.5


def test_a_kernel_keeps_subnormals(ctx):
    words = np.arange(0, 64, 2, dtype="u4")
    halve.launch(ctx, 1, 32, words.view("f4"))
    assert words.tolist() == [*range(32)]
