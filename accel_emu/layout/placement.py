"""Where a tensor's positions lie in the buffer that holds it.

A placement lets replicas share one copy, leaves padding out, and lets a load read its source's
buffer in place. Programs only ever see positions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from accel_emu.layout import regions
from accel_emu.layout.digits import Digits, with_strides
from accel_emu.layout.nest import Loop, Nest, divide
from accel_emu.layout.plan import Plan
from accel_emu.layout.symbols import is_zero


class Mode(NamedTuple):
    """Every `period` positions advance the address by `stride`, `extent` times."""

    period: int
    extent: int
    stride: int


@dataclass(frozen=True, eq=False)
class Placement:
    """Divides a position by each mode's period in turn, and sums quotient times stride."""

    modes: tuple[Mode, ...]

    @cached_property
    def cells(self) -> int:
        """The length of a buffer that this placement fills."""
        return 1 + sum((mode.extent - 1) * mode.stride for mode in self.modes)

    @cached_property
    def has_replicas(self) -> bool:
        return any(mode.stride == 0 and mode.extent > 1 for mode in self.modes)

    def resolve(self, nests: Iterable[Nest], column: int) -> list[Nest]:
        """Turns a column of positions into addresses."""
        return self._resolve(nests, column)[0]

    def _resolve(self, nests: Iterable[Nest], column: int) -> tuple[list[Nest], list[int]]:
        work = [nest.append() for nest in nests]
        if not work:
            return [], [0] * len(self.modes)
        address = len(work[0].offsets) - 1
        remainders = []
        for mode in self.modes:
            work = divide(work, column, mode.period, {address: mode.stride})
            remainders.append(max(nest.last(column) for nest in work))
        order = [address if c == column else c for c in range(address)]
        return [nest.select(*order).merged() for nest in work], remainders


@lru_cache(maxsize=4096)
def _interned(modes: tuple[Mode, ...]) -> Placement:
    return Placement(modes)


def placement(modes: Iterable[Mode]) -> Placement:
    """A placement from modes in any order, with those that continue each other joined."""
    joined: list[Mode] = []
    for mode in sorted(modes):
        if mode.extent == 1:
            continue
        if joined:
            inner = joined[-1]
            ratio, rest = divmod(mode.period, inner.period)
            if not rest and mode.stride == inner.stride * ratio:
                joined[-1] = inner._replace(extent=(mode.extent - 1) * ratio + inner.extent)
                continue
        joined.append(mode)
    return _interned(tuple(reversed(joined)))


@lru_cache(maxsize=4096)
def dense(size: int) -> Placement:
    return placement([Mode(1, size, 1)])


def packed(modes: Iterable[Mode]) -> Placement:
    """The modes laid out in position order. Those of stride 0 stay replicas."""
    ordered = sorted(modes)
    stride, result = 1, []
    for mode, above in zip(ordered, [*ordered[1:], None], strict=False):
        result.append(mode._replace(stride=stride if mode.stride else 0))
        if mode.stride:
            # A little padding stays, since it keeps rows aligned.
            room = above.period // mode.period if above else 0
            stride *= room if mode.extent < room <= mode.extent * 4 // 3 else mode.extent
    return placement(result)


def _modes(digits: Digits, cuts: Iterable[int] = ()) -> list[Mode]:
    """Modes that cover the live values of each digit, further divided at `cuts`."""
    ends = {stride: stride * d.live for d, stride in with_strides(digits) if d.live > 1}
    periods = sorted({*ends, *cuts})
    modes = []
    for period, above in zip(periods, [*periods[1:], None], strict=False):
        end = ends[max(stride for stride in ends if stride <= period)]
        modes.append(Mode(period, -(-min(end, above or end) // period), 1))
    return modes


@lru_cache(maxsize=4096)
def private(digits: Digits) -> Placement:
    """A placement in which every live position has an address of its own."""
    return packed(_modes(digits))


def coarsened(where: Placement, digits: Digits) -> Placement:
    """A placement with no cuts but the digits', which keeps the replicas that whole digits are."""

    def moves(mode: Mode) -> bool:
        steps = where.resolve([Nest((0,), (Loop(mode.extent, (mode.period,)),))], 0)
        return any(nest.last(0) for nest in steps)

    return packed(mode._replace(stride=moves(mode)) for mode in _modes(digits))


def fit(nests: Sequence[Nest], digits: Digits) -> list[Mode] | None:
    """Modes that give column 1, less its first value, from the positions in column 0."""

    def value_at(position: int) -> int:
        found = regions.partition(nests, 0, regions.interval(position, 1))[0]
        return found[0].offsets[1] if found else 0

    if len(nests) == 1:
        return [Mode(period, n, stride) for n, (period, stride) in nests[0].loops]
    origin = value_at(0)
    cuts = {loop.strides[0] for nest in nests for loop in nest.loops}
    modes = [m._replace(stride=value_at(m.period) - origin) for m in _modes(digits, cuts)]
    for nest in placement(modes).resolve(nests, 0):
        error = nest.append({1: 1, 0: -1}, -origin).select(2)
        if error.offsets[0] or any(loop.strides[0] for loop in error.loops):
            return None
    return modes


def _fit_all(nests: Sequence[Nest], digits: Digits) -> list[Mode] | None:
    # Weights that no sum of addresses can cancel fold all the sources into one column.
    weights = {column: 1 << 64 * (column - 1) for column in range(1, len(nests[0].offsets))}
    return fit([nest.append(weights).select(0, -1) for nest in nests], digits)


def reading(nests: Sequence[Nest], digits: Digits) -> Placement:
    """A placement that moves as the sources of `nests` do, where strides can say that."""
    modes = _fit_all(nests, digits)
    is_forward = modes is not None and all(mode.stride >= 0 for mode in modes)
    return placement(modes or ()) if is_forward else private(digits)


def compact(nests: Sequence[Nest], digits: Digits) -> Placement:
    """A placement for the destination of `nests` that stores once what they read as one."""
    modes = _fit_all(nests, digits)
    return private(digits) if modes is None else packed(modes)


def compact_folded(nests: Sequence[Nest], digits: Digits) -> Placement:
    """The same where many cells meet in one position. Only whole digits can be replicas."""

    def repeats(nest: Nest, mode: Mode) -> bool:
        span = mode.period * mode.extent
        return nest.offsets[0] % span < mode.period and any(
            not any(moves) and 0 < step <= mode.period and step * extent % span == 0
            for extent, (step, *moves) in nest.loops
        )

    modes = _modes(digits)
    return packed(m._replace(stride=not all(repeats(nest, m) for nest in nests)) for m in modes)


@lru_cache(maxsize=4096)
def _resolved(plan: Plan, column: int, where: Placement) -> tuple[Plan, list[int]]:
    nests, remainders = where._resolve(plan.nests, column)
    return Plan(tuple(nests)), remainders


@lru_cache(maxsize=256)
def _resolved_at(plan: Plan, column: int, where: Placement, start: int) -> Plan:
    return Plan(tuple(where.resolve((nest.shift(column, start) for nest in plan.nests), column)))


def address(plan: Plan, column: int, where: Placement, start: int = 0) -> tuple[Plan, int]:
    """Turns a column of positions, counted from `start`, into addresses and an offset to add.

    One plan serves every `start` that causes no carry, so a loop over tiles plans once.
    """
    resolved, remainders = _resolved(plan, column, where)
    offset, rest = 0, start
    if not is_zero(start):
        for mode, remainder in zip(where.modes, remainders, strict=True):
            quotient, rest = divmod(rest, mode.period)
            offset += quotient * mode.stride
            if rest + remainder >= mode.period:
                return _resolved_at(plan, column, where, int(start)), 0
    return resolved, offset
