"""Interleaving, the Fetch and Commit Adapters, and the filter."""

import numpy as np
import pytest

import accel_emu as ae

from helpers import (
    ONE_SLICE,
    assert_same_bits,
    collected,
    download,
    in_one_slice,
    refused,
    small_integers,
    tagged,
    upload,
)
from oracle import bits, random_bits

M = ae.axes(T=6, P=8, I=2, N=2, K=2304, U=4)


def test_interleaving_keeps_each_sides_undefined_cells(ctx):
    values = random_bits((6, 8), ae.i32)
    x, y = (
        in_one_slice(ctx, values, M("T, P")),
        ae.DmTensor.new(ctx, ae.i32, **ONE_SLICE, element=M("T, P")),
    )
    y.view_mut().tile(1, index="T", length=2).memset(7, ctx.sub)
    stream = ctx.main.begin_interleaved(x.view(), y.view(), axis="I").fetch(time="T, I", packet="P")
    result = stream.collect().commit_trim().commit().peek("I", "T", "P")
    assert result[0].tolist() == values.tolist()
    assert result[1, :, 0].tolist() == [None, 7, 7, None, None, None]


def test_a_pass_sees_its_tensor_as_it_was_at_begin(ctx):
    values = random_bits((6, 8), ae.i32)
    x = in_one_slice(ctx, values, M("T, P"))
    stream = collected(ctx.main, x, "T", "P")
    x.view_mut().memset(0, ctx.sub)
    assert_same_bits(download(ctx, stream.commit_trim().commit(), "T, P"), values)


def test_a_result_never_shares_an_array_that_the_user_holds(ctx):
    x = in_one_slice(ctx, np.ones((6, 8), "i4"), M("T, P"))
    array = x.array
    result = collected(ctx.main, x, "T", "P").commit_trim().commit()
    array[...] = 5
    assert (result.peek() == 1).all()


@pytest.mark.parametrize(
    ("source", "target"),
    [(ae.f4e2m1, ae.f8e4m3), (ae.f4e2m1, ae.f8e5m2), (ae.f8e4m3, ae.bf16), (ae.f8e5m2, ae.bf16)],
    ids=str,
)
def test_every_entry_of_a_table(ctx, source, target):
    values = (np.arange(256) % (16 if source == ae.f4e2m1 else 256)).astype("u1").view(source)
    x = in_one_slice(ctx, values, ae.axes(A=256)("A"))
    result = ctx.main.begin(x).fetch(time="1", packet="A").fetch_table_lookup(target).peek().data
    expected = values.astype("f4").astype(target)
    bits(expected)[np.isnan(values.astype("f4"))] = 0x7FC0 if target == ae.bf16 else 0
    assert_same_bits(result, expected)


@pytest.mark.parametrize(("dtype", "offset", "most"), [(ae.i8, ae.i9, 127), (ae.i4, ae.i5, 7)])
def test_zero_points_at_the_ends_of_their_range(ctx, dtype, offset, most):
    a = (random_bits((6, 2304), ae.u8) % 2 - most - 1).astype("i1")
    b = np.full((2, 2304), -most, "i1")
    trf = collected(ctx.sub, in_one_slice(ctx, b.astype(dtype), M("N, K")), "N", "K").to_trf(
        lane="N"
    )
    stream = ctx.main.begin(in_one_slice(ctx, a.astype(dtype), M("T, K"))).fetch(
        time="T", packet="K"
    )
    with refused(ae.ArgumentError, f"to {most}, not {most + 1}"):
        stream.fetch_zero_point_sub(most + 1)
    stream = stream.fetch_zero_point_sub(most, dtype=offset).collect()
    assert stream.dtype is offset
    assert stream.peek().tolist() == (a.astype(int) - most).tolist()
    with refused(ae.HardwareRuleError, "only contract_outer"):
        stream.commit_trim()
    stream = stream.contract_outer(trf, time="T, K / 64", packet="K % 64").contract_packet(packet=1)
    assert stream.contract_time(time="T").peek().tolist() == ((a.astype(int) - most) @ b.T).tolist()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("dtype", "masks", "is_defined"),
    [
        (ae.i8, (1, 0), True),
        (ae.i8, (0, 0), False),
        (ae.bf16, (1, 1), True),
        (ae.bf16, (1, 0), False),
    ],
)
def test_masked_padding_may_be_summed(backend, dtype, masks, is_defined, exact):
    ctx, m = ae.Context(backend=backend, exact=exact), ae.axes(K=43)
    values = small_integers(43, dtype)
    x = in_one_slice(ctx, values, m("K"), "K # 96")

    def fetched(engine, is_masked):
        stream = engine.begin(x).fetch(time="K # 96 / 32", packet="K # 96 % 32")
        return (stream.fetch_mask() if is_masked else stream).collect()

    trf, stream = fetched(ctx.sub, masks[1]).to_trf(), fetched(ctx.main, masks[0])
    stream = stream.contract_outer(trf, time=stream.time, packet=stream.packet)
    result = stream.contract_packet(packet=1).contract_time(time=1).peek()
    assert result.tolist() == ((values.astype(int) ** 2).sum() if is_defined else None)


def test_masked_padding_is_committed_as_zeros(ctx):
    m, values = ae.axes(T=3, A=5, B=8), random_bits((3, 5), ae.i32)
    stream = ctx.main.begin(in_one_slice(ctx, values, m("T, A"), "T, A # 6")).fetch(
        time="T", packet="A # 8"
    )
    with refused(ae.MappingError, r'fetch_mask gives packet="A #\{0\} 8"'):
        stream.fetch_mask(packet="A #{0} 16")
    stream = stream.fetch_mask(time="T", packet="A #{0} 8").collect()
    result = stream.commit_trim(packet="A #{0} 8").commit().reshape(element="T, B")
    assert_same_bits(download(ctx, result, "T, B"), np.pad(values, [(0, 0), (0, 3)]))


def test_only_the_valid_cells_of_a_packet_are_committed(ctx):
    values = random_bits((6, 8), ae.i32)
    x, old = (in_one_slice(ctx, each, M("T, P")) for each in (values, values * 0))

    def packed(count=6):
        return collected(ctx.sub, x, "T", "P").commit_trim().commit_valid_count_pack(count)

    assert packed().commit().peek().tolist() == [[*row[:6], None, None] for row in values.tolist()]
    assert packed().commit(element="T, P = 6").peek().tolist() == values[:, :6].tolist()
    packed().commit_view(old.view_mut())
    assert old.peek().tolist() == (values * (np.arange(8) < 6)).tolist()
    with refused(ae.HardwareRuleError, "keeps 1 to 8 cells"):
        packed(9)
    with refused(ae.HardwareRuleError, "12 bytes long"):
        packed(3).commit()


@pytest.mark.parametrize("group", ae.GroupId)
def test_the_filter_keeps_one_group(ctx, group):
    values = random_bits((6, 8), ae.i32)
    stream = tagged(
        collected(ctx.main, in_one_slice(ctx, values, M("T, P")), "T", "P"),
        ae.TagMode.AxisToggle("T"),
    )
    result = stream.vector_filter(ae.TagGuard.group(group)).vector_final().commit_trim().commit()
    assert_same_bits(download(ctx, result, "T / 2, P"), values[group.value :: 2])


def test_the_filter_packs_the_flits_that_the_data_picks(ctx):
    values = np.outer([1, -2, -3, 4, -5, 6], range(1, 9)).astype("i4")

    def negatives(values, time):
        stream = collected(ctx.main, in_one_slice(ctx, values, M("T, P")), "T", "P")
        stream = tagged(stream, ae.TagMode.Comparison([ae.Cmp.Less(0)] * 4))
        return stream.vector_filter(ae.TagGuard.group(ae.GroupId.ONE), time=time).vector_final()

    result = negatives(values, "U").commit_trim().commit()
    assert result.peek("U", "P").tolist() == [*values[[1, 2, 4]].tolist(), [None] * 8]
    with refused(ae.HardwareRuleError, "passes 3 flits in a slice"):
        negatives(values, "I").commit_trim().commit()
    with refused(ae.HardwareRuleError, "only some cells of one pass its guard: T=0"):
        negatives(values - 3, "U").commit_trim().commit()


@pytest.mark.parametrize("size", [998, 999])
def test_a_ragged_axis_may_end_inside_a_slice(ctx, size):
    m, values = ae.axes(G=size), random_bits(size, ae.i32)
    x = upload(ctx, values, m("G")).to_dm(
        ctx.tdma, cluster="1", slice="G # 1024 / 16", element="G # 1024 % 16"
    )
    stream = tagged(
        collected(ctx.main, x, "1", "G # 1024 % 16"), ae.TagMode.Comparison([ae.Cmp.Less(1)] * 4)
    )
    out = ae.DmTensor.new(ctx, ae.i32, cluster="1", slice=x.slice, element=x.element)
    stream.vector_final().commit_trim().commit_view(out.view_mut())
    assert_same_bits(download(ctx, out, "G"), values)


def test_a_masked_stream_of_several_flits_commits_its_zeros(ctx):
    m, values = ae.axes(K=12, B=16), random_bits(12, ae.i32)
    stream = ctx.main.begin(in_one_slice(ctx, values, m("K"))).fetch(time="1", packet="K # 16")
    result = stream.fetch_mask().collect().commit_trim().commit().reshape(element="B")
    assert_same_bits(download(ctx, result, "B"), np.pad(values, (0, 4)))
