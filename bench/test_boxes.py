"""Box loads and stores, and strided tiles."""

import itertools
import tracemalloc

import box_peers
import numpy as np
import pytest

import accel_emu as ae

import peers
from measure import ON_GPU, best, duration, verdict
from peers import xp

NBYTES = 128 << 20
ROW, COL = ae.MatrixLayout.ROW_MAJOR, ae.MatrixLayout.COL_MAJOR
SWIZZLED = "Swizzled boxes and tiles, 128 MiB"
# The dtype, the tensor's columns, a box's rows and the swizzle's span.
CASES = [
    ("u2", 8192, 64, 128),
    ("u4", 4096, 256, 128),
    ("u1", 16384, 128, 64),
    ("u2", 1024, 32, 32),
]


def noise(shape, dtype):
    nbytes = np.prod(shape) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 1 << 62, nbytes // 8).view(dtype).reshape(shape)


def grid(shape, box):
    return np.stack(np.mgrid[0 : shape[0] : box[0], 0 : shape[1] : box[1]], -1).reshape(-1, 2)


def agree(result, others):
    """A ratio means nothing unless both sides make the same bytes."""
    for name, other in others.items():
        assert box_peers.as_bytes(other()) == box_peers.as_bytes(result), name
    return others


@pytest.mark.parametrize(("dtype", "cols", "rows", "span"), CASES[:2] if ON_GPU else CASES)
@pytest.mark.parametrize("work", ["load", "store", "tile read", "tile write"])
def test_swizzled(compare, work, dtype, cols, rows, span):
    size, mode = np.dtype(dtype).itemsize, ae.SwizzleMode[f"B{span}"]
    values, box = noise((NBYTES // size // cols, cols), dtype), (rows, span // size)
    down, across, name = len(values) // rows, cols // box[1], f"{box[0]} x {box[1]} u{8 * size}"
    tensor, coords = xp.array(values), grid(values.shape, box)
    tmap, copy = ae.TensorMap.tiled(tensor, box, swizzle=mode), peers.plain_copy(values)
    boxes = tmap.load(coords)
    staged = np.frombuffer(bytearray(box_peers.as_bytes(boxes)), dtype)
    tile = ae.StridedTile.new_contiguous_mut(boxes, 0, ae.StageMemoryConfig(*box, swizzle=mode))
    plain = tile.read(*box)

    unswizzled = np.frombuffer(bytearray(box_peers.as_bytes(plain)), dtype)
    in_stages = (len(coords), -1), (0, 1)
    ours, result, *view = {
        "load": (lambda: tmap.load(coords), boxes, values, (down, -1, across), (0, 2, 1)),
        "store": (lambda: tmap.store(coords, boxes), tensor, staged, (down, across, -1), (0, 2, 1)),
        "tile read": (lambda: tile.read(*box), plain, staged, *in_stages),
        "tile write": (lambda: tile.write(plain), boxes, unswizzled, *in_stages),
    }[work]
    others = agree(result, box_peers.swizzles(*view, span))
    compare(SWIZZLED, f"{work} {name}, B{span}", ours, others, copy, 2)


@pytest.mark.parametrize("work", ["read", "write"])
def test_column_major_tiles(compare, work):
    staged, mode = noise((NBYTES // 8192, 4096), "u2"), ae.SwizzleMode.B128
    tile = ae.StridedTile.new_contiguous_mut(
        xp.array(staged), 0, ae.StageMemoryConfig(64, 64, 8, COL, mode)
    )
    plain, order = (
        tile.read(64, 64),
        mode.swizzle.apply(np.arange(4096), 2).reshape(64, 64).T.ravel(),
    )
    values = np.frombuffer(bytearray(box_peers.as_bytes(plain)), "u2").reshape(staged.shape)
    ours, result, *view = {
        "read": (lambda: tile.read(64, 64), plain, staged, order),
        "write": (lambda: tile.write(plain), staged, values, np.argsort(order)),
    }[work]
    others, copy = agree(result, box_peers.reordered(*view)), peers.plain_copy(staged)
    compare(SWIZZLED, f"tile {work} 64 x 64 u16, by columns", ours, others, copy, 2)


@pytest.mark.parametrize(("shape", "step"), [((256, 64, 64, 64), 1), ((512, 64, 64, 128), 2)])
def test_im2col(compare, shape, step):
    images, places = noise(shape, "u2"), (shape[0], shape[1] // step, shape[2] // step)
    tmap = ae.TensorMap.im2col(
        xp.asarray(images), (-1, -1), (-1, -1), shape[3], 128, elem_stride=(1, step, step, 1)
    )
    n, p, q = np.unravel_index(np.arange(0, np.prod(places), 128), places)
    coords = np.stack([n, p * step - 1, q * step - 1, 0 * n], 1)
    others = agree(tmap.load(coords), box_peers.shifted(images, step))
    copy, case = peers.plain_copy(images[: len(images) // step**2]), f"{shape} u16, stride {step}"
    compare("im2col, 128 MiB", case, lambda: tmap.load(coords), others, copy, 1)


def test_overhanging_boxes(report):
    # Each box has a plane of its own, so that all of them can overhang.
    tensor = xp.asarray(noise((NBYTES // 8192, 64, 64), "u2"))
    tmap = ae.TensorMap.tiled(tensor, (1, 64, 64), swizzle=ae.SwizzleMode.B128)
    ragged = ae.TensorMap.tiled(tensor[..., :61], (1, 64, 64), swizzle=ae.SwizzleMode.B128)
    planes = np.arange(len(tensor))[:, None] * [1, 0, 0]
    loads = {
        "inside": (tmap, planes),
        "over the top": (tmap, planes + np.array([0, -9, 0])),
        "over a corner": (tmap, planes + np.array([0, 9, -8])),
        "over a ragged end": (ragged, planes),
    }
    times = best({name: lambda m=m, at=at: m.load(at) for name, (m, at) in loads.items()})
    inside = times.pop("inside")
    for name, time in times.items():
        report.notes.append(
            f"Boxes {name} take {duration(time)}, {time / inside:.2f}x those inside; "
            f"target 1.3x {verdict(time <= 1.3 * inside)}"
        )


@pytest.mark.parametrize("work", ["load", "store", "load, at new coordinates"])
def test_one_small_box(compare, work):
    values, coords = noise((256, 256), "u2"), [[32, 64]]
    tmap = ae.TensorMap.tiled(xp.asarray(values), (32, 64), swizzle=ae.SwizzleMode.B128)
    index = (np.arange(8) ^ np.arange(32)[:, None] % 8)[..., None]
    others = peers.compiled(
        lambda x: box_peers.take_along(x[32:64, 64:128].reshape(32, 8, 8), index, 1), values
    )
    box = tmap.load(coords)
    rows = itertools.cycle(range(-1000, 1000))
    ours, target = {
        "load": (lambda: tmap.load(coords), 1),
        "store": (lambda: tmap.store(coords, box), 1),
        "load, at new coordinates": (lambda: tmap.load([[next(rows), 64]]), None),
    }[work]
    compare("One box of 4 KiB, repeated", work, ours, agree(box, others), None, target, 2000)


@pytest.mark.skipif(ON_GPU, reason="it measures the host's memory")
def test_memory_beside_the_result(report):
    values = noise((8191, 8184), "u2")
    tmap, coords = ae.TensorMap.tiled(values, (64, 64)), grid(values.shape, (64, 64))
    out = tmap.load(coords)
    tracemalloc.start()
    tmap.load(coords, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    report.notes.append(f"A load of 128 MiB takes {peak / len(coords):.0f} more bytes for each box")
