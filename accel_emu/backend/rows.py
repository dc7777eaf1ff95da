"""The host's view of a gather or scatter: which row each index value names."""

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from accel_emu.backend.base import Fault, RowMove
from accel_emu.layout.dtypes import Array
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan
from accel_emu.layout.regions import listed

# A row move's columns. ORDER is the position in the index, which settles duplicates.
ROWS, TABLE, INDEX, ORDER = range(4)
_MOST_SHORT = 1024  # rows, in the many lists that are remembered
_MOST_SPARSE = 16  # places in the table for each row, beyond which sorting the rows is cheaper


class Rows(NamedTuple):
    loops: tuple[Loop, ...]  # within one row; the destination is column 0
    bases: Array  # [row, destination and source], as if every row number were 0
    numbers: Array  # of i32
    move: RowMove

    def starts(self) -> Array:
        """[row, destination and source]."""
        starts = self.bases.copy()
        starts[:, table_side(self.move)] += self.numbers * np.int64(self.move.row_stride)
        return starts


def separate(nest: Nest, scatter: bool) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """The loops across rows, and those within a row, with the destination as column 0."""
    across = tuple(loop for loop in nest.loops if loop.strides[ORDER])
    within = Nest(nest.offsets, tuple(loop for loop in nest.loops if not loop.strides[ORDER]))
    return across, within.select(*sides(scatter)).without_repeats(0).merged().loops


def sides(scatter: bool) -> tuple[int, int]:
    """The destination's column and the source's."""
    return (TABLE, ROWS) if scatter else (ROWS, TABLE)


def table_side(move: RowMove) -> int:
    return sides(move.scatter).index(TABLE)


class _Listing(NamedTuple):
    """All the rows of a move, as if every index were 0."""

    loops: list[tuple[Loop, ...]]  # within a row, for each nest
    parts: list[slice]  # each nest's rows
    bases: Array
    cells: Array | slice  # of the index
    order: Array
    places: Array  # in the table, in steps that divide the distance between any two rows
    pitch: int  # places from one row number to the next
    end: int  # of the places that a row can reach


def _narrow(values: Array, most: int) -> Array:
    return values.astype(np.int32 if most < 2**31 else np.int64)


def _list(move: RowMove) -> _Listing:
    nests = [(nest.offsets, *separate(nest, move.scatter)) for nest in move.plan.nests]
    tables = [listed([Nest(offsets, across)]) for offsets, across, _ in nests]
    rows, ends = np.concatenate(tables), np.cumsum([0, *map(len, tables)]).tolist()
    step = max(1, math.gcd(move.row_stride, int(np.gcd.reduce(rows[:, TABLE]))))
    end = (int(rows[:, TABLE].max()) + move.table_rows * move.row_stride) // step + 1
    cells = rows[:, INDEX].copy()
    return _Listing(
        [loops for *_, loops in nests],
        [slice(*each) for each in pairwise(ends)],
        np.ascontiguousarray(rows[:, sides(move.scatter)]),
        slice(cells[0], cells[-1] + 1) if (np.diff(cells) == 1).all() else cells,
        _narrow(rows[:, ORDER], rows[:, ORDER].max()),
        _narrow(rows[:, TABLE] // step, end),
        move.row_stride // step,
        end,
    )


_short, _long = lru_cache(1024)(_list), lru_cache(2)(_list)


def _last_at_each_place(listing: _Listing, numbers: Array) -> Array | None:
    """Which rows of a scatter no later row overwrites; None for all."""
    places, end = np.multiply(numbers, listing.pitch, dtype=listing.places.dtype), listing.end
    places += listing.places
    if end > _MOST_SPARSE * len(places):
        places, end = np.unique(places, return_inverse=True)[1], len(places)
    is_taken = np.zeros(end, bool)
    is_taken[places] = True
    if np.count_nonzero(is_taken) == len(places):
        return None
    latest = np.zeros(end, listing.order.dtype)
    np.maximum.at(latest, places, listing.order)
    return np.asarray(latest[places] == listing.order)


def resolve(move: RowMove, values: Array, fault: Fault) -> list[Rows]:
    """The rows to copy, given the index's `values`. Rows that a scatter overwrites are left out."""
    listing = (_short if _count(move.plan) <= _MOST_SHORT else _long)(move)
    chosen, count = values[listing.cells], min(move.table_rows, 2**31)
    numbers = chosen // move.divisor if move.divisor < 2**31 else chosen >> 31
    if numbers.view(np.uint32).max() >= count:
        bad = numbers.view(np.uint32) >= count
        raise fault(int(chosen[bad][listing.order[bad].argmin()]))
    kept = _last_at_each_place(listing, numbers) if move.scatter else None
    found = []
    for loops, part in zip(listing.loops, listing.parts, strict=True):
        columns = listing.bases[part], numbers[part]
        bases, own = columns if kept is None else (x.compress(kept[part], 0) for x in columns)
        found.append(Rows(loops, bases, own, move))
    return found


@lru_cache(maxsize=1024)
def _count(plan: Plan) -> int:
    return sum(nest.without_repeats(ORDER).cells for nest in plan.nests)


@lru_cache(maxsize=1024)
def alignment(move: RowMove) -> int:
    """Divides the start of every row, on both sides."""
    nests = move.plan.nests
    steps = [loop.strides for nest in nests for loop in separate(nest, move.scatter)[0]]
    offsets = (each[c] for each in [*steps, *(n.offsets for n in nests)] for c in (ROWS, TABLE))
    return math.gcd(move.row_stride, *offsets)
