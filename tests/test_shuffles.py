import numpy as np
import pytest

import accel_emu as ae

from helpers import assert_same_bits, download, filled, host, refused

m = ae.axes(P=4, C=2, S=64, E=16, X=3)
LEVELS = {"cluster": "C", "slice": "S", "element": "E"}


@pytest.mark.parametrize("dtype", [ae.i4, ae.i8, ae.f32], ids=str)
@pytest.mark.parametrize(("chips", "clusters"), [([1, 2, 3, 0], [1, 0]), ([2, 2, 0, 2], [1, 1])])
def test_all_four_shuffles(ctx, dtype, chips, clusters):
    values, hbm = filled(ctx, m("P, C, S, E"), dtype, chip="P", element="C, S, E")
    dm = hbm.to_dm(ctx.tdma, **LEVELS)
    by_chip = [
        ctx.pdma.hbm_chip_shuffle(hbm, chips),
        hbm.view().hbm_chip_shuffle(ctx.tdma, np.array(chips)),
        ctx.tdma.dm_chip_shuffle(dm.view(), chips),
        dm.dm_chip_shuffle(ctx.tdma, tuple(chips)),
    ]
    by_cluster = [
        ctx.tdma.hbm_cluster_shuffle(hbm, clusters),
        hbm.hbm_cluster_shuffle(ctx.pdma, clusters),
        ctx.tdma.dm_cluster_shuffle(dm, clusters),
        dm.view().dm_cluster_shuffle(ctx.tdma, clusters),
    ]
    for one, other in zip(by_chip, by_cluster):
        assert_same_bits(download(ctx, one, "P, C, S, E"), values[chips])
        assert_same_bits(download(ctx, other, "P, C, S, E"), values[:, clusters])


@pytest.mark.one_process
def test_shuffle_of_a_window_of_a_partly_replicated_load(ctx):
    values, hbm = filled(ctx, m("C, E"), chip="2, C", element="E")
    dm = hbm.to_dm(ctx.tdma, cluster="2", slice="S", element="E")
    result = ctx.tdma.dm_chip_shuffle(dm.view().tile(4, length=8), [1, 1, 0, 3])
    expected = np.broadcast_to(values[[1, 1, 0, 1], None, None, 4:12], (4, 2, 64, 8))
    assert_same_bits(host(result.array)[..., :8], expected)


def test_shuffling_padding_in_leaves_it_undefined(ctx):
    values, hbm = filled(ctx, m("X, E"), chip="X # 4", element="E")
    result = ctx.tdma.hbm_chip_shuffle(hbm, [1, 2, 3, 0])
    assert result.peek("X", "E").tolist() == [*values[1:].tolist(), [None] * 16]
    with refused(ae.UndefinedValueError, "X=2 is undefined.*hbm_chip_shuffle"):
        download(ctx, result, "X, E")


def test_a_shuffle_whose_every_source_is_padding(ctx):
    _, hbm = filled(ctx, m("E"), chip="1 # 4")
    assert ctx.tdma.hbm_chip_shuffle(hbm, [1, 2, 3, 0]).peek().count() == 0


@pytest.mark.parametrize("pattern", [[0, 1, 2], [0, 1, 2, 4], [0, 1, 2, -1], [0.0] * 4, 3, "0123"])
def test_bad_pattern(ctx, pattern):
    _, hbm = filled(ctx, m("P, E"), chip="P", element="E")
    with refused(ae.ShufflePatternError, "pattern", ctx):
        ctx.tdma.hbm_chip_shuffle(hbm, pattern)


def test_other_refusals(ctx):
    _, hbm = filled(ctx, m("P, X"), chip="P", element="X")
    dm = ae.DmTensor.new(ctx, ae.i32, chip=m("P"), **LEVELS)
    with refused(ae.HardwareRuleError, "2 equal parts", ctx):
        ctx.tdma.hbm_cluster_shuffle(hbm, [1, 0])
    with refused(ae.WrongEngineError, "runs on ctx.tdma", ctx):
        ctx.pdma.dm_cluster_shuffle(dm, [1, 0])
    with refused(ae.ArgumentError, "must be in DM", ctx):
        ctx.tdma.dm_chip_shuffle(hbm, [0, 1, 2, 3])


def test_parallel_copies_give_each_part_its_own_index(ctx):
    values, hbm = filled(ctx, m("P, C, S, X, E"), chip="P", element="C, S, X, E")
    dm = hbm.to_dm(ctx.tdma, cluster="C", slice="S", element="X, E")
    by_chip = ctx.sub.parallel_copy_chip_slice(dm.view(), [2, 0, 1, 2], axis="X")
    assert_same_bits(download(ctx, by_chip, "P, C, S, E"), values[range(4), :, :, [2, 0, 1, 2]])
    by_cluster = ctx.sub.parallel_copy_cluster_slice(
        dm.view(), [1, 0], axis="X", tiled_element="1 # 3, E", element="E % 4 / 2, E / 4, E % 2"
    )
    expected = np.stack([values[:, 0, :, 1], values[:, 1, :, 0]], axis=1)
    assert_same_bits(download(ctx, by_cluster, "P, C, S, E"), expected)

    with refused(ae.OutOfBoundsError, "leaves `X`", ctx):
        ctx.sub.parallel_copy_cluster_slice(dm.view(), [0, 3], axis="X")
    with refused(ae.MappingError, "outermost", ctx):
        ctx.sub.parallel_copy_cluster_slice(dm.view(), [0, 1], axis="E / 8")
    with refused(ae.WrongEngineError, "ctx.sub", ctx):
        ctx.main.parallel_copy_cluster_slice(dm.view(), [0, 1], axis="X")
