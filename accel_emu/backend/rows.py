"""The host's view of a gather or scatter: which row each index value names."""

from typing import NamedTuple

import numpy as np

from accel_emu.backend.base import Fault, RowMove
from accel_emu.layout.dtypes import Array
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.regions import listed

# A row move's columns. ORDER is the position in the index, which settles duplicates.
ROWS, TABLE, INDEX, ORDER = range(4)


class Rows(NamedTuple):
    loops: tuple[Loop, ...]  # within one row; the destination is column 0
    starts: Array  # [row, destination and source]


def separate(nest: Nest, scatter: bool) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """The loops across rows, and those within a row, with the destination as column 0."""
    across = tuple(loop for loop in nest.loops if loop.strides[ORDER])
    within = Nest(nest.offsets, tuple(loop for loop in nest.loops if not loop.strides[ORDER]))
    return across, within.select(*sides(scatter)).without_repeats(0).merged().loops


def sides(scatter: bool) -> tuple[int, int]:
    """The destination's column and the source's."""
    return (TABLE, ROWS) if scatter else (ROWS, TABLE)


def resolve(move: RowMove, values: Array, fault: Fault) -> list[Rows]:
    """The rows to copy, given the index's `values`. Rows that a scatter overwrites are left out."""
    nests = [separate(nest, move.scatter) for nest in move.plan.nests]
    pairs = zip(move.plan.nests, nests, strict=True)
    tables = [listed([Nest(nest.offsets, across)]) for nest, (across, _) in pairs]
    starts = np.concatenate(tables)
    chosen = values[starts[:, INDEX]].astype(np.int64)
    numbers = chosen // move.divisor
    if (bad := (numbers < 0) | (numbers >= move.table_rows)).any():
        raise fault(int(chosen[bad][starts[bad, ORDER].argmin()]))
    starts[:, TABLE] += numbers * move.row_stride

    kept = np.ones(len(starts), bool)
    if move.scatter:
        ranked = np.lexsort((starts[:, ORDER], starts[:, TABLE]))
        kept[ranked[:-1]] = np.diff(starts[ranked, TABLE]) != 0
    ends = np.cumsum([len(table) for table in tables])[:-1]
    parts = zip(
        nests, np.split(starts[:, sides(move.scatter)], ends), np.split(kept, ends), strict=True
    )
    return [Rows(within, part[keep]) for (_, within), part, keep in parts]
