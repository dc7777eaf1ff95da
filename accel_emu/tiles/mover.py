"""Runs a move of boxes on a back end, in the stated order."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from accel_emu.backend.base import Backend, BoxCommand, BoxMove, BoxTable, Repeats
from accel_emu.errors import user_site
from accel_emu.ir.numerics import Function
from accel_emu.layout.dtypes import Array
from accel_emu.layout.traversal import COLUMN, STAGED, Traversal
from accel_emu.layout.waves import waves
from accel_emu.machine.storage import Ref
from accel_emu.machine.trace import BoxRows
from accel_emu.tiles import tracking
from accel_emu.tiles.strided import Strided

ONCE = Repeats()


class Boxes:
    """A table of boxes, in waves that may each be moved in parallel."""

    def __init__(
        self, backend: Backend, table: Array, overlap: tuple[Array, Sequence[int]] | None = None
    ) -> None:
        """`overlap` is the corners and extents of boxes that will be stored."""
        self.count = len(table)
        ordered = waves(*overlap) if overlap else None
        self.waves = [
            (part, _upload(backend, part))
            for part in ([table[numbers] for numbers in ordered] if ordered else [table])
            if len(part)
        ]


def _upload(backend: Backend, table: Array) -> BoxTable:
    low_bits = int(np.bitwise_or.reduce(table[:, STAGED] | table[:, COLUMN])) | 128
    return BoxTable(backend.from_host(table)[0], len(table), low_bits & -low_bits)


@lru_cache(maxsize=1024)
def prepare(
    backend: Backend, walk: Traversal, store: bool, fill: int = 0, function: Function | None = None
) -> tuple[BoxMove, BoxCommand]:
    move = BoxMove(walk, store, fill, function)
    return move, backend.box_command(move)


def follow_holes(
    move: BoxMove,
    boxes: Boxes,
    tensor: Strided,
    staged: Strided,
    repeats: Repeats,
    offsets: tuple[int, int],
) -> None:
    """A move into an array may be refused here, so it does this before any of its launches."""
    if tensor.has_holes or staged.has_holes:
        for table, _ in boxes.waves:
            tracking.carry(move, table, repeats, (tensor.ref, offsets[0]), (staged.ref, offsets[1]))


def launch(
    prepared: tuple[BoxMove, BoxCommand],
    boxes: Boxes,
    tensor: Strided,
    staged: Strided,
    repeats: Repeats = ONCE,
    offsets: tuple[int, int] = (0, 0),
) -> None:
    """`offsets` are bytes into the tensor and into the stages."""
    move, command = prepared
    # The destination comes first, since making it writable may move the source.
    if move.store:
        in_tensor, in_stage = tensor.address(True), staged.address()
    else:
        in_stage, in_tensor = staged.address(True), tensor.address()
    for _, on_device in boxes.waves:
        command(in_tensor + offsets[0], in_stage + offsets[1], on_device, repeats)


def run(
    prepared: tuple[BoxMove, BoxCommand],
    boxes: Boxes,
    tensor: Strided,
    staged: Strided,
    parts: Sequence[tuple[Repeats, tuple[int, int]]],
) -> None:
    """Moves the same boxes in several places: each part is a launch's repeats and offsets."""
    for part in parts:
        follow_holes(prepared[0], boxes, tensor, staged, *part)
    for part in parts:
        launch(prepared, boxes, tensor, staged, *part)


def runs(live: Array) -> Iterator[tuple[int, int]]:
    """The first index and the length of each run of equal entries that are not all False."""
    entries, first = [entry.tobytes() for entry in live.reshape(len(live), -1)], 0
    for index in range(1, len(entries) + 1):
        if index == len(entries) or entries[index] != entries[first]:
            if any(entries[first]):
                yield first, index - first
            first = index


def record(
    operation: str, move: BoxMove, boxes: int, chips: int, tensor: Ref | None,
    staged: Ref | None = None, slices: int = 0,
) -> None:  # fmt: skip
    """`boxes` is their number over all `chips`. Only device tensors have a trace."""
    if tensor:
        walk, stage = move.traversal, "DM" if staged else "boxes"
        rows = BoxRows(boxes * walk.rows // max(1, chips), walk.row_bytes, move.alignment, slices)
        route = f"{stage} -> HBM" if move.store else f"HBM -> {stage}"
        refs = (tensor, staged) if move.store else (staged, tensor)
        event = operation, "tdma", route, boxes * move.payload_bytes, user_site()
        tensor.storage.machine.trace.record(*event, rows, *refs)
