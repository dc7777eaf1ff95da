"""The IR kernel that moves boxes between a tensor and their stages.

Short rows that lie far apart evict each other from the cache, but boxes that follow each other
tend to be neighbours. So a load takes a band of rows from many boxes, and a store joins
neighbours into one wide box. Either way the tensor is met in long runs.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend.base import BoxMove
from accel_emu.backend.cpu import jit
from accel_emu.ir.builder import Builder, Index, Value
from accel_emu.ir.nodes import I64, Pointer, Type
from accel_emu.ir.numerics import Function
from accel_emu.layout import traversal
from accel_emu.layout.dtypes import Array
from accel_emu.layout.swizzle import Swizzle
from accel_emu.layout.traversal import CHUNK, COLUMN, STAGED, STARTS, RowAxis

STAGED_WORD, TABLE_WORD, ORIGIN_WORD = 3, 4, 15  # among the kernel's argument words
_LINE = 64
_MOST_UNROLLED_BYTES = 256
_BYTES_PER_ITEM = 1 << 18
_FAR = 1024  # bytes between rows
_BAND_ROWS, _BAND_BYTES, _JOINED_BYTES, _PREFETCH_BYTES = 16, 16384, 4096, 512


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
    joins: bool


def _is_scattered(move: BoxMove) -> bool:
    walk, axis = move.traversal, move.traversal.axes[-1]
    return walk.row_bytes < _FAR <= abs(axis.stride * axis.step) and walk.rows > 1


def configure(
    move: BoxMove, unit: int, streaming: bool, joins: bool
) -> tuple[Variant, list[int], int, int]:
    """The variant and its last argument words; then a box's parts, and a work item's boxes."""
    walk = move.traversal
    is_short = unit == CHUNK and walk.row_bytes <= _MOST_UNROLLED_BYTES
    variant = Variant(
        len(walk.axes), walk.row_bytes if is_short else None, walk.item, unit, walk.swizzle,
        move.store, move.fill, move.function, streaming, joins,
    )  # fmt: skip
    group = _JOINED_BYTES // walk.row_bytes if joins else 1
    rows = max(1, _BYTES_PER_ITEM // walk.row_bytes)
    if _is_scattered(move) and not move.store:
        rows, group = max(_BAND_ROWS, _FAR // walk.row_bytes), _BAND_BYTES // walk.row_bytes
    parts = -(-walk.rows // rows)
    words = [group, parts, rows, walk.rows, walk.row_bytes, walk.extent, walk.pitch, walk.origin]
    return variant, words + [word for axis in walk.axes for word in axis], parts, group


def worth_joining(move: BoxMove, table: Array) -> bool:
    """Whether a sample of the stored boxes mostly continue the rows of the one before."""
    if not (move.store and _is_scattered(move)):
        return False
    columns = table[:64, COLUMN]
    return bool((columns[1:] - columns[:-1] == move.traversal.row_bytes).sum() >= 48)


def fills_lines(move: BoxMove, alignment: int, joins: bool) -> bool:
    """Whether streaming stores pay: the rows written are whole lines, or follow each other."""
    walk, axis = move.traversal, move.traversal.axes[-1]
    if move.store and move.function:
        return False
    if joins or walk.row_bytes == (axis.stride * axis.step if move.store else walk.pitch):
        return True
    strides = [each.stride for each in walk.axes] if move.store else [walk.pitch, walk.origin]
    return math.gcd(alignment, walk.row_bytes, *strides) % _LINE == 0


class _Boxes:
    """One work item: the same rows of a group of boxes, in one repeat."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.b = b = Builder()
        self.tensor, self.staged, self.table = b.pointer(), b.pointer(), b.pointer()
        self.boxes, tensor_repeat, staged_repeat, self.group = (b.scalar() for _ in range(4))
        parts, rows_per_item, rows, row_bytes = (b.scalar() for _ in range(4))
        self.extent, self.pitch, self.origin = (b.scalar() for _ in range(3))
        self.axes = [RowAxis(*(b.scalar() for _ in RowAxis._fields)) for _ in range(variant.axes)]
        self.row_bytes: Index = variant.row_bytes or row_bytes
        self.type = Type("u", 8 * variant.item, variant.unit // variant.item)

        number, part = divmod(b.item, parts)
        repeat, group = divmod(number, divmod(self.boxes + self.group - 1, self.group)[0])
        self.first_row = part * rows_per_item
        self.end_row = (self.first_row + rows_per_item).minimum(rows)
        self.in_tensor, self.in_stages = repeat * tensor_repeat, repeat * staged_repeat
        self.masks = b.local(2 * CHUNK)  # of a chunk's first n bytes, from offset CHUNK - n
        for at, byte in ((0, 0xFF), (CHUNK, 0)):
            b.store(self.masks, at, b.constant(Type("u", 8, CHUNK), byte))
        first = group * self.group
        (self.joined if variant.joins else self.apart)(
            first, (first + self.group).minimum(self.boxes)
        )

    def entry(self, box: Value) -> list[Value]:
        width = STARTS + 3 * len(self.axes)
        start = box.minimum(self.boxes - 1) * (8 * width)
        return [self.b.load(I64, self.table, start + 8 * column) for column in range(width)]

    def apart(self, first: Value, end: Value) -> None:
        b, variant = self.b, self.variant
        lead = self.group.minimum(max(1, _PREFETCH_BYTES // (variant.row_bytes or _FAR)))
        with b.loop(first, end) as box:
            mine, coming = self.entry(box), self.entry(box + lead)
            # The hardware cannot guess where the coming boxes lie.
            ahead = coming[COLUMN] - mine[COLUMN]
            starts = traversal.starts_of(mine), traversal.starts_of(coming)
            for axis, here, there in zip(self.axes, *starts, strict=True):
                ahead += (there.coordinate - here.coordinate) * axis.stride
            self.enter(mine[STAGED], mine[COLUMN])
            with self.rows(mine) as (row, offset, inside):
                if not (variant.store and variant.streaming):
                    self.prefetch(self.tensor, offset + self.column + ahead)
                self.row(row, offset, inside)

    def joined(self, first: Value, end: Value) -> None:
        """Stores each run of boxes that differ only in their columns, a whole row at a time."""
        b = self.b
        head = b.local(8)
        b.store(head, 0, first)
        with b.loop(first + 1, end + 1) as box:
            start = b.load(I64, head, 0)
            mine, following = self.entry(start), self.entry(box)
            differs = box.equals(end)
            for one, other in zip(mine[STARTS:], following[STARTS:], strict=True):
                differs |= (one < other) | (one > other)
            with b.when(differs):
                b.store(head, 0, box)
                coming = self.in_stages + self.entry(box)[STAGED]
                with self.rows(mine) as (row, offset, inside):
                    ahead = coming + (row * (box - start) - start) * self.pitch
                    with b.loop(start, box) as each:
                        self.prefetch(self.staged, ahead + each * self.pitch)
                        self.enter(*self.entry(each)[:STARTS])
                        self.row(row, offset, inside)

    def enter(self, staged: Value, column: Value) -> None:
        """Works out what is the same for all the rows of one box."""
        self.stage, self.column = self.in_stages + staged, column
        self.is_whole = (column >= 0) & (column + self.row_bytes <= self.extent)
        self.clips: dict[Index, tuple[Value, Value]] = {}
        if isinstance(self.row_bytes, int) and not self.variant.store:
            self.clips = {at: self.clip(at) for at in range(0, self.row_bytes, CHUNK)}

    @contextmanager
    def rows(self, entry: list[Value]) -> Iterator[tuple[Value, Value, Value]]:
        """A loop that gives each row's number, its offset and whether it lies inside.

        Rows come in runs along the innermost axis, so only a run's first row takes divisions.
        """
        b, axis, (*outer, start) = self.b, self.axes[-1], traversal.starts_of(entry)
        first_run, last_run = (
            traversal.advance(axis, start, row)[1] for row in (self.first_row, self.end_row - 1)
        )
        with b.loop(first_run, last_run + 1) as run:
            end = start.first + run * axis.period
            first = run.equals(0).select(0, end - axis.period).maximum(self.first_row)
            coordinate = traversal.advance(axis, start, first)[0]
            run_offset, run_inside = self.in_tensor, b.constant(Type("b", 1), 1)
            if outer:
                offset, run_inside = traversal.locate(self.axes[:-1], outer, run)
                run_offset += offset
            with b.loop(first, end.minimum(self.end_row)) as row:
                at = coordinate + (row - first) * axis.step
                yield row, run_offset + at * axis.stride, run_inside & (at >= 0) & (at < axis.size)

    def each(self, size: int, body: Callable[[Index], None]) -> None:
        if isinstance(self.row_bytes, int):
            for at in range(0, self.row_bytes, size):
                body(at)
        else:
            with self.b.loop(0, self.row_bytes, size) as counter:
                body(counter)

    def prefetch(self, pointer: Pointer, row: Value) -> None:
        self.each(_LINE, lambda at: self.b.prefetch(pointer, row + at))

    def row(self, row: Value, offset: Value, inside: Value) -> None:
        b, unit, in_stage = self.b, self.variant.unit, self.origin + row * self.pitch
        with b.when(inside & self.is_whole):
            start = offset + self.column
            self.each(unit, lambda at: self.move(start + at, in_stage + at, unit))
        with b.otherwise():
            with b.when(inside):
                edge = self.store_edge if self.variant.store else self.load_edge
                self.each(unit, lambda at: edge(offset, in_stage + at, at))
            if not self.variant.store:
                with b.otherwise():
                    self.each(unit, lambda at: self.put(in_stage + at, self.fill()))

    def fill(self) -> Value:
        return self.b.constant(self.type, self.variant.fill % (1 << self.type.bits))

    def bytes_inside(self, at: Index) -> Value:
        """Of the chunk so far into a row. It starts before the tensor or in it."""
        column = self.column + at
        return (column >= 0).select((self.extent - column).maximum(0), 0).minimum(self.variant.unit)

    def clip(self, at: Index) -> tuple[Value, Value]:
        """A column at which a chunk may be read, and the mask of its bytes that count."""
        count = self.bytes_inside(at)
        mask = self.b.load(self.type, self.masks, CHUNK - count)
        return (count > 0).select(self.column + at, 0), mask

    def load_edge(self, offset: Value, in_stage: Value, at: Index) -> None:
        # The chunk is aligned, so what it reads past the row's end lies in the same page.
        column, mask = self.clips.get(at) or self.clip(at)
        value = self.loaded(offset + column)
        if self.variant.fill:
            self.put(in_stage, ((value ^ self.fill()) & mask) ^ self.fill())
        else:
            self.put(in_stage, value & mask)

    def store_edge(self, offset: Value, in_stage: Value, at: Index) -> None:
        b, unit, item = self.b, self.variant.unit, self.variant.item
        count, start = self.bytes_inside(at), offset + self.column + at
        with b.when(count.equals(unit)):
            self.move(start, in_stage, unit)
        with b.otherwise(), b.loop(0, count, item) as inner:
            self.move(start + inner, in_stage + inner, item)

    def loaded(self, in_tensor: Value) -> Value:
        value, function = self.b.load(self.type, self.tensor, in_tensor), self.variant.function
        return function(value) if function else value

    def put(self, in_stage: Value, value: Value) -> None:
        streaming = self.variant.streaming
        at = self.stage + self.variant.swizzle.apply(in_stage)
        self.b.store(self.staged, at, value, value.type.nbytes if streaming else 1, streaming)

    def move(self, in_tensor: Value, in_stage: Value, size: int) -> None:
        b, variant = self.b, self.variant
        if not variant.store:
            self.put(in_stage, self.loaded(in_tensor))
            return
        type = self.type.vector(size // variant.item)
        value = b.load(type, self.staged, self.stage + variant.swizzle.apply(in_stage))
        if variant.function:
            value = variant.function(b.load(type, self.tensor, in_tensor), value)
        streaming = variant.streaming and size == variant.unit
        b.store(self.tensor, in_tensor, value, size if streaming else 1, streaming)


@lru_cache(maxsize=1024)
def compiled(variant: Variant) -> jit.Compiled:
    return jit.compile(_Boxes(variant).b.kernel)
