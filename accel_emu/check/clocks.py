"""What every routine of the checker stands on: stamps, clocks and findings.

The units of a plane share one clock until they learn different things. What they all know since
the last `sync_cube` is kept once, in the base clock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accel_emu.check.state import (
    BARRIER,
    CUBE,
    KIND_BITS,
    LAUNCH,
    REGION,
    REMEMBERED,
    ROUTINES,
    SITE_SHIFT,
    Hazard,
)
from accel_emu.ir.builder import Builder, Index, Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I64, U8, U32, Type
from accel_emu.ir.records import Record, record_at

TIMES, _SLOTS = U32.vector(PLANE_DIM), U8.vector(PLANE_DIM)


def bits(mask: Value) -> Value:
    return mask.bitcast(Type("u", mask.type.lanes)).convert(I64)


def lanes(word: Value) -> Value:
    return word.convert(U32).bitcast(Type("b", 1))


def lowest(word: Value) -> Value:
    return word.convert(U32).apply("trailing_zeros").convert(I64)


class Routine:
    """Its words are the launch's state, the cube's, a plane, a mask of its lanes, and its own."""

    def __init__(self) -> None:
        self.b = b = Builder()
        self.launch, self.cube = Record(LAUNCH, b.scalar()), Record(CUBE, b.scalar())
        self.plane, self.mask = b.scalar(), b.scalar()

    def take(self, count: int) -> list[Value]:
        return [self.b.scalar() for _ in range(count)]

    def number(self, value: Index) -> Value:
        return self.b.constant(I64, value if isinstance(value, Value) else int(value))

    def area(self, name: str) -> Value:
        address: Value = self.cube.address + getattr(self.launch, f"at_{name}")
        return address

    def unit(self, mask: Value | None = None) -> Value:
        return self.plane * PLANE_DIM + lowest(self.mask if mask is None else mask)

    def region(self, number: Value) -> Record:
        return record_at(REGION, self.launch.regions, number)

    def within(self, region: Record, name: str) -> Value:
        """One of a region's arrays, or 0 if it has none."""
        address: Value = getattr(region, name) + self.cube.address * region.is_shared
        return address

    def barrier(self, number: Value) -> Record:
        return Record(BARRIER, self.area("barriers") + number * self.launch.barrier_bytes)

    def call(self, name: str, *arguments: Index) -> None:
        b, head = self.b, [0, 1, self.launch.address, self.cube.address, self.plane, self.mask]
        words = b.address(b.local(8 * (len(head) + len(arguments))))
        for at, word in enumerate([*head, *arguments]):
            b.store(words, 8 * at, self.number(word))
        b.call(b.load(I64, self.launch.field("routines"), 8 * ROUTINES.index(name)), words)

    def stamp(self, agent: Index, tag: Index, time: Value | None = None) -> Value:
        launch, time = self.launch, self.cube.now if time is None else time
        stamp: Value = (
            self.cube.number + 1 << launch.cube_shift
            | time.minimum(launch.most_time) << launch.time_shift
            | self.number(agent) << launch.agent_shift
            | tag
        )
        return stamp

    def time_of(self, stamp: Value) -> Value:
        time: Value = stamp >> self.launch.time_shift & self.launch.most_time
        return time

    def agent_of(self, stamp: Value) -> Value:
        agent: Value = self.below(stamp, self.launch.time_shift) >> self.launch.agent_shift
        return agent

    def below(self, stamp: Value, shift: Value) -> Value:
        return stamp & (self.number(1) << shift) - 1

    def is_foreign(self, stamp: Value) -> Value:
        cube: Value = stamp >> self.launch.cube_shift
        return ~cube.equals(self.cube.number + 1)

    @staticmethod
    def kind_of(stamp: Value) -> Value:
        return stamp & (1 << KIND_BITS) - 1

    @staticmethod
    def role_of(stamp: Value) -> Value:
        """Not 0 for a fragment's load or store."""
        return stamp & (1 << SITE_SHIFT) - (1 << KIND_BITS)

    def tick(self) -> None:
        """Time stops at its limit, after which a race may be missed but none is made up."""
        self.cube.now = (self.cube.now + 1).minimum(self.launch.most_time)

    def find(self, hazard: Hazard, earlier: Value, later: Value, **facts: Index) -> None:
        b, launch = self.b, self.launch
        tags = [self.below(each, launch.agent_shift) for each in (earlier, later)]
        at = divmod((tags[0] * 40503 + tags[1]) * 12 + int(hazard), REMEMBERED)[1]
        with b.when(launch.hazard.equals(0) & b.load(U8, launch.remembered, at).equals(0)):
            b.store(launch.remembered, at, b.constant(U8, 1))
            launch.hazard, launch.earlier, launch.later = hazard, earlier, later
            for name, value in facts.items():
                setattr(launch, name, value)

    @contextmanager
    def each_bit(self, word: Value) -> Iterator[Value]:
        left = self.b.variable(I64, word)
        with self.b.forever() as done:
            now = left.get()
            self.b.leave(done, now.equals(0))
            left.set(now & now - 1)
            yield lowest(now)

    def get(self, clock: Value, agent: Index) -> Value:
        return self.b.load(U32, clock, self.number(agent) * 4).convert(I64)

    def raise_to(self, clock: Value, agent: Index, time: Value) -> None:
        self.b.store(
            clock, self.number(agent) * 4, self.get(clock, agent).maximum(time).convert(U32)
        )

    def known(self, clock: Value, agent: Value) -> Value:
        return self.get(clock, agent).maximum(self.get(self.area("base"), agent))

    def known_group(self, clock: Value, first: Value) -> Value:
        """The times of 32 agents."""
        own, shared = (self.b.load(TIMES, each, first * 4) for each in (clock, self.area("base")))
        return own.maximum(shared)

    def join(
        self, target: Value, source: Value, count: Value | None = None, keeps: bool = True
    ) -> None:
        b = self.b
        with b.loop(0, (self.launch.width if count is None else count) * 4, TIMES.nbytes) as at:
            times = b.load(TIMES, source, at)
            b.store(target, at, times.maximum(b.load(TIMES, target, at)) if keeps else times)

    def fill(self, address: Value, nbytes: Value, word: Index = 0) -> None:
        """Up to the next multiple of 64 bytes."""
        with self.b.loop(0, nbytes, 64) as at:
            self.b.store(address, at, self.number(word).convert(U32).splat(16))

    def slots(self, plane: Value | None = None) -> Value:
        return self.b.load(
            _SLOTS, self.area("slots"), (self.plane if plane is None else plane) * PLANE_DIM
        )

    def clock_in(self, slot: Value, plane: Value | None = None) -> Value:
        number = (self.plane if plane is None else plane) * PLANE_DIM + slot.convert(I64)
        clock: Value = self.area("clocks") + number * self.launch.width * 4
        return clock

    def slot_of(self, unit: Value) -> Value:
        return self.b.load(U8, self.area("slots"), unit)

    @contextmanager
    def sharing(self, mask: Value, plane: Value | None = None) -> Iterator[tuple[Value, Value]]:
        """A loop over the parts of a mask that share a clock. Gives each part and its clock."""
        plane, left = self.plane if plane is None else plane, self.b.variable(I64, mask)
        with self.b.forever() as done:
            self.b.leave(done, left.get().equals(0))
            slot = self.slot_of(plane * PLANE_DIM + lowest(left.get()))
            part = left.get() & bits(self.slots(plane).equals(slot.splat(PLANE_DIM)))
            left.set(left.get() & ~part)
            yield part, self.clock_in(slot, plane)

    def private(self, part: Value, source: Value) -> Value:
        """Gives some lanes a copy of a clock, which no other lane has and they may change."""
        b, slots = self.b, self.slots()
        taken = lanes(part).select(0, b.constant(TIMES, 1) << slots.convert(U32))
        while (count := taken.type.lanes // 2) > 0:
            taken = b.shuffle([taken], range(count)) | b.shuffle([taken], range(count, 2 * count))
        own, taken = self.slot_of(self.unit(part)).convert(I64), taken.convert(I64)
        slot = (taken >> own & 1).equals(0).select(own, lowest(~taken))
        clock = self.clock_in(slot)
        with b.when(~clock.equals(source)):
            self.join(clock, source, keeps=False)
        chosen: Any = lanes(part).select(slot.convert(U8).splat(PLANE_DIM), slots)
        b.store(self.area("slots"), self.plane * PLANE_DIM, chosen)
        self.cube.version += 1
        return clock

    def publish(self, target: Value, mask: Value, plane: Value | None = None) -> None:
        """Adds what some lanes have done themselves to a clock."""
        b, first = self.b, (self.plane if plane is None else plane) * (PLANE_DIM * 4)
        b.store(target, first, self.cube.now.convert(U32).splat(PLANE_DIM), mask=lanes(mask))
        with b.when(self.launch.phases > self.launch.fenced):
            at = first + self.launch.fenced * 4
            fences = b.load(TIMES, self.area("fences"), first).maximum(b.load(TIMES, target, at))
            b.store(target, at, fences, mask=lanes(mask))
