"""Adds two vectors. They are fetched in turns, split into a pair, and merged by an addition."""

import numpy as np

import accel_emu as ae


@ae.device
def add(ctx, left, right):
    layout = {"cluster": "A / 4096", "slice": "A / 16 % 256", "element": "A % 16"}
    x, y = left.to_dm(ctx.tdma, **layout), right.to_dm(ctx.tdma, **layout)
    total = (
        ctx.main.begin_interleaved(x.view(), y.view(), axis="I")
        .fetch(time="A / 8 % 2, I", packet="A % 8")
        .collect()
        .vector_init()
        .vector_intra_slice_unzip(axis="I")
        .vector_clip_zip(ae.ClipBinaryOpF32.ADD)
        .vector_final()
        .commit_trim()
        .commit()
    )
    return total.to_hbm(ctx.tdma, element="A")


def main(ctx):
    m = ae.axes(A=8192, I=2)
    x, y = (ae.HostTensor.rand(seed, ae.f32, m("A")) for seed in (0, 1))
    total = add(ctx, x.to_hbm(ctx.pdma, element="A"), y.to_hbm(ctx.pdma, element="A"))
    np.testing.assert_array_equal(
        total.to_host(ctx.pdma, element="A").numpy(), x.numpy() + y.numpy()
    )
    print("The sums equal NumPy's.")


if __name__ == "__main__":
    main(ae.Context())
