"""Runs commands on the CPU."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from accel_emu.backend import generic, rows
from accel_emu.backend.base import Backend, Buffer, Gemm, Operand, RowMove
from accel_emu.backend.batches import Batch, alignment_of, batches
from accel_emu.backend.cpu import blocked, gemm, jit, pool, workers
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import Array, DType
from accel_emu.layout.plan import Plan

# Below this many cells, compiling for the shape would cost far more than it saves.
SPECIALISE_FROM = 1 << 18
_BYTES_PER_THREAD = 1 << 19
_BYTES_PER_TASK = 1 << 22


class _Launch(NamedTuple):
    function: jit.Compiled
    words: bytes  # the kernel's own arguments
    word: int  # cells in one of the kernel's cells
    items: int  # for each start
    nbytes: int  # likewise

    def run(
        self, operands: Sequence[Operand], scalars: Sequence[int], table: int, starts: int
    ) -> None:
        frame = [buffer.pointer for buffer, _ in operands]
        frame += [origin // self.word for _, origin in operands]
        frame += scalars
        arguments = struct.pack(f"{len(frame)}q{len(self.words)}sq", *frame, self.words, table)
        items, nbytes = self.items * starts, self.nbytes * starts
        if nbytes < 2 * _BYTES_PER_THREAD:
            self.function(arguments, 0, items)
            return
        threads = min(workers.available(), nbytes // _BYTES_PER_THREAD)
        tasks = min(items, max(4 * threads, nbytes // _BYTES_PER_TASK))

        def task(number: int) -> None:
            self.function(arguments, items * number // tasks, items * (number + 1) // tasks)

        workers.run(task, tasks, threads)


@lru_cache(maxsize=1024)
def _generic(variant: generic.Variant) -> jit.Compiled:
    return jit.compile(generic.build(variant))


@lru_cache(maxsize=1024)
def _blocked(shape: blocked.Shape) -> tuple[jit.Compiled, int]:
    kernel, items = blocked.build(shape)
    return jit.compile(kernel), items


def _prepare(batch: Batch, program: Program, cells: int) -> tuple[_Launch, Batch]:
    """The kernel for a batch that will run over `cells` cells, and the batch in its units."""
    word, nbytes = 1, batch.cells // len(batch.starts) * max(program.bits) // 8
    total = cells * program.bits[0] // 8
    if program.is_copy:
        batch, word = batch.in_words(64 // program.bits[0])
        program = Program((program.bits[0] * word,) * 2)
    if cells // word >= SPECIALISE_FROM and (shape := blocked.describe(batch, program, total)):
        function, items = _blocked(shape)
        return _Launch(function, b"", word, items, nbytes), batch
    variant, words, items = generic.configure(batch, program, on_gpu=False)
    packed = struct.pack(f"{len(words)}q", *words)
    return _Launch(_generic(variant), packed, word, items, nbytes), batch


@lru_cache(maxsize=4096)
def _launches(plan: Plan, program: Program, alignment: int) -> list[tuple[_Launch, int, Array]]:
    prepared = (_prepare(each, program, each.cells) for each in batches(plan.nests, alignment))
    tables = [(launch, np.array(batch.starts, np.int64)) for launch, batch in prepared]
    return [(launch, table.ctypes.data, table) for launch, table in tables]


class CpuBackend(Backend):
    name = "cpu"
    gemm_dtype = dtypes.f32

    def __init__(self, reason: str) -> None:
        self.reason = f"{reason}; {jit.host().cpu} CPU"

    def allocate(self, nbytes: int) -> Buffer:
        memory: Any = pool.allocate(nbytes + -nbytes % 16)
        return Buffer(memory, ctypes.addressof(ctypes.c_char.from_buffer(memory)), nbytes)

    def from_host(self, array: Array) -> tuple[Buffer, tuple[int, ...]]:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Buffer(array, array.ctypes.data, array.nbytes), strides

    def to_host(self, buffer: Buffer) -> Array:
        memory: Array = buffer.memory
        return memory[: buffer.nbytes]

    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any:
        return np.ndarray(shape, dtype, buffer.memory)

    def map(
        self, plan: Plan, program: Program, operands: Sequence[Operand], scalars: Sequence[int] = ()
    ) -> None:
        for launch, pointer, table in _launches(plan, program, alignment_of(operands)):
            launch.run(operands, scalars, pointer, len(table))

    def move_rows(
        self, move: RowMove, operands: Sequence[Operand], fault: Callable[[int], Exception]
    ) -> None:
        index, origin = operands[rows.INDEX]
        ends = [operands[column] for column in rows.sides(move.scatter)]
        for loops, starts in rows.resolve(move, self.index_values(index)[origin:], fault):
            if len(starts):
                # Every start is as well aligned as the OR of them all.
                common = tuple(np.bitwise_or.reduce(starts).tolist())
                batch = Batch(loops, (common,), alignment_of(ends))
                launch, _ = _prepare(batch, Program((move.bits,) * 2), batch.cells * len(starts))
                table = np.ascontiguousarray(starts // launch.word)
                launch.run(ends, (), table.ctypes.data, len(table))

    def gemm(self, shape: Gemm, out: Buffer, left: Buffer, right: Buffer) -> None:
        batch, m, n, k, first, stop = shape
        gemm.multiply(
            self.expose(out, dtypes.f32, (batch, m, n)),
            self.expose(left, dtypes.f32, (batch, m, k))[..., first:stop],
            self.expose(right, dtypes.f32, (batch, n, k))[..., first:stop],
        )

    def synchronize(self) -> None:
        """Every command has finished by the time that it returns."""
