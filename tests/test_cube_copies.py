"""Barriers, asynchronous copies, the TMA, and tiles and writers inside kernels."""

import random

import box_oracle
import numpy as np
import pytest
from box_cases import draw, tensor_map

import accel_emu as ae
from accel_emu import cube

from helpers import assert_same_bits, download, fails_here, filled, mostly_slow
from oracle import random_bits

B128, ROWS = ae.SwizzleMode.B128, ae.MatrixLayout.ROW_MAJOR
LOADS = {
    **{(rank, 0): f"tma_load_{rank}d" for rank in range(1, 6)},
    **{(rank, rank - 2): f"tma_load_im2col_{rank}d" for rank in range(3, 6)},
}


@cube.kernel
def move_box(tmap, staged, coords, offsets, copy: cube.Constexpr, nbytes):
    stage = cube.Shared.new_aligned_slice(tmap.dtype, 32768 // tmap.dtype.itemsize, 1024)
    for i in range(cube.UNIT_POS, staged.len(), cube.CUBE_DIM):
        stage[i] = staged[i]
    cube.sync_async_proxy_shared()
    full = cube.Barrier.shared(cube.CUBE_DIM, cube.UNIT_POS == 0)
    if nbytes == 0:
        if cube.UNIT_POS == 5:
            copy(full, tmap, stage, coords, offsets)
            cube.tma_group_commit()
            cube.tma_group_wait(0)
        return
    if cube.UNIT_POS == 5:
        copy(full, tmap, stage, coords, offsets)
    full.wait(full.arrive_and_expect_tx(1, cube.select(cube.UNIT_POS == 0, nbytes, 0)))
    for i in range(cube.UNIT_POS, staged.len(), cube.CUBE_DIM):
        staged[i] = stage[i]


@pytest.mark.parametrize("seed", mostly_slow(range(14), 2))
@pytest.mark.parametrize(
    ("kind", "operation"), [("tiled", "load"), ("im2col", "load"), ("tiled", "store")]
)
def test_the_tma_matches_the_oracle(ctx, kind, operation, seed):
    rng = random.Random(seed)
    while box_oracle.stage_bytes(case := draw(rng, kind, operation, most_boxes=1)) > 32768 or (
        len(case.shape) != (seed % 5 + 1 if kind == "tiled" else seed % 3 + 3)
    ):
        pass
    memory, staged = case.memory(), case.noise("shared", box_oracle.stage_bytes(case))
    tmap, rank = tensor_map(case, memory), len(case.shape)
    if operation == "load":
        method, nbytes = (
            getattr(cube.Barrier, LOADS[rank, len(case.lower)]),
            box_oracle.payload_bytes(case),
        )
        copy = lambda full, tmap, stage, at, by: method(full, tmap, stage, *at, *by)  # noqa: E731
    else:
        store, nbytes = getattr(cube, f"tma_store_{rank}d"), 0
        copy = lambda full, tmap, stage, at, by: store(stage, tmap, *at)  # noqa: E731
    places = tuple(case.coords[0]), tuple(case.offsets[0] if case.offsets else ())
    move_box.launch(ctx, 1, 40, tmap, staged.view(tmap.dtype), *places, copy, nbytes)
    np.testing.assert_array_equal(staged if nbytes else memory, box_oracle.run(case), str(case))


def test_a_swizzle_follows_the_address_and_a_map_knows_its_tensor(ctx):
    @cube.kernel
    def kernel(source, out, facts):
        room = cube.Shared.new_aligned_slice(ae.i32, 512, 1024)
        full = cube.Barrier.shared(1, cube.UNIT_POS == 0)
        if cube.UNIT_POS == 0:
            full.tma_load_2d(source, room[96:], cube.CHIP_POS, 32)
            full.arrive_and_expect_tx(1, 1024)
            facts[0], facts[1], facts[2] = source.shape(0), source.stride(0), source.rank()
        full.wait_parity(0)
        out[cube.UNIT_POS] = room[96 + cube.UNIT_POS]

    m, facts = ae.axes(C=4, R=12, K=68, E=256), np.zeros(3, "i4")
    values, hbm = filled(ctx, m("C, R, K"), chip="C", element="R, K")
    out = ae.HbmTensor.new(ctx, ae.i32, chip=m("C"), element=m("E"))
    kernel.launch(ctx, 1, 256, ae.TensorMap.tiled(hbm, (8, 32), swizzle=B128), out, facts)
    row, chunk = np.divmod(np.arange(64), 8)
    for chip, staged in enumerate(download(ctx, out, "C, E")):
        box = values[chip, chip : chip + 8, 32:64].reshape(8, 8, 4)
        assert_same_bits(staged.reshape(64, 4), box[row, chunk ^ (row + 3) % 8])
    assert facts.tolist() == [12, 68, 2]


def test_store_groups_in_a_ring(ctx):
    @cube.kernel
    def kernel(target, rows):
        ring = cube.Shared.new_aligned_slice(ae.f32, 2 * 32, 128)
        for row in range(rows):
            stage = ring[row % 2 * 32 :]
            if cube.UNIT_POS == 0:
                cube.tma_group_wait_read(1)
            cube.sync_cube()
            stage[cube.UNIT_POS] = row * 100 + cube.UNIT_POS
            cube.sync_async_proxy_shared()
            cube.sync_cube()
            if cube.UNIT_POS == 0:
                cube.tma_store_2d(stage, target, row, 0)
                cube.tma_group_commit()
        if cube.UNIT_POS == 0:
            cube.tma_group_wait_read(0)

    out = np.zeros((7, 24), "f4")
    kernel.launch(ctx, 1, 32, ae.TensorMap.tiled(out, (1, 32)), 7)
    np.testing.assert_array_equal(out, np.arange(7)[:, None] * 100 + np.arange(24))


@cube.kernel
def staged_copy(form: cube.Constexpr[str], source, out):
    unit, count = cube.UNIT_POS, 8
    stage = cube.Shared.new_slice(source.dtype, cube.CUBE_DIM * count)
    barrier = cube.Barrier.shared(cube.CUBE_DIM, unit == 0)
    for lap in range(3):
        whole = source[lap * stage.len() : (lap + 1) * stage.len()]
        mine, into = whole[unit * count : (unit + 1) * count], stage[unit * count :]
        if form == "memcpy_async":
            barrier.memcpy_async(mine[:3], into)
            barrier.memcpy_async(mine[3:], into[3:])
        elif form == "cooperative":
            barrier.memcpy_async_cooperative(whole, stage)
        elif form == "tx":
            if unit == 1:
                barrier.expect_tx(stage.len() * source.dtype.itemsize)
                barrier.memcpy_async_tx(whole, stage)
        else:
            cube.copy_async(mine, into, 4)
            cube.copy_async_checked(mine[4 : 4 + unit % 5], into[4:], 4)
            barrier.commit_copy_async()
        barrier.arrive_and_wait()
        for i in range(unit, stage.len(), cube.CUBE_DIM):
            out[lap * stage.len() + i] = stage[i]
        barrier.arrive_and_wait()


@pytest.mark.parametrize("dtype", [ae.u8, ae.f32], ids=str)
@pytest.mark.parametrize("form", ["memcpy_async", "cooperative", "tx", "copy_async"])
def test_the_forms_of_copy(ctx, form, dtype):
    source, out = random_bits((3, 50, 8), dtype), np.zeros((3, 50, 8), dtype)
    staged_copy.launch(ctx, 1, 50, form, source, out)
    if form == "copy_async":
        source[:, np.arange(8) >= 4 + np.arange(50)[:, None] % 5] = 0
    assert_same_bits(out, source)


def test_a_commit_covers_all_of_a_units_earlier_copies(ctx):
    @cube.kernel
    def kernel(source, out):
        stage = cube.Shared.new_slice(ae.i32, 2)
        first, second = cube.Barrier.local(), cube.Barrier.local()
        cube.copy_async(source, stage, 1)
        first.commit_copy_async()
        cube.copy_async(source[1:], stage[1:], 1)
        second.commit_copy_async()
        second.arrive_and_wait()
        out[0] = stage[0] + stage[1]
        first.memcpy_async(stage, out[1:])
        first.arrive_and_wait()

    out = np.zeros(3, "i4")
    kernel.launch(ctx, 1, 1, np.array([20, 3], "i4"), out)
    assert out.tolist() == [23, 20, 3]


def test_a_copy_completes_only_when_it_is_waited_for():
    @cube.kernel
    def kernel(source, out):
        stage, barrier = cube.Shared.new_slice(ae.i32, 1), cube.Barrier.local()
        stage[0] = -1
        barrier.memcpy_async(source, stage)
        token = barrier.arrive()
        barrier.wait_parity(1)
        out[0] = stage[0]
        barrier.wait(token)
        out[1] = stage[0]

    out = np.zeros(2, "i4")
    kernel.launch(ae.Context(backend="cpu", check=False), 1, 1, np.array([7], "i4"), out)
    assert out.tolist() == [-1, 7]


def test_tiles_and_writers_give_what_they_give_outside(ctx):
    config, tiles = ae.StageMemoryConfig(8, 32, 4, ROWS, B128), ae.WriterConfig(8, 32)

    @cube.kernel
    def kernel(staged, lines, out, start):
        tile = cube.StridedTile.new_contiguous(staged.with_vector_size(4), start, config)
        row, step = divmod(cube.UNIT_POS, 8)
        writer = cube.TensorWriter.new(out, 0, 3, out.stride(0))
        for _ in range(2):
            writer.write_coalesced(0, 1, cube.UNIT_POS * 4, tile.get_vector(row, step), tiles)
            writer.x_offset += 9
            writer.y_offset -= 3 * (writer.y_offset > 0)
        pairs = tile.with_vector_size(2).to_read_only()
        lines[cube.UNIT_POS] = pairs.get_vector(row, step)[1] + pairs.unvectorized_stride()
        plain = cube.StridedTile.new_strided_mut(lines, 64, 68, 2, ae.Swizzle.none(), ROWS)
        if cube.UNIT_POS < 4:
            plain.as_slice_mut()[cube.UNIT_POS] = B128.swizzle.apply(cube.UNIT_POS * 50, 4)

    staged, lines = np.arange(1024, dtype="f4") * 7, np.zeros(68, "f4")
    out, expected = np.zeros((2, 2, 14, 62), ae.f16)
    kernel.launch(ctx, 1, 64, staged, lines, out, 72)
    tile, (row, step) = (
        ae.StridedTile.new_contiguous(staged, 72, config),
        np.divmod(np.arange(64), 8),
    )
    for offsets in [(0, 3), (9, 0)]:
        writer = ae.TensorWriter.new(expected, *offsets, 14 * 62)
        writer.write_coalesced(0, 1, np.arange(64) * 4, tile.get_vector(row, step), tiles)
    assert expected.any()
    assert_same_bits(out, expected)
    assert_same_bits(lines[:64], tile.with_vector_size(2).get_vector(row, step)[:, 1] + 32)
    assert lines[64:].tolist() == [0, 54, 104, 134]


@cube.kernel
def breaks_a_rule(case: cube.Constexpr[str], tmap, ragged, x, zero):
    before = cube.Shared.new_slice(ae.f32, 4 + 508 * (case == "C2, where it lands well"))  # noqa: F841
    stage = cube.Shared.new_aligned_slice(ae.f32, 1024, 128 if "C2" in case else 1024)
    full = cube.Barrier.shared(1, True)
    config = ae.StageMemoryConfig(8, 32, swizzle=B128)
    if case == "C1":
        full.tma_load_2d(tmap, stage[4 + zero :], 0, 0)  # here
    elif case == "C1, declared":
        full.tma_load_2d(tmap, cube.Shared.new_slice(ae.f32, 256), 0, 0)  # here
    elif case.startswith("C2,"):
        x[0] = ae.StridedTile.new_contiguous(stage, 0, config).get_vector(0, 0)  # here
        full.tma_load_2d(tmap, stage, 0, 0)
    elif case == "a tile off its period":
        full.tma_load_2d(tmap, stage[32:], 0, 0)
        ae.StridedTile.new_contiguous(stage[32 + zero :], 0, config)  # here
    elif case == "C5":
        cube.Barrier.shared_uninit().arrive()  # here
    elif case == "C5, one of several":
        several = cube.Shared.new_slice(cube.Barrier, 3)
        several[0].init_manual(1)
        several[zero + 2].wait_parity(1)  # here
    elif case == "a short stage":
        full.tma_load_2d(tmap, stage[800 + zero :], 0, 0)  # here
    elif case == "D1":
        full.tma_load_2d(tmap, stage, 0, zero + 2)  # here
    elif case == "D4":
        cube.tma_store_2d(stage, ragged, 0, 16)  # here
    elif case == "a negative store":
        cube.tma_store_2d(stage, tmap, zero - 1, 0)  # here
    elif case == "the wrong rank":
        full.tma_load_3d(tmap, stage, 0, 0, 0)  # here
    elif case == "too many arrivals":
        full.arrive_and_expect_tx(1, 16)
        full.arrive()  # here
    elif case == "a count of 0":
        full.init_manual(zero)  # here
    elif case == "too many bytes":
        full.expect_tx(2**19)
        full.expect_tx(2**19)  # here
    elif case == "a phase for a parity":
        full.wait_parity(zero + 2)  # here
    elif case == "a long source":
        full.memcpy_async(x, stage[: zero + 4])  # here
    elif case == "a bulk copy of 8 bytes":
        full.memcpy_async_tx(x[: zero + 2], stage)  # here
    elif case == "a misaligned copy_async":
        cube.copy_async(x[zero + 2 :], stage, 4)  # here
    elif case == "a long copy_async":
        cube.copy_async(x, stage, 8)  # here
    elif case == "outside a tile":
        ae.StridedTile.new_contiguous(stage, 0, config).get_vector(zero + 8, 0)  # here


RULES = {
    "C1": (ae.HardwareRuleError, "multiple of 128 bytes, but .* `stage` starts 16 bytes past"),
    "C1, declared": (ae.HardwareRuleError, "multiple of 128, but .* aligned to 16"),
    "C2, where it lands badly": (ae.HardwareRuleError, "multiple of 1024, but .* alignment 128"),
    "C2, where it lands well": (ae.HardwareRuleError, "multiple of 1024, but .* alignment 128"),
    "a tile off its period": (ae.HardwareRuleError, "multiple of 1024 bytes, .* 128 bytes past"),
    "C5": (ae.HardwareRuleError, "nothing has initialised it"),
    "C5, one of several": (ae.HardwareRuleError, r"`several\[2\]` is used, but nothing"),
    "a short stage": (ae.OutOfBoundsError, "takes 256 elements, but .* has 224"),
    "D1": (ae.HardwareRuleError, r"box at \[0, 2\] starts 8 bytes into a row"),
    "D4": (ae.HardwareRuleError, "would also overwrite bytes 120 to 127"),
    "a negative store": (ae.HardwareRuleError, r"\[-1, 0\] has a negative coordinate"),
    "the wrong rank": (ae.KernelError, "tiled, of rank 2"),
    "too many arrivals": (ae.HardwareRuleError, "`full` gets more arrivals than"),
    "a count of 0": (ae.HardwareRuleError, "count is 0, but a barrier takes 1 to"),
    "too many bytes": (ae.HardwareRuleError, "expects 1,048,576 bytes"),
    "a phase for a parity": (ae.HardwareRuleError, "parity 2"),
    "a long source": (ae.OutOfBoundsError, "copies 16 elements, but .* has 4"),
    "a bulk copy of 8 bytes": (ae.HardwareRuleError, "multiples of 16 bytes, not 8"),
    "a misaligned copy_async": (ae.HardwareRuleError, "`x` starts 8 bytes past"),
    "a long copy_async": (ae.HardwareRuleError, "4, 8 or 16 bytes, not 32"),
    "outside a tile": (ae.OutOfBoundsError, r"vector \(8, 0\) lies outside the tile"),
}


@pytest.mark.parametrize("case", RULES)
def test_the_rules_hold_without_checks(backend, case):
    ctx, tensor = ae.Context(backend=backend, check=False), np.zeros((16, 32), "f4")
    maps = (
        ae.TensorMap.tiled(tensor, (8, 32), swizzle=B128),
        ae.TensorMap.tiled(tensor[:, :30], (8, 16)),
    )
    with fails_here(*RULES[case]):
        breaks_a_rule.launch(ctx, 1, 1, case, *maps, np.zeros(16, "f4"), 0)
