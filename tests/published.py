"""Ten kernels whose schedules are published, written to their mappings. All are bf16.

The cycles are those that furiosa-opt v0.5.1's compiler reports, from the repository
20262777/furiosa-opt at 904e415, in rngd-kernels/results/.
"""

import accel_emu as ae

ADD, MAX = ae.IntraSliceReduceOpF32.ADD, ae.IntraSliceReduceOpF32.MAX
TIMES, TIMES_AGAIN = (ae.FpBinaryOp.MulF(alu) for alu in (ae.FpMulAlu.MUL0, ae.FpMulAlu.MUL1))
KERNELS = {}


def published(makespan, operands, sizes, **cycles):
    """Each engine's cycles are in the order of the program."""

    def register(kernel):
        KERNELS[kernel.__name__] = kernel, operands, sizes, makespan, cycles
        return kernel

    return register


def profile(name, spec=ae.RNGD, backend="timing"):
    kernel, operands, sizes, *_ = KERNELS[name]
    ctx, m = ae.Context(backend=backend, spec=spec), ae.axes(**sizes)
    tensors = [ae.HbmTensor.new(ctx, ae.bf16, element=m(each)) for each in operands]
    with ctx.profile() as p:
        kernel(ctx, *tensors)
    return p


def errors(name, p):
    """The relative error of the makespan, and then that of each DMA and pass."""
    *_, makespan, cycles = KERNELS[name]
    found = [p.cycles / makespan - 1]
    for engine in ("tdma", "sub", "main"):
        ours = [event.cycles for event in p.events if event.engine == engine]
        found += [a / b - 1 for a, b in zip(ours, cycles.get(engine, []), strict=True)]
    return found


def load(ctx, x, slices, element):
    return x.to_dm(ctx.tdma, cluster="1 # 2", slice=slices, element=element)


def store(ctx, stream, element, packet=None):
    x = stream.cast(ae.bf16).commit_trim(packet=packet).commit()
    return x.to_hbm(ctx.tdma, element=element)


def widened(engine, x, cells):
    whole = f"[{x.element}]"
    stream = engine.begin(x).fetch(time=f"{whole} / {cells}", packet=f"{whole} % {cells}")
    return stream.fetch_cast(ae.f32).collect()


def tagged(ctx, x, cells):
    return widened(ctx.main, x, cells).vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)


def floats(ctx, x):
    return tagged(ctx, x, 4).vector_narrow_trim()


def ended(stream):
    return stream.vector_widen_pad().vector_final()


@published(12602, ["A", "A"], {"A": 2048, "I": 2}, tdma=[792, 792, 9132], main=[283])
def add(ctx, a, b):
    a, b = (load(ctx, each, "A / 8", "A % 8") for each in (a, b))
    both = ctx.main.begin_interleaved(a, b, axis="I").fetch(time="I", packet="A % 8")
    both = both.fetch_cast(ae.f32).collect().vector_init().vector_intra_slice_unzip(axis="I")
    return store(ctx, both.vector_clip_zip(ae.ClipBinaryOpF32.ADD).vector_final(), "A")


@published(12802, ["A", "A"], {"A": 2048}, tdma=[792, 792, 9132], sub=[265], main=[283])
def mul(ctx, a, b):
    a, b = (load(ctx, each, "A / 8", "A % 8") for each in (a, b))
    factors = widened(ctx.sub, b, 8).to_vrf()
    product = tagged(ctx, a, 8).vector_narrow_split().vector_fp_binary(TIMES, factors)
    return store(ctx, product.vector_widen_concat().vector_final(), "A")


def summed(ctx, a, b, axis):
    weights = ctx.sub.begin(b).fetch(time="1", packet=axis).collect().to_trf()
    stream = ctx.main.begin(a).fetch(time=f"{axis} / 16", packet=f"{axis} % 16").collect()
    stream = stream.contract_outer(weights, time=f"{axis} / 32", packet=f"{axis} % 32")
    stream = stream.contract_packet(packet="1").contract_time(time="1")
    return stream.contract_lane(ae.LaneMode.INTERLEAVED)


@published(3776, ["A", "A"], {"A": 2048}, tdma=[499, 499, 506], sub=[775], main=[393])
def dot(ctx, a, b):
    a, b = (load(ctx, each, "1 # 256", "A") for each in (a, b))
    return store(ctx, summed(ctx, a, b, "A"), "1", "1 # 8")


@published(
    107976, ["I, J", "J"], {"I": 256, "J": 2048}, tdma=[2277, 10069, 93634], sub=[775], main=[393]
)
def gemv(ctx, matrix, vector):
    matrix, vector = (load(ctx, each, "I", "J") for each in (matrix, vector))
    return store(ctx, summed(ctx, matrix, vector, "J"), "I")


@published(
    81449, ["I, K", "J, K"], {"I": 512, "J": 512, "K": 64},
    tdma=[3020, 3118, 72731], sub=[775], main=[777],
)  # fmt: skip
def gemm(ctx, a, b):
    a, b = (load(ctx, x, "I / 32, J / 32", f"{axis} % 32, K") for x, axis in zip((a, b), "IJ"))
    weights = ctx.sub.begin(b).fetch(time="J % 8, J / 8 % 4", packet="K").collect()
    weights, steps = weights.to_trf(lane="J % 8"), "I % 32, J / 8 % 4"
    stream = ctx.main.begin(a).fetch(time=steps, packet="K").collect()
    stream = stream.contract_outer(weights, time=f"{steps}, K / 32", packet="K % 32")
    stream = stream.contract_packet(packet="1").contract_time(time=steps)
    return store(ctx, stream.contract_lane(ae.LaneMode.INTERLEAVED), "I, J")


@published(5398, ["A"], {"A": 8192}, tdma=[707, 506], main=[2582])
def reduce_sum(ctx, x):
    sums = floats(ctx, load(ctx, x, "A / 32", "A % 32")).vector_intra_slice_reduce(ADD, axis="A")
    total = sums.vector_widen_pad().vector_inter_slice_reduce(
        ae.InterSliceReduceOpF32.ADD, slice="1 # 256"
    )
    return store(ctx, total.vector_final(), "1")


@published(97673, ["S, R"], {"S": 256, "R": 1000}, tdma=[1905, 93634], main=[531])
def reduce_sum_ragged(ctx, x):
    rows = floats(ctx, load(ctx, x, "S", "R"))
    return store(ctx, ended(rows.vector_intra_slice_reduce(ADD, axis="R")), "S")


@published(97673, ["S, R"], {"S": 256, "R": 1000}, tdma=[1905, 93634], main=[531])
def reduce_sum_exp(ctx, x):
    powers = floats(ctx, load(ctx, x, "S", "R")).vector_fp_unary(ae.FpUnaryOp.EXP)
    return store(ctx, ended(powers.vector_intra_slice_reduce(ADD, axis="R")), "S")


@published(
    11203, ["S, H", "H"], {"S": 256, "H": 1024},
    tdma=[1673, 5308, 1563], sub=[519], main=[537, 264, 537],
)  # fmt: skip
def rmsnorm(ctx, x, scales):
    x, scales = (load(ctx, each, "S", "H") for each in (x, scales))
    scales = widened(ctx.sub, scales, 8).to_vrf()
    squares = floats(ctx, x).vector_stash().vector_fp_binary(TIMES, ae.Stash)
    mean = squares.vector_intra_slice_reduce(ADD, axis="H").vector_fp_div(1024.0).vector_widen_pad()
    mean = mean.vector_clip(ae.ClipBinaryOpF32.ADD, 1e-6).vector_final()
    root = floats(ctx, mean.commit_trim(packet="1 # 4").commit()).vector_fp_unary(ae.FpUnaryOp.SQRT)
    inverse = ended(root.vector_fp_div_with_mode(ae.BinaryArgMode.MODE10, 1.0)).to_vrf()
    scaled = floats(ctx, x).vector_fp_binary(TIMES, inverse).vector_fp_binary(TIMES_AGAIN, scales)
    return store(ctx, ended(scaled), "S, H")


@published(
    23839, ["S, R"], {"S": 256, "R": 1000}, tdma=[1905, 18204], sub=[267, 267], main=[531] * 3
)
def softmax(ctx, x):
    def in_vrf(stream):
        return widened(ctx.sub, ended(stream).commit_trim(packet="1 # 8").commit(), 8).to_vrf()

    def powers():
        gaps = floats(ctx, x).vector_fp_binary(ae.FpBinaryOp.SUB_F, top)
        return gaps.vector_fp_unary(ae.FpUnaryOp.EXP)

    x = load(ctx, x, "S", "R")
    top = in_vrf(floats(ctx, x).vector_intra_slice_reduce(MAX, axis="R"))
    total = powers().vector_intra_slice_reduce(ADD, axis="R")
    inverse = in_vrf(total.vector_fp_div_with_mode(ae.BinaryArgMode.MODE10, 1.0))
    return store(ctx, ended(powers().vector_fp_binary(TIMES, inverse)), "S, R")
