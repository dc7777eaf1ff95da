"""Copy plans: the loop nests that pair the cells of one mapping with those of another.

The cost of planning depends on the number of terms, not on their sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from accel_emu.errors import MappingError
from accel_emu.layout import regions
from accel_emu.layout.digits import (
    Base,
    Digit,
    Digits,
    Group,
    all_digits,
    find_run,
    is_solid,
    size_of,
    to_expression,
    with_strides,
)
from accel_emu.layout.expression import Axis, Padding, cell_at
from accel_emu.layout.nest import Loop, Nest, Uneven, clip, divide
from accel_emu.layout.regions import Box


@dataclass(frozen=True, eq=False)
class Plan:
    """Nests whose column 0 is the destination and whose later columns are the sources.

    Plans compare by identity, so they are cheap keys for the caches downstream.
    """

    nests: tuple[Nest, ...]

    @cached_property
    def cells(self) -> int:
        return sum(nest.cells for nest in self.nests)


def _depth(base: Base) -> int:
    if isinstance(base, Axis):
        return 0
    return 1 + max((_depth(d.base) for d in base.digits if d.base is not None), default=0)


def _groups(digits: Digits) -> list[Group]:
    """Every group, each before the groups inside it."""
    found = dict.fromkeys(d.base for d in all_digits(digits) if isinstance(d.base, Group))
    return sorted(found, key=_depth, reverse=True)


class _Coordinates:
    """The live positions of a mapping in column 0, with a column for each base's coordinate."""

    def __init__(self, digits: Digits, whole: Sequence[Group], carries: bool = False) -> None:
        """Groups in `whole` count as axes, and are not resolved into their members."""
        every = all_digits(digits)
        bases = dict.fromkeys(d.base for d in every if d.base is not None)
        limits = dict.fromkeys((d.base, d.limit) for d in every if d.limit)
        self.columns = {base: 1 + index for index, base in enumerate(bases)}
        self._sums = {key: 1 + len(bases) + index for index, key in enumerate(limits)}
        width = 1 + len(bases) + len(limits)

        loops = []
        for digit, stride in with_strides(digits):
            weights = {0: stride} | self._weights(digit)
            if digit.live > 1:
                loops.append(Loop(digit.live, tuple(weights.get(c, 0) for c in range(width))))
        self.nests = [Nest((0,) * width, tuple(loops))]

        for group in _groups(digits):
            self._apply_limits(group)
            if group not in whole:
                self._open(group, carries, into=set(bases))
                continue
            members = {digit.base for digit in all_digits(group.digits)}
            if not is_solid(group.digits) or any(base in members for base, _ in limits):
                self._open(group, carries=True, into=set(_groups(group.digits)))
        for base in bases:
            if isinstance(base, Axis):
                self._apply_limits(base)
        self.nests = [nest.select(*range(1 + len(bases))) for nest in self.nests]

    def _open(self, group: Group, carries: bool, into: set[Base]) -> None:
        """Drops the padding inside a group, and adds to the coordinates of the bases in `into`."""
        nests = [nest.append({self.columns[group]: 1}) for nest in self.nests]
        rest = len(nests[0].offsets) - 1
        for digit, stride in with_strides(group.digits):
            weights = self._weights(digit)
            if digit.base is not None and digit.base not in into:
                del weights[self.columns[digit.base]]
            nests = clip(nests, rest, digit.live * stride)[0]
            nests = divide(nests, rest, stride, weights, carries=carries)
        self.nests = [nest.select(*range(rest)) for nest in nests]

    def _weights(self, digit: Digit) -> dict[int, int]:
        if digit.base is None:
            return {}
        sums = (
            column
            for (base, limit), column in self._sums.items()
            if base == digit.base and digit.step < (limit or 0)
        )
        return dict.fromkeys((self.columns[digit.base], *sums), digit.step)

    def _apply_limits(self, base: Base) -> None:
        for (limited, limit), column in self._sums.items():
            if limited == base and limit:
                self.nests = clip(self.nests, column, limit)[0]


def _look_up(
    nests: list[Nest], columns: dict[Base, int], digits: Digits, whole: Sequence[Group]
) -> list[Nest]:
    """Appends the position at which `digits` hold each cell, less the coordinates they lack."""
    position = len(nests[0].offsets)
    readers = [(digit, position, stride) for digit, stride in with_strides(digits)]
    opened = [group for group in _groups(digits) if group not in whole]
    bases = dict.fromkeys(d.base for d in all_digits(digits) if d.base not in (None, *opened))
    # Members come before their group, whose coordinate they add up to.
    order = [*bases, *reversed(opened)]
    scratch = {base: position + 1 + index for index, base in enumerate(order)}
    for group in opened:
        readers += [(d, scratch[group], stride) for d, stride in with_strides(group.digits)]

    nests = [nest.append() for nest in nests]
    for base in order:
        known = {columns[base]: 1} if base in columns and base not in opened else {}
        nests = [nest.append(known) for nest in nests]
    for base in order:
        mine = sorted((r for r in readers if r[0].base == base), key=lambda r: -r[0].step)
        for digit, target, stride in mine:
            column = scratch[base]
            nests = divide(nests, column, digit.extent, carries=False, tails=False)
            nests = divide(nests, column, digit.step, {target: stride}, carries=False)
    return [nest.select(*range(position + 1)) for nest in nests]


def _fuse(digits: Digits, group: Group) -> Digits | None:
    """`digits` with the group's members as one digit, or None if they are scattered."""
    if group in _groups(digits):
        return digits
    members = {digit.base for digit in all_digits(group.digits)}
    if not any(digit.base in members for digit in all_digits(digits)):
        return digits
    if found := find_run(digits, group.digits):
        outer, run, inner = found
        fused = Digit(group, 1, group.size)
        for end, kind in run[0].pads:
            fused = fused.pad(end * size_of(run[1:]), kind)
        return (*outer, fused, *inner)
    return None


def follow(leader: Digits, *followers: Digits) -> list[Nest]:
    """The leader's live positions, each with the position of the same cell in every follower.

    Raises `Uneven` where an axis is cut in ways that have no common refinement.
    """
    sides = [leader, *followers]
    whole: list[Group] = []
    for group in dict.fromkeys(group for side in sides for group in _groups(side)):
        fused = [each for side in sides if (each := _fuse(side, group)) is not None]
        if len(fused) == len(sides) and first_copy(group.digits) == group.digits:
            sides = fused
            whole += [group, *_groups(group.digits)]
    cells = _Coordinates(sides[0], whole)
    nests = cells.nests
    for follower in sides[1:]:
        nests = _look_up(nests, cells.columns, follower, whole)
    first = 1 + len(cells.columns)
    return [nest.select(0, *range(first, first + len(followers))).merged() for nest in nests]


@lru_cache(maxsize=4096)
def live_boxes(digits: Digits) -> tuple[Box, ...]:
    """The positions that are not padding."""
    return tuple(regions.boxes(_Coordinates(digits, whole=_groups(digits)).nests, 0))


def plan_by_axes(digits: Digits, axes: Sequence[Axis]) -> tuple[Plan, tuple[int, ...]]:
    """A plan into a dense array with a dimension for each axis, and that array's shape."""
    cells = _Coordinates(first_copy(digits), whole=(), carries=True)
    weights: dict[int, int] = {}
    shape, stride = [], 1
    for axis in reversed(axes):
        column = cells.columns.get(axis)
        reached = 1 + max(nest.last(column) for nest in cells.nests) if column else 1
        shape.append(max([reached, *(min(d.extent, axis.size) for d in digits if d.base == axis)]))
        weights |= {column: stride} if column else {}
        stride *= shape[-1]
    nests = (nest.append(weights).select(-1, 0).merged() for nest in cells.nests)
    return Plan(tuple(nests)), tuple(reversed(shape))


def identity(boxes: Sequence[Box]) -> Plan:
    return Plan(tuple(box.select(0, 0) for box in boxes))


@lru_cache(maxsize=256)
def flat(cells: int, columns: int) -> Plan:
    """Consecutive cells in every column."""
    return Plan((regions.interval(0, cells).select(*[0] * columns),))


def first_copy(digits: Digits) -> Digits:
    """The digits with every repeat of a bare number turned into padding."""

    def single(digit: Digit) -> Digit:
        if isinstance(digit.base, Group):
            return digit._replace(base=Group(first_copy(digit.base.digits)))
        if digit.base is None and digit.live > 1:
            return Digit(None, 1, 1, ((digit.size, Padding.TOP),))
        return digit

    return tuple(map(single, digits))


def live_count(digits: Digits) -> int:
    return sum(box.cells for box in live_boxes(digits))


def live_reach(digits: Digits) -> int:
    """One past the last live position."""
    return 1 + max(box.last(0) for box in live_boxes(digits))


def plan_move(source: Digits, destination: Digits, context: str) -> Plan:
    """Fills every live cell of the destination. `context` opens the message of an error.

    Parts of axes that only the destination has are broadcast. Of a bare number in the source,
    the first copy is read.
    """
    if source == destination and first_copy(source) == source:
        return identity(live_boxes(source))
    try:
        nests = follow(destination, source)
    except Uneven:
        raise MappingError(
            f"{context}: the two sides cut an axis in ways that have no common refinement; "
            "make each cut of one side divide, or be a multiple of, each cut of the other"
        ) from None
    if lost := regions.subtract(live_boxes(first_copy(source)), regions.boxes(nests, 1)):
        cell = cell_at(to_expression(source), min(box.offsets[0] for box in lost))
        named = cell.items() if isinstance(cell, dict) else ()
        where = ", ".join(f"{name}={value}" for name, value in named if value)
        raise MappingError(
            f"{context}: the destination has no place for the source's cells at {where}; "
            "add the missing part of the axis, or take a tile of the source first"
        )
    return Plan(tuple(nests))
