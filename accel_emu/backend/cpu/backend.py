"""Runs commands on the CPU."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from accel_emu.backend import folds, generic, rows
from accel_emu.backend.base import (
    Backend,
    BoxCommand,
    BoxMove,
    BoxTable,
    Buffer,
    Command,
    CubeCommand,
    Fault,
    FaultLog,
    Gemm,
    Operand,
    Repeats,
    RowMove,
)
from accel_emu.backend.batches import Batch, alignment_of, command_of
from accel_emu.backend.cpu import blocked, boxes, gemm, jit, pool, workers
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import Array, DType
from accel_emu.layout.nest import Loop
from accel_emu.layout.plan import Plan
from accel_emu.layout.sequences import Tree
from accel_emu.layout.traversal import CHUNK

# Below this many cells, compiling for the shape would cost far more than it saves.
SPECIALISE_FROM = 1 << 18
_ASKEW_FACTOR = 8  # kernels for half bytes take so much longer to compile
_BYTES_PER_THREAD = 1 << 19
_BYTES_PER_TASK = 1 << 22
_RANGE, _BOXES = struct.Struct("2q"), struct.Struct("8q")


class _Kernel(NamedTuple):
    function: jit.Compiled
    words: list[int]  # its own arguments, after the frame's
    word: int  # cells in one of its cells
    items: int  # for each start
    nbytes: int  # likewise, or 0 if it must have one thread


def _in_threads(function: jit.Compiled, items: int, nbytes: int) -> jit.Compiled:
    def run(words: bytes) -> None:
        threads = min(workers.available(), nbytes // _BYTES_PER_THREAD)
        tasks = min(items, max(4 * threads, nbytes // _BYTES_PER_TASK))

        def task(number: int) -> None:
            first, end = items * number // tasks, items * (number + 1) // tasks
            function(_RANGE.pack(first, end) + words[_RANGE.size :])

        workers.run(task, tasks, threads)

    return run if nbytes >= 2 * _BYTES_PER_THREAD else function


def _launch(kernel: _Kernel, program: Program, starts: Array, *more: int) -> Command:
    """`starts` has a row of offsets for each run of the kernel's loops. `more` words follow it."""
    table = np.ascontiguousarray(starts, np.int64)
    word, items = kernel.word, kernel.items * len(table)
    function = _in_threads(kernel.function, items, kernel.nbytes * len(table))
    own = struct.pack(
        f"{len(kernel.words) + 1 + len(more)}q", *kernel.words, table.ctypes.data, *more
    )
    pack = struct.Struct(f"{2 + 2 * len(program.bits) + program.words}q{len(own)}s").pack

    def launch(operands: Sequence[Operand], scalars: Sequence[int], _: Array = table) -> None:
        frame = [each for buffer, origin in operands for each in (buffer.pointer, origin)]
        function(pack(0, items, *frame, *scalars, own))

    def copy(operands: Sequence[Operand], scalars: Sequence[int], _: Array = table) -> None:
        (out, out_at), (source, source_at) = operands
        function(
            pack(0, items, out.pointer, out_at // word, source.pointer, source_at // word, own)
        )

    return copy if program.is_copy else launch


@lru_cache(maxsize=1024)
def _generic(variant: generic.Variant) -> jit.Compiled:
    return jit.compile(generic.build(variant))


@lru_cache(maxsize=1024)
def _blocked(shape: blocked.Shape) -> tuple[jit.Compiled, int]:
    kernel, items = blocked.build(shape)
    return jit.compile(kernel), items


def _kernel(batch: Batch, program: Program, cells: int, indexed: int | None = None) -> _Kernel:
    """The kernel for a batch's loops, which will run over `cells` cells in all."""
    word, nbytes = 1, batch.cells // len(batch.starts) * max(program.bits) // 8
    total = cells * program.bits[0] // 8
    if program.is_copy:
        batch, word = batch.in_words(64 // program.bits[0])
        program = Program((program.bits[0] * word,) * 2)
    is_large = cells // word >= SPECIALISE_FROM
    shape = blocked.describe(batch, program, total, indexed) if is_large else None
    if shape and (not any(shape.askew) or cells >= _ASKEW_FACTOR * SPECIALISE_FROM):
        function, items = _blocked(shape)
        return _Kernel(function, [], word, items, 0 if shape.is_alone else nbytes)
    variant, words, items = generic.configure(batch, program, on_gpu=False)
    nbytes *= not variant.is_alone
    return _Kernel(_generic(variant._replace(indexed=indexed)), words, word, items, nbytes)


@lru_cache(maxsize=1024)
def _row_kernel(
    loops: tuple[Loop, ...], alignment: int, program: Program, count: int, side: int
) -> _Kernel:
    batch = Batch(loops, ((0, 0),), alignment)
    return _kernel(batch, program, batch.cells * count, side)


@lru_cache(maxsize=1024)
def _folding(tree: Tree, program: Program) -> _Kernel:
    kernel, items = folds.build(tree, program, on_gpu=False)
    nbytes = folds.cells_read(tree) * program.bits[1] // 8
    return _Kernel(jit.compile(kernel), [], 1, items, nbytes // 2)  # a move would write them too


@lru_cache(maxsize=4096)
def _command(plan: Plan, program: Program) -> Command:
    def fold_launches(tree: Tree, starts: folds.Starts) -> list[Command]:
        return [_launch(_folding(tree, program), program, np.array(starts))]

    def launches(batch: Batch) -> list[Command]:
        kernel = _kernel(batch, program, batch.cells)
        return [_launch(kernel, program, np.array(batch.starts) // kernel.word)]

    if program.folds:
        return folds.command_of(plan, program, fold_launches)
    return command_of(plan, launches)


@lru_cache(maxsize=1024)
def _box_launch(
    move: BoxMove, unit: int, streaming: bool, joins: bool
) -> tuple[jit.Compiled, bytes, int, int]:
    variant, words, parts, group = boxes.configure(move, unit, streaming, joins)
    return boxes.compiled(variant), struct.pack(f"{len(words)}q", *words), parts, group


def _move_boxes(move: BoxMove, tensor: int, staged: int, table: BoxTable, repeats: Repeats) -> None:
    buffer, count, alignment = table
    times, in_tensor, in_stage = repeats
    unit = move.unit(tensor, staged, alignment, in_tensor, in_stage)
    nbytes = move.payload_bytes * count * times
    streaming = joins = False
    if nbytes >= _BYTES_PER_THREAD:
        joins = boxes.worth_joining(move, buffer.memory)
        written = (tensor, in_tensor) if move.store else (staged, in_stage)
        if nbytes >= blocked.STREAM_FROM and unit == CHUNK:
            streaming = boxes.fills_lines(move, math.gcd(alignment, *written), joins)
    function, own, parts, group = _box_launch(move, unit, streaming, joins)
    items = parts * -(-count // group) * times
    words = _BOXES.pack(0, items, tensor, staged, buffer.pointer, count, in_tensor, in_stage) + own
    (function if nbytes < _BYTES_PER_THREAD else _in_threads(function, items, nbytes))(words)


class CpuBackend(Backend):
    name = "cpu"
    gemm_dtype = dtypes.f32
    skinny_rows = 4
    runs_host_arrays = True

    def __init__(self, reason: str) -> None:
        self.reason = f"{reason}; {jit.host().cpu} CPU"

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(*pool.allocate(nbytes), nbytes)

    def from_host(self, array: Array) -> tuple[Buffer, tuple[int, ...]]:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Buffer(array, array.ctypes.data, array.nbytes), strides

    def to_host(self, buffer: Buffer) -> Array:
        return np.frombuffer(buffer.memory, np.uint8, buffer.nbytes)

    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any:
        return np.ndarray(shape, dtype, buffer.memory)

    def command(self, plan: Plan, program: Program) -> Command:
        return _command(plan, program)

    def move_rows(
        self, move: RowMove, operands: Sequence[Operand], fault: Fault, log: FaultLog
    ) -> None:
        index, origin = operands[rows.INDEX]
        ends = [operands[column] for column in rows.sides(move.scatter)]
        alignment, side = math.gcd(rows.alignment(move), alignment_of(ends)), rows.table_side(move)
        program, values = Program((move.bits,) * 2), self.index_values(index)[origin:]
        for loops, bases, numbers, _ in rows.resolve(move, values, fault):
            if count := len(numbers):
                kernel = _row_kernel(loops, alignment, program, count, side)
                more = numbers.ctypes.data, move.row_stride, kernel.word.bit_length() - 1, count - 1
                _launch(kernel, program, bases, *more)(ends, ())

    def box_command(self, move: BoxMove) -> BoxCommand:
        return partial(_move_boxes, move)

    def cube_command(self, kernel: CubeKernel) -> CubeCommand:
        from accel_emu.backend.cpu.cubes.runner import Runner  # most programs never need it

        return Runner(kernel)

    def checked_command(self, checked: Any, kernel: CubeKernel) -> Callable[..., None]:
        from accel_emu.backend.cpu.cubes.checked import CheckedRunner

        return CheckedRunner(checked, kernel)

    def gemm(self, shape: Gemm, out: Buffer, left: Buffer, right: Buffer) -> None:
        batch, m, n, k, first, stop, first_batch = shape
        sums, x, y = (
            self.expose_part(buffer, dtypes.f32, first_batch * rows * cells, (batch, rows, cells))
            for buffer, rows, cells in ((out, m, n), (left, m, k), (right, n, k))
        )
        gemm.multiply(sums, x[..., first:stop], y[..., first:stop])

    def synchronize(self) -> None:
        """Every command has finished by the time that it returns."""
