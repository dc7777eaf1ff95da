import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae

from helpers import (
    ONE_SLICE,
    assert_same_bits,
    collected,
    download,
    filled,
    in_one_slice,
    refused,
    small_integers,
    tagged,
    upload,
)
from oracle import random_bits

INTERLEAVED, SEQUENTIAL = ae.LaneMode.INTERLEAVED, ae.LaneMode.SEQUENTIAL


def product(subscripts, *operands):
    return np.einsum(subscripts, *(operand.astype(np.float64) for operand in operands))


def test_gemm_over_slices_with_every_mapping_stated(ctx):
    m, rng = ae.axes(I=512, J=512, K=64), np.random.default_rng(0)
    a, b = (rng.standard_normal((512, 64)).astype(ae.bf16) for _ in range(2))
    levels = {"cluster": "1 # 2", "slice": "I / 32, J / 32"}
    x = upload(ctx, a, m("I, K")).to_dm(ctx.tdma, **levels, element="I % 32, K")
    w = upload(ctx, b, m("J, K")).to_dm(ctx.tdma, **levels, element="J % 32, K")
    w_trf = (
        ctx.sub.begin(w.view())
        .fetch(time="J % 8, J / 8 % 4", packet="K")
        .collect(time="J % 8, J / 8 % 4, K / 16", packet="K % 16")
        .to_trf(lane="J % 8", element="J / 8 % 4, K")
    )
    y = (
        ctx.main.begin(x.view())
        .fetch(time="I % 32, J / 8 % 4", packet="K")
        .collect(time="I % 32, J / 8 % 4, K / 16", packet="K % 16")
        .contract_outer(w_trf, time="I % 32, J / 8 % 4, K / 32", packet="K % 32")
        .contract_packet(packet="1")
        .contract_time(time="I % 32, J / 8 % 4")
        .contract_lane(INTERLEAVED, time="I % 32, J / 8 % 4", packet="J % 8")
        .cast(dtype=ae.bf16, packet="J % 8 # 16")
        .commit_trim(packet="J % 8")
        .commit(element="I % 32, J % 32")
    )
    result = download(ctx, y, "I, J").astype(np.float64)
    np.testing.assert_allclose(result, product("ik,jk->ij", a, b), rtol=2**-8, atol=1e-5)


@settings(max_examples=60)
@given(st.data())
def test_contractions_match_einsum(backend, data):
    """V is a batch, M and N belong to one operand each, and Q survives the packet's tree."""
    ctx, draw = ae.Context(backend=backend), data.draw
    dtype = draw(st.sampled_from([ae.bf16, ae.f8e4m3, ae.f8e5m2, ae.i8, ae.i4]))
    flit = 64 if dtype == ae.i4 else 32 // dtype.itemsize
    width, q = flit * draw(st.sampled_from([1, 2])), draw(st.sampled_from([1, 2, 4]))
    v, rows, lanes = (draw(st.sampled_from(n)) for n in ([1, 3, 5], [1, 2, 3], [1, 2, 4, 8]))
    sizes = {"V": v, "M": rows, "N": lanes, "K": draw(st.integers(1, 3)), "Q": q, "L": width // q}
    m, rng = ae.axes(**sizes), draw(st.integers(0, 9))
    a = small_integers(m("V, M, K, Q, L").shape, dtype, rng)
    b = small_integers(m("V, N, K, Q, L").shape, dtype, rng + 1)
    levels = draw(
        st.sampled_from(
            [
                {"cluster": "1 # 2", "slice": "V # 64"},
                {"cluster": "V # 6 / 3", "slice": "2, V # 6 % 3 # 32"},
            ]
        )
    )
    x = upload(ctx, a, m("V, M, K, Q, L")).to_dm(ctx.tdma, **levels, element="K, M, Q, L")
    w = upload(ctx, b, m("V, N, K, Q, L")).to_dm(ctx.tdma, **levels, element="N, K, Q, L")
    time, mode = draw(st.sampled_from(["M, K", "K, M"])), draw(st.sampled_from(ae.LaneMode))
    trf = collected(ctx.sub, w, "N, K", "Q, L").to_trf(lane="N")
    stream = collected(ctx.main, x, time, "Q, L").contract_outer(trf, time=time, packet="Q, L")
    stream = stream.contract_packet(packet="Q").contract_time(time="M").contract_lane(mode)
    result = download(ctx, stream.commit_trim().commit(), "V, M, N, Q")
    assert result.dtype == (ae.i32 if dtype in (ae.i8, ae.i4) else ae.f32)
    np.testing.assert_array_equal(result, product("vmkql,vnkql->vmnq", a, b))


def dot(ctx, a, b, mapping, packet, time, width, kept="1"):
    x, w = (in_one_slice(ctx, values, mapping, packet) for values in (a, b))
    trf = collected(ctx.sub, w, "1", packet).to_trf()
    stream = collected(ctx.main, x, "1", packet).contract_outer(trf, time=time, packet=width)
    return stream.contract_packet(packet="1").contract_time(time=kept).contract_lane(SEQUENTIAL)


def test_integer_sums_are_exact_past_the_range_of_f32(ctx):
    m = ae.axes(K=65536)
    a, b = np.full(65536, -128, np.int8), np.full(65536, -127, np.int8)
    a[5] = 1
    result = dot(ctx, a, b, m("K"), "K", "K / 64", "K % 64").peek()
    assert result.item() == 65535 * 128 * 127 - 127


def test_padding_in_a_sum(ctx):
    def padded(live, size, time, width, kept="1"):
        a = small_integers(live, ae.bf16)
        stream = dot(ctx, a, a, ae.axes(K=live)("K"), f"K # {size}", time, width, kept)
        return stream.commit_trim().commit(), a.astype(np.float64) ** 2

    # The tree over 8 live cells leaves the rest of the packet out.
    result, squares = padded(8, 32, "1", "K # 32")
    assert download(ctx, result, "1").item() == squares.sum()
    for case in [(12, 16, "1", "K # 16"), (32, 64, "K # 64 / 32", "K # 64 % 32")]:
        with refused(ae.UndefinedValueError, "summed padding"):
            download(ctx, padded(*case)[0], "1")
    result, squares = padded(40, 48, "K # 48 / 16", "K # 48 % 16", kept="K # 48 / 16")
    assert result.peek()[::16].tolist() == [squares[:16].sum(), squares[16:32].sum(), None]


def test_undefined_operands_spoil_only_their_own_sums(ctx):
    m = ae.axes(M=4, N=8, K=16)
    a, b = small_integers((4, 16), ae.bf16), small_integers((8, 16), ae.bf16, 1)
    x, w = (ae.DmTensor.new(ctx, ae.bf16, **ONE_SLICE, element=m(t)) for t in ("M, K", "N, K"))
    for values, name, target, start, length in [(a, "M", x, 1, 3), (b, "N", w, 0, 6)]:
        source = upload(ctx, values, m(f"{name}, K")).view()
        where = {"index": name, "length": length}
        source.tile(start, **where).to_dm_view(ctx.tdma, target.view_mut().tile(start, **where))
    trf = collected(ctx.sub, w, "N", "K").to_trf(lane="N")
    stream = collected(ctx.main, x, "M", "K").contract_outer(trf, time="M", packet="K")
    assert stream.peek()[1:, :6].tolist() == product("mk,nk->mnk", a[1:], b[:6]).tolist()
    stream = stream.contract_packet(packet="1").contract_time(time="M").contract_lane(INTERLEAVED)
    result = stream.commit_trim().commit().peek()
    assert result.count() == 18
    assert result[1:, :6].tolist() == product("mk,nk->mn", a[1:], b[:6]).tolist()


def test_nan_in_padding_changes_nothing(ctx):
    m = ae.axes(M=5, N=3, K=8)
    a, b = small_integers((5, 8), ae.bf16), small_integers((3, 8), ae.bf16, 1)
    tensors = []
    for values, element in [(a, "M # 8, K # 16"), (b, "N # 4, K # 16")]:
        tensors.append(ae.DmTensor.new(ctx, ae.bf16, cluster=1, slice="1 # 64", element=m(element)))
        tensors[-1].array.view("u2")[...] = 0x7FC0
        upload(ctx, values, m(element[0] + ", K")).to_dm_view(ctx.tdma, tensors[-1].view_mut())
    trf = collected(ctx.sub, tensors[1], "N # 4", "K # 16").to_trf(lane="N # 4")
    stream = collected(ctx.main, tensors[0], "M # 8", "K # 16")
    stream = stream.contract_outer(trf, time="M # 8", packet="K # 16").contract_packet(packet=1)
    result = stream.contract_time(time="M # 8").contract_lane(INTERLEAVED).commit_trim().commit()
    np.testing.assert_array_equal(download(ctx, result, "M, N"), product("mk,nk->mn", a, b))


def test_operands_whose_buffers_cut_k_differently(ctx):
    m = ae.axes(M=3, N=2, K=96)
    a, b = small_integers((3, 96), ae.bf16), small_integers((2, 96), ae.bf16, 1)
    x = upload(ctx, a, m("M, K"), element="K / 48, M, K % 48")
    w = upload(ctx, b, m("N, K"), element="K / 32, N, K % 32")
    x, w = (t.to_dm(ctx.tdma, **ONE_SLICE, element=e) for t, e in ((x, "M, K"), (w, "N, K")))
    trf = collected(ctx.sub, w, "N", "K").to_trf(lane="N")
    stream = collected(ctx.main, x, "M", "K").contract_outer(trf, time="M, K / 16", packet="K % 16")
    stream = stream.contract_packet(packet="1").contract_time(time="M")
    assert stream.peek().tolist() == product("mk,nk->mn", a, b).tolist()


@pytest.mark.parametrize(
    ("element", "time", "packet", "result"),
    [
        ("M % 76", "M % 76 # 80 / 16", "M % 76 # 80 % 16", "M % 76 # 80"),
        ("L % 60", "L / 4 % 15", "L % 4 # 16", "L % 60"),
        ("H = 480 # 3840", "H = 480 / 8", "H = 480 % 8", "H = 480 #{!} 3840"),
        ("A, L % 60", "L / 4 % 15, A", "L % 4", "L / 4 % 15, A, L % 4 # 8"),
        ("A, B", "1", "[A, B] # 16", "[A, B] # 16"),
    ],
)
def test_fetch_and_commit_of_hard_pairs(ctx, element, time, packet, result):
    m = ae.axes(M=152, L=120, H=3840, A=3, B=5)
    live = element.partition(" #")[0]
    values, hbm = filled(ctx, m(live), ae.bf16)
    dm = hbm.to_dm(ctx.tdma, **ONE_SLICE, element=f"[{element}] # {-(-m(element).size // 4) * 4}")
    committed = collected(ctx.main, dm, time, packet).commit_trim().commit(element=result)
    assert_same_bits(download(ctx, committed, live), values)


def test_commit_view_may_overwrite_what_the_pass_reads(ctx):
    m = ae.axes(A=8, B=8, C=8)
    values = random_bits((8, 8, 8), ae.i32)
    dm = in_one_slice(ctx, values, m("A, B, C"))
    stream = collected(ctx.main, dm, "A, B", "C").commit_trim(packet="C = 4")
    stream.commit_view(dm.view_mut().reshape(element="B, A, C").tile(2, index="C", length=4))
    values[:, :, 2:6] = values[:, :, :4].transpose(1, 0, 2).copy()
    assert_same_bits(download(ctx, dm, "A, B, C"), values)


def test_vector_additions(ctx):
    m = ae.axes(H=64)
    values, bias = random_bits(64, ae.i32), random_bits(4, ae.i32, 1)
    x, y = in_one_slice(ctx, values, m("H")), in_one_slice(ctx, bias, m("H / 16"))
    vrf = collected(ctx.sub, y, "1", "H / 16").to_vrf(element="H / 16")
    stream = tagged(collected(ctx.main, x, "1", "H")).vector_fxp(ae.FxpBinaryOp.ADD_FXP, vrf)
    stream = stream.vector_clip(ae.ClipBinaryOpI32.ADD_FXP, -7).vector_final()
    expected = values + bias.repeat(16) - 7
    assert_same_bits(download(ctx, stream.commit_trim().commit(), "H"), expected)

    floats = small_integers(64, ae.bf16)
    wide = ctx.sub.begin(in_one_slice(ctx, floats, m("H"))).fetch(time="H / 8", packet="H % 8")
    vrf = wide.fetch_cast(ae.f32).collect().to_vrf()
    stream = tagged(collected(ctx.main, in_one_slice(ctx, floats.astype("f4") / 8, m("H")), 1, "H"))
    stream = stream.vector_narrow_split(time="H / 4", packet="H % 4")
    stream = stream.vector_fp_binary(ae.FpBinaryOp.ADD_F, vrf).vector_widen_concat()
    stream = stream.vector_clip(ae.ClipBinaryOpF32.ADD, 0.5).vector_final()
    assert stream.to_vrf().peek().tolist() == (floats.astype("f4") * 1.125 + 0.5).tolist()


class TestRules:
    m = ae.axes(M=160, N=8, K=32, X=2)

    @pytest.fixture
    def parts(self, ctx):
        def new(element, dtype=ae.bf16, **levels):
            return ae.DmTensor.new(ctx, dtype, **ONE_SLICE | levels, element=self.m(element))

        def stream(dtype=ae.bf16, engine=ctx.main, time="M", packet="K", **levels):
            return collected(engine, new("M, K", dtype, **levels), time, packet)

        trf = collected(ctx.sub, new("N, K"), "N", "K").to_trf(lane="N")
        return new, stream, trf

    def test_fetch_and_collect(self, ctx, parts):
        new, stream, _ = parts
        begun = ctx.main.begin(new("M, K"))
        for error, message, time, packet in [
            (ae.MappingError, "no place for the source's cells at M=1", "1", "K"),
            (ae.HardwareRuleError, "must not be touched", "M", "K #{!} 64"),
            (ae.HardwareRuleError, "counts to 65,536", "65537, M", "K"),
            (
                ae.HardwareRuleError,
                "needs 9 loops",
                "M % 2, M / 2 % 2, M / 4 % 2, M / 8 % 2, M / 16 % 2, M / 32, K / 4 % 2, K / 8",
                "K % 4",
            ),
        ]:
            with refused(error, message, ctx):
                begun.fetch(time=time, packet=packet)
        fetched = begun.fetch(time="65536, M", packet="K")
        with refused(ae.HardwareRuleError, "which fetch has consumed"):
            begun.fetch(time="M", packet="K")
        with refused(ae.HardwareRuleError, "cast cannot follow fetch; the next stage is"):
            fetched.cast(ae.bf16)
        with refused(ae.HardwareRuleError, "takes packets of 32 bytes"):
            fetched.collect(packet="K")
        with refused(ae.MappingError, 'collect gives time="65536, M, K / 16"'):
            fetched.collect(time="65536, K / 16, M")
        with refused(ae.HardwareRuleError, 'fetch packet="K % 2 # 4"'):
            stream(time="M, K / 2", packet="K % 2")
        with refused(ae.HardwareRuleError, "f16 can only be moved"):
            stream(ae.f16)

    def test_register_files(self, ctx, parts):
        _, stream, trf = parts
        with refused(ae.HardwareRuleError, "1, 2, 4 or 8 lanes"):
            stream().to_trf(lane="M / 32")
        with refused(ae.MappingError, 'gives lane="M / 20"'):
            stream().to_trf(lane="M % 8")
        with refused(ae.CapacityError, "TRF holds 65,536"):
            stream(time="N, M").to_trf()
        with refused(ae.CapacityError, "VRF holds 8,192"):
            stream(ae.f32).to_vrf()
        with refused(ae.HardwareRuleError, "VRF holds i32 or f32"):
            stream().to_vrf()
        collected(ctx.sub, parts[0]("1024, K"), "1024", "K").to_trf()
        summed = stream().contract_outer(trf, time="M", packet="K").contract_packet(packet=1)
        last = summed.contract_time(time="M").contract_lane(INTERLEAVED).commit_trim()
        with refused(ae.CapacityError, "need 66,048 at once", ctx):
            last.commit()

    def test_contraction(self, ctx, parts):
        _, stream, trf = parts
        with refused(ae.WrongEngineError, "runs on ctx.main"):
            stream(engine=ctx.sub).contract_outer(trf, time="M", packet="K")
        with refused(ae.HardwareRuleError, "not i8 by bf16"):
            stream(ae.i8).contract_outer(trf, time="M", packet="K")
        with refused(ae.MappingError, "give both one mapping"):
            stream(cluster="X").contract_outer(trf, time="M", packet="K")
        with refused(ae.HardwareRuleError, "32 or 64 bytes"):
            stream().contract_outer(trf, time="M / 2", packet="M % 2, K")
        with refused(ae.MappingError, "starts with `M`"):
            stream().contract_outer(trf, time="X, M", packet="K")
        outer = stream(time="K / 16, M", packet="K % 16")
        outer = outer.contract_outer(trf, time="K / 16, M, X", packet="K % 16")
        with refused(ae.MappingError, "innermost power of two"):
            outer.contract_packet(packet="K % 4")
        summed = outer.contract_packet(packet="1")
        with refused(ae.MappingError, "in their order"):
            summed.contract_time(time="X, M")
        with refused(ae.CapacityError, "needs 1,280 accumulator cells"):
            summed.contract_time(time="M").contract_lane(INTERLEAVED)

    def test_cast_and_commit(self, ctx, parts):
        new, stream, _ = parts
        with refused(ae.HardwareRuleError, "turns f32 into f8e4m3 or f8e5m2 or bf16, not into i8"):
            stream(ae.f32).cast(ae.i8)
        with refused(ae.MappingError, 'cast gives packet="K % 8 # 16"'):
            stream(ae.f32).cast(ae.bf16, packet="K % 8")
        with refused(ae.HardwareRuleError, "8, 16, 24 or 32 bytes"):
            stream().commit_trim(packet="K % 2")
        trimmed = stream().commit_trim()
        for error, message, element in [
            (ae.HardwareRuleError, "cannot broadcast", "X, M, K"),
            (ae.HardwareRuleError, "a bare number", "2, M, K"),
            (ae.HardwareRuleError, "would not hold zeros", "M, K #{0} 64"),
            (ae.HardwareRuleError, "aligned 8-byte words", "K, M"),
            (ae.HardwareRuleError, "66 bytes apart", "M, K # 33"),
            (ae.MappingError, "no place", "K"),
        ]:
            with refused(error, message, ctx):
                trimmed.commit(element=element)
        with refused(ae.ReadOnlyError, "view_mut"):
            trimmed.commit_view(new("M, K").view())
        with refused(ae.MappingError, "give both one mapping"):
            trimmed.commit_view(new("M, K", slice="1 # 64").view_mut())
        untrimmed = stream(ae.f32).cast(ae.bf16).commit_trim(packet="K % 8 # 16")
        with refused(ae.HardwareRuleError, "would overwrite other data"):
            untrimmed.commit(element="M, K")
        assert untrimmed.commit().element.equivalent(self.m("M, K / 8, K % 8 # 16"))

    def test_vector(self, parts):
        _, stream, trf = parts
        with refused(ae.HardwareRuleError, "takes i32 or f32"):
            stream().vector_init()
        with refused(ae.HardwareRuleError, "takes an ae.ClipBinaryOpF32, not ClipBinaryOpI32"):
            tagged(stream(ae.f32)).vector_clip(ae.ClipBinaryOpI32.ADD_FXP, 1)
        with refused(ae.ArgumentError, "must be in VRF"):
            tagged(stream(ae.f32)).vector_clip(ae.ClipBinaryOpF32.ADD, trf)
