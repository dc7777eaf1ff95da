import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import accel_emu as ae

import oracle
import strategies
from helpers import ALL_DTYPES, ONE_SLICE, assert_same_bits, download, filled, host, line, refused


@settings(max_examples=150)
@given(strategies.moves(), st.sampled_from([ae.i4, ae.u8, ae.bf16, ae.f32, ae.i64]))
def test_moves_match_the_per_cell_definition(backend, move, dtype):
    ctx, (sizes, *texts) = ae.Context(backend=backend), move
    source, destination = map(ae.axes(**sizes), texts)
    assume(dtype != ae.i4 or source.size % 2 == destination.size % 2 == 0)
    values = oracle.random_bits(source.size, dtype)
    try:
        first = ae.HostTensor(values, source).to_hbm(ctx.pdma, element=source)
        result = first.to_hbm(ctx.tdma, element=destination).to_host(ctx.pdma, element=destination)
    except ae.MappingError as error:
        assert "no common refinement" in str(error)
        assume(False)
    expected, moved = oracle.pairs(source, destination, "X"), oracle.bits(result.into_vec())
    assert np.flatnonzero(result.defined).tolist() == list(expected)
    assert all(moved[at] in oracle.bits(values)[origins] for at, origins in expected.items())


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_keeps_its_bits_through_every_level(ctx, dtype):
    m = ae.axes(A=24, B=64, C=16)
    values, hbm = filled(ctx, m("A, B, C"), dtype, chip="A / 6", element="C, B, A % 6")
    turned = hbm.to_hbm(ctx.pdma, element="B, A % 6, C")
    dm = turned.to_dm(ctx.tdma, cluster="A % 2", slice="B", element="A / 2 % 3, C")
    dm = dm.to_dm(ctx.tdma, slice="B % 8, B / 8")
    dm = dm.to_dm_pcopy(ctx.sub, element="A / 2 % 3, C # 32")
    back = dm.to_hbm(ctx.tdma, element="A % 6, C, B").to_host(ctx.pdma, element="C, A, B")
    assert_same_bits(back.numpy(), values.transpose(2, 0, 1))


@pytest.mark.one_process
def test_array_shows_the_physical_layout(ctx):
    m = ae.axes(A=8, B=128, C=3)
    values, hbm = filled(ctx, m("A, B, C"), chip="A / 2", element="A % 2, B, C # 4")
    dm = hbm.to_dm(ctx.tdma, cluster="A % 2", slice="B, 2", element="C # 4")
    assert hbm.array.shape == (4, 1024) and dm.array.shape == (4, 2, 256, 4)
    expected = values.reshape(4, 2, 128, 3).repeat(2, axis=2)
    assert_same_bits(host(dm.array)[..., :3], expected)
    assert_same_bits(host(dm.shard(3, 1))[:, :3], expected[3, 1])
    assert_same_bits(host(hbm.shard(2, 1)).reshape(128, 4)[:, :3], values[5])
    with refused(ae.OutOfBoundsError, "4 chips, so none is 4"):
        dm.shard(4)


@pytest.mark.one_process
def test_four_bit_values_are_packed_low_half_first(ctx):
    m = ae.axes(A=4)
    hbm = ae.HostTensor(np.array([1, -2, 3, 7], ae.i4), m("A")).to_hbm(ctx.pdma, element="A")
    assert host(hbm.array).tolist() == [[0xE1, 0x73]]
    assert ae.HostTensor.from_buf(b"\xe1\x73", ae.i4, m("A")).into_vec().tolist() == [1, -2, 3, 7]
    with refused(ae.HardwareRuleError, "two to a byte"):
        ae.HbmTensor.new(ctx, ae.i4, element=m("A = 3"))


def test_a_load_is_independent_of_its_source(ctx):
    m = ae.axes(A=64, B=8)
    values, hbm = filled(ctx, m("A, B"))
    others, other = filled(ctx, m("A, B"), seed=1)
    first, second = (hbm.to_dm(ctx.tdma, cluster="2", slice="A", element="B") for _ in range(2))
    first.view_mut().memset(7, ctx.sub)
    assert_same_bits(download(ctx, hbm, "A, B"), values)
    other.view().to_hbm_view(ctx.tdma, hbm.view_mut())
    assert_same_bits(download(ctx, second, "A, B"), values)

    array = hbm.array
    third = hbm.to_dm(ctx.tdma, cluster="1", slice="A", element="B")
    array[...] = 5
    assert_same_bits(download(ctx, third, "A, B"), others)
    assert (download(ctx, hbm, "A, B") == 5).all()
    assert (download(ctx, first, "A, B") == 7).all()


@pytest.mark.one_process
def test_an_array_outlives_its_tensor(ctx):
    m = ae.axes(A=1 << 18)
    values, hbm = filled(ctx, m("A"))
    array, result = hbm.array, download(ctx, hbm, "A")
    del hbm
    for seed in range(1, 4):
        download(ctx, filled(ctx, m("A"), seed=seed)[1], "A")
    assert_same_bits(host(array)[0], values)
    assert_same_bits(result, values)


@pytest.mark.one_process
def test_replicas_that_come_to_differ_stay_on_their_chips(ctx):
    m = ae.axes(A=8)
    values, hbm = filled(ctx, m("A"), chip="4")
    hbm.shard(2)[...] = 9
    stored = hbm.to_dm(ctx.tdma, **ONE_SLICE, element="A").to_hbm(ctx.tdma, element="A")
    assert host(stored.array).tolist() == [values.tolist()] * 2 + [[9] * 8, values.tolist()]
    assert_same_bits(download(ctx, stored, "A"), values)


def test_overlapping_copy_reads_before_it_writes(ctx):
    m = ae.axes(A=3000)
    values, hbm = filled(ctx, m("A"))
    source = hbm.view().tile(0, length=2990)
    source.to_hbm_view(ctx.tdma, hbm.view_mut().tile(10, length=2990))
    assert_same_bits(download(ctx, hbm, "A"), np.concatenate([values[:10], values[:-10]]))


@pytest.mark.parametrize(
    ("dtype", "value"), [(ae.i4, -1), (ae.i16, 300), (ae.bf16, 1.5), (ae.u64, 2**64 - 2)], ids=str
)
def test_memset(ctx, dtype, value):
    m = ae.axes(A=64, B=48)
    dm = ae.DmTensor.new(ctx, dtype, cluster="1 # 2", slice=m("A"), element="B")
    dm.view_mut().memset(value, ctx.sub)
    dm.view_mut().tile(16, length=16).memset(0, ctx.sub)
    assert download(ctx, dm, "A, B").tolist() == [[value] * 16 + [0] * 16 + [value] * 16] * 64


def test_memset_refuses_what_the_type_cannot_hold(ctx):
    dm = ae.DmTensor.new(ctx, ae.i8, **ONE_SLICE, element="8")
    for value in (128, 1.5, "1", None):
        with refused(ae.ArgumentError, "i8", ctx):
            dm.view_mut().memset(value, ctx.sub)


def test_trace(ctx):
    m = ae.axes(A=64, B=6)
    _, hbm = filled(ctx, m("A, B"))
    dm, at = hbm.to_dm(ctx.tdma, cluster="2", slice="A", element="B # 8"), line()
    dm.peek()
    assert [event.operation for event in ctx.trace] == ["to_hbm", "to_dm"]
    assert ctx.trace[-1] == ae.Event("to_dm", "tdma", "HBM -> DM", 3072, (__file__, at))
    assert ctx.trace.bytes_moved == {"host -> HBM": 1536, "HBM -> DM": 3072}


def test_peek_orders_axes_as_declared(ctx):
    m = ae.axes(A=4, B=6)
    values, hbm = filled(ctx, m("A, B"), chip="A", element="B % 2, 3, B / 2 # 4")
    assert hbm.axes == ("A", "B")
    assert hbm.peek().tolist() == values.tolist() == hbm.peek("B", "A").T.tolist()
    even = hbm.view().tile(0, index="B % 2").peek()
    assert even.tolist() == [[a, None, c, None, e, None] for a, _, c, _, e, _ in values.tolist()]


def test_wrong_operands(ctx, backend):
    m = ae.axes(A=8)
    values, hbm = filled(ctx, m("A"))
    other = ae.Context(backend=backend)
    foreign, floats = filled(other, m("A"))[1], filled(ctx, m("A"), ae.f32)[1]
    dm = hbm.to_dm(ctx.tdma, **ONE_SLICE, element="A")
    cases = [
        (ae.WrongEngineError, "on ctx.tdma, not on ctx.pdma", lambda: dm.to_dm(ctx.pdma)),
        (ae.WrongEngineError, "on ctx.pdma", lambda: hbm.to_host(ctx.tdma, element="A")),
        (ae.WrongEngineError, "on ctx.sub", lambda: dm.to_dm_pcopy(ctx.main)),
        (ae.WrongEngineError, "on ctx.sub", lambda: dm.view_mut().memset(0, ctx.tdma)),
        (ae.WrongEngineError, "not on Context", lambda: hbm.to_hbm(ctx)),
        (ae.ForeignTensorError, "another context", lambda: foreign.to_hbm(ctx.tdma)),
        (ae.ForeignTensorError, "another", lambda: foreign.to_hbm_view(other.tdma, hbm.view_mut())),
        (ae.ReadOnlyError, "view_mut", lambda: dm.to_hbm_view(ctx.tdma, hbm.view())),
        (ae.ReadOnlyError, "view_mut", lambda: dm.view().memset(0, ctx.sub)),
        (ae.ArgumentError, "must be in HBM", lambda: hbm.to_hbm_view(ctx.tdma, dm.view_mut())),
        (ae.HardwareRuleError, "convert", lambda: floats.to_hbm_view(ctx.tdma, hbm.view_mut())),
        (ae.MappingError, "needs its `element=`", lambda: dm.to_hbm(ctx.tdma)),
        (
            ae.MappingError,
            "needs its `slice=`",
            lambda: hbm.to_dm(ctx.tdma, cluster=1, element="A"),
        ),
        (ae.ArgumentError, "not a supported dtype", lambda: ae.HbmTensor.new(ctx, "c8", element=8)),
    ]
    for error, message, operation in cases:
        with refused(error, message, ctx):
            operation()
    assert_same_bits(download(ctx, hbm, "A"), values)
    assert_same_bits(download(ctx, dm, "A"), values)
