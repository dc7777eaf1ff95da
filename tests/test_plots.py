"""Pictures, by the values that they draw, and tensors in notebooks."""

import sys

import numpy as np
import pytest

import accel_emu as ae

import published
from helpers import refused

M = ae.axes(A=6, B=96)


def images(figure):
    return [image.get_array() for plot in figure.axes for image in plot.images]


def tensor():
    levels = {"chip": "A / 2", "cluster": "A % 2", "slice": "B / 2 # 64", "element": M("B % 2")}
    return ae.DmTensor.new(ae.Context(3, backend="timing"), ae.i32, **levels)


def test_a_tensor_over_its_chips_clusters_and_slices(tmp_path):
    a, _, b, inside = images(ae.plot(tensor(), tmp_path / "x.png"))
    assert a.tolist() == [[row] * 48 + [None] * 16 for row in range(6)]
    assert b.tolist() == [[*range(0, 96, 2)] + [None] * 16] * 6
    assert inside.tolist() == [[0, 1]]
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_a_tile_is_drawn_on_its_own_chips():
    rows = images(ae.plot(tensor().view().chip_tile(2)))[0]
    assert (~rows.mask[:, 0]).tolist() == [False] * 4 + [True] * 2


def test_a_huge_mapping_shows_its_start():
    _, columns = images(ae.plot(ae.axes(R=1 << 30, C=1 << 30)("R, C")))
    assert columns.tolist() == [[*range(256)]] * 64


@pytest.mark.parametrize(("mode", "verdict"), [("B128", "no bank"), ("NONE", "8-way")])
def test_a_tile_over_its_banks(mode, verdict):
    stage, mode = np.zeros((8, 64), ae.bf16), ae.SwizzleMode[mode]
    tile = ae.StridedTile.new_strided(stage.ravel(), 0, 64, 8, mode, ae.MatrixLayout.ROW_MAJOR, 8)
    for figure in map(ae.plot, (tile, ae.TensorMap.tiled(stage, (8, 64), swizzle=mode))):
        columns = [[at ^ row * (mode.name == "B128") for at in range(8)] for row in range(8)]
        assert images(figure)[0][:, ::16].tolist() == columns
        assert verdict in figure.get_suptitle()


def test_a_timeline_has_a_bar_for_each_event():
    p = published.profile("softmax")
    bars = (
        path.vertices[:, 0] for each in p.plot().axes[0].collections for path in each.get_paths()
    )
    expected = [(event.start, event.end) for event in p.events + p.critical_path]
    assert sorted((x.min(), x.max()) for x in bars) == sorted(expected)


def test_refusals(tmp_path, monkeypatch):
    with refused(ae.ArgumentError, "not a str"):
        ae.plot("A, B")
    with pytest.raises(ae.ArgumentError, match="cannot write"):
        ae.plot(M("A"), tmp_path / "x.unknown")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ae.BackendError, match="extra `plot`"):
        ae.plot(M("A"))


def test_notebooks_get_tables():
    def cells(x):
        return [part.rpartition(">")[2] for part in x._repr_html_().split("</td>")[:-1]]

    assert cells(tensor())[8:12] == ["slice", "B / 2 # 64", "64", "48"]
    assert cells(M("A # 8, B")) == ["A # 8", "8", "96", "B", "96", "1"]
    assert cells(ae.HostTensor(np.zeros(6), M("A"))) == ["element", "A", "6", "6"]
