"""Box loads and stores against the element-by-element oracle. Both languages' walks run here."""

import random

import box_oracle
import numpy as np
import pytest
from box_cases import REDUCED, Case, draw, emulate
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.backend.cpu import backend as cpu

from helpers import assert_same_bits, filled, host
from oracle import random_bits

KINDS = ["tiled", "im2col"]


def check(case, device_array):
    np.testing.assert_array_equal(
        emulate(case, device_array, host), box_oracle.run(case), str(case)
    )


@pytest.mark.parametrize("operation", ["load", "store"])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=120)
@given(rng=st.randoms(use_true_random=False))
def test_boxes_match_the_oracle(on_device, kind, operation, rng):
    with on_device() as device_array:
        check(draw(rng, kind, operation), device_array)


@pytest.mark.parametrize("operation", ["load", "store", "add"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cpus_paths_for_large_moves(monkeypatch, kind, operation):
    monkeypatch.setattr(cpu, "_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(cpu.blocked, "STREAM_FROM", 0)
    monkeypatch.setattr(cpu.boxes, "_is_scattered", lambda move: True)
    monkeypatch.setattr(cpu.boxes, "worth_joining", lambda move, table: move.store)
    for seed in range(25):
        case = draw(random.Random(seed), kind, operation)
        if not case.interleave:
            width = case.channels or case.tile_size[-1]
            coords = [[*box[:-1], box[-1] + n * width] for box in case.coords for n in range(3)]
            case = case._replace(coords=coords, offsets=3 * case.offsets)
        check(case, np.array)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("operation", REDUCED)
def test_reductions_through_any_walk(device_array, kind, operation):
    for seed in range(2):
        check(draw(random.Random(seed), kind, operation, most_boxes=6), device_array)


@pytest.mark.parametrize(
    ("operation", "name"), [(op, name) for op, names in REDUCED.items() for name in names]
)
def test_reductions_of_awkward_values(device_array, operation, name):
    dtype = getattr(ae, name)
    words, top = np.dtype(f"u{dtype.itemsize}"), 1 << 8 * dtype.itemsize - 1
    edges = [0, 1, 2, 0x3FF, 0x400, 0x3C00, 0x3C01, 0x1000, 0x7BFF, 0x7C00, 0x7F7F, 0x7F80, top - 1]
    edges += [0x7F7FFFFF % top, 0x7F800000 % top, 0x800000 % top]
    edges = np.array([*edges, *(top | each for each in edges)], words)
    old, new = (
        np.concatenate([each.ravel(), random_bits((1024,), words, seed)]).reshape(-1, 32)
        for seed, each in enumerate(np.meshgrid(edges, edges))
    )
    tensor = device_array(old.view(dtype))
    ae.TensorMap.tiled(tensor, old.shape).store(
        [[0, 0]], new.view(dtype).reshape(1, -1), reduce=operation
    )
    pairs = zip(old.ravel().tolist(), new.ravel().tolist())
    expected = [box_oracle.reduced(operation, dtype, a, b) for a, b in pairs]
    assert host(tensor).view(words).ravel().tolist() == expected


def test_the_published_im2col_example(device_array):
    image = np.arange(1, 10, dtype="f4").reshape(1, 3, 3, 1).repeat(4, axis=3)
    columns = ae.TensorMap.im2col(device_array(image), (-1, -1), (0, 0), 4, 16)
    pixels = host(columns.load([[0, -1, -1, 0]]))[0, ::4]
    assert pixels.tolist() == [0, 0, 0, 0, 0, 1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9]


def test_the_128_byte_pattern(device_array):
    chunks = np.arange(8, dtype="u2").repeat(8) * np.ones((8, 1), "u2")
    tmap = ae.TensorMap.tiled(device_array(chunks), (8, 64), swizzle=ae.SwizzleMode.B128)
    rows = ["".join(map(str, row)) for row in host(tmap.load([[0, 0]])).reshape(8, 64)[:, ::8]]
    assert " ".join(rows) == (
        "01234567 10325476 23016745 32107654 45670123 54761032 67452301 76543210"
    )


def test_tf32_rounds_ties_to_even_on_load_alone(device_array):
    bits = np.array([0x3F801000, 0x3F803000, 0x3F801001, 0x7F7FFFFF, 0x7F800001, 0x1001], "u4")
    tensor = device_array(np.resize(bits, 8).view("f4"))
    tmap = ae.TensorMap.tiled(tensor, (12,), tf32=True, nan_fill=True)
    loaded = host(tmap.load([[0]])).view("u4")[0].tolist()
    assert loaded[:6] == [0x3F800000, 0x3F804000, 0x3F802000, 0x7F800000, 0x7F800001, 0x2000]
    assert loaded[8:] == [0x7FF77FF7] * 4
    tmap.store([[0]], np.full((1, 12), 0x3F801001, "u4").view("f4"))
    assert host(tensor).view("u4").tolist() == [0x3F801001] * 8


def test_gaps_between_narrow_rows_are_zero(device_array):
    tmap = ae.TensorMap.tiled(
        device_array(np.ones((8, 16), "u1")), (8, 16), swizzle=ae.SwizzleMode.B128
    )
    assert_same_bits(host(tmap.load([[0, 0]])).reshape(8, 8, 16)[..., 0], np.eye(8, dtype="u1"))


@pytest.mark.parametrize("operation", ["store", "add"])
@pytest.mark.parametrize("step", [1, 4])
def test_overlapping_stores_apply_in_order(device_array, operation, step):
    rng = random.Random(0)
    coords = [[rng.randrange(0, 12, step), 4 * rng.randrange(0, 8, step)] for _ in range(60)]
    case = Case("f32", [12, 32], [128, 4], [1, 1], coords, operation, [4, 16], swizzle=64)
    check(case, device_array)


@pytest.mark.parametrize("strides", [[0, 1], [16, 1]])
def test_rows_that_share_memory_load(device_array, strides):
    check(Case("u8", [9, 40], strides, [1, 1], [[-1, 16]], tile_size=[16, 32]), device_array)


def test_coordinates_at_the_ends_of_32_bits(device_array):
    coords = [[2**31 - 1, 0], [-(2**31), 0], [0, 2**31 - 4], [0, -(2**31)]]
    check(
        Case("f32", [4, 8], [32, 4], [8, 1], coords, tile_size=[32, 8], nan_fill=True), device_array
    )


@pytest.mark.parametrize("mode", [ae.SwizzleMode.NONE, ae.SwizzleMode.B128])
def test_a_large_ragged_tensor_survives_a_round_trip(device_array, backend, mode):
    rows, cols = (4099, 4104) if backend.name == "cpu" else (515, 520)
    values = random_bits((rows, cols), ae.u16, 0)
    coords = np.stack(np.mgrid[0:rows:64, 0:cols:64], axis=-1).reshape(-1, 2)
    boxes = ae.TensorMap.tiled(device_array(values), (64, 64), swizzle=mode).load(coords)
    tile = ae.StridedTile.new_strided(boxes, 0, 512, 8, mode, ae.MatrixLayout.ROW_MAJOR, 8)
    padded = np.pad(values, ((0, -rows % 64), (0, -cols % 64)))
    blocks = padded.reshape(len(padded) // 64, 64, -1, 64).swapaxes(1, 2).reshape(-1, 64, 64)
    assert_same_bits(host(tile.read(64, 64)), blocks)
    copy = device_array(np.zeros_like(values))
    ae.TensorMap.tiled(copy, (64, 64), swizzle=mode).store(coords, boxes)
    assert_same_bits(host(copy), values)


def test_boxes_may_be_part_of_the_tensor_that_they_are_stored_to(ctx):
    values, hbm = filled(ctx, ae.axes(R=64, C=16)("R, C"))
    ae.TensorMap.tiled(hbm, (32, 16)).store([[32, 0], [0, 0]], hbm.array.reshape(2, -1))
    assert hbm.peek().tolist() == np.roll(values, 32, axis=0).tolist()
    ae.TensorMap.tiled(values, (32, 16)).store([[32, 0], [0, 0]], values.reshape(2, -1))
    assert hbm.peek().tolist() == values.tolist()


def test_no_boxes(device_array):
    tensor = device_array(np.ones((4, 8), "f4"))
    tmap = ae.TensorMap.tiled(tensor, (2, 4))
    assert tmap.load([]).shape == tmap.load(np.zeros((0, 2), int)).shape == (0, 8)
    tmap.store([], tmap.load([]))
    assert host(tensor).all()
