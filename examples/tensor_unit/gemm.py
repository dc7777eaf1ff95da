"""A bf16 matrix product. Each of 256 slices makes a block of 32 by 32."""

import numpy as np

import accel_emu as ae

m = ae.axes(M=512, N=512, K=64)


@ae.device
def gemm(ctx, left, right):
    grid = {"cluster": "1 # 2", "slice": "M / 32, N / 32"}
    x = left.to_dm(ctx.tdma, **grid, element="M % 32, K")
    w = right.to_dm(ctx.tdma, **grid, element="N % 32, K")
    trf = ctx.sub.begin(w.view()).fetch(time="N % 8, N / 8 % 4", packet="K").collect()
    trf = trf.to_trf(lane="N % 8")
    product = (
        ctx.main.begin(x.view())
        .fetch(time="M % 32", packet="K")
        .collect()
        .contract_outer(trf, time="M % 32, K / 32, N / 8 % 4", packet="K % 32")
        .contract_packet(packet="1")
        .contract_time(time="M % 32, N / 8 % 4")
        .contract_lane(ae.LaneMode.INTERLEAVED)
        .commit_trim()
        .commit_cast(ae.bf16)
        .commit()
    )
    return product.to_hbm(ctx.tdma, element="M, N")


def multiply(ctx, a, b):
    """`a @ b.T`, from host to host."""
    left = ae.HostTensor(a, m("M, K")).to_hbm(ctx.pdma, element="M, K")
    right = ae.HostTensor(b, m("N, K")).to_hbm(ctx.pdma, element="N, K")
    return gemm(ctx, left, right).to_host(ctx.pdma, element="M, N").numpy()


def main(ctx):
    a, b = np.random.default_rng(0).standard_normal((2, 512, 64)).astype(ae.bf16)
    exact = a.astype(np.float64) @ b.astype(np.float64).T
    np.testing.assert_allclose(multiply(ctx, a, b).astype(np.float64), exact, rtol=2**-8, atol=1e-5)
    print("The product equals NumPy's, within bf16 rounding.")


if __name__ == "__main__":
    main(ae.Context())
