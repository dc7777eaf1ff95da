"""Softmax of rows R of width H, in three passes: the greatest value, the sum, and the quotient."""

import numpy as np

import accel_emu as ae


def softmax(ctx, x, rows):
    """`x` has the element mapping `rows, H`."""

    def values():
        stream = ctx.main.begin(x.view()).fetch(time=rows, packet="H").fetch_cast(ae.f32).collect()
        return stream.vector_init().vector_intra_slice_tag(ae.TagMode.ZERO).vector_narrow_split()

    def of_each_row(stream, op):
        return (
            stream.vector_intra_slice_reduce(op, axis="H")
            .vector_widen_pad()
            .vector_final()
            .to_vrf()
        )

    def powers():
        return (
            values()
            .vector_fp_binary(ae.FpBinaryOp.SUB_F, greatest)
            .vector_fp_unary(ae.FpUnaryOp.EXP)
        )

    greatest = of_each_row(values(), ae.IntraSliceReduceOpF32.MAX)
    total = of_each_row(powers(), ae.IntraSliceReduceOpF32.ADD)
    shares = powers().vector_fp_div(total).vector_widen_concat().vector_final()
    return shares.cast(x.dtype).commit_trim().commit()


def main(ctx):
    m = ae.axes(R=256, H=1000)
    x = np.random.default_rng(0).standard_normal((256, 1000), np.float32) * 10
    rows = ae.HostTensor(x, m("R, H")).to_hbm(ctx.pdma, element="R, H")
    rows = rows.to_dm(ctx.tdma, cluster="1", slice="R / 4", element="R % 4, H")
    y = softmax(ctx, rows, "R % 4").to_hbm(ctx.tdma, element="R, H")
    powers = np.exp(x.astype(np.float64))
    exact = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(y.to_host(ctx.pdma, element="R, H").numpy(), exact, 1e-4, 1e-37)
    print("The rows equal NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
