"""Profiles as tables, for a terminal or a notebook."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from accel_emu.errors import Site
from accel_emu.tables import Report, Table, as_html, as_text
from accel_emu.timing.timeline import ENGINES

if TYPE_CHECKING:
    from accel_emu.timing.profile import Profile

_MOST_ROWS = 12


def short(site: Site) -> Site:
    return Site(os.path.basename(site.file), site.line)


def _table(labels: int, heading: str, rows: list[Sequence[object]]) -> Report:
    more = [f"and {len(rows) - _MOST_ROWS:,} more"] * (len(rows) > _MOST_ROWS)
    return [Table(labels, [heading.split("|"), *rows[:_MOST_ROWS]]), *more] if rows else []


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def headline(p: "Profile") -> str:
    chips = f"{p.chips} {p.spec.name} chip{'s' * (p.chips > 1)}"
    return f"Estimate: {p.cycles:,} cycles ({_duration(p.seconds)}) on {chips}"


def of_profile(p: "Profile") -> Report:
    busy = ", ".join(f"{engine} {share:.0%}" for engine, share in p.utilisation.items())
    peak = f"; {100 * p.share_of_peak:.2g}% of peak multiplications" * bool(p.share_of_peak)
    report: Report = [
        f"{headline(p)}\nBusy: {busy}{peak}\n"
        f"Peak use of DM: {p.peak_dm_bytes:,} of {p.spec.dm_bytes:,} bytes a slice"
        + f"\nAssumed between chips: {p.spec.link_bytes_per_cycle:g} bytes a cycle"
        * p.uses_link
    ]
    report += _table(
        4,
        "line|operation|engine|route|calls|bytes|est. cycles|critical",
        [
            (short(line.site), *line[1:7], f"{line.critical_cycles / p.cycles:.0%}")
            for line in p.lines
            if line.cycles
        ],
    )
    report += [str(each._replace(site=short(each.site))) for each in p.advice]
    if any(line.engine == "cube" for line in p.lines):
        report.append("Cube kernels get counts, and no cycles.")
    heading = "line|action|memory|requests|bytes|bank conflicts|uncoalesced|sectors"
    return report + _table(3, heading, [(short(x.site), *x[1:]) for x in p.accesses])


class Comparison:
    """Two profiles. `speedup` is the first's estimated time over the second's."""

    def __init__(self, before: "Profile", after: "Profile") -> None:
        self.before, self.after, self.saving = before, after, before.cycles - after.cycles
        self.speedup = (before.seconds or 1e-9) / (after.seconds or 1e-9)

    def _report(self) -> Report:
        sides = self.before, self.after
        routes = [Counter[str]() for _ in sides]
        for cycles, side in zip(routes, sides, strict=True):
            for line in side.lines:
                cycles[f"{line.engine}, {line.route}"] += line.critical_cycles
        rows: list[Sequence[object]] = [
            ("cycles", *(side.cycles for side in sides)),
            *((f"  {x}", *(each[x] for each in routes)) for x in routes[0] + routes[1]),
            *((f"{x} busy", *(f"{side.utilisation[x]:.0%}" for side in sides)) for x in ENGINES),
            ("peak DM bytes", *(side.peak_dm_bytes for side in sides)),
        ]
        title = f"Estimate: the second runs at {self.speedup:.3g} times the speed of the first"
        return [title, Table(1, [("", "first", "second"), *rows])]

    def __repr__(self) -> str:
        return as_text(self._report())

    def _repr_html_(self) -> str:
        return as_html(self._report())
