"""The first three kernels under Pallas's Mosaic GPU interpreter, with its race detector on.

They index global memory directly, which costs it fewer callbacks than staging would.
"""

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


def part(axis, size):
    return pl.ds(jax.lax.axis_index(axis) * size, size)


def add(tile, x, y, out):
    out[part("i", tile**2)] = x[part("i", tile**2)] + y[part("i", tile**2)]


def transpose(tile, x, out):
    out[part("i", tile), part("j", tile)] = x[part("j", tile), part("i", tile)].T


def matmul(tile, a, b, out):
    def step(k, total):
        depth = pl.ds(k * tile, tile)
        return total + a[part("i", tile), depth] @ b[depth, part("j", tile)]

    start = jnp.zeros((tile, tile))
    out[part("i", tile), part("j", tile)] = jax.lax.fori_loop(0, len(b) // tile, step, start)


def launcher(name, tile, inputs, out):
    grid = tuple(size // tile ** (3 - out.ndim) for size in out.shape)
    kernel = plgpu.kernel(
        lambda *refs: globals()[name](tile, *refs),
        out_type=jax.ShapeDtypeStruct(out.shape, out.dtype),
        grid=grid,
        grid_names=("i", "j")[: len(grid)],
        interpret=InterpretGPUParams(detect_races=True),
    )
    jitted, arrays = jax.jit(kernel), [jnp.asarray(each) for each in inputs]
    return lambda: jitted(*arrays).block_until_ready()
