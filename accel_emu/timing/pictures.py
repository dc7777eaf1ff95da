"""A profile's timeline, with a row for each engine of each chip."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from accel_emu.plots.figures import Target, figure
from accel_emu.tables import printable
from accel_emu.timing.reports import headline, short
from accel_emu.timing.timeline import ENGINES, TimedEvent

if TYPE_CHECKING:
    from accel_emu.timing.profile import Profile

_MOST_CHIPS = 8
_LETTERS = 135  # that fit across the picture
_COLOURS = {
    "host -> HBM": "#bab0ac", "HBM -> host": "#8d827c", "HBM -> DM": "#76b7e8",
    "DM -> HBM": "#f5a35c", "HBM -> HBM": "#c49ad0", "DM -> DM": "#7fc97f", "DM -> TRF": "#edd561",
    "DM -> VRF": "#8fd3cc",
}  # fmt: skip
_CRITICAL = "#c1121f"


def _label(event: TimedEvent, whole: int) -> str:
    names = f"{event.operation}  {short(event.site)}", f"{event.operation} :{event.site.line}"
    room = event.cycles / whole * _LETTERS
    return printable(next((x for x in (*names, event.operation) if len(x) < room), ""))


def draw(p: "Profile", path: Target) -> Any:
    chips = sorted({event.chip for event in p.events if event.cycles})[:_MOST_CHIPS]
    events = [event for event in p.events if event.cycles and event.chip in chips]
    rows = sorted({(x.chip, x.engine) for x in events}, key=lambda x: (x[0], ENGINES.index(x[1])))
    heights = {row: number for number, row in enumerate(rows)}
    bars, critical = defaultdict(list), defaultdict(list)
    for event in events:
        bars[event.route, heights[event.chip, event.engine]].append((event.start, event.cycles))
    for event in p.critical_path:
        critical[heights.get((event.chip, event.engine), -1)].append((event.start, event.cycles))
    title = headline(p) + f"; the first {_MOST_CHIPS} are shown" * (p.chips > _MOST_CHIPS)
    with figure(title, 1.5 + 0.33 * len(rows), path) as made:
        plot, legend = made.subplots(), {}
        for (route, height), spans in bars.items():
            style = {"facecolor": _COLOURS.get(route, "0.7"), "edgecolor": "white"}
            edge = 0.6 * (len(spans) < 200)
            legend[route] = plot.broken_barh(spans, (height - 0.38, 0.66), linewidth=edge, **style)
        for height in critical.keys() - {-1}:
            line = plot.broken_barh(critical[height], (height + 0.3, 0.09), facecolor=_CRITICAL)
            legend["critical path"] = line
        for event in (each for each in events if each.cycles * _LETTERS > 4 * p.cycles):
            at = event.start + event.cycles / 2, heights[event.chip, event.engine] - 0.04
            plot.text(*at, _label(event, p.cycles), ha="center", va="center", size=8)
        names = [f"chip {chip} " * (p.chips > 1) + engine for chip, engine in rows]
        plot.set(xlim=(0, p.cycles or 1), ylim=(len(rows) - 0.4, -0.6), xlabel="estimated cycles")
        plot.set_yticks(range(len(rows)), names)
        plot.xaxis.set_major_formatter("{x:,.0f}")
        plot.spines[["top", "right"]].set_visible(False)
        if legend:
            made.legend(legend.values(), legend, loc="outside lower center", ncols=7, frameon=False)
    return made
