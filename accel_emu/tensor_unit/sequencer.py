"""The loop table that the Fetch and Commit engines walk DM with."""

import math

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.expression import terms_of
from accel_emu.layout.mapping import concatenate
from accel_emu.layout.nest import divide
from accel_emu.layout.plan import Plan
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Shape


def check_loops(geometry: Geometry, plan: Plan, column: int, stream: Shape, stage: str) -> None:
    """`column` holds the stream's positions, and the other one DM's."""
    spec = geometry.spec
    walk = concatenate(stream.stored["time"], stream.stored["packet"])
    nest = divide([plan.nests[0].select(column, 1 - column)], 0, walk.size)[0]
    # Entries are (first stream stride, last, DM stride), innermost first.
    entries: list[tuple[int, int, int]] = []
    for extent, (stride, in_memory) in reversed(nest.without_repeats(0).merged().loops):
        if entries and entries[-1][2] * stride == in_memory * entries[-1][0]:
            entries[-1] = (entries[-1][0], stride * extent, entries[-1][2])
        else:
            entries.append((stride, stride * extent, in_memory))

    above = walk.size
    for term in terms_of(walk.expression):
        below = above // term.size
        steps = max((min(end, above) // max(first, below) for first, end, _ in entries), default=0)
        if steps > spec.sequencer_steps:
            raise HardwareRuleError(
                f"{stage} needs a loop of {steps:,} steps for `{term}`, but the sequencer counts "
                f"to {spec.sequencer_steps:,}; split the term with `/` and `%`"
            )
        above = below
    spans = [-(-end // first) for first, end, _ in entries]
    needed = sum(math.ceil(math.log2(span) / math.log2(spec.sequencer_steps)) for span in spans)
    if needed > spec.sequencer_loops:
        raise HardwareRuleError(
            f"{stage} of `{walk}` needs {needed} loops once neighbours are merged, but the "
            f"sequencer has {spec.sequencer_loops}; keep more terms in DM's order"
        )
