"""Chooses how `matmul` cuts one chip's product, so that the switch can share the rows of A."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import accel_emu as ae
from accel_emu.workloads.tiling import Cut, cut, depths, emulation_cost

_SLACK = 1.08  # how much slower it may be to emulate than the quickest tiling
_MOST_SUMS = 1 << 23  # in one pass on all chips, which bounds the host's memory


class RingTiling(NamedTuple):
    """The slices of a ring have the same rows and their own columns. Each loads a part of A."""

    m: Cut
    n: Cut
    k: Cut
    clusters: tuple[int, int]  # among the slices of the rows, and of the columns
    ring: int
    pieces: int  # of a row, in as many slices of the ring


def _powers(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _over_clusters(size: int, clusters: int, slices: int, most: int, multiple: int) -> Cut:
    each = cut(-(-size // clusters), slices, most, multiple)
    return each._replace(slices=each.slices * clusters)


def _candidates(
    spec: ae.ChipSpec, m: int, n: int, k: int, bits: int, chips: int
) -> Iterator[RingTiling]:
    slices, request = max(spec.slice_counts), spec.request_bytes * 8 // bits
    splits = dict.fromkeys([(1, 1), (spec.clusters, 1), (1, spec.clusters)])
    for pieces in _powers(min(slices, max(1, k // request))):
        rings = [ring for ring in _powers(slices) if ring >= pieces and slices % ring == 0]
        cuts = depths(spec, k, bits, pieces * request if pieces > 1 else None)
        for depth, ring, split in itertools.product(cuts, rings, splits):
            row_bytes, step = depth.tile * bits // 8, ring // pieces
            most_n = min(spec.trf_bytes // row_bytes, spec.accumulator_cells)
            columns = _over_clusters(n, split[1], ring, most_n, spec.lanes)
            # Twice each operand and three results, so that the next loads need not wait.
            room = spec.dm_bytes - 2 * columns.tile * row_bytes
            most_m = min(
                room // (2 * -(-row_bytes // ring) + 12 * columns.tile), spec.sequencer_steps
            )
            if most_m >= step:
                across = chips * columns.slices * columns.tile * split[0] * slices // ring
                most_m = max(step, min(most_m, _MOST_SUMS // across))
                rows = _over_clusters(m, split[0], slices // ring, most_m, step)
                yield RingTiling(rows, columns, depth, split, ring, pieces)


def _cycles(spec: ae.ChipSpec, tiling: RingTiling, bits: int) -> float:
    """A sketch of the cycle model, which is quick enough to rank every candidate."""
    m, n, k, clusters, ring, _ = tiling

    def dma(nbytes: float, slices: int, copies: int = 1) -> float:
        ports = math.sqrt(slices) if copies > 1 else -(-slices // spec.dmn_slices)
        rate = min(spec.hbm_bytes_per_cycle, ports * spec.request_bytes / spec.port_cycles)
        return spec.dma_cycles + spec.cold_cycles + nbytes * copies / rate

    row_bytes = k.tile * bits // 8
    loads = dma(m.slices * m.tile * row_bytes, m.slices * ring, clusters[1])
    loads += dma(n.slices * n.tile * row_bytes, n.slices, m.slices)
    store = dma(4 * m.slices * m.tile * n.slices * n.tile, m.slices * n.slices)
    flits = m.tile * row_bytes / spec.flit_bytes * max(1, n.tile / spec.lanes / 2)
    passes = 2 * spec.pass_cycles + n.tile * row_bytes / spec.write_bytes + flits
    blocks = m.blocks * n.blocks
    busy = blocks * k.blocks * passes, blocks * (k.blocks * loads + store)
    return max(busy[0] + loads + store, busy[1] + passes)


@lru_cache(maxsize=256)
def choose(spec: ae.ChipSpec, m: int, n: int, k: int, bits: int, chips: int) -> RingTiling:
    """The fastest on the chip, of the tilings that add little padding and few passes."""
    costs = {
        each: emulation_cost(*each[:3], passes=3)
        for each in _candidates(spec, m, n, k, bits, chips)
    }
    if not costs:
        raise ae.CapacityError(f"no tile of a matrix product fits the memories of {spec.name}")
    most = _SLACK * min(costs.values())
    return min((x for x in costs if costs[x] <= most), key=lambda x: _cycles(spec, x, bits))
