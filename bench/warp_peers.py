"""The same work on Warp's CPU back end, both per thread and with its tiles. It is one core's."""

import warp as wp

wp.config.log_level = wp.LOG_WARNING
wp.config.enable_backward = False
TILE = wp.constant(32)
Vector, Matrix = wp.array(dtype=float), wp.array2d(dtype=float)
kernel = wp.kernel(module="unique")


@kernel
def add(x: Vector, y: Vector, out: Vector):
    i = wp.tid()
    out[i] = x[i] + y[i]


@kernel
def transpose(x: Matrix, out: Matrix):
    i, j = wp.tid()
    out[i, j] = x[j, i]


@kernel
def transpose_tiles(x: Matrix, out: Matrix):
    i, j = wp.tid()
    tile = wp.tile_load(x, shape=(TILE, TILE), offset=(j * TILE, i * TILE))
    wp.tile_store(out, wp.tile_transpose(tile), offset=(i * TILE, j * TILE))


@kernel
def matmul_tiles(a: Matrix, b: Matrix, out: Matrix):
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(TILE, TILE), dtype=float)
    for k in range(a.shape[1] // TILE):
        left = wp.tile_load(a, shape=(TILE, TILE), offset=(i * TILE, k * TILE))
        right = wp.tile_load(b, shape=(TILE, TILE), offset=(k * TILE, j * TILE))
        wp.tile_matmul(left, right, total)
    wp.tile_store(out, total, offset=(i * TILE, j * TILE))


@kernel
def softmax(x: Matrix, out: Matrix):
    row, greatest, total = wp.tid(), float(-1e30), float(0.0)  # noqa: UP018
    for i in range(x.shape[1]):
        greatest = wp.max(greatest, x[row, i])
    for i in range(x.shape[1]):
        value = wp.exp(x[row, i] - greatest)
        out[row, i] = value
        total += value
    for i in range(x.shape[1]):
        out[row, i] = out[row, i] / total


@kernel
def stencil(x: Matrix, out: Matrix):
    i, j = wp.tid()
    around = x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
    out[i, j] = around - 4.0 * x[i + 1, j + 1]


@kernel
def histogram(x: Vector, out: wp.array(dtype=int)):
    wp.atomic_add(out, int(x[wp.tid()] * 256.0), 1)


@kernel
def orbits(x: Vector, out: wp.array(dtype=int)):
    value = x[wp.tid()]
    steps = int(0)  # noqa: UP018, RUF046
    while value < 0.95 and steps < 32:
        value = 3.875 * value * (1.0 - value)
        steps += 1
    out[wp.tid()] = steps


def launchers(name, inputs, out):
    arrays = [wp.array(each, device="cpu", copy=False) for each in (*inputs, out)]
    dim = {"softmax": len(out), "histogram": len(inputs[0])}.get(name, out.shape)
    found = {}
    if plain := globals().get(name):
        found["Warp"] = lambda: wp.launch(plain, dim, arrays, device="cpu")
    if tiled := globals().get(f"{name}_tiles"):
        tiles = [size // TILE for size in dim]
        found["Warp tiles"] = lambda: wp.launch_tiled(
            tiled, dim=tiles, inputs=arrays, block_dim=64, device="cpu"
        )
    return found
