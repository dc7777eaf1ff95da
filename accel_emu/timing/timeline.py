"""A log, priced and scheduled on its chips."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from accel_emu.errors import Site
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import Entry
from accel_emu.timing.cost import Cost
from accel_emu.timing.hazards import Hazards
from accel_emu.timing.pricing import Pricing
from accel_emu.timing.schedule import schedule

ENGINES = ("pdma", "tdma", "main", "sub")
_UNITS = (*ENGINES, "vector", "cube")


class TimedEvent(NamedTuple):
    """One chip's part in an operation. Its cycles are estimates."""

    operation: str
    engine: str
    route: str
    chip: int
    start: int
    end: int
    nbytes: int  # the operation's, shared evenly among its chips
    site: Site

    @property
    def cycles(self) -> int:
        return self.end - self.start


class Task(NamedTuple):
    """An entry on some chips, which all run it at the same time."""

    entry: Entry
    cost: Cost
    chips: tuple[int, ...]
    start: int
    end: int

    def on(self, chip: int) -> TimedEvent:
        operation, engine, route, nbytes, site = self.entry[0]
        chips = self.cost.chips
        share, excess = divmod(nbytes, len(chips))
        share += excess * (chip == chips[0])
        return TimedEvent(operation, engine, route, chip, self.start, self.end, share, site)


@contextmanager
def without_gc() -> Iterator[None]:
    """The collector would walk these millions of small objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Timeline:
    """Chips that take part in the same operations have one schedule, which is found once."""

    def __init__(self, entries: Sequence[Entry], spec: ChipSpec, chips: int, host: bool) -> None:
        self._entries, self._first = entries, round(spec.launch_cycles)
        self._costs = [*map(Pricing(spec, chips, host), entries)]
        hazards = Hazards(entries, spec)
        self.peak_dm_bytes = hazards.peak_dm_bytes
        sets = {cost.chips for cost in {id(cost): cost for cost in self._costs}.values()}
        kinds: dict[tuple[bool, ...], list[int]] = {}
        for chip in range(chips):
            kinds.setdefault(tuple(chip in each for each in sets), []).append(chip)
        self._groups = [tuple(group) for kind, group in kinds.items() if any(kind)]
        self._places: dict[int, list[tuple[tuple[int, ...], ...]]] = {}
        self._spread(hazards)
        self._starts, self._causes = schedule(self._cycles, self._units, self._waits)
        self._ends = [*map(int.__add__, self._starts, self._cycles)]
        busy = max(self._ends, default=0)
        self.cycles = busy and self._first + busy + round(spec.finish_cycles)

    def _places_of(self, cost: Cost) -> list[tuple[tuple[int, ...], ...]]:
        """For each task of an operation: its groups, its chips and its units."""
        if (places := self._places.get(id(cost))) is None:
            own = [n for n, group in enumerate(self._groups) if group[0] in cost.chips]
            places = self._places[id(cost)] = [
                (
                    tuple(part),
                    tuple(chip for n in part for chip in self._groups[n]),
                    tuple(n * len(_UNITS) + _UNITS.index(x) for n in part for x in cost.units),
                )
                for part in ([own] if cost.is_joint else [[n] for n in own])
            ]
        return places

    def _spread(self, hazards: Hazards) -> None:
        """Makes a task of each node for each group. A chip waits only for what it took part in."""
        self._numbers, self._cycles = list[int](), list[int]()
        self._chips, self._units = list[tuple[int, ...]](), list[tuple[int, ...]]()
        groups, barriers = tuple(range(len(self._groups))), set(hazards.barriers)
        joins, barrier = [((n,), (), ()) for n in groups], [(groups, (), ())]
        self._waits = [] if len(groups) > 1 else hazards.waits
        tasks: list[dict[int, int]] = [{} for _ in groups]  # by group, then by node
        for node, number in enumerate(hazards.numbers):
            places: Sequence[tuple[tuple[int, ...], ...]] = barrier if node in barriers else joins
            cycles = 0
            if number >= 0:
                places, cycles = self._places_of(cost := self._costs[number]), round(cost.cycles)
            for part, chips, units in places:
                if len(groups) > 1:
                    found = {tasks[n].get(each, -1) for n in part for each in hazards.waits[node]}
                    self._waits.append(tuple(found - {-1}))
                    for n in part:
                        tasks[n][node] = len(self._numbers)
                self._numbers.append(number)
                self._cycles.append(cycles)
                self._chips.append(chips)
                self._units.append(units)

    def _task(self, index: int) -> Task:
        number, first = self._numbers[index], self._first
        start, end = first + self._starts[index], first + self._ends[index]
        return Task(self._entries[number], self._costs[number], self._chips[index], start, end)

    def tasks(self) -> list[Task]:
        """In the program's order."""
        return [self._task(index) for index, number in enumerate(self._numbers) if number >= 0]

    def critical_path(self) -> list[Task]:
        path, index = [], max(range(len(self._ends)), key=self._ends.__getitem__, default=-1)
        while index >= 0:
            if self._numbers[index] >= 0:
                path.append(self._task(index))
            index = self._causes[index]
        return path[::-1]
