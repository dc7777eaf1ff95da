"""Finds the cost of each entry of a log."""

from functools import lru_cache
from typing import Any

from accel_emu.layout.dtypes import byte_size
from accel_emu.machine.shape import DM, HBM, Memory, Shape
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import BoxRows, Entry, Move
from accel_emu.tensor_unit.endings import Ending
from accel_emu.timing import dma, passes, requests
from accel_emu.timing.cost import Cost, chips_of


@lru_cache(maxsize=8192)
def _chip_stride(shape: Shape) -> int:
    return shape.stride("chip") if "chip" in shape.levels else shape.size


class Pricing:
    def __init__(self, spec: ChipSpec, chips: int, host: bool) -> None:
        self._with_host, self._period = host, 2 * spec.request_bytes
        self._spec, self._chips, self._known = spec, chips, dict[Any, Cost]()

    def __call__(self, entry: Entry) -> Cost:
        """Entries that differ only in offsets, and not in their alignment, share a cost."""
        key: Any = entry[0][1], entry[1], entry[3:8:3]
        for at in (4, 7):
            if at < len(entry) and (start := entry[at]):
                key += at, start // _chip_stride(entry[at - 1]), start % self._period
        if (cost := self._known.get(key)) is None:
            cost = self._known[key] = self._find(entry)
        return cost

    def _find(self, entry: Entry) -> Cost:
        spec, (engine, route), work, shapes = self._spec, entry[0][1:3], entry[1], entry[3:8:3]
        starts = [int(start) for start in entry[4:8:3]]
        corners = [at and at // _chip_stride(x) for x, at in zip(shapes, starts, strict=True)]
        if isinstance(work, Ending):
            return passes.of_pass(spec, work, corners[0])
        if isinstance(work, BoxRows):
            side = int(route.startswith("HBM"))
            runs = requests.runs_of_boxes(work, chips_of(shapes[side], corners[side]), spec)
            memories = (DM, HBM) if side else (HBM, DM)
            return dma.within_chips(spec, engine, [runs], memories, (0, 0), self._chips)
        if not isinstance(work, Move):  # a cube kernel, for which the model invents no cycles
            return Cost(0, work.chips, (engine,))
        if not work.plan.nests:  # a shuffle of nothing but padding
            return Cost(spec.dma_cycles, chips_of(shapes[0], corners[0]), (engine,))
        if engine == "sub":
            return passes.of_copy(spec, work, corners[0])
        memories = work.target.memory, work.source.memory
        if Memory.HOST in memories:
            side, nbytes = memories.index(HBM), byte_size(work.dtype, work.plan.cells)
            chips = chips_of(shapes[side], corners[side])
            return (
                dma.over_pcie(spec, nbytes, chips) if self._with_host else Cost(0, chips, (engine,))
            )
        all_runs = requests.runs_of(work, (starts[0], starts[1]), spec)
        return dma.within_chips(spec, engine, all_runs, memories, corners, self._chips)
