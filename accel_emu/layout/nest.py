"""Strided loop nests, and exact division and comparison of the values that they run through.

A nest carries several values, its *columns*, each linear in the loop counters. Dividing or
bounding a column splits loops, and the nest where it must, so that every column stays linear.
Plans, placements and undefined regions are all built from these two operations.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Loop(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # one for each column


class Nest(NamedTuple):
    offsets: tuple[int, ...]  # the columns' values where all counters are 0
    loops: tuple[Loop, ...]

    @property
    def cells(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    def last(self, column: int) -> int:
        """The greatest value of a column whose strides are not negative."""
        return self.offsets[column] + sum((n - 1) * strides[column] for n, strides in self.loops)

    def select(self, *columns: int) -> "Nest":
        loops = (Loop(n, tuple(strides[c] for c in columns)) for n, strides in self.loops)
        return Nest(tuple(self.offsets[c] for c in columns), tuple(loops))

    def append(self, weights: Mapping[int, int] | None = None, constant: int = 0) -> "Nest":
        """Adds a column: `constant` plus a weighted sum of the present ones."""
        terms = (weights or {}).items()

        def extended(values: tuple[int, ...], start: int) -> tuple[int, ...]:
            return (*values, start + sum(values[c] * weight for c, weight in terms))

        loops = (Loop(n, extended(strides, 0)) for n, strides in self.loops)
        return Nest(extended(self.offsets, constant), tuple(loops))

    def shift(self, column: int, amount: int) -> "Nest":
        offsets = list(self.offsets)
        offsets[column] += amount
        return Nest(tuple(offsets), self.loops)

    def narrow(self, index: int, start: int, stop: int) -> "Nest":
        """The part in which one loop runs from `start` to `stop`."""
        strides = self.loops[index].strides
        offsets = tuple(o + start * s for o, s in zip(self.offsets, strides, strict=True))
        loop = (Loop(stop - start, strides),) if stop - start > 1 else ()
        return Nest(offsets, self.loops[:index] + loop + self.loops[index + 1 :])

    def factor(self, index: int, inner: int) -> list["Nest"]:
        """Cuts one loop into blocks of `inner` steps; a shorter last block is a second nest."""
        extent, strides = self.loops[index]
        blocks, tail = divmod(extent, inner)
        outer = (Loop(blocks, tuple(s * inner for s in strides)),) if blocks > 1 else ()
        loops = (*self.loops[:index], *outer, Loop(inner, strides), *self.loops[index + 1 :])
        whole = Nest(self.offsets, loops)
        return [whole, self.narrow(index, extent - tail, extent)] if tail else [whole]

    def merged(self) -> "Nest":
        """The same cells in as few loops as possible, ordered by falling strides."""
        loops: list[Loop] = []
        for loop in sorted(self.loops, key=lambda loop: [abs(s) for s in loop.strides]):
            if loop.extent == 1:
                continue
            for index, (extent, strides) in enumerate(loops):
                if loop.strides == tuple(s * extent for s in strides):
                    loops[index] = Loop(extent * loop.extent, strides)
                    break
            else:
                loops.append(loop)
        return Nest(self.offsets, tuple(reversed(loops)))

    def without_repeats(self, column: int) -> "Nest":
        """Drops the loops along which a column stands still."""
        return Nest(self.offsets, tuple(loop for loop in self.loops if loop.strides[column]))


def clip(nests: Iterable[Nest], column: int, bound: int) -> tuple[list[Nest], list[Nest]]:
    """The cells whose column is below `bound`, and the others."""
    below: list[Nest] = []
    rest: list[Nest] = []
    work = list(nests)
    for nest in work:
        first, last = nest.offsets[column], nest.last(column)
        if last < bound:
            below.append(nest)
        elif first >= bound:
            rest.append(nest)
        else:
            index = max(
                (i for i, loop in enumerate(nest.loops) if loop.extent > 1),
                key=lambda i: nest.loops[i].strides[column],
            )
            extent, stride = nest.loops[index].extent, nest.loops[index].strides[column]
            inner_last = last - (extent - 1) * stride
            # Steps before `low` lie wholly below the bound, and those from `high` on wholly not.
            low = max(0, -((inner_last - bound) // stride))
            high = min(extent, -((first - bound) // stride))
            if low:
                below.append(nest.narrow(index, 0, low))
            if high < extent:
                rest.append(nest.narrow(index, high, extent))
            work.extend(nest.narrow(index, step, step + 1) for step in range(low, high))
    return below, rest


class Uneven(Exception):
    """A division would carry between loops, so the two sides have no common refinement."""


def divide(
    nests: Iterable[Nest],
    column: int,
    divisor: int,
    weights: Mapping[int, int] | None = None,
    *,
    carries: bool = True,
    tails: bool = True,
) -> list[Nest]:
    """Replaces a column by its remainder, and adds the weighted quotient to other columns.

    Raises `Uneven` if that takes a carry or a partial last block, and they are not allowed.
    """
    terms = (weights or {}).items()

    def divided(values: tuple[int, ...]) -> tuple[int, ...]:
        result = list(values)
        quotient, result[column] = divmod(values[column], divisor)
        for target, weight in terms:
            result[target] += quotient * weight
        return tuple(result)

    done: list[Nest] = []
    work = list(nests)
    for nest in work:
        result = Nest(divided(nest.offsets), tuple(Loop(n, divided(s)) for n, s in nest.loops))
        if result.last(column) < divisor:
            done.append(result)
            continue
        for index, (extent, strides) in enumerate(result.loops):
            period = divisor // math.gcd(strides[column], divisor)
            if 1 < period < extent:
                if extent % period and not tails:
                    raise Uneven
                work += result.factor(index, period)
                break
        else:
            if len((shorter := result.merged()).loops) < len(result.loops):
                work.append(shorter)
            elif carries:
                below, rest = clip([result], column, divisor)
                done += below
                work += rest
            else:
                raise Uneven
    return done
