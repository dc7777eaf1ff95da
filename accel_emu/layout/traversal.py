"""How a box's rows are found in a tensor, and where they are staged. All distances are bytes.

A row's number is counted out over the tensor's outer axes, as on an odometer. Tiled boxes, im2col
columns, strided tiles and the tensor writer's lines are all walks of this one kind.
`cuda_kernels/traversal.cuh` is the same definition in CUDA.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from accel_emu.layout.dtypes import Array
from accel_emu.layout.swizzle import Swizzle
from accel_emu.layout.traced import select

# The columns of a table of boxes. A `Start` for each axis follows them.
STAGED, COLUMN, STARTS = range(3)
CHUNK = 16


class RowAxis(NamedTuple):
    size: Any
    stride: Any
    step: Any  # from one row's coordinate to the next
    period: Any  # rows between two carries


class Start(NamedTuple):
    """Where one box begins on an axis. After `first` steps it carries, and resumes at `reset`."""

    coordinate: Any
    first: Any
    reset: Any


class Traversal(NamedTuple):
    axes: tuple[RowAxis, ...]  # outermost first; there is at least one
    rows: int
    row_bytes: int
    extent: int  # of the tensor's innermost dimension
    item: int  # bytes in an element
    pitch: int  # from one staged row to the next
    swizzle: Swizzle
    origin: int = 0  # of the first row in its stage, whose start the swizzle counts from

    @property
    def staged_bytes(self) -> int:
        end = self.origin + self.rows * self.pitch
        return end + -end % self.swizzle.span

    @property
    def has_gaps(self) -> bool:
        return self.rows * self.row_bytes < self.staged_bytes

    @property
    def unit(self) -> int:
        """The most bytes that always move together, if the boxes' columns are as aligned."""
        atom = 1 << self.swizzle.base if self.swizzle.bits else 0
        return math.gcd(CHUNK, self.row_bytes, self.pitch, self.origin, atom)


def advance(axis: RowAxis, start: Start, steps: Any) -> tuple[Any, Any]:
    """The coordinate after some steps along an axis, and the carries into the next axis out."""
    wrapped = steps >= start.first
    carries, rest = divmod(select(wrapped, steps - start.first, 0), axis.period)
    taken = select(wrapped, rest, steps)
    coordinate = select(wrapped, start.reset, start.coordinate) + taken * axis.step
    return coordinate, select(wrapped, carries + 1, 0)


def locate(axes: Sequence[RowAxis], starts: Sequence[Start], steps: Any) -> tuple[Any, Any]:
    """A row's offset in the tensor, and whether it lies inside. There is at least one axis."""
    coordinate, carries = advance(axes[-1], starts[-1], steps)
    offset, inside = coordinate * axes[-1].stride, (coordinate >= 0) & (coordinate < axes[-1].size)
    if len(axes) == 1:
        return offset, inside
    outer_offset, outer_inside = locate(axes[:-1], starts[:-1], carries)
    return offset + outer_offset, inside & outer_inside


def starts_of(row: Sequence[Any]) -> list[Start]:
    """The starts in one row of a table, or in its columns."""
    return [Start(*row[at : at + 3]) for at in range(STARTS, len(row), 3)]


def box_table(staged: Any, column: Array, starts: Sequence[Start]) -> Array:
    """A table with a row for each box."""
    table = np.empty((len(column), STARTS + 3 * len(starts)), np.int64)
    for index, values in enumerate([staged, column, *(x for start in starts for x in start)]):
        table[:, index] = values
    return table
