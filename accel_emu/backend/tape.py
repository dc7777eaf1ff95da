"""A back end that notes the commands which it passes on, and the flat list that they become."""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from accel_emu.backend.base import (
    Backend,
    BoxCommand,
    BoxMove,
    BoxTable,
    Buffer,
    Command,
    Fault,
    FaultLog,
    Gemm,
    Operand,
    Repeats,
    RowMove,
)
from accel_emu.backend.rows import sides
from accel_emu.errors import ArgumentError
from accel_emu.ir.program import Program
from accel_emu.layout.dtypes import Array
from accel_emu.layout.plan import Plan
from accel_emu.layout.symbols import Ledger, present


class Step(NamedTuple):
    """Buffers are numbered slots, and numbers are places in a ledger."""

    new: list[tuple[int, int, int]]  # slots to allocate first, with their bytes and those skipped
    command: Command
    operands: list[tuple[int, int]]
    scalars: list[int]
    dead: list[int]  # slots that nothing needs afterwards


class Tape:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.steps: list[Step] = []
        self.buffers: list[Buffer | None] = []  # only the constants are filled in
        self.written: set[int] = set()
        self.is_opaque = False  # whether the host looked at data, so that the steps may differ
        self.box_commands = 0
        self._slots: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()
        self._real: WeakKeyDictionary[Buffer, Buffer] = WeakKeyDictionary()
        self._new: list[tuple[int, int, int]] = []

    def _admit(self, buffer: Buffer, kept: Buffer | None = None) -> Buffer:
        self._slots[buffer] = len(self.buffers)
        self.buffers.append(kept)
        return buffer

    def argument(self, buffer: Buffer) -> Buffer:
        """A second name for a buffer, by which its one tensor's commands can be told apart."""
        alias = self._admit(copy.copy(buffer))
        self._real[alias] = buffer
        return alias

    def allocated(self, buffer: Buffer) -> None:
        self._new.append((len(self.buffers), buffer.nbytes, buffer.skipped))
        self._admit(buffer)

    def constant(self, buffer: Buffer) -> None:
        if buffer not in self._slots:
            self._admit(buffer, buffer)

    def real(self, buffer: Buffer) -> Buffer:
        return self._real.get(buffer, buffer)

    def slot_of(self, buffer: Buffer | None) -> int:
        if buffer is None or buffer not in self._slots:
            raise ArgumentError(
                "a replayed function cannot see this tensor change; pass it as an argument, "
                "alone or in a tuple, a list or a dict"
            )
        return self._slots[buffer]

    def at(self, address: int) -> Operand | None:
        known = (x for x in self._slots if 0 <= address - x.pointer - x.skipped < x.nbytes)
        return next(((buffer, address - buffer.pointer) for buffer in known), None)

    def run(
        self, command: Command, operands: Sequence[Operand], scalars: Sequence[int], written: int
    ) -> None:
        place_of = self.ledger.place_of
        slots = [(self.slot_of(buffer), place_of(origin)) for buffer, origin in operands]
        self.steps.append(Step(self._new, command, slots, [*map(place_of, scalars)], []))
        self._new = []
        self.written.add(slots[written][0])
        real = [(self.real(buffer), present(origin)) for buffer, origin in operands]
        command(real, [*map(present, scalars)])

    def close(self, kept: set[int]) -> None:
        """`kept` are the slots that outlive the steps."""
        self.ledger.is_open = False
        self.steps.append(Step(self._new, lambda operands, scalars: None, [], [], []))
        last = {slot: step for step in self.steps for slot, *_ in (*step.new, *step.operands)}
        for slot, step in last.items():
            if slot not in kept:
                step.dead.append(slot)


class _Local(threading.local):
    tape: Tape | None = None


local = _Local()


def _taped(command: Command, written: int = 0) -> Command:
    def run(operands: Sequence[Operand], scalars: Sequence[int]) -> None:
        if local.tape:
            local.tape.run(command, operands, scalars, written)
        else:
            command(operands, scalars)

    return run


class _Recorder:
    """Notes on this thread's tape, if it has one. Caches keep its commands, so it outlives them."""

    map, zero, upload = Backend.map, Backend.zero, Backend.upload

    def __init__(self, real: Backend) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def allocate(self, nbytes: int) -> Buffer:
        return self.allocate_part(nbytes, 0)

    def allocate_part(self, nbytes: int, skipped: int) -> Buffer:
        buffer = self._real.allocate_part(nbytes, skipped)
        if local.tape:
            local.tape.allocated(buffer)
        return buffer

    def recorded(self, command: Command) -> Command:
        return _taped(command)

    def depends_on_data(self) -> None:
        if local.tape:
            local.tape.is_opaque = True

    def from_host(self, array: Array) -> tuple[Buffer, tuple[int, ...]]:
        buffer, strides = self._real.from_host(array)
        if local.tape:
            local.tape.constant(buffer)
        return buffer, strides

    def zero_and_one(self) -> Buffer:
        buffer = self._real.zero_and_one()
        if local.tape:
            local.tape.constant(buffer)
        return buffer

    def _looking(self, look: Callable[[Buffer], Array], buffer: Buffer) -> Array:
        if not local.tape:
            return look(buffer)
        local.tape.is_opaque = True
        return look(local.tape.real(buffer))

    def to_host(self, buffer: Buffer) -> Array:
        return self._looking(self._real.to_host, buffer)

    def index_values(self, buffer: Buffer) -> Array:
        return self._looking(self._real.index_values, buffer)

    def overwriting(self, buffer: Buffer) -> None:
        _taped(lambda operands, _: self._real.overwriting(operands[0][0]))([(buffer, 0)], ())

    def command(self, plan: Plan, program: Program) -> Command:
        return _taped(self._real.command(plan, program))

    def gemm(self, shape: Gemm, *buffers: Buffer) -> None:
        def multiply(operands: Sequence[Operand], _: Sequence[int]) -> None:
            self._real.gemm(shape, *[buffer for buffer, _ in operands])

        _taped(multiply)([(buffer, 0) for buffer in buffers], ())

    def move_rows(
        self, move: RowMove, operands: Sequence[Operand], fault: Fault, log: FaultLog
    ) -> None:
        def run(given: Sequence[Operand], _: Sequence[int]) -> None:
            self._real.move_rows(move, given, fault, log)

        _taped(run, sides(move.scatter)[0])(operands, ())

    def box_command(self, move: BoxMove) -> BoxCommand:
        command = self._real.box_command(move)

        def run(tensor: int, staged: int, table: BoxTable, repeats: Repeats) -> None:
            def again(operands: Sequence[Operand], _: Sequence[int]) -> None:
                in_tensor, in_stage = (buffer.pointer + offset for buffer, offset in operands)
                command(in_tensor, in_stage, table, repeats)

            tape, addresses = local.tape, (int(tensor), int(staged))
            found = [operand for each in addresses if tape and (operand := tape.at(each))]
            if tape and len(found) == len(addresses):
                tape.box_commands += 1
                tape.run(again, found, (), written=0 if move.store else 1)
                return
            if tape:
                tape.is_opaque = True
            command(*addresses, table, repeats)

        return run


@cache
def recorder(real: Backend) -> Backend:
    return cast(Backend, _Recorder(real))
