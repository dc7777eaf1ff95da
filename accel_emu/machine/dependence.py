"""Finds the cells of a result that depend on undefined cells of its sources."""

from collections.abc import Sequence

from accel_emu.ir import formulas
from accel_emu.ir.formulas import Formula, Source
from accel_emu.ir.program import Program
from accel_emu.layout import regions
from accel_emu.layout.dtypes import BITS, u32
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan
from accel_emu.machine import holes
from accel_emu.machine.holes import Holes
from accel_emu.machine.storage import Ref, addressed


def carried_holes(
    plan: Plan, sources: Sequence[Ref], formula: Formula, scalars: Sequence[int]
) -> Holes:
    """A source that the formula chooses from must keep its holes as boxes."""
    found: Holes = ()
    for index, source in enumerate(sources):
        if not (state := source.storage.holes):
            continue
        condition = formulas.needs(formula, Source(index))
        if condition == formulas.ONE or isinstance(state, holes.Mask):
            found += source.holes(plan, 1 + index)
        elif condition != formulas.ZERO:
            for box, origin in state:
                moved = box.shift(0, -source.start)
                for nest in regions.partition(plan.nests, 1 + index, moved)[0]:
                    chosen = _where(nest, sources, condition, scalars)
                    found += holes.holes_in(regions.boxes(chosen, 0), origin)
    return found


def _where(
    nest: Nest, sources: Sequence[Ref], condition: Formula, scalars: Sequence[int]
) -> list[Nest]:
    """The parts of a nest in which a condition holds. It may depend on the data."""
    backend, count = sources[0].storage.machine.backend, len(sources)
    cells, loops = nest.cells, []
    for extent, strides in nest.loops:
        cells //= extent
        loops.append(Loop(extent, (cells, *strides[1 : 1 + count])))
    dense = Plan((Nest((0, *nest.offsets[1 : 1 + count]), tuple(loops)),))
    buffer, (reads, operands) = backend.allocate(4 * nest.cells), addressed(dense, sources)
    bits = (32, *(BITS[source.storage.dtype] for source in sources))
    backend.map(reads, Program(bits, condition, len(scalars)), [(buffer, 0), *operands], scalars)
    codes = backend.to_host(buffer).view(u32).reshape([loop.extent for loop in loops])
    return [part for part, _ in holes.runs(nest, 0, codes)]
