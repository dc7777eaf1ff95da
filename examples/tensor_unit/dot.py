"""A dot product. Each slice contracts its share, and the inter-slice reducer adds the shares."""

import numpy as np

import accel_emu as ae


@ae.device(pe=4)
def dot(ctx, left, right):
    layout = {"cluster": "1", "slice": "K / 128", "element": "K % 128"}
    x, y = left.to_dm(ctx.tdma, **layout), right.to_dm(ctx.tdma, **layout)
    trf = ctx.sub.begin(y.view()).fetch(time="1", packet="K % 128").collect().to_trf()
    total = (
        ctx.main.begin(x.view())
        .fetch(time="1", packet="K % 128")
        .collect()
        .contract_outer(trf, time="K / 64 % 2", packet="K % 64")
        .contract_packet(packet="1")
        .contract_time(time="1")
        .contract_lane(ae.LaneMode.INTERLEAVED)
        .vector_init()
        .vector_inter_slice_reduce(ae.InterSliceReduceOpI32.ADD, slice="1 # 256")
        .vector_final()
        .commit_trim()
        .commit()
    )
    return total.to_hbm(ctx.tdma, element="1")


def main(ctx):
    m = ae.axes(K=32768)
    x, y = (ae.HostTensor.rand(seed, ae.i8, m("K")) for seed in (0, 1))
    total = dot(ctx, x.to_hbm(ctx.pdma, element="K"), y.to_hbm(ctx.pdma, element="K"))
    exact = x.numpy().astype(np.int64) @ y.numpy()
    assert total.to_host(ctx.pdma, element="1").numpy().item() == exact
    print("The dot product equals NumPy's.")


if __name__ == "__main__":
    main(ae.Context())
