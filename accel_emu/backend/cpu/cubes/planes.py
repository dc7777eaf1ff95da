"""Exchanges, reductions and matrix products across the lanes of a plane."""

import functools
import math
from collections.abc import Sequence

from accel_emu.backend.cpu.cubes.lanes import Held, Lanes, Runs, bits, scalar_of, uniform
from accel_emu.ir import floats
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import PLANE_DIM, MatrixProduct
from accel_emu.ir.nodes import F32, I32, U8, U32, Constant, Type
from accel_emu.layout import dtypes

_DEPTH, _ROWS_AT_ONCE = 16, 8


def _identity(operation: str, type: Type) -> int | float:
    if type.kind == "f":
        return {"add": -0.0, "mul": 1.0}.get(operation, math.nan)
    least = -(1 << type.bits - 1) * (type.kind == "i")
    return {"add": 0, "mul": 1, "max": least, "min": least - 1}[operation]


def reduce(operation: str, values: Value, mask: Value | None) -> Runs:
    b = values.builder
    if mask is not None:
        values = mask.select(values, _identity(operation, values.type))
    while (count := values.type.lanes) > 1:
        values = b.compute(operation, *(b.shuffle([values], range(n, count, 2)) for n in (0, 1)))
    return uniform(values)


def exchange(lanes: Lanes, value: Held, source: Held, mask: Value | None) -> Held:
    if scalar_of(value) is not None:
        return value
    b, own = lanes.b, lanes.vector(value)
    sources = lanes.vector(source)
    if (lane := scalar_of(source)) is not None:
        taken = own.extract(lane).splat(PLANE_DIM)
    elif isinstance(sources.operand, Constant) and isinstance(sources.operand.value, tuple):
        taken = b.shuffle([own], sources.operand.value)
    else:
        spilled = b.local(own.type.nbytes)
        b.store(spilled, 0, own)
        taken = b.load(own.type, spilled, sources)
    if mask is None:
        return taken
    present = (bits(mask).splat(PLANE_DIM) >> sources.bitcast(U32) & 1) > 0
    return present.select(taken, own)


def _widened(b: Builder, address: Value, dtype: dtypes.DType, count: int) -> Value:
    stored = Type("i", 8, 16) if dtype == dtypes.i8 else Type("u", 16, 16)
    wide = b.address(b.local(4 * count))
    with b.loop(0, count, 16) as at:
        narrow = b.load(stored, address, at * dtype.itemsize)
        b.store(
            wide, at * 4, narrow.convert(I32) if dtype == dtypes.i8 else floats.widen(narrow, dtype)
        )
    return wide


def multiply(b: Builder, product: MatrixProduct, addresses: Sequence[Value]) -> None:
    """Element `e` of lane `l` is cell `32 * e + l`, so each fragment lies in row-major order."""
    dtype, rows, columns = product.dtype, product.rows, product.columns
    left = _widened(b, addresses[0], dtype, rows * _DEPTH)
    right = _widened(b, addresses[1], dtype, _DEPTH * columns)
    cell = I32 if dtype == dtypes.i8 else F32
    row = cell.vector(columns)
    with b.loop(0, rows, _ROWS_AT_ONCE) as first:
        offsets = [(first + n) * row.nbytes for n in range(_ROWS_AT_ONCE)]
        sums = [b.variable(row, b.load(row, addresses[2], offset)) for offset in offsets]
        block = left + first * (4 * _DEPTH)
        with b.loop(0, _DEPTH) as k:
            across, column = b.load(row, right, k * row.nbytes), block + k * 4
            for n, total in enumerate(sums):
                factor = b.load(cell, column, n * 4 * _DEPTH).splat(columns)
                now = total.get()
                total.set(
                    now + factor * across if cell == I32 else factor.apply("fma", across, now)
                )
        for offset, total in zip(offsets, sums, strict=True):
            b.store(addresses[3], offset, total.get())


def spread_codes(b: Builder, product: MatrixProduct, addresses: Sequence[Value]) -> None:
    """A sum is undefined if anything in its row of A or its column of B is."""
    row = U8.vector(product.columns)
    columns = functools.reduce(
        Value.maximum, (b.load(row, addresses[1], k * row.nbytes) for k in range(_DEPTH))
    )
    with b.loop(0, product.rows) as at:
        (left,) = reduce("max", b.load(U8.vector(_DEPTH), addresses[0], at * _DEPTH), None).bases
        old = b.load(row, addresses[2], at * row.nbytes)
        b.store(addresses[3], at * row.nbytes, old.maximum(columns).maximum(left.splat(row.lanes)))
