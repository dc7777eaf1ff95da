"""Rearranges one small tile of cells in vector registers."""

import itertools
import math
from collections.abc import Sequence

from accel_emu.backend.batches import contiguous
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.program import Cells
from accel_emu.layout.nest import Loop

_LANE_BITS = 128  # every vector unit interleaves cheaply within this width
_VECTOR_BITS = 512
_MOST_IRREGULAR_BYTES = 512


def _run_extents(loops: Sequence[Loop], column: int, cells: int) -> dict[Loop, int]:
    """How much of each loop makes a run of about `cells` consecutive cells in a column."""
    extents: dict[Loop, int] = {}
    for loop in contiguous(loops, column):
        if cells <= 1:
            break
        if loop.extent > cells or (not extents and loop.extent >= 16):
            extents[loop] = min(cells, 1 << loop.extent.bit_length() - 1)
            break
        extents[loop] = loop.extent
        cells >>= loop.extent.bit_length() - 1
    return extents


def _is_transpose(rows: dict[Loop, int], columns: dict[Loop, int], bits: int) -> bool:
    side = _LANE_BITS // bits
    return (
        not rows.keys() & columns.keys()
        and math.prod(rows.values()) == side
        and math.prod(columns.values()) % side == 0
    )


def tile_extents(loops: Sequence[Loop], bits: int) -> dict[Loop, int]:
    """How much of each loop a tile holds. Column 0 is the destination and column 1 the source."""
    rows = _run_extents(loops, 0, _LANE_BITS // bits)
    for width in (_VECTOR_BITS, _LANE_BITS):
        columns = _run_extents(loops, 1, width // bits)
        if _is_transpose(rows, columns, bits):
            return rows | columns
    for width in (_VECTOR_BITS, 256, _LANE_BITS, 64, 32):
        rows, columns = (_run_extents(loops, column, width // bits) for column in (0, 1))
        tile = {loop: max(rows.get(loop, 1), columns.get(loop, 1)) for loop in rows | columns}
        if math.prod(tile.values()) * bits <= 8 * _MOST_IRREGULAR_BYTES:
            return tile
    return {}


def _offsets(loops: Sequence[Loop]) -> list[tuple[int, int]]:
    """The destination and source offset of every cell, with the first loop changing fastest."""
    steps = ([(i * s[0], i * s[1]) for i in range(extent)] for extent, s in reversed(loops))
    return [(sum(d for d, _ in c), sum(s for _, s in c)) for c in itertools.product(*steps)]


def permute(
    out: Cells, out_at: Value, source: Cells, source_at: Value, tile: Sequence[Loop], ahead: int
) -> None:
    """Copies a tile, and prefetches the one that is `ahead` cells further on in the source."""
    b = out.builder
    rows, columns = contiguous(tile, 0), contiguous(tile, 1)
    height, width = (math.prod(loop.extent for loop in side) for side in (rows, columns))

    def load(offset: int) -> Value:
        if ahead:
            b.prefetch(source.pointer, source.byte(source_at + (offset + ahead)))
        return source.load(source_at + offset, width)

    down, across = ({loop: loop.extent for loop in side} for side in (rows, columns))
    if len(rows) + len(columns) == len(tile) and _is_transpose(down, across, out.bits):
        vectors = _interleave(b, [load(offset) for _, offset in _offsets(rows)])
        for column, (offset, _) in enumerate(_offsets(columns)):
            first = column - column % height
            piece = b.shuffle([vectors[column % height]], range(first, first + height))
            out.store(out_at + offset, piece)
        return

    starts = dict.fromkeys(s for _, s in _offsets([loop for loop in tile if loop not in columns]))
    loaded = {start: load(start) for start in starts}
    home = {start + lane: (start, lane) for start in starts for lane in range(width)}
    for offset, first in _offsets([loop for loop in tile if loop not in rows]):
        cells = [home[first + step] for _, step in _offsets(rows)]
        used = list(dict.fromkeys(start for start, _ in cells))
        picks = [used.index(start) * width + lane for start, lane in cells]
        out.store(out_at + offset, b.shuffle([loaded[start] for start in used], picks))


def _interleave(b: Builder, vectors: list[Value]) -> list[Value]:
    """Transposes each square of 128-bit lanes across the vectors, in log2 rounds of zips."""
    side, width = len(vectors), vectors[0].type.lanes
    half = side // 2
    low = [
        lane + i + width * which
        for lane in range(0, width, side)
        for i in range(half)
        for which in (0, 1)
    ]
    high = [pick + half for pick in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [b.shuffle(pair, picks) for pair in pairs for picks in (low, high)]
    return vectors
