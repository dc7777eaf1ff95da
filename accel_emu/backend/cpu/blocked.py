"""IR kernels for large moves, specialised on their loops.

Memory is fast only in long runs. Where the source and the destination run along different
loops, a work item is a block that holds long runs of both: it is permuted into a local array
that stays in the cache, and written out from there row by row. Large destinations are written
with streaming stores, which save reading each line before it is overwritten.

A loop that its blocks do not divide ends with a block that overlaps the one before it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from accel_emu.backend.batches import Batch, contiguous
from accel_emu.backend.cpu.permute import permute, tile_extents
from accel_emu.backend.generic import Frame
from accel_emu.ir.builder import Builder, Index, Value
from accel_emu.ir.nodes import I64, Kernel, Type
from accel_emu.ir.program import Cells, Program
from accel_emu.layout.nest import Loop, Nest

STREAM_FROM = 1 << 23  # bytes; a smaller result is better left in the cache
_LINE = 64
_LONG_ROW, _LONG_WHOLE_ROW = 1024, 256  # bytes that are worth moving without a local array
_SHORT_ROW = 512  # cells
_RUN_PER_ITEM = 1 << 16
_GROUP_BYTES = 256
_BLOCK_BYTES = 1 << 18
_PREFETCH_BYTES = 8192
# The runs that a block aims for, in the destination and in the source. Where both sides share
# rows of a line or more, scattered writes cost less than scattered reads.
_RUNS, _RUNS_WITH_ROWS = (1024, 1024), (512, 2048)


class Shape(NamedTuple):
    program: Program
    loops: tuple[Loop, ...]
    streaming: bool
    whole_lines: bool  # whether the innermost loop starts and ends on a line of the destination
    askew: tuple[bool, ...]  # the operands whose runs may start or end inside a byte
    ends_in_half: bool  # whether the destination's rows start on a byte and end inside one
    indexed: int | None  # as in a Frame

    @property
    def is_alone(self) -> bool:
        """Threads write half bytes atomically, which costs more than they gain on short rows."""
        return self.askew[0] and math.prod(x.extent for x in contiguous(self.loops, 0)) < _SHORT_ROW

    @property
    def staged_bits(self) -> int:
        return max(8, self.program.bits[1])

    @property
    def shared_row(self) -> int:
        """The bytes that the innermost loop writes, if it does not skip through the source."""
        extent, strides = self.loops[-1]
        return extent * self.program.bits[0] // 8 if strides[1:] in ((0,), (1,)) else 0


def describe(batch: Batch, program: Program, nbytes: int, indexed: int | None) -> Shape | None:
    """The shape to specialise on, unless the batch needs the generic kernel's single cells."""
    if not batch.loops or batch.inner.strides[0] != 1:
        return None
    odd = [n == 4 and batch.run_alignment(c) % 2 > 0 for c, n in enumerate(program.bits)]
    is_short = odd[0] and batch.inner.extent < _SHORT_ROW
    ends_in_half = is_short and batch.start_alignment(0) % 2 == 0
    odd[0] &= not ends_in_half
    # Where the destination's first half byte goes alone, the sources are read one cell further on.
    askew = tuple(own or (odd[0] and n == 4) for own, n in zip(odd, program.bits, strict=True))
    whole_lines = batch.run_alignment(0) * program.bits[0] % (8 * _LINE) == 0
    # A half byte is written atomically, which would wait for streaming stores to end.
    streaming = nbytes >= STREAM_FROM and not askew[0] and not ends_in_half
    return Shape(program, batch.loops, streaming, whole_lines, askew, ends_in_half, indexed)


def build(shape: Shape) -> tuple[Kernel, int]:
    """The kernel, and its number of work items for each start."""
    program = shape.program
    long_rows = shape.shared_row >= (_LONG_WHOLE_ROW if shape.whole_lines else _LONG_ROW)
    direct = len(program.bits) != 2 or len(shape.loops) == 1 or long_rows
    frame = Frame(program, indexed=shape.indexed)
    frame.arrays = [x._replace(is_askew=a) for x, a in zip(frame.arrays, shape.askew, strict=True)]
    frame.arrays[0] = frame.arrays[0]._replace(is_alone=shape.is_alone or shape.ends_in_half)
    items = (_direct if direct else _staged)(frame, shape)
    return frame.builder.kernel, items


def _balanced(extent: int, most: int, multiple: int) -> int:
    """The block size near `most` with which the last block overlaps least."""
    size = -(-extent // max(1, round(extent / most)))
    return min(extent, size + -size % multiple)


def _find_block(number: Value, blocks: dict[Loop, int], columns: int) -> tuple[list[Value], Value]:
    """Where a numbered block starts in each column, and how often the blocks have wrapped."""
    rest = number.bitcast(Type("u", 64))
    offsets = [number.builder.constant(I64, 0)] * columns
    for loop, size in reversed(blocks.items()):
        if (count := -(-loop.extent // size)) > 1:
            first = (rest % count).bitcast(I64) * size
            first = first.minimum(loop.extent - size) if loop.extent % size else first
            offsets = [o + first * s for o, s in zip(offsets, loop.strides, strict=True)]
            rest //= count
    return offsets, rest


def _locate(
    frame: Frame, blocks: dict[Loop, int], prefetched: Sequence[int] = ()
) -> tuple[list[Value], int]:
    """Where this work item's block starts, and the number of blocks."""
    offsets, start = _find_block(frame.builder.item, blocks, len(frame.origins))
    frame.add_start(start, prefetched)
    origins = [origin + offset for origin, offset in zip(frame.origins, offsets, strict=True)]
    return origins, math.prod(-(-loop.extent // size) for loop, size in blocks.items())


@contextmanager
def _nested(
    b: Builder, origins: Sequence[Value], loops: Sequence[tuple[Loop, int]]
) -> Iterator[list[Value]]:
    """Runs through loops, outermost first, each in steps of the given size."""
    indices = list(origins)
    with ExitStack() as stack:
        for (extent, strides), step in loops:
            if step < extent:
                at = stack.enter_context(b.loop(0, extent, step))
                at = at.minimum(extent - step) if extent % step else at
                indices = [index + at * s for index, s in zip(indices, strides, strict=True)]
        yield indices


def _write_row(
    frame: Frame,
    start: Value,
    length: int,
    read: Callable[[Value, int], list[Value]],
    streaming: bool,
    whole_lines: bool = False,
) -> None:
    """Writes `length` consecutive cells. `read(at, lanes)` loads the sources of some of them."""
    b, out = frame.builder, frame.arrays[0]
    line, least = _LINE * 8 // out.bits, 2 if out.bits == 4 else 1

    def move(at: Value, lanes: int, streaming: bool = False) -> None:
        value = frame.evaluate(read(at, lanes), lanes)
        out.store(start + at, value, streaming)

    def edge(first: Index, stop: Index) -> None:
        # Streaming and ordinary stores must not share a line, so these stay inside the edge.
        lanes, count = line // 4, b.constant(I64, stop) - first
        with b.when(count >= lanes), b.loop(first, stop, lanes) as at:
            move(at.minimum(stop - lanes), lanes)
        with b.otherwise(), b.loop(first, stop, least) as at:
            move(at, least)

    if out.is_askew:
        # The half bytes at the ends go alone. `move` then counts from the first whole byte.
        odd, whole, inside = start & 1, (length - 1) // 2 * 2, read
        with b.when(odd.equals(1)):
            for end in {0, (length - 1) * (1 - length % 2)}:
                move(b.constant(I64, end), 1)
        with b.otherwise():
            move(b.constant(I64, whole), length - whole)
        start, length, read = start + odd, whole, lambda at, lanes: inside(at + odd, lanes)
    elif length % least:
        length -= 1
        move(b.constant(I64, length), 1)
    if not length:
        return
    if whole_lines:
        with b.loop(0, length, line) as at:
            move(at, line, streaming)
    elif streaming and length >= 2 * line:
        head = (0 - start) & line - 1  # pooled buffers start on a line
        tail = head + ((length - head) & -line)
        edge(0, head)
        with b.loop(head, tail, line) as at:
            move(at, line, streaming=True)
        edge(tail, length)
    else:
        lanes = min(line, 1 << length.bit_length() - 1)
        with _nested(b, [b.constant(I64, 0)], [(Loop(length, (1,)), lanes)]) as (at,):
            move(at, lanes)


def _lines_to_fetch(shape: Shape) -> list[int]:
    """A cell in each line of an indexed row that the hardware's prefetcher would come late to."""
    line, extent = _LINE * 8 // shape.program.bits[0], shape.loops[-1].extent
    if len(shape.loops) > 1 or shape.loops[0].strides != (1, 1):
        return []
    if shape.indexed == 0 and shape.streaming and (shape.whole_lines or extent >= 2 * line):
        return [] if shape.whole_lines else [0, extent - 1]
    first = min(extent, _LONG_ROW // _LINE * line)
    return sorted({*range(0, first, line), first - 1})


def _direct(frame: Frame, shape: Shape) -> int:
    *outer, inner = shape.loops
    run = _balanced(inner.extent, _RUN_PER_ITEM * 8 // max(shape.program.bits), 128)
    outer.sort(key=lambda loop: -abs(loop.strides[-1]))  # reads gain more from order than writes
    origins, items = _locate(frame, dict.fromkeys(outer, 1) | {inner: run}, _lines_to_fetch(shape))

    def read(at: Value, lanes: int) -> list[Value]:
        sources = zip(frame.arrays[1:], origins[1:], inner.strides[1:], strict=True)
        return [array.gather(origin + at * step, lanes, step) for array, origin, step in sources]

    _write_row(frame, origins[0], run, read, shape.streaming, shape.whole_lines)
    return items


def _nearby(loops: Sequence[Loop], column: int, gap: int) -> Iterator[Loop]:
    """The loops that walk a run of a column, innermost first, skipping at most `gap` cells."""
    reach = 1
    for loop in sorted(loops, key=lambda loop: loop.strides[column]):
        if 0 < loop.strides[column] <= reach + gap:
            reach = loop.strides[column] * loop.extent
            yield loop


def _block_extents(shape: Shape, tile: dict[Loop, int]) -> dict[Loop, int]:
    """How much of each loop a block holds: the longest runs on both sides that fit the cache."""
    size = shape.staged_bits // 8
    runs = [run // size for run in (_RUNS_WITH_ROWS if shape.shared_row >= _LINE else _RUNS)]
    while True:
        blocks = {loop: tile.get(loop, 1) for loop in shape.loops}
        if shape.ends_in_half:  # an overlapping block would start inside a byte
            blocks[shape.loops[-1]] = shape.loops[-1].extent
        for column, wanted in enumerate(runs):
            for loop in _nearby(shape.loops, column, _LINE // size):
                if (steps := wanted // loop.strides[column]) > 1:
                    multiple = max(tile.get(loop, 1), _LINE // size // loop.strides[column], 1)
                    blocks[loop] = max(blocks[loop], _balanced(loop.extent, steps, multiple))
        if math.prod(blocks.values()) * size <= _BLOCK_BYTES * 1.3 or max(runs) == 1:
            return blocks
        runs[runs[1] >= runs[0]] //= 2


def _group(rows: Sequence[Loop], wanted: int) -> dict[Loop, int]:
    """How much of the last loops makes so many rows, which share the divisions that find one."""
    group: dict[Loop, int] = {}
    for loop in reversed(rows):
        if wanted > 1:
            group[loop], wanted = _balanced(loop.extent, wanted, 1), wanted // loop.extent
    return group


def _staged(frame: Frame, shape: Shape) -> int:
    b, bits = frame.builder, shape.staged_bits
    tile = tile_extents(shape.loops, bits)
    blocks = _block_extents(shape, tile)
    # Neighbouring items continue along the source, which the hardware prefetches.
    by_source = sorted(shape.loops, key=lambda loop: -abs(loop.strides[1]))
    blocks = {loop: blocks[loop] for loop in by_source}
    origins, items = _locate(frame, blocks)

    row: list[Loop] = []
    for loop in contiguous(shape.loops, 0):
        row.append(loop)
        if blocks[loop] < loop.extent:
            break
    length = row[-1].strides[0] * blocks[row[-1]]
    local = {loop: loop.strides[0] for loop in row}
    # An odd number of lines in a row spreads the rows over the cache's sets.
    line = _LINE * 8 // bits
    pitch = (-(-length // line) | 1) * line if length > line else length
    others = [loop for loop in by_source if loop not in row]
    for loop in reversed(others):
        local[loop], pitch = pitch, pitch * blocks[loop]
    stage = Cells(b, b.local(pitch * bits // 8), bits)
    zero = b.constant(I64, 0)

    steps = [
        (Loop(blocks[loop], (local[loop], loop.strides[1])), tile.get(loop, 1))
        for loop in by_source
    ]
    with _nested(b, [zero, origins[1]], steps) as (into, source):
        cells = [Loop(step, loop.strides) for loop, step in steps if step > 1]
        permute(stage, into, frame.arrays[1], source, cells, _ahead(steps, bits))

    rows = [Loop(blocks[loop], (loop.strides[0], local[loop])) for loop in others]
    rows.sort(key=lambda loop: -loop.strides[0])
    group = _group(rows, -(-8 * _GROUP_BYTES // (length * bits)))
    groups = dict.fromkeys(rows, 1) | group
    count = math.prod(-(-loop.extent // size) for loop, size in groups.items())
    within = [(Loop(size, loop.strides), 1) for loop, size in reversed(group.items())]
    upcoming = frame.origins[1] + _find_block(b.item + 1, blocks, 2)[0][1]
    with b.loop(0, count) as number:
        _prefetch_share(frame.arrays[1], upcoming, blocks, number, count)
        (first, staged), _ = _find_block(number, groups, 2)
        with _nested(b, [origins[0] + first, staged], within) as (start, source):
            _write_row(
                frame, start, length, lambda at, n: [stage.load(source + at, n)], shape.streaming
            )
    return items


def _prefetch_share(
    source: Cells, origin: Value, blocks: dict[Loop, int], number: Value, count: int
) -> None:
    """Prefetches one of `count` shares of a block, so that reading overlaps with writing."""
    block = Nest((0,), tuple(Loop(size, loop.strides[1:]) for loop, size in blocks.items()))
    loops, line = block.without_repeats(0).merged().loops, _LINE * 8 // source.bits
    steps = {loop: max(1, line // abs(loop.strides[0])) for loop in loops}
    share = -(-math.prod(-(-loop.extent // step) for loop, step in steps.items()) // count)
    with source.builder.loop(number * share, (number + 1) * share) as at:
        (offset,), _ = _find_block(at, steps, 1)
        source.builder.prefetch(source.pointer, source.byte(origin + offset))


def _ahead(steps: Sequence[tuple[Loop, int]], bits: int) -> int:
    """How many cells ahead in the source the tile lies that is worth prefetching now."""
    covered = math.prod(step for _, step in steps) * bits // 8
    for (extent, strides), step in reversed(steps):
        needed = -(-_PREFETCH_BYTES // covered)
        if needed * step < extent:
            return needed * step * strides[1]
        covered *= -(-extent // step)
    return 0
