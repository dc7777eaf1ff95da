"""The cost of a DMA: its start, and then the time of whichever memory or link is busiest."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from accel_emu.layout.dtypes import Array
from accel_emu.machine.shape import DM, HBM, Memory
from accel_emu.machine.spec import ChipSpec
from accel_emu.timing.cost import Cost, Waste
from accel_emu.timing.requests import Requests, Runs

_TARGET, _SOURCE = 0, 1


def over_pcie(spec: ChipSpec, nbytes: int, chips: tuple[int, ...]) -> Cost:
    """Each chip has its own link to the host."""
    cycles = spec.dma_cycles + nbytes / len(chips) / spec.pcie_bytes_per_cycle
    return Cost(cycles, chips, ("pdma",), startup=spec.dma_cycles)


def _shared_cycles(requests: Requests, cycles: float) -> float:
    """Reads of few blocks get in each other's way. The square root is empirical."""
    _, blocks, most = requests.crowding()
    return requests.count * cycles / math.sqrt(blocks) if most > 1 else 0


def _hbm_cycles(spec: ChipSpec, requests: Requests, side: int) -> float:
    whole, (crossing, partial) = spec.request_bytes / spec.hbm_bytes_per_cycle, requests.blocks()
    if side == _SOURCE:
        return max((requests.count + crossing) * whole, _shared_cycles(requests, spec.port_cycles))
    together, _, most = requests.crowding()
    wait = spec.subword_merge_cycles if requests.alignment % spec.write_bytes else spec.merge_cycles
    spread = (requests.count - partial) * whole + partial * spec.partial_write_cycles
    return max(spread, requests.count / together * (most - 1) * wait)


class _Side:
    """What the source or the target asks of each chip."""

    def __init__(self, spec: ChipSpec, memory: Memory, side: int, chips: int) -> None:
        self.spec, self.memory, self.side = spec, memory, side
        self.parts: list[Requests] = []
        self._shared, self.sent = np.zeros(chips), np.zeros(chips)
        self.nbytes, self.distinct = np.zeros(chips), np.zeros(chips)
        dmns = -(-spec.clusters * max(spec.slice_counts) // spec.dmn_slices)
        self._ports = np.zeros((chips, dmns))

    def add(self, runs: Runs, pairs: Array) -> None:
        spec, requests, own = self.spec, Requests(runs, self.side, self.spec), pairs[:, self.side]
        self.parts.append(requests)
        times = np.bincount(own, minlength=len(self.sent))
        self.sent += requests.nbytes * np.bincount(own, pairs[:, 0] != pairs[:, 1], len(times))
        self.nbytes += times * requests.nbytes
        self.distinct += times * requests.distinct_bytes
        if self.memory is HBM:
            self._shared += times * _hbm_cycles(spec, requests, self.side)
            return
        shares = np.bincount(requests.slices // spec.dmn_slices, minlength=self._ports.shape[1])
        self._ports += np.outer(times, shares * requests.count * spec.port_cycles / shares.sum())
        if requests.distinct_bytes < requests.nbytes:
            self._shared += times * _shared_cycles(requests, spec.dm_copy_cycles)

    @property
    def busy(self) -> Array:
        return np.asarray(np.maximum(self._shared, self._ports.max(axis=1)))

    @property
    def slices(self) -> int:
        return len(np.unique(np.concatenate([each.slices for each in self.parts])))

    @property
    def largest(self) -> Requests:
        return max(self.parts, key=lambda requests: requests.count)


def within_chips(
    spec: ChipSpec, engine: str, all_runs: Iterable[Runs], memories: Sequence[Memory],
    corners: Sequence[int], count: int,
) -> Cost:  # fmt: skip
    """The target comes first among the memories and the views' first chips."""
    target, source = sides = [_Side(spec, memories[side], side, count) for side in (0, 1)]
    for runs in all_runs:
        for side in sides:
            side.add(runs, runs.pairs + corners)
    # One memory cannot be read and written at once.
    busy = (np.add if source.memory is target.memory else np.maximum)(source.busy, target.busy)
    link = max(source.sent.max(), target.sent.max()) / spec.link_bytes_per_cycle
    slices = min(max(source.slices, target.slices), max(spec.slice_counts))
    startup = spec.dma_cycles + slices * spec.dma_slice_cycles
    touched = max((side.distinct.max() for side in sides if side.memory is HBM), default=0)
    fixed = startup + spec.cold_cycles * min(1, touched / spec.cold_bytes)
    chips = tuple(np.flatnonzero(source.nbytes + target.nbytes).tolist())
    waste = _waste(spec, source, target, fixed, link)
    units = (*dict.fromkeys([engine, "tdma"]),)  # the two share HBM and the link
    return Cost(float(fixed + max(busy.max(), link)), chips, units, bool(link), startup, waste)


def _waste(spec: ChipSpec, source: _Side, target: _Side, fixed: float, link: float) -> Waste | None:
    block, most_slices = spec.request_bytes, max(spec.slice_counts)
    reads, writes, nbytes = source.largest, target.largest, source.distinct.max()
    slices = max(source.slices, target.slices, most_slices)
    rates = {HBM: spec.hbm_bytes_per_cycle, DM: block / spec.port_cycles * slices / spec.dmn_slices}
    times = [nbytes / rates[side.memory] for side in (source, target)]
    best = fixed + max(link, sum(times) if source.memory is target.memory else max(times))
    rounded = f"pad each run in HBM to a multiple of {block} bytes"

    def many(kind: str) -> str:
        return f"is {writes.nbytes // writes.run_bytes:,} {kind.format(writes.run_bytes)}"

    if target.memory is HBM and writes.blocks()[1] > writes.count / 50:
        if source.slices > 1 and nbytes <= 16 * block and writes.span <= 2 * nbytes:
            gathering = spec.pass_cycles + most_slices + nbytes / block * spec.port_cycles
            remedy, best = "gather into one slice first", best + gathering
        else:
            remedy = f"lay the tensor out so that each run fills whole {block}-byte blocks"
        return Waste(many("unaligned {:,}-byte writes"), remedy, best)
    if target.memory is DM and reads.shared > 1:
        spreading = spec.pass_cycles + reads.nbytes / target.slices / spec.flit_bytes
        spreading += (best - fixed) * (reads.nbytes / reads.distinct_bytes / reads.shared - 1)
        how = "load them once, spread over the slices, and " * (source.memory is HBM)
        finding = f"reads the same bytes for {reads.shared:,} slices"
        return Waste(finding, f"{how}broadcast them with the switch", best + spreading)
    if reads.run_bytes < block // 2:
        remedy = f"keep {block} bytes consecutive on both sides, and reorder in a pass"
        return Waste(many("{:,}-byte runs"), remedy, best)
    if source.memory is HBM and reads.blocks()[0] > reads.count / 4:
        return Waste(many("unaligned {:,}-byte reads"), rounded, best)
    used = min((side.slices for side in (source, target) if side.memory is DM), default=most_slices)
    if used <= most_slices // 2:
        remedy = f"spread it over more, since each {spec.dmn_slices} share a port"
        return Waste(f"uses {used} of a cluster's {most_slices} slices", remedy, best)
    return None
