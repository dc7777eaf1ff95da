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
    starts: Array  # [row, destination and source]


def separate(nest: Nest, scatter: bool) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """The loops across rows, and those within a row, with the destination as column 0."""
    across = tuple(loop for loop in nest.loops if loop.strides[ORDER])
    within = Nest(nest.offsets, tuple(loop for loop in nest.loops if not loop.strides[ORDER]))
    return across, within.select(*sides(scatter)).without_repeats(0).merged().loops


def sides(scatter: bool) -> tuple[int, int]:
    """The destination's column and the source's."""
    return (TABLE, ROWS) if scatter else (ROWS, TABLE)


class _Listing(NamedTuple):
    """All the rows of a move, as if every index were 0."""

    loops: list[tuple[Loop, ...]]  # within a row, for each nest
    ends: list[int]  # of each nest's rows
    starts: Array  # [row, destination and source]
    cells: Array  # of the index
    order: Array
    step: int  # between any two places in the table, and from the first of them
    places: int


def _list(move: RowMove) -> _Listing:
    parts = [(nest.offsets, *separate(nest, move.scatter)) for nest in move.plan.nests]
    tables = [listed([Nest(offsets, across)]) for offsets, across, _ in parts]
    rows, ends = np.concatenate(tables), np.cumsum([*map(len, tables)]).tolist()
    step = max(1, math.gcd(move.row_stride, int(np.gcd.reduce(rows[:, TABLE]))))
    places = (int(rows[:, TABLE].max()) + move.table_rows * move.row_stride) // step + 1
    columns = rows[:, sides(move.scatter)], rows[:, INDEX], rows[:, ORDER]
    starts, cells, order = map(np.ascontiguousarray, columns)
    return _Listing([loops for *_, loops in parts], ends, starts, cells, order, step, places)


_short, _long = lru_cache(1024)(_list), lru_cache(2)(_list)


def _last_at_each_place(listing: _Listing, at: Array) -> Array:
    if listing.places > _MOST_SPARSE * len(at):
        places = np.unique(at, return_inverse=True)[1]
    else:
        places = at // listing.step
    latest = np.zeros(int(places.max()) + 1, np.min_scalar_type(listing.order.max()))
    np.maximum.at(latest, places, order := listing.order.astype(latest.dtype))
    return np.asarray(latest[places] == order)


def resolve(move: RowMove, values: Array, fault: Fault) -> list[Rows]:
    """The rows to copy, given the index's `values`. Rows that a scatter overwrites are left out."""
    listing = (_short if _count(move.plan) <= _MOST_SHORT else _long)(move)
    chosen = values[listing.cells].astype(np.int64)
    numbers = chosen // move.divisor
    if numbers.view(np.uint64).max() >= move.table_rows:
        bad = numbers.view(np.uint64) >= move.table_rows
        raise fault(int(chosen[bad][listing.order[bad].argmin()]))
    starts = listing.starts.copy()
    in_table = starts[:, sides(move.scatter).index(TABLE)]
    in_table += numbers * move.row_stride
    parts = [slice(*ends) for ends in pairwise([0, *listing.ends])]
    if move.scatter and not (kept := _last_at_each_place(listing, in_table)).all():
        return [*map(Rows, listing.loops, (starts[part][kept[part]] for part in parts))]
    return [*map(Rows, listing.loops, (starts[part] for part in parts))]


@lru_cache(maxsize=1024)
def _count(plan: Plan) -> int:
    return sum(nest.without_repeats(ORDER).cells for nest in plan.nests)
