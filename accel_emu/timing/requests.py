"""A DMA's plan as the requests that one side of it makes to its memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from accel_emu.layout import regions
from accel_emu.layout.dtypes import BITS, Array, byte_size
from accel_emu.layout.nest import Loop, Nest, divide
from accel_emu.machine.shape import DM
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import BoxRows, Move

# The columns of a `Runs.nest`. Offsets come first, and each target's is before its source's.
SLICE, CHIP = 2, 4
_WINDOW = 256  # requests in flight together, unless a sweep over the slices is longer


class Runs(NamedTuple):
    """Stretches that are consecutive on both sides. Offsets count bytes."""

    nest: Nest  # their starts, for one pair of chips; the loops over slices are last
    nbytes: int  # in each
    pairs: Array  # of a target chip and a source chip, counted from the views' first


def runs_of(move: Move, starts: tuple[int, int], spec: ChipSpec) -> Iterator[Runs]:
    """`starts` are the views' offsets, which matter only for their alignment."""
    sides, bits = (move.target, move.source), BITS[move.dtype]
    nests = []
    for nest in move.plan.nests:
        wide = nest.select(0, 1).append().append().append().append()
        nests.append(Nest(*_beside(wide, nest.select(2) if move.row_stride else None)))
    for side, shape in enumerate(sides):
        nests = divide(nests, side, shape.stride("chip"), {CHIP + side: 1})
        nests = divide(nests, side, shape.pitch, {SLICE + side: 1})
    # The index is data, so rows count as aligned like neighbours, but in blocks of their own.
    table, apart = int(move.target.memory is DM), move.row_stride + spec.request_bytes * 8 // bits
    for offsets, loops in (nest.merged() for nest in nests):
        cells, across, kept = 1, [], []
        for extent, (*strides, index) in loops:
            strides[table] += index * apart
            if strides == [1, 1, 0, 0, 0, 0] and not index:
                cells = extent
            elif any(strides[CHIP:]):
                across.append(Loop(extent, tuple(strides[CHIP:])))
            else:
                kept.append(Loop(extent, (*(s * bits // 8 for s in strides[:2]), *strides[2:CHIP])))
        first = [
            (offset + start) * bits // 8 for offset, start in zip(offsets, starts, strict=False)
        ]
        kept.sort(key=lambda loop: any(loop.strides[SLICE:]))
        pairs = regions.listed([Nest(offsets[CHIP:-1], tuple(across))])
        yield Runs(
            Nest((*first, *offsets[SLICE:CHIP]), tuple(kept)), byte_size(move.dtype, cells), pairs
        )


def _beside(nest: Nest, other: Nest | None) -> Nest:
    """Adds the one column of another nest of the same loops, or zeros."""
    if other is None:
        return nest.append()
    loops = (Loop(n, a + b) for (n, a), (_, b) in zip(nest.loops, other.loops, strict=True))
    return Nest(nest.offsets + other.offsets, tuple(loops))


def runs_of_boxes(rows: BoxRows, chips: tuple[int, ...], spec: ChipSpec) -> Runs:
    """Coordinates are data, so the rows count as apart from each other, and evenly shared."""
    slices = rows.slices or spec.clusters * max(spec.slice_counts)
    apart = rows.nbytes + -rows.nbytes % spec.request_bytes + rows.alignment % spec.request_bytes
    each, slices = -(-rows.rows // slices), max(1, min(slices, rows.rows))
    loops = (
        Loop(max(1, each), (apart, apart, 0, 0)),
        Loop(slices, (each * apart, each * apart, 1, 1)),
    )
    return Runs(Nest((0, 0, 0, 0), loops), rows.nbytes, np.repeat(chips, 2).reshape(-1, 2))


class Requests:
    """One side of some runs, for one pair of chips."""

    def __init__(self, runs: Runs, side: int, spec: ChipSpec) -> None:
        self._nest, self._side, self._block = runs.nest, side, spec.request_bytes
        self.run_bytes, self._pieces = runs.nbytes, -(-runs.nbytes // spec.request_bytes)
        self.count, self.nbytes = runs.nest.cells * self._pieces, runs.nest.cells * runs.nbytes
        own = (n for n, strides in runs.nest.loops if strides[side] or strides[SLICE + side])
        self.distinct_bytes = math.prod(own) * runs.nbytes
        self.slices = regions.listed([runs.nest.select(SLICE + side).without_repeats(0)])[:, 0]
        offsets = runs.nest.offsets[side], *(strides[side] for _, strides in runs.nest.loops)
        repeats = (x for x in runs.nest.loops if not (x.strides[side] or x.strides[SLICE + side]))
        # The copies that go to slices of one cluster, which its switch could make.
        self.shared = math.prod(n for n, s in repeats if s[SLICE] % max(spec.slice_counts))
        self.span = runs.nest.last(side) - runs.nest.offsets[side] + runs.nbytes
        self.alignment = math.gcd(runs.nbytes, *offsets)

    def _starts(self) -> Array:
        """The share of the runs that starts at each byte of a block."""
        shares = np.zeros(self._block)
        shares[self._nest.offsets[self._side] % self._block] = 1
        for extent, strides in self._nest.loops:
            period = min(extent, self._block // math.gcd(strides[self._side], self._block))
            shifts = (step * strides[self._side] % self._block for step in range(period))
            shares = sum((np.roll(shares, shift) for shift in shifts), 0 * shares) / period
        return shares

    def blocks(self) -> tuple[float, float]:
        """How many requests cross into a second block, and how many cover only part of one."""
        shares, last = self._starts(), self.run_bytes - (self._pieces - 1) * self._block
        askew = 1 - shares[0]
        crossing = askew * (self._pieces - 1) + shares[self._block - last + 1 :].sum()
        partial = askew * self._pieces + shares[0] * (last < self._block)
        return crossing * self._nest.cells, partial * self._nest.cells

    def crowding(self) -> tuple[int, int, int]:
        """Of the requests in flight together: their number, their blocks, and the most at one.

        A DMA takes a request for each slice in turn, and the other loops in the better order.
        """
        others = (loop for loop in self._nest.loops if not any(loop.strides[SLICE:]))
        ordered = sorted(others, key=lambda loop: loop.strides[self._side])
        return min(map(self._window, (ordered, ordered[::-1])), key=lambda found: found[2])

    def _window(self, others: list[Loop]) -> tuple[int, int, int]:
        sweep = [loop for loop in self._nest.loops if any(loop.strides[SLICE:])]
        for extent, strides in (Loop(self._pieces, (self._block, self._block, 0, 0)), *others):
            sweep.append(Loop(min(extent, max(1, _WINDOW // Nest((), (*sweep,)).cells)), strides))
        at = regions.listed([Nest(self._nest.offsets, tuple(sweep))])
        blocks = at[:, SLICE + self._side] << 40 | at[:, self._side] // self._block
        counts = np.unique(blocks, return_counts=True)[1]
        return len(at), len(counts), int(counts.max())
