"""A product with 4-bit weights, each 32 of which share a scale. One pass decodes them."""

import numpy as np

import accel_emu as ae


@ae.device(pe=1)
def dequantising_gemm(ctx, activations, weights, scales):
    grid = {"cluster": "1", "slice": "N / 8"}
    x = activations.to_dm(ctx.tdma, **grid, element="M, K")
    codes = weights.to_dm(ctx.tdma, **grid, element="N % 8, K")
    factors = scales.to_dm(ctx.tdma, **grid, element="N % 8, K / 32")
    vrf = ctx.sub.begin(factors.view()).fetch(time="N % 8", packet="K / 32").collect().to_vrf()
    decoded = (
        ctx.main.begin(codes.view())
        .fetch(time="N % 8", packet="K")
        .fetch_table_lookup(ae.f8e4m3)
        .fetch_cast(ae.f32)
        .collect()
        .vector_init()
        .vector_intra_slice_tag(ae.TagMode.ZERO)
        .vector_narrow_split()
        .vector_fp_binary(ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0), vrf)
        .vector_widen_concat()
        .vector_final()
        .cast(ae.bf16)
        .commit_trim()
        .commit()
    )
    trf = (
        ctx.sub.begin(decoded.view()).fetch(time="N % 8", packet="K").collect().to_trf(lane="N % 8")
    )
    product = (
        ctx.main.begin(x.view())
        .fetch(time="M", packet="K")
        .collect()
        .contract_outer(trf, time="M, K / 32", packet="K % 32")
        .contract_packet(packet="1")
        .contract_time(time="M")
        .contract_lane(ae.LaneMode.INTERLEAVED)
        .commit_trim()
        .commit()
    )
    return product.to_hbm(ctx.tdma, element="M, N")


def main(ctx):
    m, rng = ae.axes(M=16, N=512, K=256), np.random.default_rng(0)
    x = rng.standard_normal((16, 256)).astype(ae.bf16)
    w = rng.uniform(-6, 6, (512, 256)).astype(ae.f4e2m1)
    scales = (2.0 ** rng.integers(-4, 2, (512, 8))).astype(np.float32)
    named = (x, "M, K"), (w, "N, K"), (scales, "N, K / 32")
    tensors = (ae.HostTensor(a, m(text)).to_hbm(ctx.pdma, element=text) for a, text in named)
    y = dequantising_gemm(ctx, *tensors).to_host(ctx.pdma, element="M, N").numpy()
    exact = x.astype(np.float64) @ (w.astype(np.float64) * scales.repeat(32, axis=1)).T
    np.testing.assert_allclose(y, exact, atol=1e-3)
    print("The product equals NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
