"""Both emitters against the table's reference functions."""

import struct
import sys

import numpy as np
import pytest

from accel_emu.backend.cpu import jit
from accel_emu.backend.cuda import nvrtc
from accel_emu.errors import Site
from accel_emu.ir import cuda, llvm
from accel_emu.ir.builder import Builder
from accel_emu.ir.nodes import I32, I64, Type
from accel_emu.ir.ops import OPERATIONS

from oracle import random_bits

TYPES = [Type("i", 8), Type("u", 16), Type("i", 32), Type("u", 64), Type("f", 32)]


def run(backend, builder, items, output, *inputs):
    """The kernel's parameters are its output, then its inputs."""
    buffers = [backend.from_host(array)[0] for array in (output, *inputs)]
    words = [buffer.pointer for buffer in buffers]
    if backend.name == "cpu":
        jit.compile(builder.kernel)(struct.pack(f"{2 + len(words)}q", 0, items, *words))
        return output
    argument = struct.pack(f"{1 + len(words)}q", items, *words)
    backend.device.compile(cuda.emit(builder.kernel))(1, 1, argument)
    return backend.to_host(buffers[0]).view(output.dtype).reshape(output.shape)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("scalar", TYPES, ids=lambda type: f"{type.kind}{type.bits}")
def test_every_operation(backend, scalar, lanes):
    dtype, type = np.dtype(f"{scalar.kind}{scalar.bits // 8}"), scalar.vector(lanes)
    x, y = random_bits(600 * lanes, dtype), random_bits(600 * lanes, dtype, 1)
    y[::5] = x[::5]
    small = np.random.default_rng(0).integers(1, scalar.bits, x.size).astype(dtype)
    names = [name for name, op in OPERATIONS.items() if scalar.kind in "".join(op.llvm)]
    b = Builder()
    out, *pointers = (b.pointer() for _ in range(4))
    left, right, amount = (b.load(type, pointer, b.item * type.nbytes) for pointer in pointers)
    expected = []
    for row, name in enumerate(names):
        restricted = name in ("div", "rem", "shl", "shr")
        values, arrays = ((left, amount), (x, small)) if restricted else ((left, right), (x, y))
        if (arity := OPERATIONS[name].arity) != 2:
            values, arrays = (*values, amount)[:arity], (*arrays, small)[:arity]
        if name == "select":
            values, arrays = (left < right, *values), (x < y, *arrays)
        b.store(
            out, b.item * type.nbytes + row * x.nbytes, b.compute(name, *values).convert(scalar)
        )
        with np.errstate(all="ignore"):
            expected.append(OPERATIONS[name].reference(*arrays).astype(dtype))
    result = run(backend, b, 600, np.zeros((len(names), x.size), dtype), x, y, small)
    np.testing.assert_array_equal(result, expected)


def test_loops_branches_locals_and_source_lines(backend):
    b = Builder()
    out, total = b.pointer(), b.local(8)
    b.store(total, 0, b.constant(I64, 0), 8)
    b.site = Site('odd "name"\n*/.py', 41)
    with b.loop(1, b.item, 2) as i:
        with b.when((i & 2).equals(0)):
            b.store(total, 0, b.load(I64, total, 0, 8) + i, 8)
        with b.otherwise():
            b.store(total, 0, b.load(I64, total, 0, 8) - 1, 8)
    parts = [b.load(I64, total, 0).convert(I32), b.item.convert(I32), b.constant(I32, -5)]
    b.store(out, b.item * 16, b.shuffle(parts, [2, 0, 1, 0]))

    sums = [sum(i if i % 4 == 1 else -1 for i in range(1, n, 2)) for n in range(300)]
    result = run(backend, b, 300, np.zeros((300, 4), np.int32))
    assert result.tolist() == [[-5, total, n, total] for n, total in enumerate(sums)]
    assert '#line 41 "odd _name_' in cuda.emit(b.kernel)
    if sys.platform == "linux":
        assert nvrtc.compile(cuda.emit(b.kernel), 75).startswith(b"\x7fELF")
    assert ".py:41" in llvm.emit(b.kernel)
