"""Sums rows of 999 values, which lie in DM with padding. The reducer skips it."""

import numpy as np

import accel_emu as ae


@ae.device(pe=1)
def row_sums(ctx, rows):
    x = rows.to_dm(ctx.tdma, cluster="1", slice="A / 2", element="A % 2, R # 1000")
    sums = (
        ctx.main.begin(x.view())
        .fetch(time="A % 2, R # 1000 / 8", packet="R # 1000 % 8")
        .collect()
        .vector_init()
        .vector_intra_slice_tag(ae.TagMode.ZERO)
        .vector_narrow_split()
        .vector_intra_slice_reduce(ae.IntraSliceReduceOpF32.ADD, axis="R")
        .vector_widen_pad()
        .vector_final()
        .transpose(packet="A % 2 # 8")
        .commit_trim()
        .commit()
    )
    return sums.to_hbm(ctx.tdma, element="A")


def main(ctx):
    m = ae.axes(A=128, R=999)
    x = ae.HostTensor.rand(0, ae.f32, m("A, R"))
    sums = row_sums(ctx, x.to_hbm(ctx.pdma, element="A, R # 1000")).to_host(ctx.pdma, element="A")
    np.testing.assert_allclose(sums.numpy(), x.numpy().sum(axis=1, dtype=np.float64), atol=1e-3)
    print("The sums equal NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
