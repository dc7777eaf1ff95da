"""A pipelined, warp-specialised matrix product, as it would be written for Hopper.

One plane produces: it keeps a ring of stages filled by the TMA. Four planes consume: each
multiplies a quarter of the block on the tensor cores. The TMA fills what overhangs the operands
with zeros and the writer drops what overhangs the result, so ragged sizes need no code.
"""

import numpy as np

import accel_emu as ae
from accel_emu import cube
from accel_emu.cube import cmma

BLOCK, QUARTER, STEP = 64, 32, 16  # a block's rows of 64 two-byte values fill the swizzle's span
STAGE = BLOCK * BLOCK
CONSUMERS = 4
MODE, ROWS = ae.SwizzleMode.B128, ae.MatrixLayout.ROW_MAJOR


@cube.function
def stage_of(ring, slot):
    return ring[slot * STAGE : (slot + 1) * STAGE]


@cube.function
def fragment(ident, stage, row, column):
    tile = ae.StridedTile.new_strided(stage, row * BLOCK + column, STAGE, BLOCK, MODE, ROWS)
    matrix = cmma.Matrix(ident, STEP, STEP, STEP, ROWS, dtype=stage.dtype)
    cmma.load(matrix, tile)
    return matrix


@cube.function
def write_quarter(sums, scratch, writer):
    """Fragments are spread over a plane's units, so they pass through shared memory."""
    for (i, j), total in sums:
        cmma.store(scratch[(i * QUARTER + j) * STEP :], total, QUARTER, ROWS)
    cube.sync_plane()
    lines = scratch.with_vector_size(4)
    for line in range(cube.UNIT_POS_PLANE, lines.len(), cube.PLANE_DIM):
        writer.write_coalesced(0, 0, line * 4, lines[line], ae.WriterConfig(QUARTER, QUARTER))


@cube.kernel
def multiply(a: cube.TensorMap, b: cube.TensorMap, out: cube.Tensor, stages: cube.Constexpr[int]):
    ring_a = cube.Shared.new_aligned_slice(a.dtype, stages * STAGE, 1024)
    ring_b = cube.Shared.new_aligned_slice(b.dtype, stages * STAGE, 1024)
    scratch = cube.Shared.new_slice(ae.f32, CONSUMERS * QUARTER * QUARTER)
    full = cube.Shared.new_slice(cube.Barrier, stages)
    empty = cube.Shared.new_slice(cube.Barrier, stages)
    if stages > cube.UNIT_POS:
        full[cube.UNIT_POS].init_manual(1)
        empty[cube.UNIT_POS].init_manual(CONSUMERS)
    cube.sync_cube()

    top, left = cube.CUBE_POS_Y * BLOCK, cube.CUBE_POS_X * BLOCK
    steps = (a.shape(1) + BLOCK - 1) // BLOCK
    if cube.PLANE_POS == CONSUMERS:
        if cube.plane_elect():
            for step in range(steps):
                slot, lap = step % stages, step // stages
                empty[slot].wait_parity(lap & 1 ^ 1)  # on the first lap this passes at once
                full[slot].arrive_and_expect_tx(1, 2 * STAGE * 2)
                full[slot].tma_load_2d(a, stage_of(ring_a, slot), top, step * BLOCK)
                full[slot].tma_load_2d(b, stage_of(ring_b, slot), step * BLOCK, left)
        return

    row, column = cube.PLANE_POS // 2 * QUARTER, cube.PLANE_POS % 2 * QUARTER
    sums = [
        ((i, j), cmma.Matrix.from_value(cmma.MatrixIdent.ACCUMULATOR, STEP, STEP, STEP, None, 0.0))
        for i in range(2)
        for j in range(2)
    ]
    for step in range(steps):
        slot, lap = step % stages, step // stages
        full[slot].wait_parity(lap & 1)
        stage_a, stage_b = stage_of(ring_a, slot), stage_of(ring_b, slot)
        for k in range(0, BLOCK, STEP):
            xs = [fragment(cmma.MatrixIdent.A, stage_a, row + i * STEP, k) for i in range(2)]
            ys = [fragment(cmma.MatrixIdent.B, stage_b, k, column + j * STEP) for j in range(2)]
            for (i, j), total in sums:
                cmma.execute(xs[i], ys[j], total, total)
        cube.sync_plane()
        if cube.plane_elect():
            empty[slot].arrive()

    size = QUARTER * QUARTER
    mine = scratch[cube.PLANE_POS * size : (cube.PLANE_POS + 1) * size]
    write_quarter(sums, mine, ae.TensorWriter.new(out, top + row, left + column))


def with_aligned_rows(matrix):
    """The TMA needs rows that start a multiple of 16 bytes apart."""
    columns = matrix.shape[1]
    return np.pad(matrix, ((0, 0), (0, -columns % 8)))[:, :columns]


def matmul(ctx, a, b, stages=3):
    """The f32 product of two matrices of f16 or bf16."""
    out = np.empty((a.shape[0], b.shape[1]), np.float32)
    maps = [ae.TensorMap.tiled(with_aligned_rows(x), (BLOCK, BLOCK), swizzle=MODE) for x in (a, b)]
    grid = [-(-size // BLOCK) for size in out.shape[::-1]]
    multiply.launch(ctx, grid, (CONSUMERS + 1) * cube.PLANE_DIM, *maps, out, stages)
    return out


if __name__ == "__main__":
    # Small integers, so that every order of summing gives the same bits.
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-8, 8, shape).astype(ae.bf16) for shape in [(150, 333), (333, 101)])
    np.testing.assert_array_equal(matmul(ae.Context(), a, b), a.astype("f4") @ b.astype("f4"))
    print("The product equals NumPy's.")
