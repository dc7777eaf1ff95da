"""Faults that kernel authors really make, each beside its corrected twin."""

import random

import numpy as np
import pytest

import accel_emu as ae

from helpers import ONE_SLICE, assert_same_bits, download, filled, line, refused, upload

m = ae.axes(A=64, B=3, C=2, D=16, X=4)


@pytest.mark.parametrize("cluster", ["1 # 2", "2"])
def test_reshape_makes_a_padding_cluster_live(ctx, cluster):
    values, hbm = filled(ctx, m("A, D"))
    dm = hbm.to_dm(ctx.tdma, cluster=cluster, slice="A", element="D")
    result = ctx.main.begin(dm.view()).fetch(time="1", packet="D").collect().commit_trim().commit()
    both, at = result.reshape(cluster="C"), line()
    if cluster == "2":
        assert_same_bits(download(ctx, both, "C, A, D"), np.stack([values, values]))
        return
    message = f"A=0, C=1, D=0 is undefined: .*padding.* reshape at .*:{at} made live"
    with refused(ae.UndefinedValueError, message) as caught:
        download(ctx, both, "C, A, D")
    assert (caught.value.cell, caught.value.origin.line) == ({"A": 0, "C": 1, "D": 0}, at)
    assert_same_bits(download(ctx, both.view().cluster_tile(0), "A, D"), values)


def test_reused_memory_is_undefined(ctx):
    values, hbm = filled(ctx, m("A, D"), ae.f32)
    for rows in (64, 48):
        out, at = ae.HbmTensor.new(ctx, ae.f32, element=m("A, D")), line()
        for row in range(0, rows, 16):
            part = hbm.view().tile(row, index="A", length=16)
            part.to_hbm_view(ctx.tdma, out.view_mut().tile(row, index="A", length=16))
        if rows == 64:
            assert_same_bits(download(ctx, out, "A, D"), values)
            del out
    with refused(ae.UndefinedValueError, f"A=48, D=0 is undefined: .* made at .*:{at},", ctx):
        out.to_host(ctx.pdma, element="D, A")

    lenient = out.to_host(ctx.pdma, element="A, D", allow_undefined=True)
    assert lenient.defined.tolist() == [[True] * 16] * 48 + [[False] * 16] * 16
    assert np.isnan(lenient.numpy()[48:]).all()
    assert_same_bits(lenient.numpy()[:48], values[:48])
    assert lenient.to_hbm(ctx.pdma, element="D, A").peek().count() == 48 * 16


def test_check_false_and_array_skip_the_tracking(ctx, backend):
    unchecked = ae.Context(backend=backend, check=False)
    assert download(unchecked, ae.HbmTensor.new(unchecked, ae.i8, element=m("A")), "A").size == 64
    out = ae.HbmTensor.new(ctx, ae.i8, element=m("A"))
    out.array[...] = 3
    assert download(ctx, out, "A").tolist() == [3] * 64


def test_scattered_writes_are_tracked_cell_by_cell(ctx):
    axes, rng = ae.axes(A=40, B=40), random.Random(0)
    _, one = filled(ctx, axes("1"))
    out, written = ae.HbmTensor.new(ctx, ae.i32, element=axes("A, B")), np.zeros((40, 40), bool)
    for count, at in enumerate(rng.sample(range(1600), 1600)):
        one.to_hbm_view(ctx.tdma, out.view_mut().tile(at // 40, index="A").tile(at % 40, index="B"))
        written[at // 40, at % 40] = True
        if count in (5, 200, 1598, 1599):
            assert (out.to_hbm(ctx.tdma, element="B, A").peek().mask == ~written).all()


def test_a_write_may_overwrite_the_padding_of_its_view(ctx):
    _, whole = filled(ctx, m("A, X"))
    _, three = filled(ctx, m("A, B"))
    three.to_hbm_view(ctx.tdma, whole.view_mut().reshape(element="A, B # 4"))
    assert whole.peek().mask.tolist() == [[False, False, False, True]] * 64


def test_a_store_cannot_broadcast(ctx):
    values, hbm = filled(ctx, m("A, D"))
    dm = hbm.to_dm(ctx.tdma, cluster="2", slice="A", element="D")
    out = ae.HbmTensor.new(ctx, ae.i32, element=m("A, X, D"))
    with refused(ae.HardwareRuleError, "broadcast along X", ctx):
        dm.to_hbm(ctx.tdma, element="X, A, D")
    with refused(ae.HardwareRuleError, "broadcast along X", ctx):
        dm.view().to_hbm_view(ctx.tdma, out.view_mut())
    with refused(ae.HardwareRuleError, "broadcast along D", ctx):
        dm.view().tile(0, length=8).to_hbm(ctx.tdma, element="A, D")

    expected = np.stack([values] * 4)
    for stored, element in [
        (dm.to_hbm(ctx.tdma, element="4, A, D"), "4, A, D"),
        (dm.to_dm(ctx.tdma, element="X, D"), "X, A, D"),
        (hbm.to_hbm(ctx.tdma, element="X, A, D"), "X, A, D"),
    ]:
        assert_same_bits(download(ctx, stored, element), expected)


@pytest.mark.parametrize(
    ("dtype", "source", "element", "problem"),
    [
        (ae.i32, "X, A, B", "X, B", 'start 12 bytes apart.* 8-byte .*element="X, B # 4"'),
        (ae.i32, "X, A, B", "X, B # 4", None),
        (ae.i32, "A, X, B", "X, B", None),
        (ae.i32, "A, B", "B", "each burst is 12 bytes long"),
        (ae.i32, "A, B", "B #{!} 4", "each burst is 12 bytes long"),
        (ae.i32, "A, B", "B #{0} 4", "each burst is 12 bytes long"),
        (ae.i32, "A, X, D", "D, X", "bursts of 4 bytes start 4 bytes apart"),
        (ae.i32, "A, X, D", "D, X, 1 # 2", None),
        (ae.i32, "A, D", "D, C", "bursts of 4 bytes"),
        (ae.i64, "A, X, D", "D, X", None),
        (ae.i8, "A, C, B # 4", "C, B # 4", None),
        (ae.i8, "C, A, B # 4", "C, B # 4", "start 4 bytes apart"),
        (ae.i4, "A, D", "D", None),
        (ae.i4, "A, X", "X", "each burst is 2 bytes long"),
    ],
)
def test_dm_is_written_in_whole_words(ctx, dtype, source, element, problem):
    hbm = ae.HbmTensor.new(ctx, dtype, element=m(source))
    if problem:
        with refused(ae.HardwareRuleError, problem, ctx):
            hbm.to_dm(ctx.tdma, cluster="1", slice="A", element=element)
    else:
        dm = hbm.to_dm(ctx.tdma, cluster="1", slice="A", element=element)
        assert dm.to_hbm(ctx.tdma, element=source).element == m(source)


def test_a_dm_tile_starts_on_a_word(ctx):
    _, hbm = filled(ctx, m("D = 2"))
    dm = ae.DmTensor.new(ctx, ae.i32, **ONE_SLICE, element=m("D"))
    with refused(ae.HardwareRuleError, "starts 12 bytes into", ctx):
        hbm.to_dm_view(ctx.tdma, dm.view_mut().tile(3, length=2))
    hbm.to_dm_view(ctx.tdma, dm.view_mut().tile(4, length=2))
    assert np.flatnonzero(~dm.peek().mask).tolist() == [4, 5]


def test_dm_holds_a_tensor_from_its_creation_to_its_last_use(ctx):
    axes = ae.axes(E=200 * 1024)
    hbm = upload(ctx, np.ones(200 * 1024, np.int8), axes("E"))
    kept, lines = [], []
    for _ in range(20):
        kept.append(hbm.to_dm(ctx.tdma, **ONE_SLICE, element="E"))
        lines.append(line() - 1)
        kept[-1].to_hbm(ctx.tdma, element="E")
    kept[0].to_hbm(ctx.tdma, element="E")
    with refused(ae.CapacityError, "need 614,400 at once", ctx) as caught:
        kept[7].to_hbm(ctx.tdma, element="E")
    assert [tensor.site.line for tensor in caught.value.tensors] == lines[:3]
    assert download(ctx, kept[-1], "E").all()


@pytest.mark.parametrize("seed", range(5))
def test_dm_capacity_against_a_list_of_intervals(seed):
    ctx, rng = ae.Context(backend="cpu", spec=ae.ChipSpec(dm_bytes=800)), random.Random(seed)
    stays, tensors = [], []
    for now in range(400):
        if not tensors or rng.random() < 0.5:
            size = 8 * rng.randint(1, 30)
            stays.append([now, now, size])
            tensors.append((ae.DmTensor.new(ctx, ae.i8, **ONE_SLICE, element=size), stays[-1]))
            continue
        tensor, stay = rng.choice(tensors)
        before, stay[1] = stay[1], now
        peak = max(sum(n for a, b, n in stays if a <= t <= b) for t in range(before, now + 1))
        if peak > 800:
            stay[1] = before
            with pytest.raises(ae.CapacityError):
                tensor.view_mut().memset(0, ctx.sub)
        else:
            tensor.view_mut().memset(0, ctx.sub)
        tensors = rng.sample(tensors, min(len(tensors), 12))


@pytest.mark.parametrize(
    ("levels", "error", "message"),
    [
        ({"chip": "2"}, ae.HardwareRuleError, 'takes 1 or 4; pad it: chip="2 # 4"'),
        ({"chip": "8"}, ae.HardwareRuleError, "takes 1 or 4"),
        ({"cluster": "3"}, ae.HardwareRuleError, "takes 1 or 2"),
        ({"slice": "100"}, ae.HardwareRuleError, '64, 128 or 256; pad it: slice="100 # 128"'),
        ({"element": "1 # 131074"}, ae.CapacityError, "524,288 bytes a slice"),
    ],
)
def test_geometry(ctx, levels, error, message):
    with refused(error, message):
        ae.DmTensor.new(ctx, ae.i32, **ONE_SLICE | {"element": "8"} | levels)


def test_hbm_holds_a_tensor_while_the_program_can_reach_it(backend):
    ctx = ae.Context(backend=backend, spec=ae.ChipSpec(hbm_bytes=1000))
    view = ae.HbmTensor.new(ctx, ae.i8, element=600).view()
    with refused(ae.CapacityError, "needs 600 and others use 600", ctx):
        view.to_hbm(ctx.tdma)
    del view
    assert ae.HbmTensor.new(ctx, ae.i8, element=1000).element.size == 1000


def test_tensors_past_the_chips_or_the_hosts_memory_are_refused():
    ctx, huge = ae.Context(chips=4096, backend="cpu"), ae.axes(P=4096, A=2**35)
    with refused(ae.CapacityError, "HBM holds"):
        ae.HbmTensor.new(ctx, ae.i16, element=huge("A"))
    with refused(ae.OutOfMemoryError, "host cannot allocate"):
        ae.HbmTensor.new(ctx, ae.i8, chip="P", element=huge("A"))
