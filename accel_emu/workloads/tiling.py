"""Chooses how a linear layer is cut over slices and passes."""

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


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def cut(size: int, most_slices: int, most_tile: int, multiple: int) -> Cut:
    """The fewest blocks, evenly filled, with tiles that are a multiple of `multiple`."""
    units = _ceil(size, multiple)
    blocks = _ceil(units, most_slices * (most_tile // multiple))
    tile = _ceil(units, blocks * most_slices)
    return Cut(blocks, _ceil(units, blocks * tile), tile * multiple)


def depths(spec: ae.ChipSpec, k: int, bits: int, multiple: int | None = None) -> list[Cut]:
    """The cuts of K that fit a lane of the TRF. By default a tile is whole packets."""
    step, longest = (
        multiple or 16 * spec.flit_bytes // bits,
        spec.trf_bytes * 8 // bits // spec.lanes,
    )
    lengths = (longest >> halvings for halvings in range(6))
    return [*dict.fromkeys(cut(k, 1, most, step) for most in lengths if most >= step)]


def emulation_cost(rows: Cut, columns: Cut, depth: Cut, passes: int = 1) -> int:
    """In multiplications: moving a cell takes about 30, and starting a pass ten million.

    Each further block of the depth takes so many `passes` over the sums.
    """
    rounds = 1 + (depth.blocks - 1) * passes
    products = rows.size * columns.size * depth.size
    loads = depth.size * (rows.size * columns.blocks + columns.size * rows.blocks)
    sums = rows.size * columns.size * rounds
    return products + 30 * (loads + 2 * sums) + 10**7 * rows.blocks * columns.blocks * rounds


def _candidates(spec: ae.ChipSpec, m: int, n: int, k: int, bits: int) -> Iterator[Tiling]:
    slices = max(spec.slice_counts)
    for depth in depths(spec, k, bits):
        row_bytes = depth.tile * bits // 8
        for n_slices in (1 << power for power in range(slices.bit_length())):
            most_n = min(spec.trf_bytes // row_bytes, spec.accumulator_cells)
            columns = cut(n, n_slices, most_n, spec.lanes)
            # DM holds a tile of each operand and of the result; the VRF holds the partial sums.
            sums = 4 * columns.tile
            most_m = (spec.dm_bytes - columns.tile * row_bytes) // (row_bytes + 2 * sums)
            most_m = min(most_m, spec.sequencer_steps)
            if depth.blocks > 1:
                most_m = min(most_m, spec.vrf_bytes // sums)
            if most_m >= 1:
                m_slices = spec.clusters * (slices // columns.slices)
                yield Tiling(cut(m, m_slices, most_m, 1), columns, depth)


@lru_cache(maxsize=256)
def choose(spec: ae.ChipSpec, m: int, n: int, k: int, bits: int) -> Tiling:
    """The tiling of one chip's `m` by `n` block that needs least work, padding included."""
    best = min(_candidates(spec, m, n, k, bits), key=lambda x: emulation_cost(*x), default=None)
    if best is None:
        raise ae.CapacityError(f"no tile of a matrix product fits the memories of {spec.name}")
    return best
