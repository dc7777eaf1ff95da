"""The GPU's targets for whole workloads. On the CPU they run small, to show that they work."""

import runpy
from pathlib import Path

import numpy as np
import torch

import accel_emu as ae
from accel_emu.workloads.matrix_product import placed, round_the_ring

from measure import ON_GPU, best, duration, verdict
from peers import xp

SIZE = 8192 if ON_GPU else 512
EXAMPLE = Path(__file__).parents[1] / "examples" / "tma_matmul.py"


def library_product(dtype):
    a = torch.randn(SIZE, SIZE, device="cuda" if ON_GPU else "cpu").to(dtype)
    out = torch.empty_like(a)
    return {"PyTorch": lambda: torch.matmul(a, a, out=out)}


def test_matmul_in_hbm(compare):
    ctx, a = ae.Context(), np.random.default_rng(0).standard_normal((SIZE, SIZE), "f4")
    tiling, tensors = placed(ctx, a, a, ae.bf16)
    replayed = ae.device(replay=True)(lambda *given: round_the_ring(ctx, tiling, *given))
    for case, work, target in [
        ("eager", lambda: round_the_ring(ctx, tiling, *tensors), 0.1),
        ("replayed", lambda: replayed(*tensors), 0.25),
    ]:
        group = f"workloads.matmul, {SIZE}^3, operands in HBM"
        compare(group, case, work, library_product(torch.bfloat16), target=ON_GPU and target)


def test_the_tma_example(compare):
    names, ctx = runpy.run_path(str(EXAMPLE)), ae.Context(check=False)
    a, out = xp.ones((SIZE, SIZE), "f2"), xp.zeros((SIZE, SIZE), "f4")
    tmap = ae.TensorMap.tiled(a, (names["BLOCK"],) * 2, swizzle=names["MODE"])
    shape = (SIZE // names["BLOCK"],) * 2, (names["CONSUMERS"] + 1) * 32

    def launch():
        names["multiply"].launch(ctx, *shape, tmap, tmap, out, 3)

    compare(
        "The TMA matmul example",
        f"{SIZE}^3",
        launch,
        library_product(torch.float16),
        target=ON_GPU and 0.2,
    )
    assert (out == SIZE).all()


def test_work_that_hbm_bounds(report):
    """It reads a matrix once, for the greatest value of each row."""
    ctx, m = ae.Context(), ae.axes(B=SIZE // 256, C=2, S=256, R=16, E=4096)
    x = ae.HbmTensor.new(ctx, ae.f32, element=m("B, C, S, R, E"))
    x.array[...] = 1

    @ae.device(replay=True)
    def greatest(x, block):
        rows = (
            x.view().tile(block, index="B").to_dm(ctx.tdma, cluster="C", slice="S", element="R, E")
        )
        stream = ctx.main.begin(rows).fetch(time="R, E / 8", packet="E % 8").collect().vector_init()
        stream = stream.vector_intra_slice_tag(ae.TagMode.ZERO).vector_narrow_split()
        stream = stream.vector_intra_slice_reduce(ae.IntraSliceReduceOpF32.MAX, axis="E")
        return stream.vector_widen_pad().vector_final().commit_trim().commit()

    def work():
        return [greatest(x, block) for block in range(m.sizes["B"])]

    with ctx.profile() as p:
        assert (work()[0].peek() == 1).all()
    assert p.utilisation["tdma"] > 0.8
    seconds = best({"ours": work})["ours"]
    target = f"; target {verdict(seconds < p.seconds)}" * ON_GPU
    report.notes += [
        f"Row maxima: {duration(seconds)}, and the chip an estimated {duration(p.seconds)}{target}"
    ]
