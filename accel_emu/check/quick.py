"""The shadow of a memory that only `sync_cube` orders.

There, two accesses are ordered if a sync lies between them or one unit made both. So a cell's last
write and two of its readers tell all, and 16 cells can be judged at once.
"""

from accel_emu.check.clocks import Routine, bits, lowest
from accel_emu.check.state import Hazard
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I64, U64, Type

_RUN = 16


class QuickAccess(Routine):
    def __init__(self, writes: bool) -> None:
        super().__init__()
        b, launch, self.writes = self.b, self.launch, writes
        indices, self.number_of_region, tag, size, count = self.take(5)
        region = self.region(self.number_of_region)
        self.arrays = [self.within(region, name) for name in ("writes", "reads", "seconds")]
        self.has_reads = region.reads > 0
        cube = self.cube.number + 1 << launch.cube_shift
        # Earlier cubes had other shared memory, though at the same address.
        self.low, self.agent_shift = cube * (1 - region.is_shared), launch.agent_shift
        self.span = cube + (self.cube.floor + 1 << launch.time_shift) - self.low
        cells, steps = (
            size * count >> region.shift,
            b.constant(I64.vector(_RUN), tuple(range(_RUN))),
        )

        with b.loop(0, PLANE_DIM, _RUN) as first, b.block() as done:
            active = self.mask >> first & (1 << _RUN) - 1
            b.leave(done, active.equals(0))
            lead = lowest(active)
            index, run = (
                b.load(I64, indices, (first + lead) * 8),
                b.load(I64.vector(_RUN), indices, first * 8),
            )
            mine = self.stamp(self.plane * PLANE_DIM + first, tag)
            is_in_order = (bits(run.equals((index - lead).splat(_RUN) + steps)) & active).equals(
                active
            )
            with b.when(is_in_order & cells.equals(1)):
                stamps = mine.splat(_RUN) + (steps << self.agent_shift.splat(_RUN))
                mask = active.convert(Type("u", _RUN)).bitcast(Type("b", 1))
                self.judge((index * size + region.bias >> region.shift) - lead, stamps, mask)
                b.leave(done)
            # If all have one address, two of them stand for the rest.
            is_alike = (bits(run.equals(index.splat(_RUN))) & active).equals(active)
            rest = active & active - 1
            with self.each_bit(is_alike.select(active ^ rest & rest - 1, active)) as lane:
                cell = b.load(I64, indices, (first + lane) * 8) * size + region.bias >> region.shift
                with b.loop(cell, cell + cells) as each:
                    self.judge(each, mine + (lane << self.agent_shift), None)

    def judge(self, cell: Value, mine: Value, mask: Value | None) -> None:
        b, count = self.b, mine.type.lanes
        low, span, shift = (
            x if count == 1 else x.splat(count) for x in (self.low, self.span, self.agent_shift)
        )
        writes, reads, seconds = self.arrays

        def unordered(array: Value) -> tuple[Value, Value]:
            old = b.load(mine.type, array, cell * 8, mask=mask)
            is_past = (old - low).bitcast(U64) < span.bitcast(U64)
            return old, ~(is_past | old.equals(0) | ((old ^ mine) >> shift).equals(0))

        def refuse(array: Value) -> None:
            old, is_bad = unordered(array)
            with b.when(is_bad if count == 1 else bits(is_bad) > 0, is_rare=True):
                lane = self.number(0) if count == 1 else lowest(bits(is_bad))
                earlier, later = (x if count == 1 else x.extract(lane) for x in (old, mine))
                self.find(
                    Hazard.RACE, earlier, later, region=self.number_of_region, cell=cell + lane
                )

        refuse(writes)
        if self.writes:
            with b.when(self.has_reads):
                refuse(reads)
                refuse(seconds)
            b.store(writes, cell * 8, mine, mask=mask)
        elif mask is None:
            b.store(unordered(reads)[1].select(seconds, reads), cell * 8, mine)
        else:
            is_taken = unordered(reads)[1]
            for array, part in ((seconds, is_taken), (reads, mask & ~is_taken)):
                with b.when(bits(part) > 0):
                    b.store(array, cell * 8, mine, mask=part)
