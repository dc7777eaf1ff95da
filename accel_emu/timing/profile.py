"""`Profile`: the estimated time of all that a context does inside a `with` block."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

from accel_emu.errors import ArgumentError
from accel_emu.ir.tallies import Accesses, totalled
from accel_emu.machine.machine import Machine
from accel_emu.machine.spec import SPEEDS
from accel_emu.machine.trace import Entry
from accel_emu.tables import as_html, as_text
from accel_emu.timing import pictures, reports, trace_files
from accel_emu.timing.advice import Advice, Line, advise, lines_of
from accel_emu.timing.timeline import ENGINES, Task, TimedEvent, Timeline, without_gc

_T = TypeVar("_T")


def _result(method: Callable[[Any], _T]) -> "cached_property[_T]":
    """Is worked out when it is first asked for."""

    def find(self: "Profile") -> _T:
        if self._machine:
            raise ArgumentError("a profile has its figures once its `with` block has ended")
        with without_gc():
            return method(self)

    find.__doc__ = method.__doc__
    return cached_property(find)


class Profile:
    """Every figure is an estimate. Make one with `ctx.profile()`."""

    def __init__(self, machine: Machine, host: bool) -> None:
        self.spec, self.chips, self._with_host = machine.spec, machine.chips, host
        self._machine: Machine | None = machine
        self._log: list[Entry | Callable[[], list[Entry]]] = []

    def __enter__(self) -> Self:
        if not self._machine or any(log is self._log for log in self._machine.trace.logs):
            raise ArgumentError("a profile records once; call ctx.profile() for another")
        self._machine.trace.logs += (self._log,)
        return self

    def __exit__(self, *error: object) -> None:
        if self._machine:
            trace, self._machine = self._machine.trace, None
            trace.logs = tuple(log for log in trace.logs if log is not self._log)

    @_result
    def _entries(self) -> list[Entry]:
        return [entry for each in self._log for entry in (each() if callable(each) else (each,))]

    @_result
    def _timeline(self) -> Timeline:
        return Timeline(self._entries, self.spec, self.chips, self._with_host)

    @_result
    def _tasks(self) -> list[Task]:
        return self._timeline.tasks()

    @_result
    def _path(self) -> list[Task]:
        return self._timeline.critical_path()

    @property
    def cycles(self) -> int:
        """From the launch to the end, or 0 if the engines did nothing."""
        return self._timeline.cycles

    @property
    def seconds(self) -> float:
        return self.cycles / self.spec.clock_hz

    @property
    def peak_dm_bytes(self) -> int:
        """The most that the block's tensors take of a slice at once, in the program's order."""
        return self._timeline.peak_dm_bytes

    @_result
    def events(self) -> list[TimedEvent]:
        """One for each operation on each of its chips, in the program's order."""
        return [task.on(chip) for task in self._tasks for chip in task.chips]

    @_result
    def critical_path(self) -> list[TimedEvent]:
        """The events that set the time. Each starts as the one before ends."""
        return [task.on(task.chips[0]) for task in self._path]

    @_result
    def utilisation(self) -> dict[str, float]:
        """The share of the time for which each engine is busy, in the mean of all chips."""
        busy = dict.fromkeys((*ENGINES, "cube"), 0)
        for task in self._tasks:
            busy[task.cost.units[0]] += (task.end - task.start) * len(task.chips)
        return {engine: busy[engine] / (self.cycles * self.chips or 1) for engine in ENGINES}

    @_result
    def share_of_peak(self) -> float:
        """Its contractions' multiplications, over those that the chips could do in its time."""
        needed = sum(task.cost.peak_cycles * len(task.chips) for task in self._tasks)
        return needed / (self.cycles * self.chips or 1)

    @_result
    def uses_link(self) -> bool:
        """Whether chips exchange data, so that the estimate rests on an assumed bandwidth."""
        return any(task.cost.is_joint for task in self._tasks)

    @_result
    def lines(self) -> list[Line]:
        return lines_of(self._tasks, self._path)

    @_result
    def advice(self) -> list[Advice]:
        return advise(self._path, self.cycles)

    @_result
    def accesses(self) -> list[Accesses]:
        """What cube kernels did to memory, by line. These are counts, and not estimates."""
        launches = (entry[1] for entry in self._entries if entry[0][1] == "cube")
        return totalled(each for launch in launches for each in launch.accesses)

    def with_speeds(self, **constants: float) -> "Profile":
        """The same run under other constants of the cycle model, such as `link_bytes_per_cycle`."""
        if unknown := constants.keys() - SPEEDS:
            raise ArgumentError(f"{', '.join(unknown)} is not among {', '.join(SPEEDS)}")
        other = Profile.__new__(Profile)
        other.spec, other.chips = replace(self.spec, **constants), self.chips  # type: ignore[arg-type]
        other._log, other._with_host, other._machine = [*self._entries], self._with_host, None
        return other

    def compare(self, other: "Profile") -> reports.Comparison:
        """This one as the baseline, beside another."""
        if not isinstance(other, Profile):
            raise ArgumentError(f"a profile is compared with another, not {other!r:.60}")
        return reports.Comparison(self, other)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON in the Trace Event Format, which ui.perfetto.dev opens."""
        trace_files.save(self.events, self.critical_path, self.spec.clock_hz, path)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the timeline, saves it if there is a path, and gives matplotlib's figure."""
        return pictures.draw(self, path)

    def __repr__(self) -> str:
        if self._machine:
            return "Profile(recording)"
        return as_text(reports.of_profile(self))

    def _repr_html_(self) -> str | None:
        return None if self._machine else as_html(reports.of_profile(self))
