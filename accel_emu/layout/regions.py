"""Sets of positions, as unions of strided boxes. A box is a nest with one column."""

from collections.abc import Iterable

import numpy as np

from accel_emu.layout.dtypes import Array
from accel_emu.layout.nest import Loop, Nest, clip, divide

Box = Nest


def interval(start: int, length: int) -> Box:
    return Nest((start,), (Loop(length, (1,)),) if length > 1 else ())


def boxes(nests: Iterable[Nest], column: int) -> list[Box]:
    """The values that a column takes. In each box, a step passes all that the inner loops reach."""
    found: list[Box] = []
    work = [nest.select(column).without_repeats(0) for nest in nests]
    for nest in work:
        box = nest.merged()
        for index, (extent, (stride,)) in enumerate(box.loops):
            if Nest((0,), box.loops[index + 1 :]).last(0) >= stride:
                work.extend(box.narrow(index, step, step + 1) for step in range(extent))
                break
        else:
            found.append(box)
    return list(dict.fromkeys(found))


def view(array: Array, nest: Nest, column: int = 0) -> Array:
    """The cells of a flat array that a column runs through, with one dimension for each loop."""
    size = array.itemsize
    shape = [loop.extent for loop in nest.loops]
    strides = [loop.strides[column] * size for loop in nest.loops]
    return np.ndarray(shape, array.dtype, array, nest.offsets[column] * size, strides)


def listed(nests: Iterable[Nest]) -> Array:
    """A row for each cell, with the value of each column."""
    tables = []
    for offsets, loops in nests:
        cells = np.array(offsets, np.int64)
        for extent, strides in loops:
            cells = cells[..., None, :] + np.arange(extent)[:, None] * strides
        tables.append(cells.reshape(-1, len(offsets)))
    return np.concatenate(tables)


def partition(nests: Iterable[Nest], column: int, box: Box) -> tuple[list[Nest], list[Nest]]:
    """The cells whose column lies in the box, and the others."""
    first, last = box.offsets[0], box.last(0)
    inside: list[Nest] = []
    outside: list[Nest] = []
    for nest in nests:
        if nest.offsets[column] > last or nest.last(column) < first:
            outside.append(nest)
            continue
        distance = len(nest.offsets)
        missed, candidates = clip([nest.append({column: 1}, -first)], distance, 0)
        for extent, (stride,) in (*box.loops, Loop(1, (1,))):
            candidates, beyond = clip(candidates, distance, extent * stride)
            missed += beyond
            candidates = divide(candidates, distance, stride)
        inside += (each.select(*range(distance)) for each in candidates)
        outside += (each.select(*range(distance)) for each in missed) if candidates else [nest]
    return inside, outside


def subtract(kept: Iterable[Box], removed: Iterable[Box]) -> list[Box]:
    remaining = list(kept)
    for box in removed:
        remaining = partition(remaining, 0, box)[1]
    return boxes(remaining, 0)
