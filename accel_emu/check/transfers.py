"""The routines for asynchronous copies.

A copy is judged when it starts, with its unit's clock, and leaves the stamps of an agent of its
own. Those are ordered before a unit only once it has waited for them.
"""

from accel_emu.check import orders
from accel_emu.check.clocks import Routine
from accel_emu.check.marks import marked, unmarked
from accel_emu.check.phases import Phases
from accel_emu.check.shadow import Access, Shadow
from accel_emu.check.state import FIRST_READ_CODE, GROUPS, MAP, Hazard, Kind
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import BOOL, I64, U8
from accel_emu.ir.records import Record, record_at
from accel_emu.layout import traversal
from accel_emu.layout.traversal import CHUNK, RowAxis, Start

COPY_KINDS = "held", "counted", "loose"
SHARED_REGION = 0


class Transfer(Shadow):
    """Consecutive bytes, of which the source gives `nbytes`. The rest of `size` are filled in."""

    def __init__(self) -> None:
        super().__init__()
        b, clock = self.b, self.clock_in(self.slot_of(self.unit()))
        *sides, needs_fence, is_exact = self.take(10)
        (stamp, source, origin, nbytes), (_, target, to, size) = sides[:4], sides[4:]
        ends = [self.region(each) for each in (source, target)]
        old, new = (
            x.data + self.cube.shared * x.is_shared + at
            for x, at in zip(ends, (origin, to), strict=True)
        )

        def is_identical(cell: Value) -> Value:
            same, first = b.variable(BOOL, 1), (cell << ends[1].shift) - ends[1].bias - to
            end = (first + (self.number(1) << ends[1].shift)).minimum(nbytes * is_exact)
            with b.loop(first, end) as at:
                same.set(same.get() & b.load(U8, old, at).equals(b.load(U8, new, at)))
            return same.get()

        with b.loop(0, 2) as side:
            whole, number, offset, count = (
                side.equals(0).select(*pair) for pair in zip(sides[:4], sides[4:], strict=True)
            )
            region, lane = self.region(number), self.agent_of(whole) & PLANE_DIM - 1
            group, agents = whole - (lane << self.launch.agent_shift), self.number(1) << lane
            access = Access(number, group, agents, clock, self.mask, needs_fence > 0, is_identical)
            cell = offset + region.bias >> region.shift
            with b.when(region.writes > 0), b.loop(cell, cell + (count >> region.shift)) as each:
                self.touch(access, each)

        codes, mirror = ((x.undefined > 0).select(self.within(x, "undefined"), 0) for x in ends)
        marks = [each.convert(U8) for each in (self.cube.source_mark, self.cube.target_mark)]
        worst = b.variable(U8)
        with b.when((codes | mirror) > 0), b.loop(0, size) as at:
            code = b.variable(U8)
            with b.when((codes > 0) & (at < nbytes)):
                code.set(unmarked(b.load(U8, codes, origin + at), marks[0]))
            worst.set(worst.get().maximum(code.get()))
            with b.when(mirror > 0):
                b.store(mirror, to + at, marked(code.get(), marks[1]))
        least = (mirror > 0).select(self.number(FIRST_READ_CODE), 1)
        with b.when(
            ends[1].is_shared.equals(0) & (worst.get().convert(I64) >= least), is_rare=True
        ):
            later = self.stamp(self.unit(), self.below(stamp, self.launch.agent_shift))
            self.find(Hazard.UNDEFINED, worst.get().convert(I64), later, region=source, cell=origin)


def mark_copy(r: Routine) -> None:
    r.cube.source_mark, r.cube.target_mark = r.take(2)


def _on_barrier(r: Routine, number: Value, tag: Value, nbytes: Value | None) -> tuple[Value, Value]:
    """The agent and the time of a copy that reports its bytes, or else holds the phase open."""
    phases = Phases(r, number)
    phases.state.last_copy = stamp = phases.enter(tag)
    if nbytes is None:
        phases.hold(stamp)
    else:
        phases.state.issued += nbytes
        phases.refuse_excess()
    return phases.agent, phases.state.flips + 1


def _owe(r: Routine, ledgers: Value, agent: Value, stamp: Value) -> None:
    with r.each_bit(ledgers) as number:
        r.b.store(orders.ledger(r, number)[2], agent * 8, stamp)


def _groups(r: Routine) -> Record:
    return record_at(GROUPS, r.area("groups"), r.unit())


def _tagged(tag: Value, kind: Kind) -> Value:
    return tag - int(Kind.OTHER) + int(kind)


def copy(r: Routine) -> None:
    b, (number, to, origin, nbytes, size, tag, kind, target, source, ledgers) = r.b, r.take(10)
    agent, time = b.variable(I64, r.launch.loose + r.unit()), b.variable(I64, r.cube.now)
    with b.when(size > 0):
        for which, counted in enumerate((None, nbytes)):
            with b.when(kind.equals(which)):
                for variable, value in zip(
                    (agent, time), _on_barrier(r, number, tag, counted), strict=True
                ):
                    variable.set(value)
        read, write = (
            r.stamp(agent.get(), _tagged(tag, each), time.get())
            for each in (Kind.COPY_READ, Kind.COPY_WRITE)
        )
        _owe(r, ledgers, agent.get(), write)
        needs_fence = kind.equals(COPY_KINDS.index("counted")).convert(I64)
        r.call("transfer", read, source, origin, nbytes, write, target, to, size, needs_fence, 1)


def box(r: Routine, axes: int) -> None:
    """A TMA load, or with a barrier below 0 a store."""
    b, (number, address, column, *flat) = r.b, r.take(3 + 3 * axes)
    tag, which, ledgers = r.take(3)
    map, is_store = record_at(MAP, r.launch.maps, which), number < 0
    agents, time = (
        [b.variable(I64, x + r.unit()) for x in (r.launch.sources, r.launch.targets)],
        b.variable(I64),
    )
    with b.when(is_store):
        time.set(_groups(r).committed + 1)
    with b.otherwise():
        agent, phase = _on_barrier(r, number, tag, map.rows * map.row_bytes)
        for variable, value in zip((*agents, time), (agent, agent, phase), strict=True):
            variable.set(value)
    kinds = Kind.COPY_READ, Kind.COPY_WRITE
    read, write = (
        r.stamp(x.get(), _tagged(tag, kind), time.get())
        for x, kind in zip(agents, kinds, strict=True)
    )
    _owe(r, ledgers, agents[0].get(), read)

    words = [b.load(I64, map.field("axes"), 8 * at) for at in range(4 * axes)]
    walk = [RowAxis(*words[at : at + 4]) for at in range(0, len(words), 4)]
    starts = [Start(*flat[at : at + 3]) for at in range(0, len(flat), 3)]
    with b.loop(0, map.rows) as row:
        offset, is_inside = traversal.locate(walk, starts, row)
        with b.loop(0, map.row_bytes, CHUNK) as along:
            at = column + along
            count = (is_inside & (at >= 0)).select((map.extent - at).maximum(0).minimum(CHUNK), 0)
            staged = address + row * map.pitch + along
            in_stage = [
                r.number(SHARED_REGION),
                staged ^ (staged & map.swizzle) >> 3,
                is_store.select(count, CHUNK),
            ]
            in_tensor = [map.region, offset + at, count]
            source, target = (
                [is_store.select(*pair) for pair in zip(x, y, strict=True)]
                for x, y in ((in_stage, in_tensor), (in_tensor, in_stage))
            )
            r.call("transfer", read, *source, write, *target, 1, map.is_exact)


def commit_group(r: Routine) -> None:
    _groups(r).committed += 1


def wait_group(r: Routine) -> None:
    (pending, has_written, tag), groups = r.take(3), _groups(r)
    complete, own = groups.committed - pending, r.clock_in(r.slot_of(r.unit()))
    groups.wait, groups.committed_at_wait = tag, groups.committed
    groups.read = groups.read.maximum(complete)
    groups.written = groups.written.maximum(complete * has_written)
    with r.b.when(complete > 0):
        clock = r.private(r.mask, own)
        r.raise_to(clock, r.launch.sources + r.unit(), complete)
        r.raise_to(clock, r.launch.targets + r.unit(), complete * has_written)
