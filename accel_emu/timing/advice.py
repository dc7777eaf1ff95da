"""The lines of a program by their time, and what to change at the slow ones."""

from collections.abc import Iterable
from typing import NamedTuple

from accel_emu.errors import Site
from accel_emu.timing.cost import Waste
from accel_emu.timing.timeline import Task

_WORTH_SAYING = 0.05  # of the whole time
_NOUNS = {
    "HBM -> DM": "load",
    "DM -> HBM": "store",
    "HBM -> boxes": "load",
    "boxes -> HBM": "store",
}


class Line(NamedTuple):
    """All the runs of one operation at one line."""

    site: Site
    operation: str
    engine: str
    route: str
    calls: int
    nbytes: int  # over all chips
    cycles: int  # on its busiest chip
    critical_cycles: int  # those on the critical path


class Advice(NamedTuple):
    site: Site
    message: str
    saving: int  # estimated cycles; another path may become critical first

    def __str__(self) -> str:
        return f"{self.site}: {self.message} (saves up to {self.saving:,} cycles)"


def _key(task: Task) -> tuple[Site, str, str, str]:
    operation, engine, route, _, site = task.entry[0]
    return site, operation, engine, route


def lines_of(tasks: Iterable[Task], path: Iterable[Task]) -> list[Line]:
    """Those with most time on the critical path come first."""
    totals: dict[tuple[Site, str, str, str], list[int]] = {}
    busy: dict[tuple[Site, str, str, str], dict[tuple[int, ...], int]] = {}
    for task in tasks:
        total, by_chips = totals.setdefault(key := _key(task), [0, 0, 0]), busy.setdefault(key, {})
        if task.cost.chips[0] in task.chips:
            total[:2] = total[0] + 1, total[1] + task.entry[0][3]
        by_chips[task.chips] = by_chips.get(task.chips, 0) + task.end - task.start
    for task in path:
        totals[_key(task)][2] += task.end - task.start
    lines = [
        Line(*key, calls, nbytes, _busiest(busy[key]), critical)
        for key, (calls, nbytes, critical) in totals.items()
    ]
    return sorted(lines, key=lambda line: (-line.critical_cycles, -line.cycles))


def _busiest(by_chips: dict[tuple[int, ...], int]) -> int:
    cycles: dict[int, int] = {}
    for chips, count in by_chips.items():
        cycles |= {chip: cycles.get(chip, 0) + count for chip in chips}
    return max(cycles.values())


def advise(path: Iterable[Task], whole: int) -> list[Advice]:
    """Only the critical path can save time."""
    by_line: dict[tuple[Site, str, str, str], list[Task]] = {}
    for task in path:
        by_line.setdefault(_key(task), []).append(task)
    found = []
    for (site, _, engine, route), tasks in by_line.items():
        noun = _NOUNS.get(route, "move" if engine.endswith("dma") else "pass")
        savings: dict[tuple[str, str], float] = {}
        for cost in (task.cost for task in tasks):
            if isinstance(waste := cost.waste, Waste):
                savings[waste[:2]] = savings.get(waste[:2], 0) + cost.cycles - waste.best
        cycles, starts = sum(x.end - x.start for x in tasks), sum(x.cost.startup for x in tasks[1:])
        if starts > cycles / 3:
            finding = (
                f"starts {len(tasks):,} times, at {starts / (len(tasks) - 1):,.0f} cycles each,"
            )
            savings[finding, "do more in each"] = starts
        if savings:
            (finding, remedy), saving = max(savings.items(), key=lambda item: item[1])
            share = f"takes {cycles / whole:.0%} of the time"
            found.append(Advice(site, f"this {noun} {finding} and {share}; {remedy}", int(saving)))
    kept = (each for each in found if each.saving >= _WORTH_SAYING * whole)
    return sorted(kept, key=lambda each: -each.saving)
