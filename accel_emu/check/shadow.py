"""The shadow of a memory in a kernel that has clocks.

A cell has the stamp of its last write, and a list of the other accesses since. A node stands for
up to 32 agents at one time. Only an agent's latest access of a kind matters, so a list that has
doubled is cut back.

Any unit of a plane may be the one that touches an element of a matrix fragment. So such an access
stands for the whole plane, except against a fragment of the same role, which is dealt out alike.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from accel_emu.check.clocks import TIMES, Routine, bits, lowest
from accel_emu.check.state import KIND_BITS, MOST_EXPORTS, NODE_BYTES, WHOLE_PLANE, Hazard, Kind
from accel_emu.ir.builder import Index, Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import BOOL, I64, U32
from accel_emu.ir.records import Record

_SHORT, _MOST_GROUPS = 40, 2048
_CONFLICTS = {
    Kind.READ: [Kind.ATOMIC_WRITE],
    Kind.COPY_READ: [Kind.ATOMIC_WRITE],
    Kind.ATOMIC_WRITE: [Kind.READ, Kind.COPY_READ, Kind.DUPLICATE],
    Kind.WRITE: list(Kind)[:-1],
    Kind.COPY_WRITE: list(Kind)[:-1],
}
_CONFLICT_BITS = sum(1 << 8 * new + old for new, olds in _CONFLICTS.items() for old in olds)


class Access(NamedTuple):
    number_of_region: Value
    stamp: Value  # with the first of a group of 32 agents
    agents: Value  # a mask of that group
    clock: Value
    own: Value  # the mask of the plane's one unit that makes it; 0 if there are several
    needs_fence: Value | None = None
    is_identical: Callable[[Value], Value] | None = None  # whether a copy leaves a cell as it is


class Shadow(Routine):
    def node(self, number: Value) -> Value:
        address: Value = self.launch.nodes + number * NODE_BYTES
        return address

    def one_of(self, stamp: Value, agents: Value) -> Value:
        shift: Value = self.launch.agent_shift
        return stamp + (lowest(agents) << shift)

    def exported(self, stamp: Value) -> Value:
        """The clock of what its cube has released. Its `imports` is the first release's number."""
        cube = (stamp >> self.launch.cube_shift) - 1 & MOST_EXPORTS - 1
        clock: Value = self.launch.exports + cube * self.launch.width * 4
        return clock

    def unordered(self, access: Access, stamp: Value, agents: Value, offset: Index = 0) -> Value:
        """Those of a group's agents that the access is not ordered after."""
        b, launch, first = self.b, self.launch, self.agent_of(stamp)
        time, known = self.time_of(stamp).convert(U32).splat(PLANE_DIM), b.variable(I64)
        is_foreign, is_mine = self.is_foreign(stamp), first.equals(self.plane * PLANE_DIM)
        old_role, new_role = self.role_of(stamp), self.role_of(access.stamp)
        is_alike = old_role.equals(new_role) & is_mine & ~is_foreign
        agents = (is_alike | old_role.equals(0)).select(agents, WHOLE_PLANE)
        with b.when(~is_foreign):
            own = (is_alike | is_mine & new_role.equals(0)).select(access.own, 0)
            known.set(bits(self.known_group(access.clock, first + offset) >= time) | own)
        with b.otherwise(), b.when(launch.is_ordered > 0):
            theirs = self.exported(stamp)
            since = self.get(theirs, launch.imports)
            with b.when((since > 0) & (self.known(access.clock, launch.imports) >= since)):
                known.set(bits(b.load(TIMES, theirs, (first + offset) * 4) >= time))
        return agents & ~known.get()

    @contextmanager
    def nodes(self, head: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over a list. Gives each node's number, stamp and agents."""
        b, at = self.b, self.b.variable(I64, head)
        with b.forever() as done:
            number = at.get()
            b.leave(done, number.equals(0))
            node = self.node(number)
            at.set(b.load(U32, node, 12).convert(I64))
            yield number, b.load(I64, node, 0), b.load(U32, node, 8).convert(I64)

    def drop(self, number: Value) -> None:
        self.b.store(self.node(number), 12, self.launch.free_node.convert(U32))
        self.launch.free_node = number

    def touch(self, access: Access, cell: Value) -> None:
        b, region = self.b, self.region(access.number_of_region)
        last_write, listed = (self.within(region, name) + cell * 8 for name in ("writes", "reads"))
        kind, has_list = b.variable(I64, self.kind_of(access.stamp)), region.reads > 0
        head = b.variable(I64)
        with b.when(has_list):
            head.set(b.load(I64, listed, 0))
        first = head.get() & 0xFFFFFFFF
        # What an earlier cube did to shared memory has no bearing.
        is_stale = (region.is_shared > 0) & self.is_foreign(b.load(I64, self.node(first), 0))

        def race(stamp: Value, agents: Value, hazard: Hazard = Hazard.RACE) -> None:
            same = self.agent_of(stamp).equals(self.agent_of(access.stamp))
            others = access.agents & ~same.select(agents & 0 - agents, 0)
            later = self.one_of(access.stamp, (others > 0).select(others, access.agents))
            self.find(
                hazard, self.one_of(stamp, agents), later, region=access.number_of_region, cell=cell
            )

        old = b.load(I64, last_write, 0)
        with b.when((old > 0) & ~((region.is_shared > 0) & self.is_foreign(old))):
            lane = self.agent_of(old) & PLANE_DIM - 1
            group, writer = old - (lane << self.launch.agent_shift), self.number(1) << lane
            missing = self.unordered(access, group, writer)
            with b.when(missing > 0, is_rare=True):
                is_excused = b.variable(BOOL)
                with b.when(self.kind_of(old).equals(int(Kind.COPY_WRITE))):
                    if access.is_identical:
                        with (
                            b.when(kind.get().equals(int(Kind.COPY_WRITE))),
                            b.when(access.is_identical(cell)),
                        ):
                            kind.set(int(Kind.DUPLICATE))
                            is_excused.set(1)
                    with (
                        b.when(~self._writes(kind.get()) & ~is_stale),
                        self.nodes(first) as (_, stamp, agents),
                    ):
                        is_known = self.unordered(access, stamp, agents) < agents
                        is_excused.set(
                            is_excused.get()
                            | is_known & self.kind_of(stamp).equals(int(Kind.DUPLICATE))
                        )
                with b.when(~is_excused.get()):
                    race(group, missing)
            if access.needs_fence is not None:
                with (
                    b.otherwise(),
                    b.when(access.needs_fence),
                    b.when(self._lacks_fence(access, old, group, writer)),
                ):
                    race(group, writer, Hazard.NO_FENCE)

        writes = self._writes(kind.get())
        with (
            b.when(writes | is_stale | (region.has_atomics > 0)),
            self.nodes(first) as (number, stamp, agents),
        ):
            conflicts = (
                self.number(_CONFLICT_BITS) >> kind.get() * 8 + self.kind_of(stamp) & 1
            ) > 0
            with b.when(conflicts & ~is_stale):
                missing = self.unordered(access, stamp, agents)
                with b.when(missing > 0, is_rare=True):
                    race(stamp, missing)
            with b.when(writes | is_stale):
                self.drop(number)
        with b.when(writes):
            b.store(last_write, 0, self.one_of(access.stamp, access.agents))
            with b.when(first > 0):
                b.store(listed, 0, self.number(0))
        with b.otherwise(), b.when(has_list):
            stamp = access.stamp - self.kind_of(access.stamp) + kind.get()
            b.store(listed, 0, self._prepend(is_stale.select(0, head.get()), stamp, access.agents))

    @staticmethod
    def _writes(kind: Value) -> Value:
        return kind.equals(int(Kind.WRITE)) | kind.equals(int(Kind.COPY_WRITE))

    def _lacks_fence(self, access: Access, old: Value, group: Value, writer: Value) -> Value:
        """Either side may fence: the writer before it signals, or any unit that hears of it."""
        b, lacks, own = self.b, self.b.variable(BOOL), self.get(self.area("fences"), self.unit())
        with b.when(self.agent_of(old) < self.launch.fenced):
            fenced = access._replace(own=(own >= self.time_of(old)).select(self.mask, 0))
            unfenced = self.unordered(fenced, group, writer, self.launch.fenced)
            lacks.set((unfenced > 0) & ~(self.is_foreign(old) & (own > 0)))
        return lacks.get()

    def _prepend(self, head: Value, stamp: Value, agents: Value) -> Value:
        """A head holds the first node, the list's length, and how long it may grow."""
        b, launch, first = self.b, self.launch, head & 0xFFFFFFFF
        result, node = b.variable(I64, head), self.node(first)
        with b.when(b.load(I64, node, 0).equals(stamp)):
            b.store(node, 8, b.load(U32, node, 8) | agents.convert(U32))
        with b.otherwise(), b.block() as done:
            number = b.variable(I64, launch.free_node)
            with b.when(number.get() > 0):
                launch.free_node = b.load(U32, self.node(number.get()), 12)
            with b.otherwise():
                b.leave(done, launch.used_nodes + 1 >= launch.most_nodes)
                launch.used_nodes += 1
                number.set(launch.used_nodes)
            new = self.node(number.get())
            b.store(new, 0, stamp)
            b.store(new, 8, agents | first << 32)
            result.set(head - first + (1 << 32) + number.get())
            is_alone = (first > 0) & self.is_foreign(b.load(I64, node, 0))
            is_long = (head >> 32 & 0xFFFF) > (head >> 48) + _SHORT
            with b.when(
                is_long | is_alone & (launch.is_ordered + (head >> 48)).equals(0), is_rare=True
            ):
                result.set(self._cut_back(number.get()))
        return result.get()

    def _cut_back(self, first: Value) -> Value:
        """One access of a kind by another cube tells all, unless atomics may order cubes."""
        b, launch = self.b, self.launch
        seen, foreign = b.address(b.local(_MOST_GROUPS << KIND_BITS + 2)), b.address(b.local(64))
        self.fill(seen, launch.width)
        self.fill(foreign, self.number(1))
        length, previous = b.variable(I64), b.variable(I64)
        with self.nodes(first) as (number, stamp, agents):
            # No write is listed, so fragments can be counted in that place.
            kind = self.role_of(stamp).equals(0).select(self.kind_of(stamp), int(Kind.WRITE))
            left = b.variable(I64)
            with b.when(self.is_foreign(stamp)):
                count = self.get(foreign, kind)
                self.raise_to(foreign, kind, count + 1)
                left.set((count < 1 + launch.is_ordered * (_SHORT // 2)).select(agents, 0))
            with b.otherwise():
                at = (self.agent_of(stamp) >> 5 << KIND_BITS) + kind
                left.set(agents & ~self.get(seen, at))
                self.raise_to(seen, at, self.get(seen, at) | agents)
            with b.when(left.get() > 0):
                b.store(self.node(number), 8, left.get().convert(U32))
                length.set(length.get() + 1)
                previous.set(number)
            with b.otherwise():
                b.store(self.node(previous.get()), 12, b.load(U32, self.node(number), 12))
                self.drop(number)
        return first | length.get() << 32 | (length.get() > _SHORT).select(length.get(), 0) << 49


class UnitAccess(Shadow):
    """A plane's read, write or atomic. Lanes that read one place with one clock go together."""

    def __init__(self, is_fragment: bool) -> None:
        super().__init__()
        b = self.b
        indices, number, tag, size, count = self.take(5)
        region, stamp = self.region(number), self.stamp(self.plane * PLANE_DIM, tag)
        is_write = self.kind_of(tag).equals(int(Kind.WRITE))
        whole = nullcontext((self.mask, self._common_clock())) if is_fragment else None
        with whole or self.sharing(self.mask) as (part, clock):
            left = b.variable(I64, part)
            with b.forever() as done:
                now = left.get()
                b.leave(done, now.equals(0))
                index, first = b.load(I64, indices, lowest(now) * 8), now & 0 - now
                alike = bits(
                    b.load(I64.vector(PLANE_DIM), indices, 0).equals(index.splat(PLANE_DIM))
                )
                # An atomic must be judged against its own unit's plain accesses too.
                agents = (is_write | (region.has_atomics > 0)).select(first, alike & now)
                left.set(now & ~agents)
                access = Access(number, stamp, agents, clock, agents.equals(first).select(first, 0))
                self.span(access, region, index * size, size * count)

    def _common_clock(self) -> Value:
        """What every unit of the plane is ordered after."""
        b, slot, scratch = self.b, self.slot_of(self.unit()), self.area("scratch")
        is_shared = bits(self.slots().equals(slot.splat(PLANE_DIM))).equals(WHOLE_PLANE)
        with b.when(~is_shared):
            self.fill(scratch, self.launch.width * 4, -1)
            with self.sharing(self.mask) as (part, clock):
                unit = self.unit(part)
                by_others = self.get(scratch, unit)
                with b.loop(0, self.launch.width * 4, TIMES.nbytes) as at:
                    b.store(
                        scratch, at, b.load(TIMES, scratch, at).minimum(b.load(TIMES, clock, at))
                    )
                with b.when((part & part - 1).equals(0)):  # a unit follows all its own accesses
                    self.raise_to(scratch, unit, by_others)
        return is_shared.select(self.clock_in(slot), scratch)

    def span(self, access: Access, region: Record, offset: Value, nbytes: Value) -> None:
        cell = offset + region.bias >> region.shift
        with self.b.loop(cell, cell + (nbytes >> region.shift)) as each:
            self.touch(access, each)
