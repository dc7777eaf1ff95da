"""Turns a finding into an error that says both places, the state of things, and the likely fix."""

from collections.abc import Callable, Sequence
from typing import Any

from accel_emu.check.instrument import BARRIER_REGION, FIRST_ARGUMENT_REGION
from accel_emu.check.snapshot import Access, Snapshot
from accel_emu.check.state import (
    FIRST_READ_CODE,
    NEVER_WRITTEN,
    Hazard,
)
from accel_emu.check.transfers import SHARED_REGION
from accel_emu.check.watch import Watch
from accel_emu.errors import BarrierError, EmulatorError, RaceError, Site, UndefinedValueError
from accel_emu.ir.cube_nodes import PLANE_DIM


class Report(Snapshot):
    """`memory` is the cube's state, and `causes` name the undefined cells of HBM tensors."""

    def __init__(
        self,
        watch: Watch,
        memory: Any,
        locate: Callable[[int], tuple[int, int, int]],
        causes: Sequence[tuple[str, Site]],
    ) -> None:
        super().__init__(watch, memory, locate)
        self._causes = causes
        self._stamps = int(self._launch["earlier"]), int(self._launch["later"])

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
            return self._how_to_cover(facts)
        if (number := self._barrier_of(stamp)) is None:
            return [], "call commit_copy_async on a barrier, and wait on that first"
        facts["barrier"] = barrier = self._barrier(number)
        parity = (self._time(stamp) - 1 - int(self._record(number)["origin"])) % 2
        facts["wait"] = idle = self._idle_wait(number, later and later.unit)
        lines = [f"the wait at {idle} did not wait: it passed on an earlier phase"] * bool(idle)
        fix = f"wait for parity {parity} of {barrier.name} first"
        if later and not idle and earlier.unit is not None and self._follows(earlier.unit, stamp):
            fix = f"unit {earlier.unit} has waited for it; sync after that wait, or {fix}"
        return lines, fix

    def _how_to_cover(self, facts: dict[str, Any]) -> tuple[list[str], str]:
        """For a TMA store. Its time is the number of its group."""
        (_, _, _, unit, writes), later = facts["earlier"], facts["later"]
        groups, group = self._groups(unit), self._time(self._stamps[0])
        wait = "tma_group_wait" if writes else "tma_group_wait_read"
        then = ", then sync" * bool(later and later.unit != unit)
        if group > groups["committed"]:
            return [], f"have unit {unit} commit the store and cover it with {wait}(0){then}"
        if group <= groups["written" if writes else "read"]:
            return [], f"unit {unit} has waited for the store; sync after that wait"
        if group > groups["committed_at_wait"]:
            return [], f"have unit {unit} cover it with {wait}({groups['committed'] - group}){then}"
        facts["wait"] = site = self._place(int(groups["wait"])).site
        fault = "waits only for its source to be read" if group <= groups["read"] else "is too weak"
        needed = groups["committed_at_wait"] - group
        return [f"the wait at {site} {fault}"], f"make that wait {wait}({needed}){then}"

    def _how_to_order_cubes(self, earlier: Access) -> str:
        if not self._launch["is_ordered"]:
            return "cubes run in any order; give each its own elements, or use atomics"
        if earlier.action == "TMA store":
            return "an atomic orders the store only once tma_group_wait has covered it"
        return (
            "an atomic orders only what its own unit follows; have both cubes use one location, "
            "with a sync_cube() before the release and after the acquire"
        )

    def _how_to_order_units(self, earlier: Access, later: Access) -> str:
        plane, stamp = (earlier.unit or 0) // PLANE_DIM, self._stamps[0]
        if earlier.site == later.site and earlier.action == later.action:
            return "let one unit write each element, or sync the cube between the writes"
        if later.unit is not None and later.unit // PLANE_DIM == plane:
            return "put sync_plane() or sync_cube() between them"
        for peer in range(plane * PLANE_DIM, (plane + 1) * PLANE_DIM):
            if later.unit is not None and self._follows(later.unit, stamp, peer):
                return f"unit {peer} signals only for itself; put sync_plane() before it does"
        return "put sync_cube() between them, or have one arrive where the other waits"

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
            fix = self._how_to_order_cubes(earlier)
        elif self._agent(self._stamps[0]) >= self._layout.loose:
            more, fix = self._how_to_wait(facts)
            lines += more
        else:
            fix = self._how_to_order_units(earlier, later)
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
        if hazard is Hazard.TOO_EARLY and self._follows(later.unit, self._stamps[0]):
            return [f"{this} starts on a phase, but no wait has seen {earlier} end the last"], (
                "a barrier needs a wait between its phases; add one, or raise the count if there "
                "are too many arrivals"
            )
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
