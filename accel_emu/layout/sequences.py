"""Puts the cells of a folding plan in the order in which they are combined.

Such a plan ends with a column for each fold, outermost first, whose values give that order. A
ragged axis spreads one fold over several nests; here they become one tree of loops.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from accel_emu.layout.nest import Nest, divide


class Cell(NamedTuple):
    """One value of a fold, or a result. `steps` are the values of the next fold inside it."""

    offsets: tuple[int, ...]  # of the operands
    strides: tuple[tuple[int, ...], ...]  # likewise, for each loop around it, outermost first
    steps: "Steps"


class Run(NamedTuple):
    extent: int
    steps: "Steps"


Steps = tuple[Cell | Run, ...]


class Tree(NamedTuple):
    """Independent results, over loops of these extents."""

    extents: tuple[int, ...]
    cell: Cell


class _Part(NamedTuple):
    nest: Nest
    strides: tuple[tuple[int, ...], ...]  # of the loops that have been taken out of the nest


def _spans(part: _Part, column: int, stride: int) -> Iterator[tuple[int, int, _Part]]:
    """Pieces in which the column's quotient runs from one value to another, in the first loop."""
    work = divide([part.nest.append()], column, stride, {-1: 1})
    for nest in work:
        moving = [index for index, loop in enumerate(nest.loops) if loop.strides[-1]]
        if len(moving) > 1 or (moving and nest.loops[moving[0]].strides[-1] > 1):
            index = max(moving, key=lambda each: nest.loops[each].strides[-1])
            work += (nest.narrow(index, at, at + 1) for at in range(nest.loops[index].extent))
            continue
        loops = tuple(sorted(nest.loops, key=lambda loop: -loop.strides[-1]))
        piece = Nest(nest.offsets, loops).select(*range(len(nest.offsets) - 1))
        yield nest.offsets[-1], nest.last(-1) + 1, _Part(piece, part.strides)


def _steps(parts: Sequence[_Part], columns: Sequence[int], operands: int) -> Steps:
    if not columns:
        return ()
    column, steps = columns[0], list[Cell | Run]()
    stride = max((loop.strides[column] for part in parts for loop in part.nest.loops), default=0)
    if not stride:
        by_value = defaultdict(list)
        for part in parts:
            by_value[part.nest.offsets[column]].append(part)
        for _, same in sorted(by_value.items()):
            inside = _steps(same, columns[1:], operands)
            steps.append(Cell(same[0].nest.offsets[:operands], same[0].strides, inside))
        return tuple(steps)
    spans = [span for part in parts for span in _spans(part, column, stride)]
    for low, high in pairwise(sorted({edge for span in spans for edge in span[:2]})):
        shared = []
        for start, stop, (nest, strides) in spans:
            if start <= low < stop:
                cut = nest.narrow(0, low - start, high - start) if stop - start > 1 else nest
                taken = cut.loops[: high - low > 1]
                around = (*strides, *(loop.strides[:operands] for loop in taken))
                shared.append(_Part(Nest(cut.offsets, cut.loops[len(taken) :]), around))
        if inside := _steps(shared, columns, operands):
            steps += [Run(high - low, inside)] if high - low > 1 else inside
    return tuple(steps)


def _counted_from(step: Cell | Run, start: tuple[int, ...]) -> Cell | Run:
    steps = tuple(_counted_from(each, start) for each in step.steps)
    if isinstance(step, Run):
        return Run(step.extent, steps)
    return Cell(tuple(a - b for a, b in zip(step.offsets, start, strict=True)), step.strides, steps)


def trees(nests: Iterable[Nest], operands: int) -> dict[Tree, list[tuple[int, ...]]]:
    """Each distinct tree, with the offsets from which it runs. Later columns are the folds'."""
    parts = []
    for offsets, loops in nests:
        # A loop that moves neither the destination nor a fold only repeats the work.
        kept = tuple(loop for loop in loops if loop.strides[0] or any(loop.strides[operands:]))
        parts.append(_Part(Nest(offsets, kept).merged().append({0: 1}), ()))
    width = len(parts[0].nest.offsets)
    steps = _steps(parts, [width - 1, *range(operands, width - 1)], operands)
    work: list[tuple[tuple[int, ...], Cell | Run]] = [((), step) for step in steps]
    found = defaultdict(list)
    for extents, step in work:
        if isinstance(step, Run):
            work += (((*extents, step.extent), each) for each in step.steps)
        else:
            steps = tuple(_counted_from(each, step.offsets) for each in step.steps)
            found[Tree(extents, Cell((0,) * operands, step.strides, steps))].append(step.offsets)
    return found
