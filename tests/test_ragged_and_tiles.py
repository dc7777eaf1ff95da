"""Tiles and rows that reach padding, and tiles that lie on other chips."""

import numpy as np
import pytest

import accel_emu as ae

from helpers import filled, upload

m = ae.axes(W=100, D=1024, G=64, P=4, S=64, B=8, C=2)
SHARDED = {"chip": "W # 128 / 32", "element": "W # 128 % 32, D"}


def test_a_tile_of_an_axis_that_is_ragged_across_levels(ctx):
    values, table = filled(ctx, m("W, D"), **SHARDED)
    tile = table.view_mut().tile(16, index="W # 128 % 32", length=4)
    got = tile.to_host(ctx.pdma, element="W # 128 / 32, W = 4, D", allow_undefined=True)
    assert got.defined.all(axis=(1, 2)).tolist() == [True, True, True, False]
    assert (got.numpy()[2] == values[80:84]).all()
    table.view().tile(0, index="W # 128 % 32", length=4).to_hbm_view(ctx.tdma, tile)
    assert (table.peek()[80:84] == values[64:68]).all()


def test_rows_of_a_table_that_is_ragged_across_chips(ctx):
    values, table = filled(ctx, m("W, D"), **SHARDED)
    numbers = np.arange(64, dtype="i4") % 32
    index = upload(ctx, numbers * 4096, m("G"), chip="W # 128 / 32", element="G")
    rows = table.dma_gather_scaled(index, cluster="1", slice="G", element="D")
    seen = rows.peek("W", "G", "D")[::32]
    assert (seen[1] == values[32 + numbers]).all()
    assert seen[3, :, 0].tolist() == [values[96 + n, 0] if n < 4 else None for n in numbers]
    rows.dma_scatter(index, table.view_mut())
    assert table.peek().tolist() == values.tolist()


def test_many_rows_scattered_into_a_new_table(ctx):
    m = ae.axes(R=1000, G=256, D=4)
    values, hbm = filled(ctx, m("G, D"))
    numbers = np.random.default_rng(0).permutation(1000)[:256].astype("i4")
    index, table = (
        upload(ctx, numbers * 16, m("G")),
        ae.HbmTensor.new(ctx, ae.i32, element=m("R, D")),
    )
    hbm.to_dm(ctx.tdma, cluster="1", slice="G", element="D").dma_scatter(index, table.view_mut())
    assert np.flatnonzero(~table.peek().mask[:, 3]).tolist() == sorted(numbers)
    back = table.dma_gather_scaled(index, cluster="1", slice="G", element="D")
    assert back.peek().tolist() == values.tolist()


@pytest.mark.parametrize(
    ("sizes", "element", "index", "tiled"),
    [
        ({"W": 20}, "W # 64 / 32, W # 64 % 32", "W # 64 / 32", "1 # 2, W # 64 % 32"),
        ({"A": 1, "B": 3}, "A # 4, B", "A # 4", "1 # 4, B"),
        ({"B": 3}, "1 # 2, B", "1 # 2", "1 # 2, B"),
        ({"A": 7, "C": 6}, "[A, C] # 48 / 8, [A, C] # 48 % 8", "[A, C] # 48 / 8", None),
    ],
)
def test_any_term_can_be_the_index(ctx, sizes, element, index, tiled):
    mapping = ae.axes(**sizes)(", ".join(sizes))
    values, hbm = filled(ctx, mapping, element=element)
    tile = hbm.view().tile(0, index=index)
    assert str(tile.element) == (tiled or "1 # 6, [A, C] # 48 % 8")
    assert tile.peek().compressed().tolist() == values.ravel()[: 20 if tiled else 8].tolist()


def test_only_dma_crosses_chips_clusters_and_slices(ctx):
    values, hbm = filled(ctx, m("P, C, S, B"), chip="P", element="C, S, B")
    levels = {"cluster": "C", "slice": "S", "element": "B"}
    dm, out = hbm.to_dm(ctx.tdma, **levels), ae.DmTensor.new(ctx, ae.i32, chip=m("P"), **levels)

    def passed(view):
        return ctx.main.begin(view).fetch(time="1", packet="B").collect().commit_trim()

    last, first = dm.view().chip_tile(3), out.view_mut().chip_tile(0)
    crossed = out.view_mut().reshape(chip="S / 16", slice="P, S % 16")
    cases = [
        ("at chip 3 and the destination at chip 0", lambda: passed(last).commit_view(first)),
        ("at cluster 1 and a new tensor", lambda: passed(dm.view().cluster_tile(1)).commit()),
        ("at slice 5", lambda: passed(dm.view().slice_tile(5)).commit()),
        ("within each chip", lambda: last.to_dm_view_pcopy(ctx.sub, first)),
        ("within each chip", lambda: last.to_dm_pcopy(ctx.sub)),
        ("turn chip `P` into `S / 16`", lambda: dm.view().to_dm_view_pcopy(ctx.sub, crossed)),
    ]
    index = upload(ctx, np.zeros(64, "i4"), m("G"), chip="P", element="G").view().chip_tile(0)
    gather = hbm.view().chip_tile(3).dma_gather_scaled
    cases.append(
        ("the index at chip 0", lambda: gather(index, cluster="C", slice="G", element="B"))
    )
    for text, call in cases:
        with pytest.raises(ae.HardwareRuleError, match=text):
            call()
    passed(last).commit_view(out.view_mut().chip_tile(3))
    assert out.peek("P", "C", "S", "B")[3].tolist() == values[3].tolist()
