"""Which positions of a tensor hold no value, and why.

Holes are strided boxes, whatever the tensor's size. Only a tensor that is written in scattered
places gets a byte mask.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from accel_emu.errors import Site
from accel_emu.layout import regions
from accel_emu.layout.dtypes import Array
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan
from accel_emu.layout.regions import Box

_MOST_BOXES = 64


class Origin(NamedTuple):
    cause: str  # completes "it comes from ..."
    site: Site
    is_padding: bool = False


Holes: TypeAlias = tuple[tuple[Box, Origin], ...]


def holes_in(boxes: Sequence[Box], origin: Origin) -> Holes:
    return tuple((box, origin) for box in boxes)


class Mask:
    """For each position, 0 or the number of its origin."""

    def __init__(self, size: int, holes: Holes) -> None:
        self.codes = np.zeros(size, np.uint8)
        self.origins: list[Origin] = []
        self._count = 0
        self.write((), holes)

    @classmethod
    def of_codes(cls, codes: Array, origins: Sequence[Origin]) -> "Mask":
        mask = cls(0, ())
        mask.codes, mask.origins, mask._count = codes, list(origins), int(np.count_nonzero(codes))
        return mask

    def __bool__(self) -> bool:
        return self._count > 0

    def _set(self, box: Box, code: int) -> None:
        cells = regions.view(self.codes, box)
        self._count += (cells.size if code else 0) - int(np.count_nonzero(cells))
        cells[...] = code

    def write(self, defined: Sequence[Box], holes: Holes) -> None:
        for box in defined:
            self._set(box, 0)
        for box, origin in holes:
            self._set(box, self.code_of(origin))

    def code_of(self, origin: Origin) -> int:
        if origin not in self.origins and len(self.origins) < 255:
            self.origins.append(origin)
        return 1 + (self.origins.index(origin) if origin in self.origins else 254)

    def _blocks(self, width: int) -> Array:
        return self.codes[: len(self.codes) // width * width].view(f"V{width}")

    def get_blocks(self, numbers: Array, width: int) -> Array:
        """The codes of the numbered blocks of `width` positions, one after another."""
        return self._blocks(width)[numbers].view(np.uint8)

    def set_blocks(self, numbers: Array, width: int, codes: Array) -> None:
        """The blocks must be distinct."""
        before = np.count_nonzero(self.get_blocks(numbers, width))
        self._count += int(np.count_nonzero(codes)) - int(before)
        self._blocks(width)[numbers] = codes.view(f"V{width}")

    def _rows(self, row: Nest, column: int) -> Array:
        """A view in which index `i` gives the codes of a row that starts at position `i`."""
        inside = row.select(column)
        starts = Loop(len(self.codes) - inside.last(0), (1,))
        return regions.view(self.codes, Nest((0,), (starts, *inside.loops)))

    def rows_with_holes(self, row: Nest, starts: Array) -> Array:
        return np.asarray(self._rows(row, 1)[starts].reshape(len(starts), row.cells).any(axis=1))

    def fill_rows(self, row: Nest, starts: Array) -> None:
        rows = self._rows(row, 0)
        self._count -= int(np.count_nonzero(rows[starts]))
        rows[starts] = 0

    def read(self, nests: Sequence[Nest], column: int) -> Holes:
        found: list[tuple[Box, Origin]] = []
        for nest in nests:
            moving = nest.without_repeats(column)
            loops = sorted(moving.loops, key=lambda loop: -loop.strides[column])
            codes = regions.view(self.codes, Nest(nest.offsets, tuple(loops)), column)
            loops += (loop for loop in nest.loops if not loop.strides[column])
            for part, code in runs(Nest(nest.offsets, tuple(loops)), 0, codes):
                found += holes_in(regions.boxes([part], 0), self.origins[code - 1])
        return tuple(found)


def _changes(codes: Array) -> Array:
    """The indices along the first dimension that differ from the one before."""
    return np.flatnonzero((codes[1:] != codes[:-1]).reshape(len(codes) - 1, -1).any(axis=1)) + 1


def _period(codes: Array) -> int | None:
    """A power of two with which the codes mostly repeat, as the gaps of swizzled rows do."""
    for period in (1 << power for power in range(1, 11)):
        count, rest = divmod(len(codes), period)
        if rest or count < 4:
            break
        if len(_changes(codes.reshape(count, -1))) <= count // 8 and len(_changes(codes[:period])):
            return period
    return None


def runs(nest: Nest, index: int, codes: Array) -> Iterator[tuple[Nest, int]]:
    """Parts of one non-zero code. `codes` has a dimension for each loop from `index` on."""
    if (code := int(codes.max())) == 0:
        return
    if codes.min() == code:
        yield nest, code
        return
    changes = _changes(codes)
    if len(changes) > _MOST_BOXES and (period := _period(codes)):
        (blocks,) = nest.factor(index, period)
        yield from runs(blocks, index, codes.reshape(-1, period, *codes.shape[1:]))
        return
    edges = [0, *changes.tolist(), len(codes)]
    for start, stop in pairwise(edges):
        yield from runs(nest.narrow(index, start, stop), index + (stop - start > 1), codes[start])


State: TypeAlias = Holes | Mask


def as_mask(state: State, size: int) -> Mask:
    return state if isinstance(state, Mask) else Mask(size, state)


def copied(state: State) -> State:
    return Mask.of_codes(state.codes.copy(), state.origins) if isinstance(state, Mask) else state


def is_same(one: State, other: State) -> bool:
    if isinstance(one, Mask) and isinstance(other, Mask):
        return one.origins == other.origins and np.array_equal(one.codes, other.codes)
    return one == other


def read(state: State, plan: Plan, column: int, start: int) -> Holes:
    """The holes that a plan carries from the positions in `column` to its destination."""
    if isinstance(state, Mask):
        return state.read([nest.shift(column, start) for nest in plan.nests], column)
    return _read_boxes(state, plan, column, start)


@lru_cache(maxsize=1024)
def _read_boxes(holes: Holes, plan: Plan, column: int, start: int) -> Holes:
    nests = [nest.shift(column, start) for nest in plan.nests]
    return tuple(
        hole
        for box, origin in holes
        for hole in holes_in(regions.boxes(regions.partition(nests, column, box)[0], 0), origin)
    )


def may_meet(state: State, row: Nest, starts: Array) -> Array:
    """False for each start from which a row's column 1 surely reads no hole."""
    if isinstance(state, Mask):
        return state.rows_with_holes(row, starts)
    found = np.zeros(len(starts), bool)
    for box, _ in state:
        found |= (starts <= box.last(0)) & (starts + row.last(1) >= box.offsets[0])
    return found


def fill_rows(state: State, size: int, row: Nest, starts: Array) -> State:
    """The state once a row's column 0 is defined at each of the starts, which must differ."""
    if not state:
        return state
    if len(starts) <= _MOST_BOXES:
        written = regions.boxes((row.shift(0, start) for start in starts.tolist()), 0)
        return write(state, size, tuple(written), (), 0)
    mask = as_mask(state, size)
    mask.fill_rows(row, starts)
    return mask or ()


def write(state: State, size: int, written: tuple[Box, ...], holes: Holes, start: int) -> State:
    """The state once boxes, counted from `start`, are written with values that have `holes`."""
    written = tuple(box.shift(0, start) for box in written)
    holes = tuple((box.shift(0, start), origin) for box, origin in holes)
    if not isinstance(state, Mask) and len(state) + len(written) + len(holes) > _MOST_BOXES:
        state = Mask(size, state)
    if isinstance(state, Mask):
        state.write(written, holes)
        return state or ()
    return _without(state, written) + holes


@lru_cache(maxsize=1024)
def _without(holes: Holes, written: tuple[Box, ...]) -> Holes:
    return tuple(
        hole for box, origin in holes for hole in holes_in(regions.subtract([box], written), origin)
    )
