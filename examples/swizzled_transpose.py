"""A transpose through swizzled shared memory, with a TMA load and a TMA store.

A column of an unswizzled 32 x 32 tile of f32 lies in one bank. The swizzle spreads it over eight.
"""

import numpy as np

import accel_emu as ae
from accel_emu import cube

TILE, MODE = 32, ae.SwizzleMode.B128
CONFIG = ae.StageMemoryConfig(TILE, TILE, swizzle=MODE)


@cube.kernel
def transpose_tiles(source: cube.TensorMap, target: cube.TensorMap):
    loaded = cube.Shared.new_aligned_slice(ae.f32, TILE * TILE, 1024)
    turned = cube.Shared.new_aligned_slice(ae.f32, TILE * TILE, 1024)
    is_leader = cube.UNIT_POS == 0
    full = cube.Barrier.shared(1, is_leader)
    top, left = cube.CUBE_POS_Y * TILE, cube.CUBE_POS_X * TILE
    if is_leader:
        full.arrive_and_expect_tx(1, TILE * TILE * 4)
        full.tma_load_2d(source, loaded, top, left)
    full.wait_parity(0)

    before = ae.StridedTile.new_contiguous(loaded, 0, CONFIG)
    after = ae.StridedTile.new_contiguous_mut(turned, 0, CONFIG)
    for row in range(cube.UNIT_POS_Y, TILE, cube.CUBE_DIM_Y):
        place = after.stage_offset(row * TILE + cube.UNIT_POS_X)
        after.container[place] = before.get_vector(cube.UNIT_POS_X, row)

    cube.sync_async_proxy_shared()
    cube.sync_cube()
    if is_leader:
        cube.tma_store_2d(turned, target, left, top)
        cube.tma_group_commit()
        cube.tma_group_wait_read(0)


def transpose(ctx, matrix):
    """Both sizes must be multiples of 4, so that rows are multiples of 16 bytes."""
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    maps = [ae.TensorMap.tiled(each, (TILE, TILE), swizzle=MODE) for each in (matrix, out)]
    transpose_tiles.launch(ctx, [-(-size // TILE) for size in out.shape], (TILE, 8), *maps)
    return out


if __name__ == "__main__":
    matrix = np.random.default_rng(0).random((100, 260), np.float32)
    np.testing.assert_array_equal(transpose(ae.Context(), matrix), matrix.T)
    print("The transpose equals NumPy's.")
