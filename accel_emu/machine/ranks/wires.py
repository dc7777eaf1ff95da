"""Cuts the cells that one rank sends another into messages.

A message has each source cell once, in the order of the source's addresses. Sender and receiver
both work that out, so it needs no header.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from accel_emu.layout import regions
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan
from accel_emu.machine.ranks.shares import between

# The columns of a route. Its second is the source's address.
TARGET, SOURCE_POSITION = 0, 2


class Message(NamedTuple):
    cells: int
    pack: Plan  # from the source's addresses
    unpack: Plan  # to the target's positions
    target_start: int
    source_start: int


@lru_cache(maxsize=4096)
def route_of(plan: Plan) -> Plan:
    return Plan(tuple(nest.select(0, 1, 1) for nest in plan.nests))


@lru_cache(maxsize=4096)
def part_of(route: Plan, targets: range, sources: range) -> Plan:
    nests = between(between(route.nests, TARGET, targets), SOURCE_POSITION, sources)
    return Plan(tuple(nest.select(0, 1).merged() for nest in nests))


def _cut(nest: Nest, most: int) -> Iterator[Message]:
    copies = [Loop(n, (to, 0)) for n, (to, step) in nest.loops if not step]
    moving = sorted((x for x in nest.loops if x.strides[1]), key=lambda x: abs(x.strides[1]))
    cells, inner = 1, list[Loop]()
    while moving and cells * moving[0].extent <= most:
        extent, strides = moving.pop(0)
        inner.append(Loop(extent, (*strides, cells)))
        cells *= extent
    if moving and most // cells > 1:
        for part in nest.factor(nest.loops.index(moving[0]), most // cells):
            yield from _cut(part, most)
        return
    whole = Nest((0, 0, 0), tuple(inner))
    unpack = Nest((0, 0), (*copies, *whole.select(0, 2).loops))
    plans = Plan((whole.select(2, 1).merged(),)), Plan((unpack.merged(),))
    for starts in regions.listed([Nest(nest.offsets, tuple(reversed(moving)))]).tolist():
        yield Message(cells, *plans, *starts)


@lru_cache(maxsize=4096)
def messages(part: Plan, most: int) -> list[Message]:
    """Each has at most so many cells."""
    return [message for nest in part.nests for message in _cut(nest, most)]


@lru_cache(maxsize=4096)
def run_start(plan: Plan, cells: int) -> tuple[int, ...] | None:
    """Where both sides start, if the plan is one run of so many cells."""
    offsets, loops = plan.nests[0].without_repeats(0).merged()
    return offsets if len(plan.nests) == 1 and loops == (Loop(cells, (1, 1)),) else None
