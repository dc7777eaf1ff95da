"""Swizzles, strided tiles and the tensor writer."""

import numpy as np
import pytest
from box_oracle import swizzled
from hypothesis import given
from hypothesis import strategies as st

import accel_emu as ae

from helpers import assert_same_bits, filled, host, refused
from oracle import random_bits

ROW, COL = ae.MatrixLayout.ROW_MAJOR, ae.MatrixLayout.COL_MAJOR
NONE, B128 = ae.SwizzleMode.NONE, ae.SwizzleMode.B128


def moved_bits(offset, bits, base, shift):
    digits = [offset >> place & 1 for place in range(32)]
    for place in range(base, base + bits):
        source, target = (place + shift, place) if shift > 0 else (place, place - shift)
        digits[target] ^= digits[source]
    return sum(digit << place for place, digit in enumerate(digits))


@pytest.mark.parametrize("span", [32, 64, 128])
def test_the_modes_are_the_tmas(span):
    swizzle = ae.SwizzleMode[f"B{span}"].swizzle
    assert swizzle.apply(np.arange(2048), 2).tolist() == [
        swizzled(2 * n, span) // 2 for n in range(2048)
    ]


@given(
    dtype=st.sampled_from([ae.u8, ae.bf16, ae.f32, ae.u64]),
    fields=st.sampled_from([(0, 0, 0), (1, 4, 3), (2, 4, 3), (3, 4, 3), (2, 3, 4), (2, 5, -2)]),
    layout=st.sampled_from([ROW, COL]),
    leading=st.sampled_from([(), (3,), (2, 2)]),
    sizes=st.tuples(*[st.integers(1, 12)] * 2, *[st.integers(0, 9)] * 2),
    vector_bytes=st.sampled_from([1, 8]),
)
def test_tiles_match_the_definition(on_device, dtype, fields, layout, leading, sizes, vector_bytes):
    size, (lines, vectors, gap, start) = max(1, vector_bytes // dtype.itemsize), sizes
    stride, stages = vectors + gap, random_bits((*leading, 4096 // dtype.itemsize), dtype, 0)
    cells = (start + np.arange(lines)[:, None] * stride) * size + np.arange(vectors * size)
    places = np.vectorize(moved_bits)(cells * dtype.itemsize, *fields) // dtype.itemsize
    in_matrix = places if layout is ROW else places.T
    with on_device() as device_array:
        container, end = device_array(stages), start + (lines - 1) * stride + vectors
        tile = ae.StridedTile.new_strided_mut(
            container, start, end, stride, ae.Swizzle(*fields), layout, size
        )
        assert_same_bits(host(tile.read(*in_matrix.shape)), stages[..., in_matrix])
        last = tile.get_vector(np.arange(lines), vectors - 1)
        assert_same_bits(host(last), stages[..., places[:, -size:]])
        assert tile.stage_offset((lines - 1) * stride) * size == places[-1, 0]
        assert_same_bits(
            host(tile.with_vector_size(1).get_vector(0, 0)), stages[..., places[0, :1]]
        )
        stages[..., in_matrix] = values = random_bits((*leading, *in_matrix.shape), dtype, 1)
        tile.write(values)
        assert_same_bits(host(container), stages)


def test_contiguous_tiles_and_slices(device_array):
    stage = device_array(np.arange(64, dtype="f4"))
    tile = ae.StridedTile.new_contiguous_mut(stage, 2, ae.StageMemoryConfig(8, 2, 4, COL))
    assert (tile.start, tile.end, tile.stride, tile.unvectorized_stride()) == (2, 6, 2, 8)
    assert tile.container is stage and tile.layout is COL and tile.swizzle == ae.Swizzle.none()
    assert host(tile.as_slice()).tolist() == np.arange(8, 24).reshape(4, 4).tolist()
    tile.as_slice_mut()[1] = -1
    assert host(tile.to_read_only().read(8, 2))[:, 0].tolist() == [8, 9, 10, 11, -1, -1, -1, -1]


def test_a_tile_in_every_slice_of_dm(ctx):
    m = ae.axes(P=4, S=50, E=512)
    values = random_bits((4, 1, 64, 8, 64), ae.u16, 0)
    dm = ae.DmTensor.new(ctx, ae.u16, chip=m("P"), cluster="1", slice="S # 64", element="E")
    tile = ae.StridedTile.new_contiguous_mut(dm, 0, ae.StageMemoryConfig(8, 64, swizzle=B128))
    with refused(ae.UndefinedValueError, "nothing wrote"):
        tile.read(8, 64)
    tile.write(values)
    order = [swizzled(2 * n, 128) // 2 for n in range(512)]
    assert dm.peek()[..., order].tolist() == values[:, 0, :50].reshape(4, 50, 512).tolist()
    assert_same_bits(host(tile.read(8, 64))[:, :, :50], values[:, :, :50])


def test_a_matrix_larger_than_the_buffer(device_array, monkeypatch):
    monkeypatch.setattr("accel_emu.tiles.containers._BUFFER_BYTES", 100)
    stages, values = device_array(np.zeros((2, 448), "u2")), random_bits((2, 64, 7), ae.u16, 0)
    tile = ae.StridedTile.new_contiguous_mut(stages, 0, ae.StageMemoryConfig(64, 7, 8, COL, B128))
    tile.write(values)
    order = [swizzled(2 * n, 128) // 2 for n in range(448)]
    assert_same_bits(host(stages)[:, order], values.swapaxes(1, 2).reshape(2, -1))
    assert_same_bits(host(tile.read(64, 7)), values)


def test_narrow_offsets_do_not_wrap():
    assert B128.swizzle.apply(np.int16([20000]), 4) == swizzled(80000, 128) // 4


def test_a_refused_read_leaves_out_alone():
    ctx, m = ae.Context(backend="cpu"), ae.axes(K=2, G=50, E=16)
    dm = ae.DmTensor.new(ctx, ae.f32, cluster=m("K"), slice="G # 64", element="E")
    dm.view_mut().cluster_tile(0).memset(1, ctx.sub)
    out = np.zeros((1, 2, 64, 4, 4), "f4")
    with refused(ae.UndefinedValueError, "K=1"):
        ae.StridedTile.new_strided(dm, 0, 16, 4, NONE, ROW).read(4, 4, out=out)
    assert not out.any()


def test_bad_tiles():
    stage, new = np.zeros(584, "f2"), ae.StridedTile.new_strided
    tile, frozen = new(stage, 0, 64, 8, B128, ROW, 8), np.broadcast_to(stage, (2, 584))
    cases = [
        (ae.OutOfBoundsError, "leaves its container", lambda: new(stage, 8, 74, 8, NONE, ROW, 8)),
        (ae.OutOfBoundsError, "leaves the tile", lambda: tile.read(9, 64)),
        (ae.OutOfBoundsError, r"vector \(8, 0\)", lambda: tile.get_vector([0, 8], 0)),
        (
            ae.OutOfBoundsError,
            "swizzle takes",
            lambda: new(stage, 72, 73, 1, B128, ROW, 8).read(1, 8),
        ),
        (
            ae.ArgumentError,
            "aligned",
            lambda: tile.read(1, 1, out=stage.view("u1")[1:3].view("f2")),
        ),
        (ae.HardwareRuleError, "no slice", lambda: tile.as_slice()),
        (ae.HardwareRuleError, "vector_size=8 would do", lambda: tile.with_vector_size(16)),
        (ae.ArgumentError, "do not divide", lambda: tile.with_vector_size(3)),
        (ae.ArgumentError, "do not overlap", lambda: ae.Swizzle(3, 4, 2)),
        (ae.ReadOnlyError, "mutable tile", lambda: tile.write(np.ones((8, 64)))),
        (ae.ReadOnlyError, "mutable tile", lambda: tile.as_slice_mut()),
        (ae.ReadOnlyError, "read-only", lambda: tile.new_strided_mut(frozen, 0, 8, 8, NONE, ROW)),
    ]
    for error, message, call in cases:
        with refused(error, message):
            call()


VIEWS = [np.s_[:], np.s_[::-1, 1::2, 2:], np.s_[:, ::-1, ::3]]


@given(
    view=st.sampled_from(VIEWS),
    is_transposed=st.booleans(),
    corner=st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 2)),
    length=st.sampled_from([1, 3, 4]),
    lines=st.lists(st.tuples(*[st.integers(0, 2)] * 3, st.integers(0, 4)), min_size=1, max_size=20),
)
def test_the_writer_matches_a_loop(on_device, view, is_transposed, corner, length, lines):
    def matrices(array):
        return array[view].swapaxes(1, 2) if is_transposed else array[view]

    expected, (x, y, batch) = np.zeros((3, 17, 22), "f4"), corner
    values = np.arange(1, 1 + len(lines) * length).reshape(-1, length)
    matrix = matrices(expected)[batch]
    for (tile_x, tile_y, row, column), line in zip(lines, values):
        for step, value in enumerate(line):
            at = x + 3 * tile_x + row, y + 8 * tile_y + column + step
            if at[0] < matrix.shape[0] and at[1] < matrix.shape[1]:
                matrix[at] = value
    with on_device() as device_array:
        whole = device_array(np.zeros_like(expected))
        tensor, (tile_x, tile_y, rows, columns) = matrices(whole), np.transpose(lines)
        writer = ae.TensorWriter.new(tensor, x, y, batch * tensor.strides[0] // 4)
        assert (writer.shape_x, writer.shape_y) == matrix.shape
        assert (4 * writer.stride_x, 4 * writer.stride_y) == matrix.strides
        writer.write_coalesced(tile_x, tile_y, 8 * rows + columns, values, ae.WriterConfig(3, 8))
        assert_same_bits(host(whole), expected)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (ae.bf16, [256, 260, -1e10, np.nan]),
        (ae.f8e4m3, [256, 256, -448, np.nan]),
        (ae.i8, [127, 127, -128, 0]),
        (ae.u16, [257, 259, 0, 0]),
    ],
)
def test_the_writer_casts(device_array, dtype, expected):
    out = device_array(np.zeros((1, 4), dtype))
    values = np.array([257, 259, -1e10, np.nan], "f4")
    ae.TensorWriter.new(out, 0, 0, 0).write_coalesced(0, 0, 0, values, ae.WriterConfig(1, 4))
    assert_same_bits(host(out)[0], np.array(expected).astype(dtype))


def test_the_writer_on_every_chip(ctx):
    values, hbm = filled(ctx, ae.axes(P=4, X=5, Y=6)("P, X, Y"), chip="P", element="X, Y # 8")
    lines = np.arange(16, dtype="i4").reshape(4, 4)
    ae.TensorWriter.new(hbm, 1, 0, 0).write_coalesced(0, 1, 4, lines, ae.WriterConfig(4, 4))
    values[:, 2, 4:] = lines[:, :2]
    assert hbm.peek().tolist() == values.tolist()


def test_bad_writes():
    out, config = np.zeros((2, 8, 8)), ae.WriterConfig(4, 4)
    write = ae.TensorWriter.new(out, 0, 0, 0).write_coalesced
    cases = [
        (ae.OutOfBoundsError, "start of a matrix", lambda: ae.TensorWriter.new(out, 0, 0, 128)),
        (ae.OutOfBoundsError, "start of a matrix", lambda: ae.TensorWriter.new(out[1:1], 0, 0, 0)),
        (ae.OutOfBoundsError, "x_offset", lambda: ae.TensorWriter.new(out, -1, 0, 0)),
        (ae.OutOfBoundsError, "within one row", lambda: write(0, 0, [0, 3], [1, 1], config)),
        (ae.ArgumentError, "two dimensions", lambda: ae.TensorWriter.new(out[0, 0], 0, 0, 0)),
        (ae.ArgumentError, "do not broadcast", lambda: write([0, 1], 0, [0, 1, 2], 1, config)),
    ]
    for error, message, call in cases:
        with refused(error, message):
            call()
    far = ae.TensorWriter.new(out, 0, 2**30, np.uint32(64))
    far.write_coalesced(0, 2**31 - 1, 0, [1, 2], ae.WriterConfig(1, 2**30))
    assert not out.any()
