"""The checker's state for one launch on one chip. Its arrays cost nothing until touched."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from accel_emu.check import state
from accel_emu.check.instrument import BARRIER_REGION, FIRST_ARGUMENT_REGION, Checked, Use
from accel_emu.check.state import LAUNCH, MAP, REGION, SITE_SHIFT
from accel_emu.check.transfers import SHARED_REGION
from accel_emu.errors import OutOfMemoryError
from accel_emu.layout.traversal import Traversal

_MOST_NODES = 1 << 26


class Extent(NamedTuple):
    """Where an argument's elements lie."""

    name: str
    pointer: int  # as the kernel has it
    start: int
    stop: int
    item: int
    uses: set[str]
    is_packed: bool
    codes: int  # the address of its mirror that matches `start`, or 0


def overlapping(spans: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    """The numbers of spans that overlap each other, in the order of their starts."""
    group: list[int] = []
    end = 0
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[number]
        if group and start >= end:
            yield group
            group = []
        group.append(number)
        end = max(end, stop)
    if group:
        yield group


def groups_of(extents: Sequence[Extent]) -> list[list[int]]:
    return list(overlapping([(each.start, each.stop) for each in extents]))


def uses_of(extents: Sequence[Extent], groups: list[list[int]]) -> tuple[Use, ...]:
    found: dict[int, Use] = {}
    for group in groups:
        uses = set().union(*(extents[n].uses for n in group))
        for n in group:
            found[n] = Use(
                "write" in uses, "atomic" in uses, bool(extents[n].codes), extents[n].is_packed
            )
    return tuple(found[n] for n in range(len(extents)))


class Watch:
    def __init__(
        self,
        checked: Checked,
        cubes: int,
        extents: Sequence[Extent],
        groups: list[list[int]],
        maps: Sequence[tuple[int, Traversal, bool]],
    ) -> None:
        """Each map has the number of its argument, its walk, and whether it keeps its values."""
        self.checked, self.extents, layout = checked, extents, checked.layout
        self.regions: Any = np.zeros(FIRST_ARGUMENT_REGION + len(extents), REGION)
        self.launch: Any = np.zeros((), LAUNCH)
        self._maps = np.zeros(len(maps), MAP)
        self._size, self._offsets = 0, list[tuple[Any, str, int]]()
        cells = self._lay_out_shared() + sum(self._lay_out(group) for group in groups)
        for at, (number, walk, is_exact) in enumerate(maps):
            axes = [word for axis in walk.axes for word in axis]
            head = walk.rows, walk.row_bytes, walk.extent, walk.pitch, walk.swizzle.mask, is_exact
            self._maps[at] = FIRST_ARGUMENT_REGION + number, *head, axes + [0] * (20 - len(axes))

        launch, needs = self.launch, checked.needs
        launch[list(layout._fields)] = layout
        launch["agent_shift"] = agent_shift = SITE_SHIFT + max(3, len(checked.places).bit_length())
        launch["time_shift"] = time_shift = agent_shift + layout.width.bit_length()
        time_bits = max(1, min(32, 63 - cubes.bit_length() - time_shift))
        launch["cube_shift"], launch["most_time"] = time_shift + time_bits, (1 << time_bits) - 2 | 1
        launch["is_ordered"] = needs.is_ordered
        launch["clear_bytes"] = (layout.at_clocks - layout.at_slots) * needs.has_clocks
        launch["most_nodes"] = nodes = min(_MOST_NODES, 128 * cells) * needs.has_clocks
        launch["regions"], launch["maps"] = self.regions.ctypes.data, self._maps.ctypes.data
        self._take(launch, "remembered", state.REMEMBERED)
        self._take(launch, "nodes", nodes * state.NODE_BYTES)
        if needs.is_ordered:
            self._take(launch, "locations", 4 * state.GRID_LOCATIONS)
            self._take(launch, "exports", 4 * layout.width * min(cubes, state.MOST_EXPORTS))
        self._memory = reserve(self._size)
        for record, name, offset in self._offsets:
            record[name] = self._memory.ctypes.data + offset

    def _take(self, record: Any, name: str, nbytes: int) -> None:
        self._offsets.append((record, name, self._size))
        self._size += nbytes + 256 + -nbytes % 64

    def _lay_out_shared(self) -> int:
        checked, layout = self.checked, self.checked.layout
        arrays = [layout.at_shadow + 8 * n * checked.shared_cells for n in range(3)]
        use, first_barrier = checked.shared_use, (layout.shared_bytes >> checked.shared_shift) + 1
        self.regions[SHARED_REGION] = (
            0,
            0,
            checked.shared_shift,
            *arrays,
            0 if use.is_packed else layout.at_undefined,
            1,
            use.has_atomics,
        )
        self.regions["reads"][SHARED_REGION] *= checked.has_shared_reads
        self.regions[BARRIER_REGION] = 0, first_barrier, 0, *arrays, 0, 1, 0
        return checked.shared_cells

    def _lay_out(self, group: list[int]) -> int:
        """Arguments that overlap have one shadow, with a cell for their smallest element."""
        members = [self.extents[n] for n in group]
        origin, uses = min(x.pointer for x in members), set().union(*(x.uses for x in members))
        shift = min(x.item for x in members).bit_length() - 1
        cells = (max(x.stop for x in members) - origin >> shift) + 4 if "write" in uses else 0
        is_listed = not uses.isdisjoint(["read", "atomic", "copy"])
        for n, each in zip(group, members, strict=True):
            codes = each.codes and each.codes - (each.start - each.pointer)
            self.regions[FIRST_ARGUMENT_REGION + n] = (
                each.pointer, each.pointer - origin, shift, 0, 0, 0, codes, 0, "atomic" in uses
            )  # fmt: skip
        for name in ("writes", "reads", "seconds")[: 3 if is_listed else 1] if cells else ():
            self._offsets += [
                (self.regions[FIRST_ARGUMENT_REGION + n], name, self._size) for n in group
            ]
            self._size += 8 * cells + 256 + -8 * cells % 64
        return cells * is_listed

    @property
    def words(self) -> bytes:
        """The parameters that the pass adds."""
        mirrors = [int(x) for x in self.regions["undefined"][FIRST_ARGUMENT_REGION:] if x]
        return struct.pack(f"{1 + len(mirrors)}q", self.launch.ctypes.data, *mirrors)


def reserve(nbytes: int) -> Any:
    """Zeros, in pages that are found only when they are touched."""
    try:
        return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)
    except OSError:
        raise OutOfMemoryError(
            f"checking this launch may need {nbytes:,} bytes, which this machine does not have; "
            "check a smaller one, and run this one with check=False"
        ) from None
