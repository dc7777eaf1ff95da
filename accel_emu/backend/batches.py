"""Prepares a plan for launching: nests of one shape share a launch, and cells become words."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from accel_emu.backend.base import Command, Operand
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan

_MOST_ALIGNMENT = 128


class Batch(NamedTuple):
    """The same loops, run from each of several starting offsets."""

    loops: tuple[Loop, ...]
    starts: tuple[tuple[int, ...], ...]
    alignment: int  # divides the operands' origins, which are added at launch

    @property
    def cells(self) -> int:
        return len(self.starts) * math.prod(loop.extent for loop in self.loops)

    @property
    def inner(self) -> Loop:
        return self.loops[-1] if self.loops else Loop(1, (1,) * len(self.starts[0]))

    def start_alignment(self, column: int) -> int:
        strides = (loop.strides[column] for loop in self.loops[:-1])
        return math.gcd(self.alignment, *strides, *(start[column] for start in self.starts))

    def run_alignment(self, column: int) -> int:
        """Divides the length and the start of every innermost run in a column; 1 if it has gaps."""
        if self.inner.strides[column] != 1:
            return 1
        return math.gcd(self.start_alignment(column), self.inner.extent)

    def in_words(self, most: int) -> tuple["Batch", int]:
        """A copy counted in words of up to `most` cells, and the cells in a word."""
        word = math.gcd(most, self.run_alignment(0), self.run_alignment(1))
        if word == 1:
            return self, 1

        def scaled(values: tuple[int, ...]) -> tuple[int, ...]:
            return (values[0] // word, values[1] // word, *values[2:])

        outer = (Loop(extent, scaled(strides)) for extent, strides in self.loops[:-1])
        inner = self.inner._replace(extent=self.inner.extent // word)
        loops = Nest((), (*outer, inner)).merged().loops
        return Batch(loops, tuple(map(scaled, self.starts)), self.alignment // word), word


def alignment_of(operands: Sequence[Operand]) -> int:
    combined = _MOST_ALIGNMENT
    for _, origin in operands:
        combined |= origin
    return combined & -combined


def command_of(plan: Plan, launches_of: Callable[[Batch], Iterable[Command]]) -> Command:
    """Runs a plan's launches, which are made once for each alignment that the operands have."""
    by_alignment: dict[int, list[Command]] = {}

    def command(operands: Sequence[Operand], scalars: Sequence[int]) -> None:
        alignment = alignment_of(operands)
        if (launches := by_alignment.get(alignment)) is None:
            found = (
                each for batch in batches(plan.nests, alignment) for each in launches_of(batch)
            )
            launches = by_alignment[alignment] = list(found)
        for launch in launches:
            launch(operands, scalars)

    return command


def batches(nests: Iterable[Nest], alignment: int) -> list[Batch]:
    starts = defaultdict(list)
    for nest in nests:
        starts[nest.without_repeats(0).merged().loops].append(nest.offsets)
    return [Batch(loops, tuple(each), alignment) for loops, each in starts.items()]


def contiguous(loops: Sequence[Loop], column: int) -> list[Loop]:
    """The loops that together walk consecutive cells of a column, innermost first."""
    chain: list[Loop] = []
    reach = 1
    while found := next((loop for loop in loops if loop.strides[column] == reach), None):
        chain.append(found)
        reach *= found.extent
    return chain
