"""The same work under Pallas's `interpret=True`, jitted, with tiles of two widths."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def _call(body, out, grid, ins, outs):
    shape = jax.ShapeDtypeStruct(out.shape, out.dtype)
    return pl.pallas_call(body, shape, grid=grid, in_specs=ins, out_specs=outs, interpret=True)


def add(tile, out):
    def body(x, y, out):
        out[...] = x[...] + y[...]

    block = pl.BlockSpec((tile * tile,), lambda i: (i,))
    return _call(body, out, (out.size // tile**2,), [block, block], block)


def transpose(tile, out):
    def body(x, out):
        out[...] = x[...].T

    there, here = (
        pl.BlockSpec((tile, tile), f) for f in (lambda i, j: (j, i), lambda i, j: (i, j))
    )
    return _call(body, out, tuple(size // tile for size in out.shape), [there], here)


def matmul(tile, out):
    def body(a, b, out):
        out[...] = jnp.where(pl.program_id(2) == 0, 0, out[...]) + a[...] @ b[...]

    maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
    *ins, outs = (pl.BlockSpec((tile, tile), each) for each in maps)
    return _call(body, out, (len(out) // tile, 512 // tile, 512 // tile), ins, outs)


def softmax(tile, out):
    def body(x, out):
        out[...] = jax.nn.softmax(x[...])

    rows = pl.BlockSpec((tile, out.shape[1]), lambda i: (i, 0))
    return _call(body, out, (len(out) // tile,), [rows], rows)


def stencil(tile, out):
    def body(whole, block):
        top = jnp.minimum(pl.program_id(0) * tile, len(out) - tile)
        x = whole[pl.ds(top, tile + 2), :]
        around = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
        block[pl.ds(top, tile), :] = around - 4 * x[1:-1, 1:-1]

    return _call(body, out, (-(-len(out) // tile),), [pl.no_block_spec], pl.no_block_spec)


def histogram(tile, out):
    def body(x, counts):
        before = jnp.where(pl.program_id(0) == 0, 0, counts[...])
        counts[...] = before.at[(x[...] * len(out)).astype(int)].add(1)

    block = pl.BlockSpec((tile * tile,), lambda i: (i,))
    return _call(body, out, (2**20 // tile**2,), [block], pl.BlockSpec(out.shape, lambda i: (0,)))


def orbits(tile, out):
    def step(_, state):
        x, steps = state
        return jnp.where(x < 0.95, 3.875 * x * (1 - x), x), steps + (x < 0.95)

    def body(x, out):
        out[...] = jax.lax.fori_loop(0, 32, step, (x[...], jnp.zeros(x.shape, int)))[1]

    block = pl.BlockSpec((tile * tile,), lambda i: (i,))
    return _call(body, out, (out.size // tile**2,), [block], block)


def launchers(name, inputs, out):
    arrays = [jnp.asarray(each) for each in inputs]
    jitted = {tile: jax.jit(globals()[name](tile, out)) for tile in (32, 128)}
    return {f"Pallas {n}": lambda f=f: f(*arrays).block_until_ready() for n, f in jitted.items()}
