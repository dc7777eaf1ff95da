"""The IR kernel that runs any elementwise program over any nest. It takes its loops at run time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from accel_emu.backend.batches import Batch
from accel_emu.ir import formulas
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.formulas import Fold, Scalar, Source
from accel_emu.ir.nodes import I32, I64, U32, Kernel, Type
from accel_emu.ir.program import Cells, Program, cell_type
from accel_emu.layout.nest import Loop

_MOST_CELLS_PER_ITEM = 1 << 14
_ROWS_AHEAD = 64  # enough to hide the latency of memory


class Frame:
    """The parameters that every elementwise kernel starts with.

    They are a pointer and an origin for each operand, then the scalars.
    """

    def __init__(self, program: Program, aligned: bool = False, indexed: int | None = None) -> None:
        """`indexed` is the operand whose rows a gather or scatter chooses."""
        self.builder = b = Builder()
        self.program, self.indexed = program, indexed
        operands = [(Cells(b, b.pointer(), bits, aligned), b.scalar()) for bits in program.bits]
        self.arrays = [array for array, _ in operands]
        self.origins = [origin for _, origin in operands]
        self.scalars = [b.scalar() for _ in range(program.words)]

    def scalar(self, index: int, lanes: int) -> Value:
        return self.scalars[index].convert(U32).splat(lanes)

    def evaluate(self, sources: Sequence[Value], lanes: int) -> Value:
        """The result of a program that has no folds."""
        if self.program.is_fill:
            return self.scalars[0].convert(cell_type(self.program.bits[0])).splat(lanes)

        def leaf(each: Source | Scalar | Fold) -> Value:
            assert not isinstance(each, Fold)
            is_scalar = isinstance(each, Scalar)
            return self.scalar(each.index, lanes) if is_scalar else sources[each.index]

        return formulas.evaluate(self.program.formula, self.builder, lanes, leaf)

    def add_start(self, number: Value, prefetched: Sequence[int] = ()) -> None:
        """Takes a table of starting offsets as the next parameter, and adds one of its rows.

        With an indexed operand, the row numbers, their stride, the shift from the table's cells to
        the kernel's, and the last row follow. These cells of a later row are `prefetched`.
        """
        b, width, number = self.builder, len(self.origins), number.convert(I64)
        table = b.pointer()

        def listed(row: Value, column: int) -> Value:
            return b.load(I64, table, row * (8 * width) + 8 * column)

        if (side := self.indexed) is None:
            self.origins = [at + listed(number, c) for c, at in enumerate(self.origins)]
            return
        numbers, stride, shift, last = b.pointer(), b.scalar(), b.scalar(), b.scalar()

        def start(row: Value, column: int) -> Value:
            chosen = b.load(I32, numbers, row * 4).convert(I64) * stride if column == side else 0
            return self.origins[column] + (listed(row, column) + chosen >> shift)

        later, rows = start((number + _ROWS_AHEAD).minimum(last), side), self.arrays[side]
        for offset in prefetched:
            b.prefetch(rows.pointer, rows.byte(later + offset))
        self.origins = [start(number, column) for column in range(width)]


class Variant(NamedTuple):
    """All that the generic kernel is specialised on."""

    program: Program
    rank: int
    lanes: int
    contiguous: tuple[bool, ...]  # which operands move a whole vector in one access
    counter_bits: int
    on_gpu: bool
    indexed: int | None = None

    @property
    def is_alone(self) -> bool:
        """One CPU thread writes single half bytes faster than several can, with atomics."""
        return not self.on_gpu and self.program.bits[0] == 4 and self.lanes == 1


def build(variant: Variant) -> Kernel:
    """On a GPU a work item is one vector. On a CPU it is rows of them, from a table of starts."""
    frame = Frame(variant.program, variant.on_gpu, variant.indexed)
    frame.arrays[0] = frame.arrays[0]._replace(is_alone=variant.is_alone)
    b, lanes = frame.builder, variant.lanes
    lane_strides = [b.scalar() for _ in frame.arrays]
    counter = Type("u", variant.counter_bits)
    rest = b.item.convert(counter)
    for _ in range(variant.rank):
        extent = b.scalar().convert(counter)
        step, rest = (rest % extent).convert(I64), rest // extent
        frame.origins = [origin + step * b.scalar() for origin in frame.origins]

    def move(indices: list[Value]) -> None:
        sources = [
            frame.arrays[c].gather(indices[c], lanes, 1 if whole else lane_strides[c])
            for c, whole in enumerate(variant.contiguous)
            if c
        ]
        frame.arrays[0].store(indices[0], frame.evaluate(sources, lanes))

    if variant.on_gpu:
        move(frame.origins)
    else:
        run, rows, row_strides = b.scalar(), b.scalar(), [b.scalar() for _ in frame.arrays]
        frame.add_start(rest)
        with b.loop(0, rows) as row:
            starts = [o + row * s for o, s in zip(frame.origins, row_strides, strict=True)]
            with b.loop(0, run, lanes) as at:
                move([o + at * s for o, s in zip(starts, lane_strides, strict=True)])
    return b.kernel


def configure(batch: Batch, program: Program, on_gpu: bool) -> tuple[Variant, list[int], int]:
    """The variant for a batch, its words after the frame's, and the work items for each start."""
    columns = range(len(program.bits))
    inner = batch.inner
    lanes = next(n for n in (8, 2, 1) if batch.run_alignment(0) % n == 0)
    whole = tuple(batch.run_alignment(column) % lanes == 0 for column in columns)
    loops = list(batch.loops[:-1])
    rows = once = Loop(1, (0,) * len(columns))
    if on_gpu:
        loops.append(Loop(inner.extent // lanes, tuple(s * lanes for s in inner.strides)))
    elif loops and loops[-1].extent * inner.extent <= _MOST_CELLS_PER_ITEM:
        rows = loops.pop()
    items = math.prod(loop.extent for loop in loops)
    # Few ranks, so that few variants are ever compiled.
    rank = max(2, 1 << (len(loops) - 1).bit_length())
    loops = [once] * (rank - len(loops)) + loops
    words = [*inner.strides]
    for extent, strides in reversed(loops):
        words += [extent, *strides]
    if not on_gpu:
        words += [inner.extent, rows.extent, *rows.strides]
    counter_bits = 32 if on_gpu and items < 2**32 else 64
    return Variant(program, rank, lanes, whole, counter_bits, on_gpu), words, items
