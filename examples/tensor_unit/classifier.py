"""Two layers with a ReLU between them, and then the best of ten classes for each sample B."""

import numpy as np

import accel_emu as ae

GRID = {"cluster": "1", "slice": "B"}


def layer(ctx, x, weights, bias, outputs, inputs):
    """The stream of `x @ weights.T + bias`. `outputs` is padded to whole groups of 8 lanes."""
    w = weights.to_dm(ctx.tdma, **GRID, element=f"{outputs}, {inputs}")
    trf = ctx.sub.begin(w.view()).fetch(time=f"{outputs} % 8, {outputs} / 8", packet=inputs)
    trf = trf.collect().to_trf(lane=f"{outputs} % 8")
    b = bias.to_dm(ctx.tdma, **GRID, element=outputs)
    vrf = ctx.sub.begin(b.view()).fetch(time="1", packet=outputs).collect().to_vrf()
    return (
        ctx.main.begin(x.view())
        .fetch(time="1", packet=inputs)
        .collect()
        .contract_outer(trf, time=f"{inputs} / 32, {outputs} / 8", packet=f"{inputs} % 32")
        .contract_packet(packet="1")
        .contract_time(time=f"{outputs} / 8")
        .contract_lane(ae.LaneMode.INTERLEAVED)
        .vector_init()
        .vector_intra_slice_tag(ae.TagMode.ZERO)
        .vector_clip(ae.ClipBinaryOpF32.ADD, vrf)
        .vector_final()
        .commit_trim()
    )


def best_class(ctx, logits, numbers):
    """The least class whose logit, less the greatest, is zero."""

    def scores():
        stream = ctx.main.begin(logits.view()).fetch(time="1", packet="C # 16").collect()
        return stream.vector_init().vector_intra_slice_tag(ae.TagMode.ZERO).vector_narrow_split()

    greatest = scores().vector_intra_slice_reduce(ae.IntraSliceReduceOpF32.MAX, axis="C")
    greatest = greatest.vector_widen_pad().vector_final().to_vrf()
    gaps = scores().vector_fp_binary(ae.FpBinaryOp.SUB_F, greatest).vector_widen_concat()
    gaps = gaps.vector_final().commit_trim().commit()
    classes = numbers.to_dm(ctx.tdma, **GRID, element="C # 16")
    classes = ctx.sub.begin(classes.view()).fetch(time="1", packet="C # 16").collect().to_vrf()
    is_best = ae.TagGuard.group(ae.GroupId.ONE)
    candidates = ae.Branched.imm(ae.TagGuard.group(ae.GroupId.ZERO), 99).rf(is_best, classes)
    return (
        ctx.main.begin(gaps.view())
        .fetch(time="1", packet="C # 16")
        .collect()
        .vector_init()
        .vector_intra_slice_tag(ae.TagMode.Comparison([ae.Cmp.FALSE] * 3 + [ae.Cmp.Equal(0.0)]))
        .vector_reinterpret(ae.i32)
        .vector_logic_with_mode(ae.LogicBinaryOpI32.BIT_OR, ae.BinaryArgMode.MODE11, candidates)
        .vector_narrow_split()
        .vector_intra_slice_reduce(ae.IntraSliceReduceOpI32.MIN, axis="C")
        .vector_widen_pad()
        .vector_final()
        .commit_trim()
        .commit()
    )


@ae.device(pe=1)
def classify(ctx, samples, first, first_bias, second, second_bias, numbers):
    x = samples.to_dm(ctx.tdma, **GRID, element="F")
    hidden = layer(ctx, x, first, first_bias, "H", "F").commit_cast_relu(ae.bf16).commit()
    logits = layer(ctx, hidden, second, second_bias, "C # 16", "H").commit()
    return best_class(ctx, logits, numbers).to_hbm(ctx.tdma, element="B")


def main(ctx):
    m, rng = ae.axes(B=64, F=192, H=128, C=10), np.random.default_rng(0)
    kinds = {"B, F": ae.bf16, "H, F": ae.bf16, "H": ae.f32, "C, H": ae.bf16, "C": ae.f32}
    # Small integers keep every sum exact, so that NumPy breaks no tie in another way.
    named = [(rng.integers(-3, 4, m(t).shape).astype(dtype), t) for t, dtype in kinds.items()]
    named.append((np.arange(10, dtype=np.int32), "C"))
    tensors = (ae.HostTensor(a, m(text)).to_hbm(ctx.pdma, element=text) for a, text in named)
    classes = classify(ctx, *tensors).to_host(ctx.pdma, element="B").numpy()
    x, w1, b1, w2, b2, _ = (array.astype(np.float32) for array, _ in named)
    hidden = np.maximum(x @ w1.T + b1, 0).astype(ae.bf16).astype(np.float32)
    np.testing.assert_array_equal(classes, (hidden @ w2.T + b2).argmax(axis=1))
    print("The classes equal NumPy's.")


if __name__ == "__main__":
    main(ae.Context())
