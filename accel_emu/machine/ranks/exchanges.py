"""A copy whose cells change ranks: a local plan, and messages through host memory."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from accel_emu.backend.base import Backend, Operand
from accel_emu.backend.select import select
from accel_emu.ir.program import Program
from accel_emu.layout.dtypes import Array
from accel_emu.layout.placement import Placement, address
from accel_emu.layout.plan import Plan
from accel_emu.machine.ranks import wires
from accel_emu.machine.ranks.link import Link
from accel_emu.machine.ranks.wires import Message

MESSAGE_BYTES = 1 << 23  # which bounds the staging buffers, and keeps within MPI's counts


class End(NamedTuple):
    """The target or the source."""

    backend: Backend
    bits: int
    placement: Placement
    held: tuple[range, ...]  # its positions on each rank


@lru_cache(maxsize=4096)
def crosses(plan: Plan, targets: tuple[range, ...], sources: tuple[range, ...]) -> bool:
    parts = (
        wires.part_of(wires.route_of(plan), *each) for each in zip(targets, sources, strict=True)
    )
    return sum(part.cells for part in parts) < plan.cells


class Exchange:
    """`starts` are the positions that the plan counts from, in the target and in the source."""

    def __init__(
        self, plan: Plan, ends: tuple[End, End], operands: Sequence[Operand], starts: Sequence[int]
    ) -> None:
        (self._target, self._source), self._start = ends, starts[0]
        self._route, offset = address(wires.route_of(plan), 1, self._source.placement, starts[1])
        self._to, self._from = operands[0], (operands[1][0], operands[1][1] + offset)
        self._bits = min(end.bits for end in ends)

    def _part(self, receiver: int, sender: int) -> Plan:
        return wires.part_of(self._route, self._target.held[receiver], self._source.held[sender])

    def _messages(self, receiver: int, sender: int) -> list[Message]:
        return wires.messages(self._part(receiver, sender), 8 * MESSAGE_BYTES // self._bits)

    def _written(self, plan: Plan, start: int) -> tuple[Plan, Operand]:
        plan, offset = address(plan, 0, self._target.placement, self._start + start)
        return plan, (self._to[0], self._to[1] + offset)

    def _nbytes(self, message: Message) -> int:
        return -(-message.cells * self._bits // 8)

    def _in_place(
        self, end: End, plan: Plan, column: int, operand: Operand, cells: int
    ) -> Array | None:
        """The host's bytes themselves, if a message needs no packing."""
        is_plain = end.backend.runs_host_arrays and end.bits == self._bits >= 8
        if not is_plain or not (starts := wires.run_start(plan, cells)):
            return None
        first = operand[0].pointer + (operand[1] + starts[column]) * end.bits // 8
        return np.asarray((ctypes.c_uint8 * (cells * end.bits // 8)).from_address(first))

    def _packed(self, message: Message) -> Array:
        end, source = self._source, (self._from[0], self._from[1] + message.source_start)
        if (run := self._in_place(end, message.pack, 1, source, message.cells)) is not None:
            return run
        buffer = end.backend.allocate(self._nbytes(message))
        end.backend.map(message.pack, Program((self._bits, end.bits)), [(buffer, 0), source])
        return end.backend.to_host(buffer)

    def _room(self, message: Message) -> tuple[Array, bool]:
        """Where a message arrives, and whether it must then be unpacked."""
        plan, target = self._written(message.unpack, message.target_start)
        if (run := self._in_place(self._target, plan, 0, target, message.cells)) is not None:
            return run, False
        host = select("cpu")
        return host.to_host(host.allocate(self._nbytes(message))), True

    def _unpack(self, message: Message, data: Array) -> None:
        (plan, target), end = self._written(message.unpack, message.target_start), self._target
        source = end.backend.from_host(data)[0]
        end.backend.map(plan, Program((end.bits, self._bits)), [target, (source, 0)])

    def copy_own(self, rank: int) -> None:
        target, source = self._target, self._source
        if target.backend.name == source.backend.name:
            plan, operand = self._written(self._part(rank, rank), 0)
            target.backend.map(plan, Program((target.bits, source.bits)), [operand, self._from])
            return
        for message in self._messages(rank, rank):
            self._unpack(message, self._packed(message))

    def swap(self, link: Link) -> None:
        """In each round every rank sends to the one so far ahead, so none waits in a circle."""
        for distance in range(1, link.size):
            ahead, behind = (link.rank + distance) % link.size, (link.rank - distance) % link.size
            turns = self._messages(ahead, link.rank), self._messages(link.rank, behind)
            for sent, due in zip_longest(*turns):
                room, is_staged = self._room(due) if due else (None, False)
                link.swap(self._packed(sent) if sent else None, ahead, room, behind)
                if room is not None and is_staged:
                    self._unpack(due, room)
