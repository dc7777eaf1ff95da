"""A convolution as a kernel: for each tap of the filter, the TMA gathers a column of pixels.

The next tap is loaded while this one is multiplied.
"""

import numpy as np

import accel_emu as ae
from accel_emu import cube
from accel_emu.cube import cmma

PIXELS, STEP = 64, 16  # a cube's output pixels; and a plane's, its channels and its filters
COLUMN, WEIGHTS = PIXELS * STEP, STEP * STEP
ROWS = ae.MatrixLayout.ROW_MAJOR


@cube.kernel
def convolve_column(image, weights, out, size: cube.Constexpr, stride, padding, dilation):
    columns = cube.Shared.new_aligned_slice(ae.f16, 2 * COLUMN, 128)
    filters = cube.Shared.new_aligned_slice(ae.f16, 2 * WEIGHTS, 128)
    result = cube.Shared.new_slice(ae.f32, COLUMN)
    full = cube.Shared.new_slice(cube.Barrier, 2)
    if cube.UNIT_POS < 2:
        full[cube.UNIT_POS].init_manual(1)
    cube.sync_cube()

    height, width = size
    first, first_filter = cube.CUBE_POS_X * PIXELS, cube.CUBE_POS_Y * STEP
    n, pixel = divmod(first, height * width)
    y, x = pixel // width * stride - padding, pixel % width * stride - padding
    groups = (image.shape(3) + STEP - 1) // STEP
    steps = weights.shape(0) * weights.shape(1) * groups

    def start_loads(step):
        tap, channel = step // groups, step % groups * STEP
        dy, dx = divmod(tap, weights.shape(1))
        slot = step % 2
        full[slot].arrive_and_expect_tx(1, 2 * (COLUMN + WEIGHTS))
        full[slot].tma_load_im2col_4d(
            image, columns[slot * COLUMN :], n, y, x, channel, dy * dilation, dx * dilation
        )
        full[slot].tma_load_4d(weights, filters[slot * WEIGHTS :], dy, dx, channel, first_filter)

    a = cmma.Matrix(cmma.MatrixIdent.A, STEP, STEP, STEP, ROWS, dtype=ae.f16)
    b = cmma.Matrix(cmma.MatrixIdent.B, STEP, STEP, STEP, ROWS, dtype=ae.f16)
    total = cmma.Matrix(cmma.MatrixIdent.ACCUMULATOR, STEP, STEP, STEP, dtype=ae.f32)
    cmma.fill(total, 0)
    if cube.UNIT_POS == 0:
        start_loads(0)
    for step in range(steps):
        if cube.UNIT_POS == 0 and step + 1 < steps:
            start_loads(step + 1)
        slot = step % 2
        full[slot].wait_parity(step // 2 & 1)
        cmma.load(a, columns[slot * COLUMN + cube.PLANE_POS * WEIGHTS :], STEP)
        cmma.load(b, filters[slot * WEIGHTS :], STEP)
        cmma.execute(a, b, total, total)
        cube.sync_cube()  # the next pass refills this slot

    cmma.store(result[cube.PLANE_POS * WEIGHTS :], total, STEP, ROWS)
    cube.sync_cube()
    writer = ae.TensorWriter.new(out, first, first_filter)
    for cell in range(cube.UNIT_POS, COLUMN, cube.CUBE_DIM):
        writer.write_coalesced(0, 0, cell, result[cell], ae.WriterConfig(PIXELS, STEP))


def convolve(ctx, image, weights, stride=1, padding=0, dilation=1):
    """NHWC by HWCF, in f16. Channels and filters must be multiples of 8."""
    reach = [(taps - 1) * dilation for taps in weights.shape[:2]]
    size = tuple((n + 2 * padding - r - 1) // stride + 1 for n, r in zip(image.shape[1:3], reach))
    out = np.empty((len(image) * size[0] * size[1], weights.shape[3]), np.float32)
    columns = ae.TensorMap.im2col(
        image,
        lower_corner=(-padding, -padding),
        upper_corner=[padding - each for each in reach],
        channels_per_pixel=STEP,
        pixels_per_column=PIXELS,
        elem_stride=(1, stride, stride, 1),
    )
    filters = ae.TensorMap.tiled(weights, (1, 1, STEP, STEP))
    grid = -(-len(out) // PIXELS), -(-out.shape[1] // STEP)
    convolve_column.launch(ctx, grid, 128, columns, filters, out, size, stride, padding, dilation)
    return out.reshape(len(image), *size, -1)


def convolve_directly(image, weights, stride=1, padding=0, dilation=1):
    padded = np.pad(image.astype("f4"), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    spans = [(taps - 1) * dilation + 1 for taps in weights.shape[:2]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axis=(1, 2))
    taps = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("nhwcyx,yxcf->nhwf", taps, weights.astype("f4"))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    operands = [rng.integers(-4, 4, x).astype(ae.f16) for x in [(2, 13, 18, 24), (3, 3, 24, 40)]]
    ours = convolve(ae.Context(), *operands, stride=2, padding=1)
    np.testing.assert_array_equal(ours, convolve_directly(*operands, stride=2, padding=1))
    print("The convolution equals NumPy's.")
