"""Runs commands on a CUDA device. They only queue work, and return."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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
from accel_emu.backend.cuda import arguments, boxes, copies, row_moves
from accel_emu.backend.cuda.arguments import pack
from accel_emu.backend.cuda.cubes import CubeLauncher
from accel_emu.backend.cuda.device import THREADS, Device, Launcher, Matrix
from accel_emu.backend.cuda.faults import DeviceFaults
from accel_emu.backend.cuda.mirrors import Mirrors
from accel_emu.errors import BackendError
from accel_emu.ir import cuda
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import Array, DType
from accel_emu.layout.plan import Plan
from accel_emu.layout.sequences import Tree

_MOST_BLOCKS = 1 << 20


@dataclass(frozen=True)
class _CopyLaunch:
    launcher: Launcher
    copy: copies.Copy
    bits: int

    def __call__(self, operands: Sequence[Operand], scalars: Sequence[int]) -> None:
        pointers = [buffer.pointer + origin * self.bits // 8 for buffer, origin in operands]
        self.launcher(*self.copy.grid, pack(pointers) + self.copy.words)


@dataclass(frozen=True)
class _ProgramLaunch:
    launcher: Launcher
    items: int
    start: tuple[int, ...]
    words: list[int]

    def __call__(self, operands: Sequence[Operand], scalars: Sequence[int]) -> None:
        frame = [self.items]
        for (buffer, origin), start in zip(operands, self.start, strict=True):
            frame += buffer.pointer, origin + start
        argument = pack([*frame, *scalars, *self.words])
        self.launcher(min(_MOST_BLOCKS, -(-self.items // THREADS)), 1, argument)


@lru_cache(maxsize=1024)
def _generic_source(variant: generic.Variant) -> str:
    return cuda.emit(generic.build(variant))


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: Device, reason: str) -> None:
        self.device, self.reason = device, f"{reason}; {device.description}"
        # Every operand type is exact in bf16, which tensor cores multiply from sm_80 on.
        self.gemm_dtype = dtypes.bf16 if device.architecture >= 80 else dtypes.f32
        self._compile = lru_cache(maxsize=None)(device.compile)
        self._commands = lru_cache(maxsize=4096)(self._command)
        self._mirrors = Mirrors()

    def _zeros(self, words: int) -> Buffer:
        buffer = self.allocate(8 * words)
        self.zero(buffer)
        return buffer

    def allocate(self, nbytes: int) -> Buffer:
        return self.device.allocate(nbytes)

    def from_host(self, array: Array) -> tuple[Buffer, tuple[int, ...]]:
        # An array that is dense in any order goes up as it lies, and the GPU reorders it.
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        dense = np.ascontiguousarray(array.transpose(order))
        buffer = self.allocate(dense.nbytes)
        self.device.upload(buffer, dense.reshape(-1).view(np.uint8))
        self._mirrors.staged(buffer, dense)
        strides = dense.transpose(np.argsort(order)).strides
        return buffer, tuple(stride // array.itemsize for stride in strides)

    def to_host(self, buffer: Buffer) -> Array:
        return self.device.download(buffer)

    def read(self, address: int, into: Array) -> None:
        self.device.read(address, into)

    def holds(self, array: Any) -> bool:
        return self.device.holds(array)

    def shown(self, dtype: DType) -> DType:
        return self.device.shown(dtype)

    def overwriting(self, buffer: Buffer) -> None:
        self._mirrors.forget(buffer)

    def index_values(self, buffer: Buffer) -> Array:
        mirror = self._mirrors.get(buffer)
        return super().index_values(buffer) if mirror is None else mirror

    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any:
        self._mirrors.forget(buffer)
        return self.device.expose(buffer, dtype, shape)

    def dlpack(self, array: Any, **options: Any) -> Any:
        return self.device.dlpack(array, **options)

    def _launches_of(self, batch: Batch, program: Program) -> Sequence[Command]:
        bits = program.bits[0]
        if program.is_copy:
            in_words, word = batch.in_words(128 // bits)
            if bits * word >= 8:
                planned = copies.plan_copy(in_words, bits * word)
                return [_CopyLaunch(self._compile(copy.source), copy, bits) for copy in planned]
        variant, words, items = generic.configure(batch, program, on_gpu=True)
        launcher = self._compile(_generic_source(variant))
        return [_ProgramLaunch(launcher, items, start, words) for start in batch.starts]

    def _command(self, plan: Plan, program: Program) -> Command:
        def fold_launches(tree: Tree, starts: folds.Starts) -> list[Command]:
            kernel, items = folds.build(tree, program, on_gpu=True)
            launcher = self._compile(cuda.emit(kernel))
            return [_ProgramLaunch(launcher, items, start, []) for start in starts]

        if program.folds:
            launch = folds.command_of(plan, program, fold_launches)
        else:
            launch = command_of(plan, lambda batch: self._launches_of(batch, program))

        def command(operands: Sequence[Operand], scalars: Sequence[int]) -> None:
            launch(operands, scalars)
            self._mirrors.written(plan, operands)

        return command

    def command(self, plan: Plan, program: Program) -> Command:
        return self._commands(plan, program)

    def move_rows(
        self, move: RowMove, operands: Sequence[Operand], fault: Fault, log: FaultLog
    ) -> None:
        (data, data_origin), (table, table_origin), (index, index_origin) = operands
        if (values := self._mirrors.get(index)) is not None:
            rows.resolve(move, values[index_origin:], fault)
        assert isinstance(log, DeviceFaults)
        record, operation = log.expect(fault if values is None else None)
        launches, word, claim_count = row_moves.configure(move, alignment_of(operands[:2]))
        claims = self._zeros(claim_count) if move.scatter else None
        head = [data.pointer, table.pointer, index.pointer + 4 * index_origin, record]
        head += [claims.pointer if claims else 0, operation]
        packed = [
            pack([*head, data_origin // word + first, *others, table_origin // word, *each.words])
            for each in launches
            for first, *others in [each.starts]
        ]
        if values is None or move.scatter:
            for each, argument in zip(launches, packed, strict=True):
                self._compile(each.check)(each.check_blocks, 1, argument)
        for each, argument in zip(launches, packed, strict=True):
            self._compile(each.move)(each.move_blocks, 1, argument)
        self._mirrors.forget(table if move.scatter else data)

    def fault_log(self) -> FaultLog:
        return DeviceFaults(self.device, self._zeros)

    def box_command(self, move: BoxMove) -> BoxCommand:
        def command(tensor: int, staged: int, table: BoxTable, repeats: Repeats) -> None:
            unit = move.unit(tensor, staged, table.alignment, *repeats[1:])
            chunks = move.payload_bytes // unit * table.boxes * repeats.times
            head = [tensor, staged, table.buffer.pointer, *repeats[1:], chunks]
            argument = pack([*head, *arguments.divisor(table.boxes), *boxes.words(move, unit)])
            launcher = self._compile(boxes.source(move, unit, chunks >= arguments.WIDE_FROM))
            launcher(-(-chunks // (THREADS * boxes.CHUNKS_PER_THREAD)), 1, argument)

        return command

    def cube_command(self, kernel: CubeKernel) -> CubeCommand:
        return CubeLauncher(self.device, self._zeros, kernel)

    def gemm(self, shape: Gemm, out: Buffer, left: Buffer, right: Buffer) -> None:
        batch, m, n, k, first, stop, first_batch = shape
        if max(shape) >= 2**31:
            raise BackendError(f"cuBLAS takes sizes below 2**31, not {shape[:4]}; use more passes")
        item = self.gemm_dtype.itemsize
        # Read by columns, the row-major result is `right @ transpose(left)`.
        self.device.gemm(
            (batch, n, m, stop - first),
            self.gemm_dtype,
            Matrix(right.pointer + (first_batch * n * k + first) * item, k, n * k),
            Matrix(left.pointer + (first_batch * m * k + first) * item, k, m * k),
            Matrix(out.pointer + first_batch * m * n * 4, n, m * n),
        )

    def synchronize(self) -> None:
        self.device.synchronize()
