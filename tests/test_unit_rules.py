"""What the adapters, the Vector engine and `device` refuse."""

from contextlib import nullcontext

import pytest

import accel_emu as ae

from helpers import ONE_SLICE, collected, refused, tagged

M = ae.axes(S=16, T=12, P=8, I=2, R=13, X=4)
ADD, MAX, SUM = ae.FpBinaryOp.ADD_F, ae.ClipBinaryOpF32.MAX, ae.IntraSliceReduceOpF32.ADD
TIMES, ACROSS = ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0), ae.InterSliceReduceOpF32.ADD
GROUP, NEVER = ae.TagGuard.group(ae.GroupId.ONE), ae.TagGuard.not_matches([ae.BitReq.IGNORE] * 4)


@pytest.fixture
def ctx():
    return ae.Context(backend="cpu")


class Streams:
    def __init__(self, ctx):
        self.ctx = ctx

    def new(self, dtype=ae.f32, element="T, P", slices="S, X"):
        return ae.DmTensor.new(self.ctx, dtype, cluster="1", slice=slices, element=M(element))

    def fetched(self, dtype=ae.f32, engine="main"):
        return getattr(self.ctx, engine).begin(self.new(dtype)).fetch(time="T", packet="P")

    def interleaved(self, other, axis="I"):
        return self.ctx.main.begin_interleaved(self.new(), other, axis=axis)

    def init(self):
        return self.fetched().collect().vector_init()

    def wide(self):
        return tagged(self.fetched().collect())

    def narrow(self):
        return self.wide().vector_narrow_split()

    def pair(self):
        stream = self.interleaved(self.new()).fetch(time="T, I", packet="P").collect().vector_init()
        return stream.vector_intra_slice_unzip(axis="I", tile_time="T, 1 # 2", split_time="T")

    def ragged(self, slices, time, packet="P"):
        x = self.new(element=f"{time}, {packet}", slices=f"[{slices}] # 64")
        stream = tagged(collected(self.ctx.main, x, time, packet)).vector_narrow_split()
        return stream.vector_intra_slice_reduce(SUM, axis="R")


RULES = {
    "two views of one type and mapping": lambda s: s.interleaved(s.new(ae.i32)),
    "an axis of size 2 that the views lack": lambda s: s.interleaved(s.new(), "R"),
    "move I into time": lambda s: s.interleaved(s.new()).fetch(time="T", packet="I, P"),
    "fetch_mask cannot follow fetch_cast": lambda s: s.fetched().fetch_cast(ae.bf16).fetch_mask(),
    "turns f8e4m3 into bf16, not into f32": lambda s: s.fetched(ae.f8e4m3).fetch_table_lookup(
        ae.f32
    ),
    "runs on ctx.main": lambda s: s.fetched(ae.f8e4m3, "sub").fetch_table_lookup(ae.bf16),
    "i8 into i9, not i8 into i5": lambda s: s.fetched(ae.i8).fetch_zero_point_sub(0, dtype=ae.i5),
    "commit_cast takes packets of 16 or 32": lambda s: (
        s.fetched().collect().commit_trim(packet="P = 6").commit_cast()
    ),
    "runs on ctx.sub": lambda s: s.fetched().collect().commit_trim().commit_valid_count_pack(2),
    "start with vector_intra_slice_tag": lambda s: s.init().vector_clip(MAX, 0),
    "leave the Vector engine with vector_final": lambda s: s.wide().commit_trim(),
    "vector_clip cannot follow collect": lambda s: s.fetched().collect().vector_clip(MAX, 0),
    "clip stage: the order is": lambda s: s.wide().vector_clip(MAX, 0).vector_narrow_split(),
    "one intra-slice chain": lambda s: s.wide().vector_intra_slice_tag(ae.TagMode.ZERO),
    "takes 4 lanes, but `P` has 8": lambda s: s.wide().vector_fp_binary(ADD, 1),
    "vector_final takes 8 lanes": lambda s: s.narrow().vector_final(),
    "vector_fxp takes i32, not f32": lambda s: s.wide().vector_fxp(ae.FxpBinaryOp.MUL_INT, 1),
    "ALU FpFma for FpBinaryOp.SUB_F, but FpBinaryOp.ADD_F": lambda s: (
        s.narrow().vector_fp_binary(ADD, 1).vector_fp_binary(ae.FpBinaryOp.SUB_F, 1)
    ),
    r"use FpBinaryOp.MulF\(FpMulAlu.MUL1\) or": lambda s: (
        s.narrow().vector_fp_binary(TIMES, 1).vector_fp_binary(TIMES, 1)
    ),
    "ALU ClipMax": lambda s: s.pair().vector_clip(MAX, (), 0).vector_clip_zip(MAX),
    "use vector_narrow_split": lambda s: s.wide().vector_narrow_trim(),
    "use vector_widen_pad": lambda s: s.ragged("1", "1", "R = 8").vector_widen_concat(),
    "no vector_stash has written": lambda s: s.wide().vector_clip(MAX, ae.Stash),
    "has read already": lambda s: (
        s.narrow().vector_stash().vector_fp_binary(ADD, ae.Stash).vector_fp_div(ae.Stash)
    ),
    "the stash holds 8 of f32": lambda s: (
        s.wide().vector_stash().vector_narrow_split().vector_fp_div(ae.Stash)
    ),
    "which has one stash": lambda s: s.wide().vector_stash().vector_stash(),
    "does not outlast a reduction": lambda s: (
        s.narrow().vector_stash().vector_intra_slice_reduce(SUM, axis="P").vector_fp_div(ae.Stash)
    ),
    "stash cannot follow the Vector engine's widen": lambda s: (
        s.narrow().vector_widen_concat().vector_stash()
    ),
    "int_width of 0 to 31": lambda s: s.wide().vector_fp_to_fxp(32),
    "merge them first": lambda s: s.pair().vector_final(),
    "after vector_intra_slice_unzip": lambda s: s.pair().vector_clip_zip(MAX).vector_filter(GROUP),
    "merges the two groups": lambda s: s.wide().vector_clip_zip(MAX),
    "an axis of size 2 in time": lambda s: s.init().vector_intra_slice_unzip(axis="T"),
    "no tag satisfies": lambda s: ae.Branched.imm(NEVER, 1),
    "3 slots for constants": lambda s: (
        ae.Branched.imm(GROUP, 1).imm(GROUP, 2).imm(GROUP, 3).imm(GROUP, 4)
    ),
    "a slot that every tag satisfies": lambda s: ae.Branched.imm(ae.TagGuard.all(), 1).imm(
        GROUP, 2
    ),
    "needs 24 accumulators": lambda s: s.ragged("1", "R, T"),
    "from the greatest stride to the least": lambda s: s.ragged(
        "R # 16 / 4 % 2, R # 16 / 8", "R # 16 % 4"
    ),
    "or all less": lambda s: s.ragged("R # 16 / 2 % 2", "R # 16 / 4, R # 16 % 2"),
    "at most 4 of padding": lambda s: s.ragged("R # 20 % 4", "R # 20 / 4"),
    "only `R % n` may lie in the packet": lambda s: s.ragged("1", "R # 16 % 4", "R # 16 / 4 # 8"),
    "may lie in the packet": lambda s: s.ragged("1", "R # 14 / 2", "R # 14 % 2, P % 4"),
    "move a part into time": lambda s: s.ragged("R # 16 / 4", "1", "R # 16 % 4 # 8"),
    "it follows one of init, logic": lambda s: s.wide().vector_inter_slice_reduce(
        ACROSS, slice="1 # 64"
    ),
}
MAPPINGS = {
    'narrow_split gives time="T, P / 4"': lambda s: s.wide().vector_narrow_split(time="T"),
    'widen_pad gives packet="P % 4 # 8"': lambda s: s.narrow().vector_widen_pad(packet="P"),
    'reduce gives time="T"': lambda s: s.narrow().vector_intra_slice_reduce(
        SUM, axis="P", time="1"
    ),
    'reduce gives packet="1 # 4"': lambda s: s.narrow().vector_intra_slice_reduce(
        SUM, axis="P", packet="P % 4"
    ),
    "needs the name of one axis": lambda s: s.narrow().vector_intra_slice_reduce(SUM, axis="T / 2"),
    "beside another axis": lambda s: s.ragged("1", "1", "R = 4, I"),
    "only the innermost terms": lambda s: s.init().vector_inter_slice_reduce(
        ACROSS, slice="1 # 16, X"
    ),
    "in their order": lambda s: s.init().vector_inter_slice_reduce(
        ACROSS, slice="S, T % 4", time="T / 4 % 3, 2"
    ),
    "a `slice=` mapping of size 64": lambda s: s.init().vector_inter_slice_reduce(
        ACROSS, slice="S"
    ),
}
ARGUMENTS = {
    "one argument for each group": lambda s: s.pair().vector_clip(MAX, 0),
    "takes one operand here": lambda s: s.wide().vector_clip(MAX, 0, 1),
    "needs an operand": lambda s: s.wide().vector_clip(MAX, ()),
    "takes a pair of operands": lambda s: s.narrow().vector_fp_ternary(ae.FpTernaryOp.FMA_F, 1.0),
    "must be a constant": lambda s: s.narrow().vector_fp_ternary(
        ae.FpTernaryOp.FMA_F, (1, ae.Stash)
    ),
    "Branched.imm takes a constant": lambda s: s.wide().vector_clip(MAX, ae.Branched.rf(GROUP, 1)),
    "takes an ae.BinaryArgMode": lambda s: s.wide().vector_clip_with_mode(MAX, 10, 1),
    "not a value of type f32": lambda s: s.wide().vector_clip(MAX, "0"),
    "no stage of a pass takes": lambda s: s.wide().vector_clip([MAX], 0),
    "four of ae.Cmp": lambda s: ae.TagMode.Comparison([ae.Cmp.TRUE]),
}
ERRORS = {ae.HardwareRuleError: RULES, ae.MappingError: MAPPINGS, ae.ArgumentError: ARGUMENTS}


@pytest.mark.parametrize(("error", "message"), [(e, m) for e in ERRORS for m in ERRORS[e]])
def test_refusals(ctx, error, message):
    with refused(error, message, ctx):
        ERRORS[error][message](Streams(ctx))


def test_a_refused_stage_leaves_its_stream_usable_and_a_used_one_does_not(ctx):
    stream = Streams(ctx).wide()
    with refused(ae.HardwareRuleError, "takes i32"):
        stream.vector_fxp(ae.FxpBinaryOp.MUL_INT, 1)
    trimmed = stream.vector_final().commit_trim()
    trimmed.commit()
    for again in (stream.vector_final, trimmed.commit):
        with refused(ae.HardwareRuleError, "has consumed", ctx):
            again()


def test_padding_counts_against_the_vrf(ctx):
    x = ae.DmTensor.new(ctx, ae.f32, **ONE_SLICE, element=ae.axes(A=2048)("A"))
    collected(ctx.sub, x, "A / 8", "A % 8").to_vrf()
    with refused(ae.CapacityError, "VRF holds 8,192 .* needs 16,384, padding included", ctx):
        collected(ctx.sub, x, "A / 4", "A % 4").to_vrf(element="A")


def test_a_load_of_the_vrf_takes_its_room_from_its_first_use(ctx):
    x = ae.DmTensor.new(ctx, ae.f32, **ONE_SLICE, element=ae.axes(A=2048)("A"))
    first, second = (collected(ctx.sub, x, "1", "A").to_vrf() for _ in range(2))

    def use(vrf):
        tagged(collected(ctx.main, x, "1", "A")).vector_clip(
            MAX, vrf
        ).vector_final().commit_trim().commit()

    use(first)
    use(second)
    with refused(ae.CapacityError, "need 16,384 at once", ctx):
        use(first)


@pytest.mark.parametrize(
    ("stream", "register", "is_valid"),
    [
        ("1 # 64", "S, X", True),
        ("S, 1 # 4", "S, X", True),
        ("S, X", "S, 4", True),
        ("S, X", "S, 1 # 4", False),
        ("S, X", "X, S", False),
        ("S, 1 # 4", "S, T % 4", True),
        ("S, X", "S, T % 4", False),
    ],
)
def test_each_slice_reads_its_own_part_of_the_vrf(ctx, stream, register, is_valid):
    vrf = ae.VrfTensor.new(ctx, ae.f32, cluster="1", slice=register, element=M("P"))
    chain = tagged(collected(ctx.main, Streams(ctx).new(slices=stream), "T", "P"))
    with nullcontext() if is_valid else refused(ae.MappingError, "give both one mapping"):
        assert chain.vector_clip(MAX, vrf).slice == M(stream)


@pytest.mark.parametrize(
    ("pe", "clusters", "slices"), [(1, 1, 64), (2, 1, 128), (4, 1, 256), (8, 2, 256)]
)
def test_a_device_function_has_one_geometry(pe, clusters, slices):
    def new(ctx, chip=2, cluster=clusters, slice=slices):
        return ae.DmTensor.new(ctx, ae.i32, chip=chip, cluster=cluster, slice=slice, element="2")

    ctx, held = ae.Context(chips=2, backend="cpu"), ae.device(chip=2, pe=pe)(new)
    assert held(ctx).slice.size == slices
    for other in [
        {"chip": 1},
        {"cluster": 3 - clusters},
        {"slice": slices // 2 if pe > 1 else 128},
    ]:
        with refused(ae.HardwareRuleError, rf"but @device\(chip=2, pe={pe}\) takes"):
            held(ctx, **other)
        with refused(ae.HardwareRuleError, "@device"):
            ae.device(chip=2, pe=pe)(lambda ctx, x: x)(ctx, new(ctx, **other))
    with refused(ae.HardwareRuleError, "cannot run in a context of 1"):
        held(ae.Context(backend="cpu"))
    with refused(ae.ArgumentError, "pe= of 1, 2, 4 or 8"):
        ae.device(pe=3)
