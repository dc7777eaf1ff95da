"""Follows undefined cells through a move of boxes."""

import math
from collections.abc import Iterator

import numpy as np

from accel_emu.backend.base import BoxMove, Repeats
from accel_emu.errors import UndefinedValueError
from accel_emu.layout import traversal
from accel_emu.layout.dtypes import Array
from accel_emu.layout.traversal import COLUMN, STAGED, STARTS, Traversal
from accel_emu.machine.holes import Mask, as_mask
from accel_emu.machine.storage import Ref

_CHUNKS_AT_ONCE = 1 << 16


def _mask(ref: Ref) -> Mask:
    storage = ref.storage
    storage.holes = as_mask(storage.holes, storage.shape.size)
    return storage.holes


def _chunks(walk: Traversal, table: Array, unit: int) -> Iterator[tuple[Array, Array, Array]]:
    """For some boxes at a time: the chunks' offsets on both sides, and which lie inside."""
    rows, along = np.arange(walk.rows)[:, None], np.arange(0, walk.row_bytes, unit)
    in_stage = walk.swizzle.apply(walk.origin + rows * walk.pitch + along)
    step = max(1, _CHUNKS_AT_ONCE // in_stage.size)
    for first in range(0, len(table), step):
        columns = table[first : first + step].T[:, :, None, None]
        offset, inside = traversal.locate(walk.axes, traversal.starts_of(list(columns)), rows)
        column = columns[COLUMN] + along
        inside = inside & (column >= 0) & (column < walk.extent)
        yield (offset + column).ravel(), (columns[STAGED] + in_stage).ravel(), inside.ravel()


def carry(
    move: BoxMove,
    table: Array,
    repeats: Repeats,
    tensor: tuple[Ref | None, int],
    staged: tuple[Ref | None, int],
) -> None:
    """Gives the destination the source's holes. Each side is a tensor, or None, and a byte offset.

    A plain array has no way to be undefined, so moving a hole into one is an error.
    """
    walk, item = move.traversal, move.traversal.item
    source, target = (staged[0], tensor[0]) if move.store else (tensor[0], staged[0])
    holed = _mask(source) if source and source.storage.holes else None
    if not holed and not (target and target.storage.holes):
        return
    if not holed and move.store and move.function:
        return
    starts = [offset + (ref.start * item if ref else 0) for ref, offset in (tensor, staged)]
    steps = *starts, *repeats[1:], walk.extent, int(np.gcd.reduce(table[:, :STARTS], None))
    unit = move.unit(*steps)
    if move.store and not holed:  # the stage plays no part, so whole rows may do
        unit = math.gcd(walk.row_bytes, *steps, *(axis.stride for axis in walk.axes))
    width, marks = unit // item, _mask(target) if target else None
    for in_tensor, in_stage, inside in _chunks(walk, table, unit):
        for repeat in range(repeats.times):
            at_tensor = (in_tensor[inside] + (starts[0] + repeat * repeats.in_tensor)) // unit
            at_stage = (in_stage + (starts[1] + repeat * repeats.in_stage)) // unit
            reads, writes = (at_stage[inside], at_tensor) if move.store else (at_tensor, at_stage)
            codes = holed.get_blocks(reads, width) if holed else np.zeros(len(reads) * width, "u1")
            if marks is None:
                if source and holed and codes.any():
                    _refuse(source, holed, reads, codes, width)
                continue
            if holed and codes.any():
                codes = np.array([0, *map(marks.code_of, holed.origins)], np.uint8)[codes]
            if move.store and move.function:
                codes = np.maximum(codes, marks.get_blocks(writes, width))
            if not move.store:
                marks.set_blocks(writes[~inside], width, np.zeros((~inside).sum() * width, "u1"))
                writes = writes[inside]
            marks.set_blocks(writes, width, codes)
    if target and not marks:
        target.storage.holes = ()


def _refuse(source: Ref, mask: Mask, blocks: Array, codes: Array, width: int) -> None:
    at = int(np.flatnonzero(codes)[0])
    position = int(blocks[at // width]) * width + at % width - source.start
    origin = mask.origins[codes[at] - 1]
    raise UndefinedValueError(
        f"the cell at {source.shape.describe(position)} is undefined, and an array cannot hold "
        f"that: it comes from {origin.cause}",
        origin=origin.site,
    )
