"""One launch of a traced kernel: on each chip in turn, and under the checker if checks are on."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from accel_emu.backend import cubes
from accel_emu.backend.base import MapArgument
from accel_emu.backend.cubes import Grid
from accel_emu.check import findings, watch
from accel_emu.check.reports import Report
from accel_emu.check.watch import Extent, Watch
from accel_emu.cube import grids, undefined
from accel_emu.cube.arguments import ALIGNMENT, Argument
from accel_emu.cube.placement import Placement, Places, common_chips, copy_array
from accel_emu.cube.traces import Trace
from accel_emu.errors import BackendError, user_site
from accel_emu.ir.tallies import COUNTS, Accesses
from accel_emu.layout.traversal import Traversal
from accel_emu.machine.arrays import as_numpy
from accel_emu.machine.machine import Machine
from accel_emu.machine.ranks.link import Link, Step


class Launched(NamedTuple):
    """What a profile learns of a launch."""

    chips: tuple[int, ...] = (0,)
    accesses: tuple[Accesses, ...] = ()


class Launch:
    def __init__(self, ctx: Machine, trace: Trace, passed: Sequence[bytes | Argument]) -> None:
        self._ctx, self._trace, self._passed = ctx, trace, passed
        self._arguments = [each for each in passed if isinstance(each, Argument)]
        self._numbers = {each.origin: number for number, each in enumerate(self._arguments)}
        self._counts, self._accesses = bool(ctx.trace.logs), list[Accesses]()

    def run(self, grid: Grid) -> Launched:
        backend, arguments = self._ctx.backend, self._arguments
        if not backend.has_values:
            if any(x.writes_array for x in arguments):
                raise BackendError(
                    'backend="timing" holds no values and runs no cube kernel, so none can write '
                    'to an array; use backend="cpu"'
                )
            return Launched(tuple(chip or 0 for chip, _ in common_chips(arguments)))
        if ranks := self._ctx.ranks:
            return self._on_ranks(grid, ranks.link)
        placement = Placement(backend, arguments)
        if grid.cubes:
            self._run(grid, placement)
        return Launched(tuple(chip or 0 for chip, _ in placement.chips), tuple(self._accesses))

    def _on_ranks(self, grid: Grid, link: Link) -> Launched:
        """Every chip sees what those before it wrote to a plain array, so ranks then take turns."""
        plain = [x.memory.owner if x.memory else x.array for x in self._arguments if x.writes_array]
        step = Step("a launch")
        chips = [chip for chip, _ in common_chips(self._arguments) if chip is not None]
        for turn in range(link.size) if chips and plain else [link.rank]:
            if turn == link.rank and grid.cubes:
                placement = Placement(self._ctx.backend, self._arguments)
                own = (None, *self._ctx.local_chips)
                placement.chips = [each for each in placement.chips if each[0] in own]
                self._run(grid, placement)
            if chips and plain:
                mine = [*map(as_numpy, plain)] if turn == link.rank else ()
                theirs = link.agree(step, user_site(), extra=mine).extras[turn]
                for target, source in zip(plain, theirs, strict=True):
                    copy_array(target, source)
        if chips and self._counts:
            counted = link.agree(step, user_site(), extra=self._accesses).extras
            self._accesses = [each for theirs in counted for each in theirs]
        return Launched(tuple(chips or [0]), tuple(self._accesses))

    def _run(self, grid: Grid, placement: Placement) -> None:
        """A GPU's launch is checked and counted on a copy of its data, on the CPU."""
        ctx, trace, is_cpu = self._ctx, self._trace, self._ctx.backend.runs_host_arrays
        is_watched = ctx.check and is_cpu
        rehearses = ctx.check and not is_cpu and not trace.is_rehearsed
        ctx.faults.raise_first()
        self._mirrors = undefined.Mirrors(self._arguments if is_watched or rehearses else ())
        try:
            for chip, parts in placement.chips:
                on_chip = grid._replace(chip=chip)
                with placement.on_chip(parts) as places:
                    if is_cpu and (is_watched or self._counts):
                        self._on_cpu(on_chip, parts, places, is_watched, is_quiet=False)
                        continue
                    if rehearses or self._counts:
                        moved, _copies = self._copied(places)
                        self._on_cpu(on_chip, parts, moved, rehearses, is_quiet=True)
                    trace.command(ctx.backend)(on_chip, *self._words(on_chip, places))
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

    def _on_cpu(
        self, grid: Grid, parts: dict[Argument, int], places: Places, checks: bool, is_quiet: bool
    ) -> None:
        extents = [
            Extent(
                x.name, places[x][0] & -16, *x.span(*places[x]), x.dtype.itemsize, x.origin.uses,
                x.is_packed, self._mirrors.address(x, parts.get(x, 0)),
            )
            for x in (self._arguments if checks else ())
        ]  # fmt: skip
        groups, (words, maps) = watch.groups_of(extents), self._words(grid, places)
        uses = watch.uses_of(extents, groups) if checks else None
        checked, tallied, command = self._trace.on_cpu(uses, self._counts)
        counters = np.zeros((len(tallied.places) if tallied else 0, COUNTS), np.int64)
        last = struct.pack("q", counters.ctypes.data) if tallied else b""
        if checked:
            state = Watch(checked, grid.cubes, extents, groups, self._walks(maps))
            with findings.in_order() as add:
                on_finding = partial(self._report, grid, state, add)
                command(grid, words + state.words + last, maps, state, on_finding, is_quiet)
        else:
            command(grid, words + last, maps)
        self._accesses += tallied.accesses(counters.tolist()) if tallied else ()

    def _walks(self, maps: Sequence[MapArgument]) -> list[tuple[int, Traversal, bool]]:
        return [
            (self._numbers[origin], each.move.traversal, each.move.function is None)
            for (origin, _), each in zip(self._trace.map_uses, maps, strict=True)
        ]

    def _report(self, grid: Grid, state: Watch, add: Callable[[Any], None], memory: Any) -> None:
        causes = [(each.cause, each.site) for each in self._mirrors.origins]
        error = Report(
            state, memory, lambda cube: cubes.position(cube, grid.counts), causes
        ).error()
        vars(error)["chip"], state.launch["hazard"] = grid.chip, 0
        error.message = error.message.replace(
            "in ", f"in chip {grid.chip}, ", grid.chip is not None
        )
        add(error)

    def _copied(self, places: Places) -> tuple[Places, list[Any]]:
        """What the device is about to run on, in host memory, and the arrays that hold it."""
        spans, copies, moved = [x.span(*places[x]) for x in self._arguments], [], {}
        for group in watch.overlapping(spans):
            start, stop = spans[group[0]][0], max(spans[n][1] for n in group)
            copies.append(room := np.empty(stop - start + 3 * ALIGNMENT, np.uint8))
            skew = ALIGNMENT + (start - room.ctypes.data) % ALIGNMENT
            self._ctx.backend.read(start, room[skew : skew + stop - start])
            for each in (self._arguments[n] for n in group):
                moved[each] = places[each][0] - start + room.ctypes.data + skew, places[each][1]
        return moved, copies
