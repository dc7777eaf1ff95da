"""Barriers and asynchronous copies, in compiled code. A copy waits in a list until it is needed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from accel_emu.backend.cpu import boxes
from accel_emu.backend.cpu.cubes.records import BARRIER, ENTRY, UNIT, Request
from accel_emu.backend.cpu.cubes.workspace_code import WorkspaceCode
from accel_emu.ir import cube_nodes, walk
from accel_emu.ir.builder import Index, Value
from accel_emu.ir.cube_nodes import SHARED_ALIGNMENT, CubeKernel
from accel_emu.ir.nodes import I32, I64
from accel_emu.ir.records import Record, record_at

# A map reaches the kernel as a block: the box kernel's address, and then its argument words.
MAP_WORDS = 40


class _List(NamedTuple):
    owner: Record
    prefix: str = ""

    @property
    def first(self) -> Value:
        first: Value = getattr(self.owner, f"{self.prefix}first")
        return first

    @property
    def last(self) -> Value:
        last: Value = getattr(self.owner, f"{self.prefix}last")
        return last

    def start_at(self, entry: Index) -> None:
        setattr(self.owner, f"{self.prefix}first", entry)

    def extend(self, first: Value, last: Value) -> None:
        b = first.builder
        with b.when(self.first.equals(0)):
            self.start_at(first)
        with b.otherwise():
            Record(ENTRY, self.last).next = first
        setattr(self.owner, f"{self.prefix}last", last)


class Copies:
    def __init__(self, space: WorkspaceCode, kernel: CubeKernel) -> None:
        self.space, self.b, self.kernel = space, space.b, kernel
        statements = walk.flatten(kernel.body)
        plain = [each.kind for each in statements if isinstance(each, cube_nodes.Copy)]
        stores = [
            each.barrier is None for each in statements if isinstance(each, cube_nodes.BoxCopy)
        ]
        self._has_plain, self._has_boxes = bool(plain), bool(stores)
        self._has_loose, self._has_stores = "loose" in plain, any(stores)

    def barrier(self, number: Value) -> Record:
        return record_at(BARRIER, self.space.base + self.space.areas.barriers, number)

    def _unit(self, number: Value) -> Record:
        return record_at(UNIT, self.space.base + self.space.areas.units, number)

    def begin_cube(self) -> None:
        areas, header = self.space.areas, self.space.header
        end = areas.shared if self._has_loose or self._has_stores else areas.units
        if end > areas.barriers:
            self.b.call(header.clear, self.space.base + areas.barriers, 0, end - areas.barriers)

    def end_cube(self) -> None:
        if self._has_plain or self._has_boxes:
            with self.b.loop(0, len(self.kernel.barriers)) as number:
                self._complete(_List(self.barrier(number)))
        for prefix, is_used in (("loose_", self._has_loose), ("stores_", self._has_stores)):
            if is_used:
                with self.b.loop(0, self.kernel.units) as number:
                    self._complete(_List(self._unit(number), prefix))

    def _advance(self, barrier: Record) -> None:
        with self.b.when((barrier.pending | barrier.outstanding | barrier.holds).equals(0)):
            barrier.phase, barrier.pending, barrier.expected = barrier.phase + 1, barrier.count, 0
            offset = barrier.address - self.space.base - self.space.areas.barriers
            self.space.hook("flip", divmod(offset, BARRIER.itemsize)[0])

    def operate(self, operation: str, unit: Value, number: Value, amount: Value) -> Value:
        b, barrier, amount = self.b, self.barrier(number), amount.convert(I64)
        result = b.variable(I64)
        if operation == "init":
            barrier.count = barrier.pending = amount
            barrier.outstanding = barrier.phase = barrier.expected = 0
        elif operation == "count":
            result.set(barrier.count)
        elif operation == "expect":
            barrier.outstanding += amount
            barrier.expected += amount
            result.set(barrier.outstanding)
            self._advance(barrier)
        elif operation == "arrive":
            result.set((amount > barrier.pending).select(-1, barrier.phase & 1))
            barrier.pending -= amount
            self._advance(barrier)
        elif self._has_loose:
            self._commit(barrier, self._unit(unit))
        return result.get().convert(I32)

    def _commit(self, barrier: Record, unit: Record) -> None:
        b, loose, before = self.b, _List(unit, "loose_"), unit.committed_to
        # A commit covers all of the unit's earlier copies, even those that another barrier holds.
        with b.when((before > 0) & ~before.equals(barrier.address)):
            other = Record(BARRIER, before)
            self._complete(_List(other), lambda _: other.holds.equals(0), other)
        unit.committed_to = barrier.address
        with b.when(loose.first > 0):
            Record(ENTRY, loose.last).holds = 1
            barrier.holds += 1
            _List(barrier).extend(loose.first, loose.last)
            loose.start_at(0)

    def _new_entry(self, into: _List) -> Record:
        header = self.space.header
        with self.b.when(header.free.equals(0), is_rare=True):
            self.space.ask(Request.ENTRIES)
        entry = Record(ENTRY, header.free)
        header.free = entry.next
        entry.next = entry.counted = entry.holds = entry.map = 0
        into.extend(entry.address, entry.address)
        return entry

    def start(self, kind: str, ends: Sequence[Value], number: Value, unit: Value) -> None:
        """`ends` are the target, the source, the bytes to copy and the bytes to write."""
        barrier = self.barrier(number)
        entry = self._new_entry(
            _List(self._unit(unit), "loose_") if kind == "loose" else _List(barrier)
        )
        entry.target, entry.source, entry.nbytes, entry.size = ends
        self._move(entry, is_start=True)
        if kind == "counted":
            entry.counted = ends[2]
        elif kind == "held":
            entry.holds = 1
            barrier.holds += 1

    def start_box(
        self, map: Value, nbytes: int, place: Sequence[Value], number: Value | None, unit: Value
    ) -> None:
        """`place` is the shared address, and then the box."""
        owner = self._unit(unit)
        entry = self._new_entry(
            _List(owner, "stores_") if number is None else _List(self.barrier(number))
        )
        entry.map, entry.counted = map, nbytes
        if number is None:
            entry.group = owner.groups
        # The swizzle counts from the stage, so that is put where its pattern starts.
        entry.target = place[0] & SHARED_ALIGNMENT - 1
        for at, word in enumerate([place[0] & -SHARED_ALIGNMENT, *place[1:]]):
            self.b.store(entry.field("box"), 8 * at, word.convert(I64))
        self._move(entry, is_start=True)

    def store_group(self, operation: str, pending: int, unit: Value) -> None:
        if not self._has_stores:
            return
        owner = self._unit(unit)
        if operation == "commit":
            owner.groups += 1
        else:
            self._complete(
                _List(owner, "stores_"), lambda entry: entry.group >= owner.groups - pending
            )

    def serve(self, number: Value) -> Value:
        """Completes a barrier's copies until its phase ends. Gives whether there were any."""
        barrier = self.barrier(number)
        phase, has_any = barrier.phase, _List(barrier).first > 0
        if self._has_plain or self._has_boxes:
            self._complete(_List(barrier), lambda _: barrier.phase > phase, barrier)
        return has_any

    def _complete(
        self,
        waiting: _List,
        until: Callable[[Record], Value] | None = None,
        barrier: Record | None = None,
    ) -> None:
        b, header = self.b, self.space.header
        with b.forever() as done:
            entry = Record(ENTRY, waiting.first)
            b.leave(done, entry.address.equals(0))
            if until:
                b.leave(done, until(entry))
            self._move(entry, is_start=False)
            if barrier:
                barrier.outstanding -= entry.counted
                barrier.holds -= entry.holds
                self._advance(barrier)
            waiting.start_at(entry.next)
            entry.next, header.free = header.free, entry.address

    def _move(self, entry: Record, is_start: bool) -> None:
        """Under the checker the bytes move at once: whoever could tell is reported anyway."""
        b, header = self.b, self.space.header
        if is_start != bool(self.kernel.hooks):
            return
        with b.when(entry.map.equals(0)):
            if self._has_plain:
                b.call(header.move, entry.target, entry.source, entry.nbytes)
                with b.when(entry.size > entry.nbytes):
                    b.call(header.clear, entry.target + entry.nbytes, 0, entry.size - entry.nbytes)
        with b.otherwise():
            if self._has_boxes:
                words = b.address(b.local(8 * MAP_WORDS))
                b.store(words, 0, b.load(I64.vector(MAP_WORDS), entry.map, 8))
                b.store(words, 8 * boxes.STAGED_WORD, self.space.base + self.space.areas.shared)
                b.store(words, 8 * boxes.TABLE_WORD, entry.field("box"))
                b.store(words, 8 * boxes.ORIGIN_WORD, entry.target)
                b.call(b.load(I64, entry.map, 0), words)
