"""A rank's share of a plan and of a buffer.

Every rank plans for all the chips, and then keeps the cells of its own. So positions and addresses
are those of one process, and a buffer leaves out the addresses of the other ranks' chips.
"""

import os
from collections import Counter
from functools import lru_cache
from itertools import pairwise

from accel_emu.errors import ArgumentError, Site
from accel_emu.layout.dtypes import BITS, DType, byte_size
from accel_emu.layout.nest import Nest, clip
from accel_emu.layout.placement import Placement, address, dense
from accel_emu.layout.plan import Plan
from accel_emu.machine.ranks.link import Link, digest
from accel_emu.machine.shape import Shape

_ALIGNMENT = 4096  # of what a buffer leaves out, so that its addresses are aligned as before


class Ranks:
    def __init__(self, link: Link, chips: int) -> None:
        if link.size > chips:
            raise ArgumentError(
                f"each rank holds at least one chip, but {link.size} ranks share {chips}; "
                "start fewer ranks, or ask for more chips"
            )
        edges = (chips * rank // link.size for rank in range(link.size + 1))
        self.link, self.chips = link, tuple(range(*ends) for ends in pairwise(edges))
        self.own, self._made = self.chips[link.rank], Counter[int]()

    def name_at(self, site: Site) -> int:
        """For the next tensor that a line makes. Hosts may keep a script in different folders."""
        self._made[line := hash((digest(os.path.basename(site.file)), site.line))] += 1
        return hash((line, self._made[line]))


@lru_cache(maxsize=8192)
def positions(chips: range, shape: Shape, first_chip: int) -> range:
    """Those of some chips, in a shape that starts at another."""
    stride, count = shape.stride("chip"), shape["chip"].size
    ends = (min(max(0, chip - first_chip), count) for chip in (chips.start, chips.stop))
    return range(*(chip * stride for chip in ends))


def between(nests: tuple[Nest, ...] | list[Nest], column: int, kept: range) -> list[Nest]:
    return clip(clip(nests, column, kept.stop)[0], column, kept.start)[1] if kept else []


@lru_cache(maxsize=8192)
def _within(plan: Plan, column: int, kept: range) -> Plan:
    return Plan(tuple(between(plan.nests, column, kept)))


def within(plan: Plan, column: int, kept: range | None) -> Plan:
    return plan if kept is None else _within(plan, column, kept)


@lru_cache(maxsize=4096)
def addresses(shape: Shape, where: Placement, kept: range | None) -> range:
    """Those at which some positions lie."""
    if kept is None or where.modes == dense(shape.size).modes:
        return range(where.cells) if kept is None else kept
    nests = address(within(shape.identity, 0, kept), 0, where)[0].nests
    return (
        range(min(x.offsets[0] for x in nests), max(x.last(0) for x in nests) + 1)
        if nests
        else range(0)
    )


def extent(cells: range, dtype: DType) -> tuple[int, int]:
    """The bytes of a buffer for some addresses, and those that it skips."""
    if not cells:
        return 0, 0
    skipped = cells.start * BITS[dtype] // 8 // _ALIGNMENT * _ALIGNMENT
    return byte_size(dtype, cells.stop) - skipped, skipped
