"""For each axis of a tensor, which of its coordinates lie in each slice and at each position."""

import math
from typing import Any, NamedTuple

import numpy as np

from accel_emu.layout.dtypes import Array
from accel_emu.layout.expression import Axis, axes_of
from accel_emu.layout.mapping import Mapping, concatenate
from accel_emu.machine.shape import SPATIAL
from accel_emu.plots.figures import Target, figure

_MOST_ROWS, _MOST_COLUMNS, _MOST_NUMBERED = 64, 256, 32
_PADDING = "0.85"


class _Panel(NamedTuple):
    title: str
    rows: str
    columns: str
    shape: tuple[int, int]
    stride: int  # the positions from one column to the next
    clusters: int = 0  # in each chip, if the rows are clusters

    def cells(self, whole: Mapping, first: int) -> list[list[Any]]:
        height, width = min(self.shape[0], _MOST_ROWS), min(self.shape[1], _MOST_COLUMNS)
        starts = (row * self.shape[1] for row in range(height))
        first *= self.columns in SPATIAL  # a tile of the chips or the slices
        rows = ([(at + x) * self.stride - first for x in range(width)] for at in starts)
        return [[None if at < 0 else whole.map(at) for at in row] for row in rows]


def _panels(levels: dict[str, Mapping]) -> list[_Panel]:
    spatial = {name: levels[name].size for name in SPATIAL if name in levels}
    inner = concatenate(*(each for name, each in levels.items() if name not in SPATIAL))
    width = inner.shape[-1] if inner.shape[-1] > 1 else inner.size
    holder = "" if not spatial else " of the first " + [*spatial][-1]
    shape = inner.size // width, width
    panels = [
        _Panel(f"at each position{holder}", f"position // {width}", f"position % {width}", shape, 1)
    ]
    if math.prod(spatial.values()) > 1:
        *outer, last = spatial
        shape = math.prod(spatial[name] for name in outer), spatial[last]
        rows, clusters = ", ".join(outer), spatial.get("cluster", 0)
        panels.insert(
            0, _Panel(f"at the start of each {last}", rows, last, shape, inner.size, clusters)
        )
    return panels


def _coordinates(cells: list[list[Any]], axis: Axis) -> Array:
    return np.array(
        [[x.get(axis.name, 0) if isinstance(x, dict) else np.nan for x in row] for row in cells]
    )


def _draw_panel(plot: Any, panel: _Panel, values: Array, axis: Axis) -> None:
    top = max(1, np.nanmax(values, initial=0))
    plot.set_facecolor(_PADDING)
    image = plot.imshow(values, "viridis", vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    plot.figure.colorbar(image, pad=0.01).ax.locator_params("y", integer=True, nbins=4)
    shown = f" ({values.shape} of {panel.shape} shown)" * (values.shape != panel.shape)
    plot.set(title=f"{axis.name} {panel.title}{shown}", xlabel=panel.columns, ylabel=panel.rows)
    plot.locator_params(integer=True, min_n_ticks=1)
    if panel.clusters:
        plot.yaxis.set_major_formatter(
            lambda y, _: "{:.0f}, {:.0f}".format(*divmod(y, panel.clusters))
        )
    if len(values) == 1:
        plot.set(yticks=[], ylabel="")
    if len(values) <= 8 and values.shape[1] * len(str(axis.size)) <= _MOST_NUMBERED:
        for row, column in np.argwhere(~np.isnan(values)):
            shade = "black" if values[row, column] > top / 2 else "white"
            plot.text(column, row, int(values[row, column]), ha="center", va="center", color=shade)


def draw(title: str, levels: dict[str, Mapping], path: Target, first: int = 0) -> Any:
    """`first` is the position of the chip or the slice in which a view starts."""
    whole, panels = concatenate(*levels.values()), _panels(levels)
    axes = [*dict.fromkeys(axes_of(whole.expression))] or [Axis("a copy", 1)]
    cells = [panel.cells(whole, first) for panel in panels]
    with figure(f"{title}\nGrey is padding.", 0.7 + 1.9 * len(axes), path) as made:
        grid = made.subplots(len(axes), len(panels), squeeze=False)
        for axis, plots in zip(axes, grid, strict=True):
            for plot, panel, each in zip(plots, panels, cells, strict=True):
                _draw_panel(plot, panel, _coordinates(each, axis), axis)
    return made
