"""Chooses how a matrix product is cut over chips, slices and passes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import accel_emu as ae


class Cut(NamedTuple):
    """One chip's rows or columns: `blocks` passes, over `slices` slices, of `tile` each."""

    blocks: int
    slices: int
    tile: int

    @property
    def size(self) -> int:
        return self.blocks * self.slices * self.tile


class Tiling(NamedTuple):
    m: Cut
    n: Cut
    k: Cut  # on one slice; more than one block means partial sums
    slices: int  # in a cluster


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _cut(size: int, most_slices: int, most_tile: int, multiple: int) -> Cut:
    """The fewest blocks, evenly filled, with tiles that are a multiple of `multiple`."""
    units = _ceil(size, multiple)
    blocks = _ceil(units, most_slices * (most_tile // multiple))
    tile = _ceil(units, blocks * most_slices)
    return Cut(blocks, _ceil(units, blocks * tile), tile * multiple)


def _candidates(spec: ae.ChipSpec, m: int, n: int, k: int, bits: int) -> Iterator[Tiling]:
    slices, packet = max(spec.slice_counts), 2 * spec.flit_bytes * 8 // bits
    longest = spec.trf_bytes * 8 // bits // spec.lanes
    for most_k in (longest >> halvings for halvings in range(6)):
        if most_k < packet:
            break
        depth = _cut(k, 1, most_k, packet)
        row_bytes = depth.tile * bits // 8
        for n_slices in (1 << power for power in range(slices.bit_length())):
            most_n = min(spec.trf_bytes // row_bytes, spec.accumulator_cells)
            columns = _cut(n, n_slices, most_n, spec.lanes)
            # DM holds a tile of each operand and of the result; the VRF holds the partial sums.
            sums = 4 * columns.tile
            most_m = (spec.dm_bytes - columns.tile * row_bytes) // (row_bytes + 2 * sums)
            most_m = min(most_m, spec.sequencer_steps)
            if depth.blocks > 1:
                most_m = min(most_m, spec.vrf_bytes // sums)
            if most_m >= 1:
                m_slices = spec.clusters * (slices // columns.slices)
                yield Tiling(_cut(m, m_slices, most_m, 1), columns, depth, slices)


@lru_cache(maxsize=256)
def choose(spec: ae.ChipSpec, m: int, n: int, k: int, bits: int) -> Tiling:
    """The tiling of one chip's `m` by `n` block that needs least work, padding included."""

    def cost(tiling: Tiling) -> int:
        rows, columns, depth, _ = tiling
        products = rows.size * columns.size * depth.size
        loads = depth.size * (rows.size * columns.blocks + columns.size * rows.blocks)
        sums = rows.size * columns.size * depth.blocks
        passes = rows.blocks * columns.blocks * depth.blocks
        # In multiplications: moving a cell takes about 30, and starting a pass ten million.
        return products + 30 * (loads + 2 * sums) + 10**7 * passes

    best = min(_candidates(spec, m, n, k, bits), key=cost, default=None)
    if best is None:
        raise ae.CapacityError(f"no tile of a matrix product fits the memories of {spec.name}")
    return best
