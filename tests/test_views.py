import numpy as np
import pytest

import accel_emu as ae

from helpers import ONE_SLICE, assert_same_bits, download, filled, in_one_slice, refused
from oracle import random_bits


def test_tile_moves_a_window(ctx):
    m = ae.axes(A=6, B=512)
    values, hbm = filled(ctx, m("A, B"))
    expected, out = filled(ctx, m("B, A"), seed=1)
    source = hbm.view().tile(3, index="B / 32", length=2, element="A, B / 32 = 2 # 16, B % 32")
    source.to_hbm_view(ctx.tdma, out.view_mut().tile(101, index="B", length=64))
    expected[101:165] = values[:, 96:160].T
    assert_same_bits(download(ctx, out, "B, A"), expected)


def test_nested_tiles_count_from_their_window(ctx):
    m = ae.axes(A=8, B=12)
    values, hbm = filled(ctx, m("A, B"))
    rows = hbm.view().tile(2, index="A", length=5)
    inner = rows.tile(1, index="A = 5 # 8", length=3).tile(1, index="B % 4", length=2)
    expected = values[3:6].reshape(3, 3, 4)[:, :, 1:3]
    assert_same_bits(download(ctx, inner, "A = 3, B / 4, B % 4 = 2"), expected)
    with refused(ae.OutOfBoundsError, "from 3 to 6 leaves `A = 5 # 8`, which runs from 0 to 5"):
        rows.tile(3, index="A = 5 # 8", length=3)


@pytest.mark.parametrize("start", [0, 1, 117, 118])
def test_window_on_an_inner_digit_at_nibble_addresses(ctx, start):
    m = ae.axes(H=3840, L=16)
    values, hbm = filled(ctx, m("H, L"), ae.f4e2m1)
    window = hbm.view().tile(start, index="H % 120", length=2)
    assert window.element.equivalent(m("H / 120, H % 120 = 2 # 120, L"))
    dm = window.to_dm(ctx.tdma, cluster="1 # 2", slice="H / 120, 1 # 8", element="H % 120 = 2, L")
    expected = values.reshape(32, 120, 16)[:, start : start + 2]
    assert_same_bits(download(ctx, dm, "H / 120, H % 120 = 2, L"), expected)


def test_four_bit_tiles_at_odd_addresses_leave_their_neighbours(ctx):
    m = ae.axes(A=5, B=14)
    values, hbm = filled(ctx, m("A, B"), ae.i4)
    expected, out = filled(ctx, m("A, B"), ae.i4, seed=1)
    for source, target, length in [(1, 4, 3), (2, 9, 4), (3, 1, 2)]:
        window = hbm.view().tile(source, index="B", length=length)
        window.to_hbm_view(ctx.tdma, out.view_mut().tile(target, index="B", length=length))
        expected[:, target : target + length] = values[:, source : source + length]
    assert_same_bits(download(ctx, out, "A, B"), expected)


def test_chip_cluster_and_slice_tiles(ctx):
    m = ae.axes(P=4, C=2, S=64, E=4)
    values, hbm = filled(ctx, m("P, C, S, E"), chip="P", element="C, S, E")
    dm = hbm.to_dm(ctx.tdma, cluster="C", slice="S", element="E")
    part = dm.view().chip_tile(1, length=2).cluster_tile(1).slice_tile(9, index="S % 16", length=4)
    expected = values[1:3, 1].reshape(2, 4, 16, 4)[:, :, 9:13]
    assert_same_bits(download(ctx, part, "P = 2, S / 16, S % 4, E"), expected)

    source = dm.view().chip_tile(3, chip="1 # 4").cluster_tile(0)
    target = dm.view_mut().chip_tile(0, index="P", chip="1 #{!} 4").cluster_tile(1)
    source.to_dm_view(ctx.tdma, target)
    hbm.view().chip_tile(1).to_dm_view(ctx.tdma, dm.view_mut().chip_tile(2))
    values[0, 1], values[2] = values[3, 0], values[1]
    assert_same_bits(download(ctx, dm, "P, C, S, E"), values)
    assert target.view().chip == m("1 # 4")
    with refused(ae.ReadOnlyError, "only be read"):
        dm.view_mut().slice_tile(0)


@pytest.mark.parametrize("start", range(10))
def test_tile_of_a_load_that_crosses_its_sources_blocks(ctx, start):
    m = ae.axes(A=3, B=24)
    values, hbm = filled(ctx, m("A, B"), element="B / 8, A, B % 8")
    dm = hbm.to_dm(ctx.tdma, **ONE_SLICE, element="A, B")
    window = dm.view().tile(start, index="B", length=13)
    assert_same_bits(download(ctx, window, "A, B = 13"), values[:, start : start + 13])


def test_bad_tiles(ctx):
    m = ae.axes(A=8, B=12, X=2)
    view = ae.HbmTensor.new(ctx, ae.i8, element=m("B / 4, A, B % 4")).view()
    for start, length in [(-1, 1), (8, 1), (6, 3), (0, 9), (0, 0)]:
        with refused(ae.OutOfBoundsError, "tile"):
            view.tile(start, index="A", length=length)
    for index in ("B", "X"):
        with refused(ae.MappingError, "not a run of consecutive terms"):
            view.tile(0, index=index)
    with refused(ae.MappingError, "into `B / 4, A = 2 # 8, B % 4`, not"):
        view.tile(0, index="A", length=2, element="B / 4, A = 2, B % 4")
    with refused(ae.ArgumentError, "must be an integer"):
        view.tile(1.0, index="A")


def test_pad_and_unpad_move_nothing(ctx):
    m = ae.axes(S=64, L=6, B=4)
    values, hbm = filled(ctx, m("S, L, B"))
    wide = hbm.view().pad("S # 100, L, B")
    dm = wide.to_dm(ctx.tdma, cluster="1", slice="S", element="L # 8, B")
    for view in (dm.view().unpad("L, B"), dm.view().pad("L # 32, B")):
        assert_same_bits(download(ctx, view, "S, L, B"), values)
        assert_same_bits(download(ctx, view.tile(2, index="L"), "S, B"), values[:, 2])
    with refused(ae.MappingError, "only the outermost"):
        dm.view().pad("L # 8, B # 8")
    with refused(ae.MappingError, "only the outermost"):
        dm.view().unpad("L = 5, B")


def test_reshape_keeps_the_bytes(ctx):
    m = ae.axes(A=6, B=10, C=4, D=15)
    values = random_bits((6, 10), ae.i32)
    dm = in_one_slice(ctx, values, m("A, B"), "B / 2, A, B % 2")
    expected = values.reshape(6, 5, 2).transpose(1, 0, 2).reshape(4, 15)
    assert_same_bits(download(ctx, dm.reshape(element="C, D"), "D, C"), expected.T)
    dm.view_mut().reshape(element="D, C").tile(1, index="D").memset(0, ctx.sub)
    expected.reshape(15, 4)[1] = 0
    assert_same_bits(download(ctx, dm.view().reshape(element="C, D"), "C, D"), expected)
    with refused(ae.MappingError, "keeps the size of each level"):
        dm.reshape(element="C, D # 16")
    with refused(ae.OutOfBoundsError, "past that tensor's end"):
        dm.view().tile(1, index="B / 2").reshape(element="C, D")


def test_tiles_of_a_ragged_split(ctx):
    m = ae.axes(W=100, H=2)
    values, hbm = filled(ctx, m("W, H"), element="W # 128 / 32, W # 128 % 32, H")
    blocks = [hbm.view().tile(block, index="W # 128 / 32").peek() for block in range(4)]
    assert np.ma.concatenate(blocks).tolist() == values.tolist() + [[None, None]] * 28
