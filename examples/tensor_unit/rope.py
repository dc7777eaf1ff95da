"""Rotary embeddings: each token T turns the two halves of each head by its own angles."""

import numpy as np

import accel_emu as ae


@ae.device(pe=1)
def rope(ctx, heads, angles):
    grid = {"cluster": "1", "slice": "T"}
    x = heads.to_dm(ctx.tdma, **grid, element="N, Half, D")
    theta = angles.to_dm(ctx.tdma, **grid, element="D")

    def wave(op):
        stream = ctx.sub.begin(theta.view()).fetch(time="1", packet="D").collect().vector_init()
        stream = stream.vector_intra_slice_tag(ae.TagMode.ZERO).vector_narrow_split()
        return stream.vector_fp_unary(op).vector_widen_concat().vector_final().to_vrf()

    cos, sin = wave(ae.FpUnaryOp.COS), wave(ae.FpUnaryOp.SIN)
    out = ae.DmTensor.new(ctx, ae.f32, **grid, element=x.element)
    turns = (cos, sin, ae.FpBinaryOp.SUB_F), (sin, cos, ae.FpBinaryOp.ADD_F)
    for half, (first, second, op) in enumerate(turns):
        (
            ctx.main.begin(x.view())
            .fetch(time="N, D / 8, Half", packet="D % 8")
            .collect()
            .vector_init()
            .vector_intra_slice_unzip(axis="Half")
            .vector_narrow_split()
            .vector_fp_binary(ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0), first, second)
            .vector_fp_zip(op)
            .vector_widen_concat()
            .vector_final()
            .commit_trim()
            .commit_view(out.view_mut().tile(half, index="Half"))
        )
    return out.to_hbm(ctx.tdma, element="T, N, Half, D")


def main(ctx):
    m = ae.axes(T=64, N=9, Half=2, D=32)
    x = ae.HostTensor.rand(0, ae.f32, m("T, N, Half, D"))
    # The chip's sine and cosine take angles within one turn.
    theta = (np.outer(range(64), 1e4 ** (-np.arange(32) / 32)) % (2 * np.pi)).astype(np.float32)
    angles = ae.HostTensor(theta, m("T, D")).to_hbm(ctx.pdma, element="T, D")
    y = rope(ctx, x.to_hbm(ctx.pdma, element="T, N, Half, D"), angles)
    turned = (x.numpy()[:, :, 0] + 1j * x.numpy()[:, :, 1]) * np.exp(1j * theta[:, None])
    exact = np.stack([turned.real, turned.imag], axis=2)
    np.testing.assert_allclose(
        y.to_host(ctx.pdma, element="T, N, Half, D").numpy(), exact, atol=1e-5
    )
    print("The heads equal NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
