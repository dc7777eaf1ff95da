"""The first three kernels under Triton's interpreter, with tiles of 128."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl

TILE = tl.constexpr(128)


@triton.jit
def add(x, y, out, size):
    at = tl.program_id(0) * TILE * TILE + tl.arange(0, TILE * TILE)
    tl.store(out + at, tl.load(x + at) + tl.load(y + at))


@triton.jit
def transpose(x, out, size):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    tl.store(out + columns * size + rows, tl.load(x + rows * size + columns))


@triton.jit
def matmul(a, b, out, size: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, size, TILE):
        k = first + tl.arange(0, TILE)
        total += tl.dot(
            tl.load(a + rows * size + k[None, :]), tl.load(b + k[:, None] * size + columns)
        )
    tl.store(out + rows * size + columns, total)


def launchers(name, inputs, out):
    if name not in ("add", "transpose", "matmul"):
        return {}
    grid = tuple(size // 128 ** (3 - out.ndim) for size in out.shape)
    tensors = [torch.from_numpy(each) for each in (*inputs, out)]
    return {"Triton": lambda: globals()[name][grid](*tensors, len(out))}
