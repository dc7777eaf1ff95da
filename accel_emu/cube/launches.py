"""One launch of a traced kernel: on each chip in turn, and under the checker if checks are on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_emu.backend import cubes
from accel_emu.backend.base import MapArgument
from accel_emu.backend.cubes import Grid
from accel_emu.backend.select import select
from accel_emu.check import findings, watch
from accel_emu.check.reports import Report
from accel_emu.check.watch import Extent, Watch
from accel_emu.cube import grids, undefined
from accel_emu.cube.arguments import ALIGNMENT, Argument
from accel_emu.cube.placement import Placement, Places
from accel_emu.cube.traces import Trace
from accel_emu.errors import user_site
from accel_emu.machine.machine import Machine


class Launch:
    def __init__(self, ctx: Machine, trace: Trace, passed: Sequence[bytes | Argument]) -> None:
        self._ctx, self._trace, self._passed = ctx, trace, passed
        self._arguments = [each for each in passed if isinstance(each, Argument)]
        self._numbers = {each.origin: number for number, each in enumerate(self._arguments)}

    def run(self, grid: Grid) -> None:
        ctx, trace, backend = self._ctx, self._trace, self._ctx.backend
        is_watched = ctx.check and backend.runs_host_arrays
        rehearses = ctx.check and not is_watched and not trace.is_rehearsed
        command = None if is_watched else trace.command(backend)
        placement = Placement(backend, self._arguments)
        if not grid.cubes:
            return
        ctx.faults.raise_first()
        self._mirrors = undefined.Mirrors(self._arguments if is_watched or rehearses else ())
        try:
            for chip, parts in placement.chips:
                on_chip = grid._replace(chip=chip)
                with placement.on_chip(parts) as places:
                    if rehearses:
                        self._rehearse(on_chip, parts, places)
                    if command:
                        command(on_chip, *self._words(on_chip, places))
                    else:
                        self._watch(on_chip, parts, places, is_quiet=False)
        except BaseException:
            if ctx.check:
                undefined.define_outputs(self._arguments, set(), user_site())
            raise
        trace.is_rehearsed |= rehearses
        placement.finish()
        if ctx.check:
            undefined.define_outputs(
                self._arguments, self._mirrors.settle() if is_watched else set()
            )

    def _words(self, grid: Grid, places: Places) -> tuple[bytes, list[MapArgument]]:
        words = [
            each.words(*places[each]) if isinstance(each, Argument) else each
            for each in self._passed
        ]
        used = [(self._arguments[self._numbers[x]], store) for x, store in self._trace.map_uses]
        maps = [each.for_tma(store, places[each][0]) for each, store in used]
        return grids.words(grid.counts, grid.chip or 0) + b"".join(words), maps

    def _watch(
        self, grid: Grid, parts: dict[Argument, int], places: Places, is_quiet: bool
    ) -> None:
        extents = [
            Extent(
                x.name, places[x][0] & -16, *x.span(*places[x]), x.dtype.itemsize, x.origin.uses,
                x.is_packed, self._mirrors.address(x, parts.get(x, 0)),
            )
            for x in self._arguments
        ]  # fmt: skip
        groups, (words, maps) = watch.groups_of(extents), self._words(grid, places)
        checked, command = self._trace.checked(select("cpu"), watch.uses_of(extents, groups))
        walks = [
            (self._numbers[origin], each.move.traversal, each.move.function is None)
            for (origin, _), each in zip(self._trace.map_uses, maps, strict=True)
        ]
        state = Watch(checked, grid.cubes, extents, groups, walks)
        causes = [(each.cause, each.site) for each in self._mirrors.origins]

        def on_finding(memory: Any) -> None:
            error = Report(
                state, memory, lambda cube: cubes.position(cube, grid.counts), causes
            ).error()
            vars(error)["chip"], state.launch["hazard"] = grid.chip, 0
            error.message = error.message.replace(
                "in ", f"in chip {grid.chip}, ", grid.chip is not None
            )
            add(error)

        with findings.in_order() as add:
            command(grid, words, maps, state, on_finding, is_quiet)

    def _rehearse(self, grid: Grid, parts: dict[Argument, int], places: Places) -> None:
        """Runs the checker on the CPU, on a copy of what the device is about to run on."""
        spans, copies, moved = [x.span(*places[x]) for x in self._arguments], [], {}
        for group in watch.overlapping(spans):
            start, stop = spans[group[0]][0], max(spans[n][1] for n in group)
            copies.append(room := np.empty(stop - start + 3 * ALIGNMENT, np.uint8))
            skew = ALIGNMENT + (start - room.ctypes.data) % ALIGNMENT
            self._ctx.backend.read(start, room[skew : skew + stop - start])
            for each in (self._arguments[n] for n in group):
                moved[each] = places[each][0] - start + room.ctypes.data + skew, places[each][1]
        self._watch(grid, parts, moved, is_quiet=True)
