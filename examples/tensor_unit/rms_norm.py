"""RMSNorm of rows R of width H, in three passes: the mean square, its root, and the scaling."""

import numpy as np

import accel_emu as ae

EPSILON = 1e-6
TIMES = ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0)


def floats(engine, tensor, time, packet):
    """The start of a pass on the float ALUs."""
    stream = engine.begin(tensor.view()).fetch(time=time, packet=packet).fetch_cast(ae.f32)
    return stream.collect().vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)


def rms_norm(ctx, x, weight, rows):
    """`x` has the element mapping `rows, H`, and `weight` has `H` in every slice."""
    scale = ctx.sub.begin(weight.view()).fetch(time="1", packet="H").fetch_cast(ae.f32)
    scale = scale.collect().to_vrf()
    mean_square = (
        floats(ctx.main, x, rows, "H")
        .vector_narrow_split()
        .vector_stash()
        .vector_fp_binary(TIMES, ae.Stash)
        .vector_intra_slice_reduce(ae.IntraSliceReduceOpF32.ADD, axis="H")
        .vector_fp_div(weight.element.size)
        .vector_widen_pad()
        .vector_clip(ae.ClipBinaryOpF32.ADD, EPSILON)
        .vector_final()
        .commit_trim()
        .commit()
    )
    root = (
        floats(ctx.sub, mean_square, rows, "1 # 2")
        .vector_narrow_trim()
        .vector_fp_unary(ae.FpUnaryOp.SQRT)
        .vector_widen_pad()
        .vector_final()
        .to_vrf()
    )
    return (
        floats(ctx.main, x, rows, "H")
        .vector_narrow_split()
        .vector_fp_binary(TIMES, scale)
        .vector_fp_div(root)
        .vector_widen_concat()
        .vector_final()
        .cast(x.dtype)
        .commit_trim()
        .commit()
    )


def main(ctx):
    m, grid = ae.axes(R=256, H=576), {"cluster": "1", "slice": "R / 4"}
    x, w = ae.HostTensor.rand(0, ae.f32, m("R, H")), ae.HostTensor.rand(1, ae.f32, m("H"))
    rows = x.to_hbm(ctx.pdma, element="R, H").to_dm(ctx.tdma, **grid, element="R % 4, H")
    weight = w.to_hbm(ctx.pdma, element="H").to_dm(ctx.tdma, **grid, element="H")
    y = rms_norm(ctx, rows, weight, "R % 4").to_hbm(ctx.tdma, element="R, H")
    wide = x.numpy().astype(np.float64)
    exact = wide * w.numpy() / np.sqrt((wide**2).mean(axis=1, keepdims=True) + EPSILON)
    np.testing.assert_allclose(y.to_host(ctx.pdma, element="R, H").numpy(), exact, rtol=1e-5)
    print("The rows equal NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
