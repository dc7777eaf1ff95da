"""Python's view of a cube's state at the moment of a finding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from accel_emu.check import state
from accel_emu.check.instrument import Place
from accel_emu.check.state import KIND_BITS, SITE_SHIFT, Kind
from accel_emu.check.watch import Watch
from accel_emu.errors import Site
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


class Snapshot:
    def __init__(
        self, watch: Watch, memory: Any, locate: Callable[[int], tuple[int, int, int]]
    ) -> None:
        self._watch, self._memory, self._locate = watch, memory, locate
        self._launch, self._layout = watch.launch, watch.checked.layout
        self._places = list(watch.checked.places)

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

    def _time(self, stamp: int) -> int:
        return self._field(stamp, "time_shift", "cube_shift")

    def _follows(self, unit: int, stamp: int, agent: int | None = None) -> bool:
        """Whether a unit is ordered after a stamp's time, of the stamp's agent or of another."""
        layout, agent = self._layout, self._agent(stamp) if agent is None else agent
        if not self._watch.checked.needs.has_clocks:
            return False
        slot = unit - unit % PLANE_DIM + int(self._memory[layout.at_slots + unit])
        clocks = layout.at_base, layout.at_clocks + slot * layout.width * 4
        times = (int(np.ndarray((), "u4", self._memory, at + 4 * agent)) for at in clocks)
        return agent == unit or max(times) >= self._time(stamp)

    def _groups(self, unit: int) -> Any:
        return np.ndarray(unit + 1, state.GROUPS, self._memory, self._layout.at_groups)[unit]
