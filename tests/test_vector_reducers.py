"""The reducers and exact contractions, against a walk over the stream's positions."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import accel_emu as ae

from helpers import (
    assert_same_bits,
    collected,
    download,
    in_one_slice,
    refused,
    tagged,
    upload,
    words_of,
)
from oracle import bits, cells, random_bits
from strategies import divisors
from unit_oracle import SKIPPED, chained, compute, tree

OPS = {
    ae.i32: (ae.IntraSliceReduceOpI32, ae.InterSliceReduceOpI32),
    ae.f32: (ae.IntraSliceReduceOpF32, ae.InterSliceReduceOpF32),
}


def values_of(shape, dtype, seed=0):
    """Values whose sums depend on their order: floats round, and integers saturate."""
    if dtype == ae.i32:
        return random_bits(shape, dtype, seed)
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@st.composite
def reductions(draw):
    """Sizes, and the terms of Slice, Time and Packet. R is reduced, and may be ragged."""
    across, steps, lanes = (
        draw(st.sampled_from(x)) for x in ([1, 1, 2, 4], [1, 2, 6, 37], [1, 4, 8])
    )
    padded = across * steps * lanes
    size = padded - draw(st.integers(0, min(padded - 1, 11)))
    r, sizes = f"R # {padded}", {"R": size, "A": draw(st.sampled_from([1, 3, 5])), "P": 6}
    cut = draw(st.sampled_from(divisors(steps)))
    if lanes == 1 and draw(st.booleans()):
        slices, whole = f"{r} % {across}", f"{r} / {across}"
    else:
        slices, whole = f"{r} / {steps * lanes}", f"{r} / {lanes} % {steps}"
    time = draw(st.permutations([f"{whole} / {cut}", f"{whole} % {cut}", "A"]))
    packet = f"{r} % {lanes} # 8" if lanes > 1 else "P # 8"
    assume(padded > 1)
    return sizes, slices, across, ", ".join(time), packet


def within_slices(op, mapping, across, words):
    """For each slice and each kept cell, the reduced value."""
    flits = defaultdict(lambda: [SKIPPED] * 4)
    for position, cell in cells(mapping):
        a, r, p = (cell.get(name, 0) for name in "ARP")
        flits[position * across // mapping.size, a, p, position // 4][position % 4] = words[a][r][p]
    steps = defaultdict(list)
    for (*kept, _), lanes in flits.items():
        steps[tuple(kept)].append(tree(op, lanes))
    return {kept: chained(op, values) for kept, values in steps.items()}


def check_reduction(ctx, case, data):
    sizes, slices, across, time, packet = case
    m, dtype = ae.axes(**sizes), data.draw(st.sampled_from(list(OPS)))
    inside, between = (data.draw(st.sampled_from(kind)) for kind in OPS[dtype])
    axes = "A, R, P" if "P" in packet else "A, R, 1"
    values = values_of(m(axes).shape, dtype)
    source = upload(
        ctx,
        values,
        m(axes),
        element=data.draw(st.sampled_from([axes, f"{slices}, {time}, {packet}"])),
    )
    try:
        x = source.to_dm(
            ctx.tdma,
            cluster="1",
            slice=f"1 # {64 // across}, {slices}",
            element=f"{time}, {packet}",
        )
        stream = tagged(collected(ctx.main, x, time, packet)).vector_narrow_split()
        stream = stream.vector_intra_slice_reduce(inside, axis="R")
    except (ae.CapacityError, ae.HardwareRuleError) as error:
        assert any(text in error.message for text in ("accumulators", "cannot skip", "words"))
        assume(False)
    stream = stream.vector_widen_pad().vector_inter_slice_reduce(between, slice="1 # 64")
    result = stream.vector_final().commit_trim().commit().peek()
    shares = within_slices(inside, m(f"{slices}, {time}, {packet}"), across, bits(values).tolist())
    expected = [
        chained(between, [shares.get((s, a, p), SKIPPED) for s in range(across)])
        for a, p in np.ndindex(values.shape[::2])
    ]
    assert words_of(result.ravel()) == expected


@settings(max_examples=150)
@given(reductions(), st.data())
def test_random_reductions_on_the_cpu(case, data):
    check_reduction(ae.Context(backend="cpu"), case, data)


@settings(max_examples=10)
@given(case=reductions(), data=st.data())
def test_random_reductions(backend, case, data):
    check_reduction(ae.Context(backend=backend), case, data)


@pytest.mark.parametrize("op", ae.IntraSliceReduceOpF32, ids=str)
def test_padding_is_skipped_whatever_it_holds(ctx, op):
    m, values = ae.axes(A=7, R=999), values_of((7, 999), ae.f32)
    x = ae.DmTensor.new(ctx, ae.f32, cluster="1", slice="1 # 64", element=m("A, R # 1000"))
    x.array[...] = -1e30 if op.name == "MIN" else 1e30
    upload(ctx, values, m("A, R"), element="A, R # 1000").to_dm_view(ctx.tdma, x.view_mut())
    stream = tagged(collected(ctx.main, x, "A", "R # 1000")).vector_narrow_split()
    result = stream.vector_intra_slice_reduce(op, axis="R", time="A", packet="1 # 4").peek()
    rows = [[*row, SKIPPED] for row in bits(values).tolist()]
    assert words_of(result) == [
        chained(op, [tree(op, r[i : i + 4]) for i in range(0, 1000, 4)]) for r in rows
    ]


@pytest.mark.parametrize(
    ("slices", "time"),
    [
        ("W, 1 # 4", None),
        ("W, X", None),
        ("W, 4", None),
        ("W, V", "S"),
        ("W, V % 2, X % 2", "S, V / 2"),
    ],
)
def test_slices_are_reduced_before_the_chain(ctx, slices, time):
    m = ae.axes(C=2, W=16, R=4, S=3, V=4, P=8, X=4)
    values = values_of(m("C, W, R, S, V, P").shape, ae.f32)
    x = upload(ctx, values, m("C, W, R, S, V, P")).to_dm(
        ctx.tdma, cluster="C", slice="W, R", element="S, V, P"
    )
    stream = collected(ctx.main, x, "S, V", "P").vector_init()
    stream = stream.vector_inter_slice_reduce(ae.InterSliceReduceOpF32.ADD, slice=slices, time=time)
    stream = stream.vector_intra_slice_tag(ae.TagMode.ZERO).vector_narrow_split()
    stream = stream.vector_intra_slice_reduce(
        ae.IntraSliceReduceOpF32.MAX, axis="S"
    ).vector_widen_concat()
    result = stream.vector_final().commit_trim().commit().peek().reshape(2, 16, 4, 8, -1)
    expected = (((values[:, :, 0] + values[:, :, 1]) + values[:, :, 2]) + values[:, :, 3]).max(
        axis=2
    )
    assert_same_bits(result.filled(np.nan), np.broadcast_to(expected[..., None], result.shape))


def test_a_reduction_of_copies_counts_each_slices_own(ctx):
    m = ae.axes(R=13, P=8, X=16)
    x = upload(ctx, np.arange(8, dtype="i4"), m("P")).to_dm(
        ctx.tdma, cluster="1", slice="X, R # 16 / 4", element="P"
    )
    stream = tagged(collected(ctx.main, x, "R # 16 % 4", "P")).vector_narrow_split()
    result = stream.vector_intra_slice_reduce(ae.IntraSliceReduceOpI32.ADD_SAT, axis="R").peek()
    assert result[::4, :, 5].tolist() == np.outer([4, 4, 4, 1], range(8)).tolist()


def test_an_undefined_cell_spoils_only_its_own_result(ctx):
    m = ae.axes(A=4, R=16)
    x = ae.DmTensor.new(ctx, ae.i32, cluster="1", slice="1 # 64", element=m("A, R"))
    x.view_mut().tile(0, index="A", length=3).memset(1, ctx.sub)
    x.view_mut().tile(0, index="R", length=14).memset(1, ctx.sub)
    stream = tagged(collected(ctx.main, x, "A", "R")).vector_narrow_split()
    result = stream.vector_intra_slice_reduce(ae.IntraSliceReduceOpI32.ADD_SAT, axis="R")
    assert result.peek().tolist() == [16, 16, 16, None]


def test_a_reduced_cell_has_the_tag_of_its_last(ctx):
    m, values = ae.axes(A=5, R=8), values_of((5, 8), ae.f32)
    mode = ae.TagMode.Comparison([ae.Cmp.Less(0)] * 4)
    stream = tagged(collected(ctx.main, in_one_slice(ctx, values, m("A, R")), "A", "R"), mode)
    stream = stream.vector_narrow_split().vector_intra_slice_reduce(
        ae.IntraSliceReduceOpF32.MAX, axis="R"
    )
    result = stream.vector_fp_div(ae.Branched.imm(ae.TagGuard.group(ae.GroupId.ONE), 2)).peek()
    assert result.tolist() == (values.max(axis=1) / np.where(values[:, -1] < 0, 2, 1)).tolist()


def test_lanes_that_widen_pad_adds_are_undefined(ctx):
    m = ae.axes(A=4, B=8)
    x = in_one_slice(ctx, np.ones(4, "f4"), m("A"))
    stream = tagged(collected(ctx.main, x, "1", "A")).vector_narrow_trim().vector_widen_pad()
    result = stream.vector_final().commit_trim(packet="A # 8").commit()
    assert download(ctx, result, "A").tolist() == [1] * 4
    with refused(ae.UndefinedValueError, "B=4 is undefined.*the reshape at .* made live"):
        download(ctx, result.reshape(element="B"), "B")


@pytest.mark.parametrize(
    ("dtype", "width"), [(ae.bf16, 16), (ae.bf16, 32), (ae.f8e5m2, 64)], ids=str
)
@pytest.mark.parametrize("kept", [1, 4])
def test_an_exact_contraction_sums_a_tree_and_then_along_time(backend, dtype, width, kept):
    ctx, m = ae.Context(backend=backend, exact=True), ae.axes(M=3, N=2, K=192)
    a, b = (
        (values_of(shape, ae.f32) ** 5).clip(-999, 999).astype(dtype)
        for shape in [(3, 192), (2, 192)]
    )
    trf = collected(ctx.sub, in_one_slice(ctx, b, m("N, K")), "N", "K").to_trf(lane="N")
    stream = collected(ctx.main, in_one_slice(ctx, a, m("M, K")), "M", "K")
    stream = stream.contract_outer(trf, time=f"M, K / {width}", packet=f"K % {width}")
    stream = stream.contract_packet(packet=f"K % {width} / {width // kept}").contract_time(time="M")
    result = stream.contract_lane(ae.LaneMode.INTERLEAVED).peek().compressed()
    add, times = ae.FpBinaryOp.ADD_F, ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0)
    products = [
        [compute(times, *cell) for cell in zip(row, column)]
        for row in bits(a.astype("f4")).tolist()
        for column in bits(b.astype("f4")).tolist()
    ]
    sums = np.reshape(products, (6, -1, kept, width // kept)).swapaxes(1, 2).tolist()
    expected = [
        chained(add, [tree(add, packet) for packet in steps]) for row in sums for steps in row
    ]
    assert bits(result).tolist() == expected
