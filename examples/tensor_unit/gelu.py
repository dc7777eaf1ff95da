"""GELU in one pass, on four ALUs: x * (erf(x / sqrt(2)) / 2 + 1 / 2)."""

import math

import numpy as np

import accel_emu as ae


def gelu(ctx, x):
    return (
        ctx.main.begin(x.view())
        .fetch(time="1", packet=x.element)
        .fetch_cast(ae.f32)
        .collect()
        .vector_init()
        .vector_intra_slice_tag(ae.TagMode.ZERO)
        .vector_narrow_split()
        .vector_stash()
        .vector_fp_binary(ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0), math.sqrt(0.5))
        .vector_fp_unary(ae.FpUnaryOp.ERF)
        .vector_fp_ternary(ae.FpTernaryOp.FMA_F, (0.5, 0.5))
        .vector_fp_binary(ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL1), ae.Stash)
        .vector_widen_concat()
        .vector_final()
        .cast(x.dtype)
        .commit_trim()
        .commit()
    )


def main(ctx):
    m, x = ae.axes(A=4096), np.linspace(-6, 6, 4096, dtype=np.float32)
    values = ae.HostTensor(x, m("A")).to_hbm(ctx.pdma, element="A")
    y = gelu(ctx, values.to_dm(ctx.tdma, cluster="1", slice="A / 64", element="A % 64"))
    y = y.to_hbm(ctx.tdma, element="A").to_host(ctx.pdma, element="A").numpy()
    exact = x * (np.vectorize(math.erf)(x / np.sqrt(2)) + 1) / 2
    np.testing.assert_allclose(y, exact, atol=1e-6)
    print("The values equal NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
