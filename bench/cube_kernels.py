"""The timed kernels, as a CUDA programmer would first write them. Each entry gives a launch."""

import numpy as np

import accel_emu as ae
from accel_emu import cube

TILE, BINS = 32, 256


@cube.kernel
def add(x, y, out):
    i = cube.ABSOLUTE_POS
    if i < out.len():
        out[i] = x[i] + y[i]


@cube.kernel
def transpose(x, out):
    tile = cube.Shared.new_slice(ae.f32, TILE * (TILE + 1))
    top, left, column = cube.CUBE_POS_Y * TILE, cube.CUBE_POS_X * TILE, cube.UNIT_POS_X
    for row in range(cube.UNIT_POS_Y, TILE, cube.CUBE_DIM_Y):
        tile[row * (TILE + 1) + column] = x[(top + row) * x.shape(1) + left + column]
    cube.sync_cube()
    for row in range(cube.UNIT_POS_Y, TILE, cube.CUBE_DIM_Y):
        out[(left + row) * x.shape(0) + top + column] = tile[column * (TILE + 1) + row]


@cube.kernel
def matmul(a, b, out):
    left, right = (cube.Shared.new_slice(ae.f32, TILE * TILE) for _ in range(2))
    x, y, row, column = cube.UNIT_POS_X, cube.UNIT_POS_Y, cube.ABSOLUTE_POS_Y, cube.ABSOLUTE_POS_X
    total = 0.0
    for first in range(0, a.shape(1), TILE):
        left[y * TILE + x] = a[row * a.shape(1) + first + x]
        right[y * TILE + x] = b[(first + y) * b.shape(1) + column]
        cube.sync_cube()
        for k in range(TILE):
            total += left[y * TILE + k] * right[k * TILE + x]
        cube.sync_cube()
    out[row * b.shape(1) + column] = total


@cube.kernel
def softmax(x, out):
    start, width = cube.CUBE_POS * x.shape(1), x.shape(1)
    greatest, total = -np.inf, 0.0
    for i in range(cube.UNIT_POS, width, cube.PLANE_DIM):
        greatest = max(greatest, x[start + i])
    greatest = cube.plane_max(greatest)
    for i in range(cube.UNIT_POS, width, cube.PLANE_DIM):
        out[start + i] = value = cube.exp(x[start + i] - greatest)
        total += value
    total = cube.plane_sum(total)
    for i in range(cube.UNIT_POS, width, cube.PLANE_DIM):
        out[start + i] /= total


@cube.kernel
def stencil(x, out):
    column, row, width = cube.ABSOLUTE_POS_X, cube.ABSOLUTE_POS_Y, x.shape(1)
    if row < out.shape(0) and column < out.shape(1):
        at = (row + 1) * width + column + 1
        around = x[at - width] + x[at + width] + x[at - 1] + x[at + 1]
        out[row * out.shape(1) + column] = around - 4 * x[at]


@cube.kernel
def histogram(x, out):
    counts = cube.Shared.new_slice(ae.i32, BINS)
    counts[cube.UNIT_POS] = 0
    cube.sync_cube()
    i = cube.ABSOLUTE_POS
    while i < x.len():
        cube.atomic(counts, int(x[i] * BINS)).fetch_add(1)
        i += cube.CUBE_COUNT * cube.CUBE_DIM
    cube.sync_cube()
    cube.atomic(out, cube.UNIT_POS).fetch_add(counts[cube.UNIT_POS])


@cube.kernel
def orbits(x, out):
    """How long each orbit of the logistic map stays below 0.95: every unit loops differently."""
    value, steps = x[cube.ABSOLUTE_POS], 0
    while value < 0.95 and steps < 32:
        value = 3.875 * value * (1 - value)
        steps += 1
    out[cube.ABSOLUTE_POS] = steps


def orbits_directly(x):
    steps = np.zeros(x.shape, "i4")
    for _ in range(32):
        steps += (goes_on := x < 0.95)
        x = np.where(goes_on, 3.875 * x * (1 - x), x)
    return steps


GRIDS = {
    orbits: lambda out: (out.size // 128, 128),
    add: lambda out: (-(-out.size // 256), 256),
    transpose: lambda out: ((out.shape[0] // TILE, out.shape[1] // TILE), (TILE, 8)),
    matmul: lambda out: ((out.shape[1] // TILE, out.shape[0] // TILE), (TILE, TILE)),
    softmax: lambda out: (len(out), 32),
    stencil: lambda out: ((-(-out.shape[1] // 16), -(-out.shape[0] // 16)), (16, 16)),
    histogram: lambda out: (64, BINS),
}


def operands(name, scale=1):
    """The inputs, and the right output. `scale` multiplies the work."""
    rng = np.random.default_rng(0)
    shapes = {
        "add": [(scale << 20,)] * 2,
        "matmul": [(512 * scale, 512), (512, 512)],
        "histogram": [(scale << 20,)],
        "orbits": [(scale << 20,)],
    }
    inputs = x, *rest = [
        rng.random(each, "f4") for each in shapes.get(name, [(1024 * scale, 1024)])
    ]
    right = {
        "orbits": lambda: orbits_directly(x),
        "add": lambda: x + rest[0],
        "transpose": lambda: x.T.copy(),
        "matmul": lambda: x @ rest[0],
        "softmax": lambda: np.exp(x) / np.exp(x).sum(1, keepdims=True),
        "stencil": lambda: (
            x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]
        ),
        "histogram": lambda: np.bincount((x * BINS).astype(int)).astype("i4"),
    }
    return inputs, right[name]()


def launcher(ctx, name, inputs, out):
    kernel = globals()[name]
    count, dim = GRIDS[kernel](out)
    return lambda: kernel.launch(ctx, count, dim, *inputs, out)
