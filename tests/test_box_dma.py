"""Tensor maps of HBM tensors, and boxes in the slices of DM."""

import numpy as np

import accel_emu as ae

from helpers import assert_same_bits, filled, host, refused

m = ae.axes(P=4, R=200, W=28, C=2, S=64, E=128, H=10)
B64 = ae.SwizzleMode.B64
SLICES = {"chip": m("P"), "cluster": "C", "slice": "S"}


def on_chips(ctx):
    return filled(ctx, m("P, R, W"), chip="P", element="R, W # 32")


def test_every_slice_gets_its_own_boxes_on_every_chip(ctx):
    values, hbm = on_chips(ctx)
    coords = np.random.default_rng(0).integers(-2, 50, (2, 64, 2, 2)) * [4, 4] % [204, 32] - [2, 4]
    dm = ae.DmTensor.new(ctx, ae.i32, **SLICES, element="E")
    ctx.tdma.tma_load(ae.TensorMap.tiled(hbm, (4, 16), swizzle=B64), dm.view_mut(), coords)
    assert ctx.trace[-1].nbytes == 4 * 128 * 128 * 4
    for chip in range(4):
        staged = ae.TensorMap.tiled(values[chip], (4, 16), swizzle=B64).load(coords.reshape(-1, 2))
        assert dm.peek()[chip].reshape(staged.shape).tolist() == staged.tolist()


def test_stores_reduce_across_slices(ctx):
    values, hbm = on_chips(ctx)
    boxes, source = filled(ctx, m("P, C, S, E"), seed=1, chip="P", element="C, S, E")
    dm = source.to_dm(ctx.tdma, **SLICES, element="E")
    tmap = ae.TensorMap.tiled(hbm, (8, 16))
    ctx.tdma.tma_store(tmap, dm.view(), [[[[196, 16]]]], reduce="add")
    values[:, 196:, 16:] += boxes.sum(axis=(1, 2), dtype="i4").reshape(4, 8, 16)[:, :4, :12]
    assert hbm.peek().tolist() == values.tolist()


def test_a_map_of_a_view_sees_its_window_and_later_writes(ctx):
    values, hbm = on_chips(ctx)
    earlier = hbm.to_dm(ctx.tdma, cluster="1", slice="R # 256", element="W")
    tmap = ae.TensorMap.tiled(hbm.view_mut().tile(10, index="R", length=3), (4, 8))
    boxes = host(tmap.load([[0, 8]])).reshape(4, 4, 8)
    assert_same_bits(boxes[:, :3], values[:, 10:13, 8:16])
    assert not boxes[:, 3].any()
    tmap.store([[1, 0]], np.full((1, 32), 7, "i4"))
    assert earlier.peek().tolist() == values.tolist()
    values[:, 11:13, :8] = 7
    assert hbm.peek().tolist() == values.tolist()


def test_im2col_into_padded_slices(ctx):
    values, hbm = filled(ctx, m("C, H, R, W"))
    dm = ae.DmTensor.new(ctx, ae.i32, cluster=m("1 # 2"), slice="H # 64", element="E")
    coords = [[[[0, min(s, 9), 190, 4]] for s in range(64)]]
    tmap = ae.TensorMap.im2col(hbm, (0, 0), (0, 0), 16, 8)
    ctx.tdma.tma_load(tmap, dm.view_mut(), coords, [[[[0, 1]]]])
    assert dm.peek("H", "E").tolist() == values[0, :, 191:199, 4:20].reshape(10, 128).tolist()


def test_undefined_cells_follow_the_boxes(ctx):
    hbm = ae.HbmTensor.new(ctx, ae.i32, chip=m("P"), element="R, W")
    tmap = ae.TensorMap.tiled(hbm, (4, 8), swizzle=B64)
    tmap.store([[0, 0]], np.ones((1, 64), "i4"))
    assert hbm.peek().count() == 4 * 32 and host(tmap.load([[0, 0]])).sum() == 4 * 32
    with refused(ae.UndefinedValueError, "R=4, W=0 is undefined.* nothing wrote", ctx):
        tmap.load([[1, 0]])

    dm = ae.DmTensor.new(ctx, ae.i32, **SLICES, element="E")
    ctx.tdma.tma_load(tmap, dm.view_mut(), [[[[2, -4]]]])
    # Half of each row is fill and half a gap; two rows have four cells that were written.
    assert dm.peek()[3, 1, 63].count() == 4 * 4 + 2 * 4
    ctx.tdma.tma_store(tmap, dm.view(), [[[[100, 0]]]])
    assert (~hbm.peek().mask[0, 100:104, :8]).sum(axis=1).tolist() == [8, 8, 4, 4]


def test_the_gaps_of_narrow_rows_stay_undefined_through_a_move(ctx):
    tmap = ae.TensorMap.tiled(on_chips(ctx)[1], (8, 4), swizzle=B64)
    dm = ae.DmTensor.new(ctx, ae.i32, **SLICES, element="E")
    ctx.tdma.tma_load(tmap, dm.view_mut(), [[[[0, 0]]]])
    stored = dm.to_hbm(ctx.tdma, element="C, S, E")
    chunks = stored.peek("P", "C", "S", "E").mask.reshape(-1, 8, 4, 4)
    assert (chunks == (np.arange(4) != np.arange(8)[:, None] // 2)[..., None]).all()
    assert len(stored._ref.storage.holes) < 20


def test_a_load_into_out_is_one_event_or_changes_nothing():
    ctx, m = ae.Context(chips=4, backend="cpu"), ae.axes(P=2, R=8, W=4)
    hbm = ae.HbmTensor.new(ctx, ae.i32, chip=m("P, 1 # 2"), element="R, W")
    tmap, out = ae.TensorMap.tiled(hbm, (4, 4)), np.zeros((4, 1, 16), "i4")
    ae.TensorMap.tiled(hbm.view_mut().chip_tile(0, index="P"), (4, 4)).store([[0, 0]], [[1] * 16])
    with refused(ae.UndefinedValueError, "P=1", ctx):
        tmap.load([[0, 0]], out=out)
    assert not out.any()
    tmap.store([[0, 0]], [[2] * 16])
    events = len(ctx.trace)
    assert tmap.load([[0, 0]], out=out)[:, 0, 0].tolist() == [2, 0, 2, 0]
    assert len(ctx.trace) == events + 1


def test_bad_operands(ctx):
    values, hbm = on_chips(ctx)
    tmap, coords = ae.TensorMap.tiled(hbm, (8, 16)), [[[[0, 0]]]]
    dm = ae.DmTensor.new(ctx, ae.i32, **SLICES, element="E").view_mut()
    floats = ae.DmTensor.new(ctx, ae.f32, **SLICES, element="E").view_mut()
    of_array, of_view = (ae.TensorMap.tiled(each, (8, 16)) for each in (values[0], hbm.view()))
    cases = [
        (ae.WrongEngineError, "ctx.tdma", lambda: ctx.pdma.tma_load(tmap, dm, coords)),
        (ae.ReadOnlyError, "view_mut", lambda: ctx.tdma.tma_load(tmap, dm.view(), coords)),
        (ae.ReadOnlyError, "view_mut", lambda: ctx.tdma.tma_store(of_view, dm, coords)),
        (ae.ArgumentError, "of an HBM tensor", lambda: ctx.tdma.tma_load(of_array, dm, coords)),
        (ae.ArgumentError, "cluster, slice, box", lambda: ctx.tdma.tma_load(tmap, dm, [[0, 0]])),
        (ae.HardwareRuleError, "not convert", lambda: ctx.tdma.tma_load(tmap, floats, coords)),
        (ae.MappingError, "2 boxes", lambda: ctx.tdma.tma_load(tmap, dm, [[[[0, 0]] * 2]])),
        (ae.MappingError, "each chip", lambda: ctx.tdma.tma_load(tmap, dm.chip_tile(1), coords)),
    ]
    of_chip = ae.TensorMap.tiled(hbm.view().chip_tile(0), (8, 16))
    other = dm.chip_tile(1)
    cases.append(
        (ae.HardwareRuleError, "at chip 1", lambda: ctx.tdma.tma_load(of_chip, other, coords))
    )
    for error, message, call in cases:
        with refused(error, message, ctx):
            call()
