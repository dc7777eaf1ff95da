import numpy as np
import pytest

import accel_emu as ae

from conftest import twin_backend
from helpers import ONE_SLICE, assert_same_bits, download, filled, refused, upload

m = ae.axes(P=4, T=37, G=128, D=48, N=3)
ROWS = {"cluster": "1 # 2", "slice": "G / 2", "element": "G % 2, D"}


def row_numbers(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 37, shape, np.int32)


def index_tensor(ctx, numbers, dtype, scaled, computed=False):
    """`computed` makes it on the device, so that the host has not seen its values."""
    row_bytes = 48 * dtype.itemsize // (2 if dtype == ae.i4 else 1)
    index = upload(ctx, numbers * (row_bytes if scaled else 1), m("G"))
    index = index.to_hbm(ctx.tdma) if computed else index
    return index if scaled else index.to_dm(ctx.tdma, **ROWS | {"element": "G % 2"})


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("dtype", [ae.i4, ae.bf16, ae.f64], ids=str)
def test_gather_then_scatter_with_duplicates(ctx, dtype, scaled, computed):
    values, table = filled(ctx, m("T, D"), dtype)
    expected, out = filled(ctx, m("T, D"), dtype, seed=1)
    sources, targets = row_numbers(128), row_numbers(128, seed=1) // 2
    gather = table.dma_gather_scaled if scaled else table.dma_gather_unscaled
    rows = gather(index_tensor(ctx, sources, dtype, scaled, computed), **ROWS)
    assert_same_bits(download(ctx, rows, "G, D"), values[sources])

    scatter = rows.dma_scatter if scaled else rows.dma_scatter_unscaled
    scatter(index_tensor(ctx, targets, dtype, scaled, computed), out, key="G")
    for source, target in zip(sources, targets):
        expected[target] = values[source]
    assert_same_bits(download(ctx, out, "T, D"), expected)


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "width"), [(ae.u8, 40), (ae.i4, 336), (ae.f32, 64), (ae.f64, 150)]
)
def test_more_rows_than_the_cache_holds(dtype, width, repeats):
    row_bytes = width * dtype.itemsize // (2 if dtype == ae.i4 else 1)
    count = (9 << 20) // (256 * row_bytes)
    ctx, n = ae.Context(backend="cpu"), ae.axes(T=256 * count, S=256, K=count, D=width)
    (values, table), (expected, out) = (filled(ctx, n("T, D"), dtype, seed) for seed in (0, 1))
    rng = np.random.default_rng(0)
    sources, targets = (rng.permutation(len(values)).astype("i4") // repeats for _ in range(2))
    first, second = (
        upload(ctx, (x * row_bytes).reshape(256, count), n("S, K")) for x in (sources, targets)
    )
    rows = table.dma_gather_scaled(first, cluster="1", slice="S", element="K, D")
    assert_same_bits(download(ctx, rows, "S, K, D").reshape(-1, width), values[sources])
    rows.dma_scatter(second, out)
    for target, source in dict(zip(targets.tolist(), sources.tolist())).items():
        expected[target] = values[source]
    assert_same_bits(download(ctx, out, "T, D"), expected)


def test_each_chip_and_batch_uses_its_own_rows(ctx):
    values, table = filled(ctx, m("P, N, T, D"), chip="P", element="N, T, D")
    numbers = row_numbers((4, 3, 128))
    index = upload(ctx, numbers * 192, m("P, N, G"), chip="P", element="G, N")
    rows = table.dma_gather_scaled(index, cluster="2", slice="G", element="D / 8, N, D % 8")
    expected = np.take_along_axis(values, numbers[..., None], axis=2)
    assert_same_bits(download(ctx, rows, "P, N, G, D"), expected)

    out = ae.HbmTensor.new(ctx, ae.i32, chip=m("P"), element="N, T, D")
    rows.dma_scatter(index, out, key="G")
    written = (numbers[..., None] == np.arange(37)).any(axis=2)
    result = out.peek("P", "N", "T", "D")
    assert (result.mask == ~written[..., None]).all()
    assert_same_bits(result.data[written], values[written])


def test_the_index_may_share_the_tables_axis(ctx):
    values, pool = filled(ctx, m("T, N, D"), element="T, N, D # 50")
    numbers = row_numbers(37)
    # Offsets round down to a row, which is as long as the table's stride.
    index = upload(ctx, numbers * 600 + 599, m("T"))
    rows = pool.dma_gather_scaled(index, cluster="1", slice="T # 64", element="N, D")
    assert_same_bits(download(ctx, rows, "T, N, D"), values[numbers])


def test_ragged_rows_and_a_single_row(ctx):
    axes = ae.axes(T=9, G=100, D=5)
    values, table = filled(ctx, axes("T, D"), ae.i4, element="T, D # 16")
    numbers = row_numbers(100) % 9
    index = upload(ctx, numbers * 8, axes("G"))
    levels = {"cluster": "1", "slice": "G # 192 / 3", "element": "G # 192 % 3, D # 16"}
    rows = table.dma_gather_scaled(index, **levels)
    assert_same_bits(download(ctx, rows, "G, D"), values[numbers])

    row = table.view().tile(2, index="T").to_dm(ctx.tdma, **ONE_SLICE, element="D # 16")
    row.dma_scatter(upload(ctx, np.array([7 * 8], np.int32), axes("1")), table, key="1")
    values[7] = values[2]
    assert_same_bits(download(ctx, table, "T, D"), values)


@pytest.mark.parametrize("element", ["T, D", "T, D # 64", "T # 40, D"])
def test_a_tile_of_one_row_refuses_the_offsets_of_others(ctx, element):
    values, table = filled(ctx, m("T, D"), element=element)
    tile, step = table.view_mut().tile(5, index="T"), 256 if "64" in element else 192
    first, second = (upload(ctx, np.full(128, offset, "i4"), m("G")) for offset in (0, step))
    rows = tile.dma_gather_scaled(first, **ROWS)
    assert_same_bits(download(ctx, rows, "G, D"), values[[5] * 128])
    with refused(ae.OutOfBoundsError, f"holds {step}, .* one row takes only 0"):
        tile.dma_gather_scaled(second, **ROWS)
    with refused(ae.OutOfBoundsError, f"holds {step}"):
        rows.dma_scatter(second, tile)


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("bad", [37, -1, 2**31 - 1])
def test_an_index_out_of_range_moves_nothing(ctx, bad, computed):
    values, table = filled(ctx, m("T, D"))
    rows = filled(ctx, m("G, D"), seed=1)[1].to_dm(ctx.tdma, **ROWS)
    numbers = row_numbers(128)
    numbers[77] = bad
    index = index_tensor(ctx, numbers, ae.i32, False, computed)
    for operation in (
        lambda: table.dma_gather_unscaled(index, element="G % 2, D"),
        lambda: rows.dma_scatter_unscaled(index, table),
    ):
        with pytest.raises(ae.OutOfBoundsError, match=f"holds {bad}, .* 0 to 36") as caught:
            operation()
            assert computed and ctx.backend.name == "cuda", "only a GPU may report late"
            ctx.synchronize()
        assert caught.value.site == (__file__, operation.__code__.co_firstlineno)
    assert_same_bits(download(ctx, table, "T, D"), values)


def test_a_late_error_stays_with_its_context():
    ctx, other = (ae.Context(chips=4, backend=twin_backend()) for _ in range(2))
    index = index_tensor(ctx, np.full(128, 37, "i4"), ae.i32, False, True)
    filled(ctx, m("T, D"))[1].dma_gather_unscaled(index, element="G % 2, D")
    other.synchronize()
    with pytest.raises(ae.OutOfBoundsError, match="holds 37"):
        ctx.synchronize()


def test_undefined_rows_and_indices(ctx):
    values, whole = filled(ctx, m("T, D"))
    table = ae.HbmTensor.new(ctx, ae.i32, element=m("T, D"))
    known = whole.view().tile(0, index="T", length=20)
    known.to_hbm_view(ctx.tdma, table.view_mut().tile(0, index="T", length=20))
    numbers = row_numbers(128)
    index = index_tensor(ctx, numbers, ae.i32, True)
    rows = table.dma_gather_scaled(index, **ROWS)
    assert (rows.peek("G", "D").mask == (numbers >= 20)[:, None]).all()
    rows.dma_scatter(index, whole)
    assert (whole.peek().mask.all(axis=1) == np.isin(range(37), numbers[numbers >= 20])).all()
    assert_same_bits(whole.peek().data[:20], values[:20])
    with refused(ae.UndefinedValueError, "index of dma_gather_scaled is undefined at G=0"):
        table.dma_gather_scaled(ae.HbmTensor.new(ctx, ae.i32, element=m("G")), **ROWS)


def test_refusals(ctx):
    _, table = filled(ctx, m("T, N, D"))
    index = index_tensor(ctx, row_numbers(128), ae.i32, True)
    wide = upload(ctx, np.zeros(128, np.int64), m("G"))
    with refused(ae.MappingError, "leave `T, N`", ctx):
        table.dma_gather_scaled(index, **ROWS)
    with refused(ae.HardwareRuleError, "i32 index, not i64", ctx):
        table.dma_gather_scaled(wide, **ROWS)
    with refused(ae.ArgumentError, "must be in DM", ctx):
        table.dma_gather_unscaled(index, **ROWS)
    with refused(ae.MappingError, "lack a part of the index", ctx):
        table.dma_gather_scaled(index, cluster="1", slice="G / 2", element="N, D")
    rows = table.dma_gather_scaled(index, cluster="G / 64", slice="G % 64", element="N, D")
    with refused(ae.MappingError, "within the source's slice and element", ctx):
        rows.dma_scatter(index, table, key="G")
    with refused(ae.ReadOnlyError, "view_mut", ctx):
        rows.dma_scatter(index, table.view())
