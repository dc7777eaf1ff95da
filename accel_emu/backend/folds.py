"""IR kernels for programs that fold, specialised on their loops.

The order of a fold is fixed, so a CPU's vector holds a few of its steps for each of a few results,
and is taken apart to combine them. On a GPU a work item is one result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from accel_emu.backend.base import Command, Operand
from accel_emu.backend.generic import Frame
from accel_emu.ir import formulas
from accel_emu.ir.builder import Index, Value
from accel_emu.ir.formulas import Fold, Formula, Scalar, Source
from accel_emu.ir.nodes import U32, Kernel
from accel_emu.ir.program import Program
from accel_emu.layout import sequences
from accel_emu.layout.plan import Plan
from accel_emu.layout.sequences import Cell, Run, Steps, Tree

_RUN = 16  # consecutive cells that one load aims for
_ROWS = 4  # results in a vector, where they lie far apart
_AHEAD = 2048  # cells that a prefetch looks ahead, at least

Starts = Sequence[tuple[int, ...]]


class _At(NamedTuple):
    """For each loop around a cell, its counter and how many of its steps the vector holds."""

    loops: tuple[tuple[Index, int], ...] = ()

    @property
    def lanes(self) -> int:
        return math.prod(width for _, width in self.loops)

    def inside(self, counter: Index, width: int) -> "_At":
        return _At((*self.loops, (counter, width)))

    def find(self, cell: Cell, column: int, origin: Value) -> tuple[Value, list[int]]:
        """Where an operand's first lane lies, and how far from it each lane does."""
        strides = [each[column] for each in cell.strides]
        first = origin + cell.offsets[column]
        for (counter, _), stride in zip(self.loops, strides, strict=True):
            first = first + counter * stride if stride else first
        steps = (range(width) for _, width in self.loops)
        return first, [sum(map(int.__mul__, lane, strides)) for lane in product(*steps)]


def _run_length(offsets: Sequence[int]) -> int:
    """The longest runs of consecutive numbers into which the offsets divide evenly."""
    breaks = (at for at, (one, after) in enumerate(pairwise(offsets), 1) if after != one + 1)
    return math.gcd(len(offsets), *breaks)


def _first_leaf(step: Cell | Run) -> Cell:
    return step if isinstance(step, Cell) and not step.steps else _first_leaf(step.steps[0])


def cells_read(tree: Tree) -> int:
    def count(step: Cell | Run) -> int:
        return (step.extent if isinstance(step, Run) else 1) * (sum(map(count, step.steps)) or 1)

    return math.prod(tree.extents) * count(tree.cell)


class _Writer:
    def __init__(self, program: Program, on_gpu: bool) -> None:
        self.frame = Frame(program, aligned=on_gpu)
        self.b, self.is_scalar = self.frame.builder, on_gpu or len(program.bits) == 1
        self.ahead = 0  # cells of the first source, from one vector of results to a later one

    def stride(self, step: Cell | Run, depth: int) -> int:
        """How far the first source moves along a loop."""
        return 0 if self.is_scalar else _first_leaf(step).strides[depth][1]

    def load(self, column: int, cell: Cell, at: _At) -> Value:
        array = self.frame.arrays[column]
        first, lanes = at.find(cell, column, self.frame.origins[column])
        offsets = sorted(set(lanes))
        run = 1 if array.bits == 4 else _run_length(offsets)
        loaded = [array.load(first + offset, run) for offset in offsets[::run]]
        # Several short rows at once are more than the hardware's prefetcher follows.
        for offset in offsets[::run] if column == 1 and run >= _RUN else ():
            self.b.prefetch(array.pointer, array.byte(first + (offset + self.ahead)))
        return self.b.shuffle(loaded, [offsets.index(offset) for offset in lanes])

    def store(self, value: Value, cell: Cell, at: _At) -> None:
        array = self.frame.arrays[0]
        first, lanes = at.find(cell, 0, self.frame.origins[0])
        run = 1 if array.bits == 4 else _run_length(lanes)
        for lane in range(0, len(lanes), run):
            array.store(first + lanes[lane], self.b.shuffle([value], range(lane, lane + run)))

    def value(self, formula: Formula, cell: Cell, at: _At) -> Value:
        def leaf(each: Source | Scalar | Fold) -> Value:
            if isinstance(each, Fold):
                return self.fold(each, cell.steps, at, None)
            if isinstance(each, Scalar):
                return self.frame.scalar(each.index, at.lanes)
            return self.load(1 + each.index, cell, at)

        return formulas.evaluate(formula, self.b, at.lanes, leaf)

    def fold(self, fold: Fold, steps: Steps, at: _At, total: Value | None) -> Value:
        for step in steps:
            if isinstance(step, Cell):
                total = self.block(fold, step, at, 1, total)
            else:
                total = self.run(fold, step, at, total)
        assert total is not None
        return total

    def block(self, fold: Fold, cell: Cell, at: _At, width: int, total: Value | None) -> Value:
        """Adds `width` steps, which are the vector's innermost lanes."""
        values = self.value(fold.value, cell, at)
        for step in range(width):
            value = self.b.shuffle([values], range(step, at.lanes, width))
            total = value if total is None else fold.function(total, value)
        assert total is not None
        return total

    def run(self, fold: Fold, run: Run, at: _At, total: Value | None) -> Value:
        cell, stride = run.steps[0], self.stride(run, len(at.loops))
        is_simple = isinstance(cell, Cell) and len(run.steps) == 1
        width = min(run.extent, max(1, _RUN // stride)) if is_simple and stride else 1

        def take(counter: Index, count: int, before: Value | None) -> Value:
            if is_simple and isinstance(cell, Cell):
                return self.block(fold, cell, at.inside(counter, count), count, before)
            return self.fold(fold, run.steps, at.inside(counter, 1), before)

        whole = run.extent - run.extent % width
        if whole == width:
            total = take(0, width, total)
        else:
            start = fold.neutral if total is None else total
            running = self.b.variable(U32.vector(at.lanes), start)
            with self.b.loop(0, whole, width) as counter:
                running.set(take(counter, width, running.get()))
            total = running.get()
        return take(whole, run.extent - whole, total) if whole < run.extent else total

    def widths(self, tree: Tree) -> list[int]:
        """The results in a vector lie along the loop on which the first source moves least."""
        widths = [1] * len(tree.extents)
        strides = [self.stride(tree.cell, depth) for depth in range(len(widths))]
        if any(strides):
            depth = strides.index(min(filter(None, strides)))
            wanted, extent = max(_ROWS, _RUN // strides[depth]), tree.extents[depth]
            # The last vector overlaps the one before, unless two would share a byte.
            widths[depth] = (math.gcd if self.frame.program.bits[0] == 4 else min)(wanted, extent)
            step = widths[depth] * strides[depth]
            self.ahead = step * -(-_AHEAD // step)
        return widths


def build(tree: Tree, program: Program, on_gpu: bool) -> tuple[Kernel, int]:
    """The kernel, and its number of work items for each start."""
    writer = _Writer(program, on_gpu)
    rest, items, loops = writer.b.item, 1, list[tuple[Index, int]]()
    for extent, width in reversed([*zip(tree.extents, writer.widths(tree), strict=True)]):
        rest, block = divmod(rest, count := -(-extent // width))
        loops.insert(0, ((block * width).minimum(extent - width), width))
        items *= count
    if not on_gpu:
        writer.frame.add_start(rest)
    at = _At(tuple(loops))
    writer.store(writer.value(program.formula, tree.cell, at), tree.cell, at)
    return writer.b.kernel, items


def command_of(
    plan: Plan, program: Program, launches_of: Callable[[Tree, Starts], Iterable[Command]]
) -> Command:
    found = sequences.trees(plan.nests, len(program.bits)) if plan.nests else {}
    launches = [each for tree, starts in found.items() for each in launches_of(tree, starts)]

    def command(operands: Sequence[Operand], scalars: Sequence[int]) -> None:
        for launch in launches:
            launch(operands, scalars)

    return command
