"""Turns a finding into an error that says both places, the state of things, and the likely fix."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from accel_emu.check import state
from accel_emu.check.instrument import BARRIER_REGION, FIRST_ARGUMENT_REGION, Place
from accel_emu.check.state import (
    FIRST_READ_CODE,
    KIND_BITS,
    NEVER_WRITTEN,
    SITE_SHIFT,
    Hazard,
    Kind,
)
from accel_emu.check.transfers import SHARED_REGION
from accel_emu.check.watch import Watch
from accel_emu.errors import BarrierError, EmulatorError, RaceError, Site, UndefinedValueError
from accel_emu.ir.cube_nodes import PLANE_DIM

_READS = Kind.READ, Kind.ATOMIC_LOAD, Kind.COPY_READ


class Access(NamedTuple):
    """One side of a finding. For a copy, `unit` started it, if that is still known."""

    site: Site
    action: str
    cube: tuple[int, int, int]
    unit: int | None
    writes: bool

    def __str__(self) -> str:
        return f"the {self.action} at {self.site}" + f" by unit {self.unit}" * (
            self.unit is not None
        )


class BarrierState(NamedTuple):
    name: str
    phase: int  # how many have ended
    pending: int
    expected: int
    issued: int  # bytes

    def __str__(self) -> str:
        return (
            f"{self.name} is in phase {self.phase}, with {self.pending} "
            f"arrival{'s' * (self.pending != 1)} pending, {self.expected:,} bytes expected and "
            f"{self.issued:,} on their way"
        )


class Report:
    """`memory` is the cube's state, and `causes` name the undefined cells of HBM tensors."""

    def __init__(
        self,
        watch: Watch,
        memory: Any,
        locate: Callable[[int], tuple[int, int, int]],
        causes: Sequence[tuple[str, Site]],
    ) -> None:
        self._watch, self._memory, self._locate, self._causes = watch, memory, locate, causes
        self._launch, self._layout = watch.launch, watch.checked.layout
        self._places = list(watch.checked.places)
        self._stamps = int(self._launch["earlier"]), int(self._launch["later"])

    def _field(self, stamp: int, low: str, high: str) -> int:
        return stamp % (1 << int(self._launch[high])) >> int(self._launch[low])

    def _agent(self, stamp: int) -> int:
        return self._field(stamp, "agent_shift", "time_shift")

    def _place(self, stamp: int) -> Place:
        return self._places[stamp % (1 << int(self._launch["agent_shift"])) >> SITE_SHIFT]

    def _barrier_of(self, stamp: int) -> int | None:
        number = self._agent(stamp) - self._layout.phases
        return number if 0 <= number < self._layout.sources - self._layout.phases else None

    def _record(self, number: int) -> Any:
        at = self._layout.at_barriers + number * self._layout.barrier_bytes
        return np.ndarray((), state.BARRIER, self._memory, at)

    def _access(self, stamp: int) -> Access:
        (site, action, _), layout, agent = self._place(stamp), self._layout, self._agent(stamp)
        cube = self._locate((stamp >> int(self._launch["cube_shift"])) - 1)
        unit: int | None = (
            agent if agent < layout.sources else agent - layout.sources
        ) % layout.loose
        if (number := self._barrier_of(stamp)) is not None:
            last = int(self._record(number)["last_copy"])
            unit = self._agent(last) if last and self._access(last).cube == cube else None
        return Access(site, action, cube, unit, stamp % (1 << KIND_BITS) not in _READS)

    def _barrier(self, number: int) -> BarrierState:
        record = self._record(number)
        counts = (int(record[name]) for name in ("pending", "expected", "issued"))
        name = str(self._watch.checked.original.barriers[number])
        return BarrierState(name, int(record["flips"] - record["origin"]), *counts)

    def _idle_wait(self, number: int, unit: int | None) -> Site | None:
        """The last wait of a unit's plane on a barrier, if it passed without seeing a phase end."""
        layout = self._layout
        end = layout.at_barriers + (number + 1) * layout.barrier_bytes
        stamp = int(
            np.ndarray(PLANE_DIM, "i8", self._memory, end - 8 * PLANE_DIM)[(unit or 0) // PLANE_DIM]
        )
        return self._place(stamp).site if stamp % (1 << KIND_BITS) == Kind.OTHER else None

    def _buffer(self, subject: Any) -> tuple[str, range, str]:
        """Its name, the bytes of it that the finding is about, and those in words."""
        number, cell = int(self._launch["region"]), int(self._launch["cell"])
        region, kernel = self._watch.regions[number], self._watch.checked.original
        offset, size = (
            (cell << int(region["shift"])) - int(region["bias"]),
            1 << int(region["shift"]),
        )
        if number == BARRIER_REGION:
            return str(kernel.barriers[offset]), range(8), str(kernel.barriers[offset])
        if number == SHARED_REGION:
            holding = [each for each in kernel.allocations if offset in each.span]
            origin = next((each for each in holding if each in (subject or ())), holding[0])
            name, offset, size = str(origin), offset - origin.span.start, origin.item_bytes
        else:
            extent = self._watch.extents[number - FIRST_ARGUMENT_REGION]
            name, offset, size = extent.name, offset - (extent.start - extent.pointer), extent.item
        first = offset // size * size
        return (
            name,
            range(first, first + size),
            f"element {offset // size} of {name} (bytes {first} to {first + size - 1})",
        )

    def error(self) -> EmulatorError:
        hazard = Hazard(int(self._launch["hazard"]))
        facts: dict[str, Any] = dict.fromkeys(
            ["earlier", "later", "buffer", "bytes", "barrier", "wait"]
        )
        for name, stamp in zip(("earlier", "later"), self._stamps, strict=True):
            if stamp >> int(self._launch["cube_shift"]):
                facts[name] = self._access(stamp)
        kind: type[EmulatorError]
        if hazard is Hazard.UNDEFINED:
            kind, (lines, fix) = UndefinedValueError, self._undefined(facts)
        elif hazard in (Hazard.RACE, Hazard.NO_FENCE):
            kind, (lines, fix) = RaceError, self._race(hazard, facts)
        elif hazard in (Hazard.IN_FLIGHT_AT_END, Hazard.IN_FLIGHT_AT_FREE):
            kind, (lines, fix) = RaceError, self._in_flight(facts)
        else:
            kind, (lines, fix) = BarrierError, self._misuse(hazard, facts)
        sides = [each for each in (facts["later"], facts["earlier"]) if each]
        facts.setdefault("other_site", sides[-1].site)
        lines += [str(facts["barrier"])] * bool(facts["barrier"])
        return kind(
            "\n  ".join([f"in cube {sides[0].cube}, {lines[0]}", *lines[1:], fix]),
            sides[0].site,
            hazard=hazard.name.lower(),
            fix=fix,
            cube=sides[0].cube,
            unit=sides[0].unit,
            **facts,
        )

    def _how_to_wait(self, facts: dict[str, Any]) -> tuple[list[str], str]:
        """For the earlier access, which is a copy's."""
        earlier, later, stamp = facts["earlier"], facts["later"], self._stamps[0]
        if earlier.action == "TMA store":
            wait = "tma_group_wait" if earlier.writes else "tma_group_wait_read"
            fix = f"have unit {earlier.unit} commit the store and cover it with {wait}"
            return [], fix + ", then sync" * bool(later and later.unit != earlier.unit)
        if (number := self._barrier_of(stamp)) is None:
            return [], "call commit_copy_async on a barrier, and wait on that first"
        facts["barrier"] = barrier = self._barrier(number)
        time = self._field(stamp, "time_shift", "cube_shift")
        parity = (time - 1 - int(self._record(number)["origin"])) % 2
        facts["wait"] = idle = self._idle_wait(number, later and later.unit)
        lines = [f"the wait at {idle} did not wait: it passed on an earlier phase"] * bool(idle)
        return lines, f"wait for parity {parity} of {barrier.name} first"

    def _race(self, hazard: Hazard, facts: dict[str, Any]) -> tuple[list[str], str]:
        earlier, later = facts["earlier"], facts["later"]
        facts["buffer"], facts["bytes"], where = self._buffer(self._place(self._stamps[1]).subject)
        unit = f" by unit {later.unit}" * (later.unit is not None)
        lines = [f"this {later.action}{unit} {'changes' if later.writes else 'takes'} {where}"]
        if hazard is Hazard.NO_FENCE:
            lines.append(f"there has been no proxy fence since {earlier}")
            return lines, "call cube.sync_async_proxy_shared() between the write and the next sync"
        cube = f" of cube {earlier.cube}" * (earlier.cube != later.cube)
        lines.append(
            f"{earlier}{cube} may still be {'writing' if earlier.writes else 'reading'} it"
        )
        if any(each.action.startswith("cmma") for each in (earlier, later)):
            lines.append("any unit of a plane may be the one that moves an element of a fragment")
        if cube:
            fix = "cubes run in any order; give each its own elements, or use atomics"
        elif self._agent(self._stamps[0]) >= self._layout.loose:
            more, fix = self._how_to_wait(facts)
            lines += more
        elif earlier.site == later.site and earlier.action == later.action:
            fix = "let one unit write each element, or sync the cube between the writes"
        elif later.unit is not None and earlier.unit // PLANE_DIM == later.unit // PLANE_DIM:
            fix = "put sync_plane() or sync_cube() between them"
        else:
            fix = "put sync_cube() between them, or have one arrive where the other waits"
        return lines, fix

    def _in_flight(self, facts: dict[str, Any]) -> tuple[list[str], str]:
        facts["earlier"] = facts["earlier"]._replace(writes=False)
        subject = self._place(self._stamps[1] or self._stamps[0]).subject
        facts["buffer"] = " or ".join(sorted(map(str, [x for x in subject if x.span] or subject)))
        lines, fix = self._how_to_wait(facts)
        event = f"{facts['buffer']} is freed" if facts["later"] else "the kernel ends"
        return [f"{event} while {facts['earlier']} may still be in flight", *lines], fix

    def _misuse(self, hazard: Hazard, facts: dict[str, Any]) -> tuple[list[str], str]:
        earlier, later = facts["earlier"], facts["later"]
        if hazard is Hazard.DIVERGENT_SYNC:
            text = f"unit {later.unit} is at this {later.action}, "
            text += f"but unit {earlier.unit} went round it"
            text += ", and reaches it in a later pass" * (earlier.action == later.action)
            return [text], "move the sync out of the branch or the loop that only some units take"
        facts["barrier"] = barrier = self._barrier(int(self._launch["barrier"]))
        this = f"this {later.action} by unit {later.unit}"
        text, fix = {
            Hazard.TOO_EARLY: (
                f"{this} may count towards the phase before, which {earlier} ended unseen by it",
                "there are too many arrivals for the count, or a wait is missing before this",
            ),
            Hazard.TOO_LATE: (
                f"the phase may end before {this}, since {earlier} does not come after it",
                "do this before the unit's arrival",
            ),
            Hazard.LAPPED: (
                f"{this} may miss its phase, since {earlier} can end the next one first",
                "check the parity, and have the waiter signal before the barrier is used again",
            ),
            Hazard.WRONG_PHASE: (
                f"{this} may pass on an earlier phase than the one that {earlier} ended",
                "wait for every phase in turn, with the parity `phase & 1`",
            ),
            Hazard.EXCESS_BYTES: (
                f"{this} brings more bytes than are expected, after {earlier}",
                f"expect {barrier.issued:,} bytes, before the last arrival",
            ),
        }[hazard]
        return [text], fix

    def _undefined(self, facts: dict[str, Any]) -> tuple[list[str], str]:
        code, later, reads = self._stamps[0], facts["later"], self._watch.checked.first_reads
        facts["earlier"], is_copy = None, later.action.startswith(("TMA", "memcpy"))
        fix = "write it first, or keep the value from being used with `if` or cube.select"
        if code < FIRST_READ_CODE:
            cause, facts["origin"] = self._causes[code - 1]
        elif code == NEVER_WRITTEN:
            self._launch["cell"] >>= self._watch.checked.shared_shift
            facts["buffer"], facts["bytes"], where = self._buffer(
                self._place(self._stamps[1]).subject
            )
            cause, facts["origin"] = f"memory that nothing has written, near {where}", later.site
        else:
            read: Any = reads[code - FIRST_READ_CODE]
            facts["buffer"], facts["origin"] = (
                " or ".join(sorted(map(str, read.subject))),
                read.site,
            )
            cause = (
                f"the read at {read.site} of a part of {facts['buffer']} that nothing has written"
            )
        facts["other_site"] = facts["origin"]
        role = f"an output, through this {later.action}" if is_copy else later.action
        return [
            f"unit {later.unit}, an undefined value reaches {role}",
            f"it comes from {cause}",
        ], fix
