"""The IR kernel that moves boxes between a tensor and their stages."""

import math
from collections.abc import Callable
from typing import NamedTuple

from accel_emu.backend.base import BoxMove
from accel_emu.ir.builder import Builder, Index, Value
from accel_emu.ir.nodes import I64, Kernel, Type
from accel_emu.ir.numerics import Function
from accel_emu.layout import traversal
from accel_emu.layout.swizzle import Swizzle
from accel_emu.layout.traversal import COLUMN, STAGED, STARTS, RowAxis

_LINE = 64
_MOST_UNROLLED_BYTES = 256
_BYTES_PER_ITEM = 1 << 18


class Variant(NamedTuple):
    """All that the kernel is specialised on."""

    axes: int
    row_bytes: int | None  # of a short row, which is unrolled
    item: int
    unit: int
    swizzle: Swizzle
    store: bool
    fill: int
    function: Function | None
    streaming: bool


def configure(move: BoxMove, unit: int, streaming: bool) -> tuple[Variant, list[int], int]:
    """The variant, its last argument words, and the work items in a box."""
    walk = move.traversal
    is_short = unit == traversal.CHUNK and walk.row_bytes <= _MOST_UNROLLED_BYTES
    variant = Variant(
        len(walk.axes), walk.row_bytes if is_short else None, walk.item, unit, walk.swizzle,
        move.store, move.fill, move.function, streaming,
    )  # fmt: skip
    rows_per_item = max(1, _BYTES_PER_ITEM // walk.row_bytes)
    parts = -(-walk.rows // rows_per_item)
    words = [parts, rows_per_item, walk.rows, walk.row_bytes, walk.extent, walk.pitch, walk.origin]
    return variant, words + [word for axis in walk.axes for word in axis], parts


def fills_lines(move: BoxMove, alignment: int) -> bool:
    """Whether streaming stores pay: the rows written are whole lines, or follow each other."""
    walk, axis = move.traversal, move.traversal.axes[-1]
    if move.store and move.function:
        return False
    strides = [axis.stride * axis.step] if move.store else [walk.pitch]
    if strides == [walk.row_bytes]:
        return True
    strides = [each.stride for each in walk.axes] if move.store else [walk.pitch, walk.origin]
    return math.gcd(alignment, walk.row_bytes, *strides) % _LINE == 0


class _Box:
    """One work item: some rows of one box, in one repeat."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.b = b = Builder()
        self.tensor, self.staged, table = b.pointer(), b.pointer(), b.pointer()
        boxes, tensor_repeat, staged_repeat = b.scalar(), b.scalar(), b.scalar()
        parts, rows_per_item, rows, row_bytes = b.scalar(), b.scalar(), b.scalar(), b.scalar()
        self.extent, self.pitch, self.origin = b.scalar(), b.scalar(), b.scalar()
        self.axes = [RowAxis(*(b.scalar() for _ in RowAxis._fields)) for _ in range(variant.axes)]
        self.row_bytes: Index = variant.row_bytes or row_bytes

        number, part = divmod(b.item, parts)
        repeat, box = divmod(number, boxes)
        width = STARTS + 3 * variant.axes
        mine, following = (
            [b.load(I64, table, (which * width + column) * 8) for column in range(width)]
            for which in (box, (box + 1).minimum(boxes - 1))
        )
        self.starts, self.column = traversal.starts_of(mine), mine[COLUMN]
        self.in_tensor = repeat * tensor_repeat + self.column
        self.stage = repeat * staged_repeat + mine[STAGED]
        self.first_row = part * rows_per_item
        self.end_row = (self.first_row + rows_per_item).minimum(rows)
        # The hardware cannot guess where the next box lies.
        self.ahead = following[COLUMN] - self.column
        for axis, here, there in zip(
            self.axes, self.starts, traversal.starts_of(following), strict=True
        ):
            self.ahead += (there.coordinate - here.coordinate) * axis.stride

    def walk(self) -> None:
        """Rows come in runs along the innermost axis, so only a run's first row takes divisions."""
        b, axis, start = self.b, self.axes[-1], self.starts[-1]
        first_run, last_run = (
            traversal.advance(axis, start, row)[1] for row in (self.first_row, self.end_row - 1)
        )
        with b.loop(first_run, last_run + 1) as run:
            end = start.first + run * axis.period
            first = run.equals(0).select(0, end - axis.period).maximum(self.first_row)
            coordinate = traversal.advance(axis, start, first)[0]
            run_offset, run_inside = self.in_tensor, b.constant(Type("b", 1), 1)
            if len(self.axes) > 1:
                offset, run_inside = traversal.locate(self.axes[:-1], self.starts[:-1], run)
                run_offset += offset
            with b.loop(first, end.minimum(self.end_row)) as row:
                at = coordinate + (row - first) * axis.step
                inside = run_inside & (at >= 0) & (at < axis.size)
                self.row(run_offset + at * axis.stride, self.origin + row * self.pitch, inside)

    def each(self, size: int, body: Callable[[Index], None]) -> None:
        if isinstance(self.row_bytes, int):
            for at in range(0, self.row_bytes, size):
                body(at)
        else:
            with self.b.loop(0, self.row_bytes, size) as counter:
                body(counter)

    def row(self, in_tensor: Value, in_stage: Value, inside: Value) -> None:
        b, unit, item = self.b, self.variant.unit, self.variant.item
        if not (self.variant.store and self.variant.streaming):
            self.each(_LINE, lambda at: b.prefetch(self.tensor, in_tensor + self.ahead + at))
        with b.when(inside & (self.column >= 0) & (self.column + self.row_bytes <= self.extent)):
            self.each(unit, lambda at: self.move(in_tensor + at, in_stage + at, unit))
        with b.otherwise(), b.loop(0, self.row_bytes, unit) as at:
            column = self.column + at
            # A chunk starts before the tensor or in it, and may end after it.
            count = (inside & (column >= 0)).select((self.extent - column).maximum(0), 0)
            with b.when(count >= unit):
                self.move(in_tensor + at, in_stage + at, unit)
            with b.otherwise():
                self.edge(in_tensor + at, in_stage + at, count, unit, item)

    def edge(self, in_tensor: Value, in_stage: Value, count: Value, unit: int, item: int) -> None:
        b, type = self.b, Type("u", 8 * item, unit // item)
        if self.variant.store:
            with b.loop(0, count, item) as at:
                self.move(in_tensor + at, in_stage + at, item)
            return
        chunk = b.local(unit)
        fill = b.constant(type, self.variant.fill % (1 << 8 * item))
        with b.when(count.equals(0)):
            self.put(in_stage, fill)
        with b.otherwise():
            b.store(chunk, 0, fill)
            with b.loop(0, count, item) as at:
                b.store(chunk, at, self.loaded(in_tensor + at, item))
            self.put(in_stage, b.load(type, chunk, 0))

    def loaded(self, in_tensor: Value, size: int) -> Value:
        item, function = self.variant.item, self.variant.function
        value = self.b.load(Type("u", 8 * item, size // item), self.tensor, in_tensor)
        return function(value) if function else value

    def put(self, in_stage: Value, value: Value) -> None:
        streaming = self.variant.streaming
        at = self.stage + self.variant.swizzle.apply(in_stage)
        self.b.store(self.staged, at, value, value.type.nbytes if streaming else 1, streaming)

    def move(self, in_tensor: Value, in_stage: Value, size: int) -> None:
        b, variant = self.b, self.variant
        if not variant.store:
            self.put(in_stage, self.loaded(in_tensor, size))
            return
        type = Type("u", 8 * variant.item, size // variant.item)
        value = b.load(type, self.staged, self.stage + variant.swizzle.apply(in_stage))
        if variant.function:
            value = variant.function(b.load(type, self.tensor, in_tensor), value)
        streaming = variant.streaming and size == variant.unit
        b.store(self.tensor, in_tensor, value, size if streaming else 1, streaming)


def build(variant: Variant) -> Kernel:
    box = _Box(variant)
    box.walk()
    return box.b.kernel
