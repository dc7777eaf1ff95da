"""Joins plans end to end, so that a chain of rearrangements needs no array between its links."""

from collections.abc import Iterable, Iterator

from accel_emu.layout.nest import Loop, Nest, clip, divide
from accel_emu.layout.plan import Plan


def _separable(nests: Iterable[Nest]) -> Iterator[Nest]:
    """Nests in which each step of column 0 passes all that the loops inside it reach."""
    work = list(nests)
    for nest in work:
        nest = nest.merged()
        for index, (extent, strides) in enumerate(nest.loops):
            if 0 < strides[0] <= Nest((0,), nest.loops[index + 1 :]).last(0):
                work += (nest.narrow(index, step, step + 1) for step in range(extent))
                break
        else:
            yield nest


def look_through(nests: Iterable[Nest], column: int, plan: Plan) -> list[Nest]:
    """Appends the plan's sources for the position in a column. Other positions are dropped.

    Where the plan pairs one position with many cells, so does the result.
    """
    found, nests = list[Nest](), list(nests)
    for inner in _separable(plan.nests):
        first, last = inner.offsets[0], inner.last(0)
        for nest in nests:
            if nest.offsets[column] > last or nest.last(column) < first:
                continue
            width, widened = len(nest.offsets), nest
            for offset in inner.offsets[1:]:
                widened = widened.append(constant=offset)
            rest = len(widened.offsets)
            inside = clip([widened.append({column: 1}, -first)], rest, 0)[1]
            for extent, (stride, *moves) in inner.loops:
                if stride:
                    inside = clip(inside, rest, extent * stride)[0]
                    inside = divide(inside, rest, stride, dict(enumerate(moves, width)))
            repeats = [Loop(n, (0,) * width + s[1:]) for n, s in inner.loops if not s[0]]
            for part in clip(inside, rest, 1)[0]:
                offsets, loops = part.select(*range(rest))
                found.append(Nest(offsets, (*loops, *repeats)).merged())
    return found


def compose(later: Plan, earlier: Plan) -> Plan:
    """The plan that does both."""
    nests = look_through(later.nests, 1, earlier)
    columns = range(2, 1 + len(earlier.nests[0].offsets))
    return Plan(tuple(nest.select(0, *columns).merged() for nest in nests))
