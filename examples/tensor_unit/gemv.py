"""A matrix times a vector. The vector arrives in pieces, which the switch gathers."""

import numpy as np

import accel_emu as ae


@ae.device(pe=4)
def gemv(ctx, matrix, vector):
    rows = matrix.to_dm(ctx.tdma, cluster="1", slice="M / 8", element="M % 8, K")
    trf = ctx.sub.begin(rows.view()).fetch(time="M % 8", packet="K").collect().to_trf(lane="M % 8")
    pieces = vector.to_dm(ctx.tdma, cluster="1", slice="M / 128, K / 16", element="K % 16")
    y = (
        ctx.main.begin(pieces.view())
        .fetch(time="1", packet="K % 16")
        .switch(
            ae.SwitchConfig.Broadcast1(slice1=16, slice0=1), slice="M / 128, Copy", time="K / 16"
        )
        .collect()
        .commit_trim()
        .commit()
    )
    product = (
        ctx.main.begin(y.reshape(slice="M / 8").view())
        .fetch(time="K / 16", packet="K % 16")
        .collect()
        .contract_outer(trf, time="K / 32", packet="K % 32")
        .contract_packet(packet="1")
        .contract_time(time="1")
        .contract_lane(ae.LaneMode.INTERLEAVED)
        .commit_trim()
        .commit()
    )
    return product.to_hbm(ctx.tdma, element="M")


def main(ctx):
    m = ae.axes(M=2048, K=256, Copy=16)
    a, x = ae.HostTensor.rand(0, ae.bf16, m("M, K")), ae.HostTensor.rand(1, ae.bf16, m("K"))
    y = gemv(ctx, a.to_hbm(ctx.pdma, element="M, K"), x.to_hbm(ctx.pdma, element="K"))
    exact = a.numpy().astype(np.float64) @ x.numpy().astype(np.float64)
    np.testing.assert_allclose(y.to_host(ctx.pdma, element="M").numpy(), exact, atol=1e-4)
    print("The product equals NumPy's, within f32 rounding.")


if __name__ == "__main__":
    main(ae.Context())
