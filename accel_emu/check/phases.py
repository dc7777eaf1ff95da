"""The routines for barriers.

A unit's clock says how many of a barrier's phases it knows to have ended. An operation is judged
by that, and not by how far the barrier happens to have got, so no verdict rests on the schedule.
"""

from accel_emu.check.clocks import Routine, bits, lowest
from accel_emu.check.state import Hazard, Kind
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I64, U32


class Phases:
    def __init__(self, r: Routine, number: Value) -> None:
        self.r, self.number, self.state = r, number, r.barrier(number)
        self.agent, clock = r.launch.phases + number, r.launch.width * 4
        self.arrived = self.state.address + 128
        self.ended = self.arrived + clock
        self.holds = self.ended + clock  # what each unit last did that a later arrival must follow
        self.waits = self.holds + r.launch.loose * 8  # each plane's last

    def known(self, clock: Value) -> Value:
        return self.r.known(clock, self.agent).maximum(self.state.origin)

    def enter(self, tag: Value) -> Value:
        """A unit does something that counts towards the current phase. Gives its stamp."""
        r, stamp = self.r, self.r.stamp(self.r.unit(), tag)
        with r.b.when(self.known(r.clock_in(r.slot_of(r.unit()))) < self.state.flips, is_rare=True):
            r.find(Hazard.TOO_EARLY, self.state.last_arrival, stamp, barrier=self.number)
        return stamp

    def refuse_excess(self) -> None:
        state = self.state
        with self.r.b.when(state.pending.equals(0) & (state.issued > state.expected), is_rare=True):
            self.r.find(
                Hazard.EXCESS_BYTES, state.last_arrival, state.last_copy, barrier=self.number
            )

    def hold(self, stamp: Value) -> None:
        self.r.b.store(self.holds, self.r.unit() * 8, stamp)


def init(r: Routine) -> None:
    number, count, tag = r.take(3)
    state = r.barrier(number)
    # Phases are counted on through a second init, so that old knowledge stays old.
    flips = r.is_foreign(state.last_arrival).select(0, state.flips)
    r.fill(state.address, r.launch.barrier_bytes)
    state.flips = state.origin = flips
    state.count = state.pending = count
    state.last_arrival = r.stamp(r.unit(), tag)


def arrive(r: Routine) -> None:
    number, count, tag = r.take(3)
    phases, clock = Phases(r, number), r.clock_in(r.slot_of(r.unit()))
    state = phases.state
    state.last_arrival = phases.enter(tag)
    state.pending -= count
    phases.refuse_excess()
    with r.b.when(~(state.joined.equals(clock) & state.version.equals(r.cube.version))):
        r.join(phases.arrived, clock)
        state.joined, state.version = clock, r.cube.version
    r.publish(phases.arrived, r.mask)
    r.tick()


def expect(r: Routine) -> None:
    number, nbytes, tag = r.take(3)
    phases = Phases(r, number)
    with r.b.when(nbytes > 0):
        stamp = phases.enter(tag)
        with r.b.when(phases.state.expected <= phases.state.issued):  # else the phase is held open
            phases.hold(stamp)
        phases.state.expected += nbytes


def commit(r: Routine) -> None:
    number, _, tag = r.take(3)
    phases = Phases(r, number)
    phases.hold(phases.enter(tag))
    with r.b.when(r.launch.fenced > r.launch.loose):
        r.raise_to(phases.arrived, r.launch.loose + r.unit(), r.cube.now)
    r.tick()


def flip(r: Routine) -> None:
    b, (number,) = r.b, r.take(1)
    phases = Phases(r, number)
    state, last = phases.state, phases.state.last_arrival
    with b.loop(0, r.launch.units) as unit:
        held = b.load(I64, phases.holds, unit * 8)
        with b.when(r.time_of(held) > r.known(phases.arrived, unit), is_rare=True):
            r.find(Hazard.TOO_LATE, last, held, barrier=number)
    with b.loop(0, r.launch.planes) as plane:
        # A plane's lanes wait as one, so it is enough that one of them is heard from.
        wait = b.load(I64, phases.waits, plane * 8)
        time = r.time_of(wait).convert(U32).splat(PLANE_DIM)
        with b.when(
            bits(r.known_group(phases.arrived, plane * PLANE_DIM) >= time).equals(0), is_rare=True
        ):
            r.find(Hazard.LAPPED, last, wait, barrier=number)
    state.expected = state.issued = 0
    state.flips, state.pending = state.flips + 1, state.count
    r.raise_to(phases.arrived, phases.agent, state.flips)
    r.join(phases.ended, phases.arrived, keeps=False)


def wait(r: Routine) -> None:
    """After a wait has passed. Its stamp's kind is READ if it saw a phase end, and else OTHER."""
    b, (numbers, tag) = r.b, r.take(2)
    left = b.variable(I64, r.mask)
    with b.forever() as done:
        b.leave(done, left.get().equals(0))
        number = b.load(I64, numbers, lowest(left.get()) * 8)
        alike = left.get() & bits(
            b.load(I64.vector(PLANE_DIM), numbers, 0).equals(number.splat(PLANE_DIM))
        )
        left.set(left.get() & ~alike)
        phases = Phases(r, number)
        with r.sharing(alike) as (part, clock):
            behind = phases.state.flips - phases.known(clock)
            stamp = r.stamp(r.unit(part), tag)
            b.store(phases.waits, r.plane * 8, stamp - (behind > 0).select(r.number(Kind.OTHER), 0))
            with b.when(behind > 1, is_rare=True):
                r.find(Hazard.WRONG_PHASE, phases.state.last_arrival, stamp, barrier=number)
            with b.when(behind > 0):
                r.join(r.private(part, clock), phases.ended)
