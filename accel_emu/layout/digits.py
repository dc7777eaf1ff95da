"""The normal form of a mapping: a position written in mixed radix, outermost digit first."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from accel_emu.layout.expression import (
    Axis,
    Broadcast,
    Expression,
    Operation,
    Padding,
    Pair,
    pair,
    terms_of,
)


@dataclass(frozen=True)
class Group:
    """Bracketed terms that are cut or padded where no digit boundary lies."""

    digits: "Digits"

    @property
    def size(self) -> int:
        return size_of(self.digits)


Base: TypeAlias = Axis | Group


class Digit(NamedTuple):
    """Value `i < live` adds `i * step` to the coordinate of `base`; later values are padding."""

    base: Base | None  # None for a bare number
    step: int
    live: int
    pads: tuple[tuple[int, Padding], ...] = ()  # each kind of padding, and where it ends
    # In `M # 80 / 16` with M = 76, this digit and the lower ones must sum to less than 76.
    limit: int | None = None

    @property
    def size(self) -> int:
        return self.pads[-1][0] if self.pads else self.live

    @property
    def extent(self) -> int:
        """One past the greatest coordinate that this digit and the lower ones reach."""
        return self.limit or self.step * self.live

    def stride(self, n: int) -> "Digit":
        pads = [(-(-end // n), kind) for end, kind in self.pads]
        return _digit(self.base, self.step * n, -(-self.live // n), pads, self.extent)

    def truncate(self, n: int) -> "Digit":
        pads = [(min(end, n), kind) for end, kind in self.pads]
        return _digit(self.base, self.step, min(self.live, n), pads, self.extent)

    def pad(self, n: int, kind: Padding) -> "Digit":
        return _digit(self.base, self.step, self.live, [*self.pads, (n, kind)], self.extent)


Digits: TypeAlias = tuple[Digit, ...]


def _digit(
    base: Base | None, step: int, live: int, pads: Iterable[tuple[int, Padding]], extent: int
) -> Digit:
    kept: list[tuple[int, Padding]] = []
    for end, kind in pads:
        if end > (kept[-1][0] if kept else live):
            if kept and kept[-1][1] is kind:
                kept.pop()
            kept.append((end, kind))
    if live == 1 or base is None:
        return Digit(None, 1, live, tuple(kept))
    return Digit(base, step, live, tuple(kept), extent if extent < step * live else None)


def size_of(digits: Digits) -> int:
    return math.prod(digit.size for digit in digits)


def with_strides(digits: Digits) -> Iterator[tuple[Digit, int]]:
    """Each digit, with the distance between the positions of its consecutive values."""
    stride = size_of(digits)
    for digit in digits:
        stride //= digit.size
        yield digit, stride


def is_solid(digits: Digits) -> bool:
    """Whether every position is live."""
    return all(
        not digit.pads
        and digit.limit is None
        and (not isinstance(digit.base, Group) or is_solid(digit.base.digits))
        for digit in digits
    )


def all_digits(digits: Digits) -> list[Digit]:
    """The digits, and those inside each distinct group."""
    found = list(digits)
    seen: set[Group] = set()
    for digit in found:
        if isinstance(digit.base, Group) and digit.base not in seen:
            seen.add(digit.base)
            found.extend(digit.base.digits)
    return found


def padding_kinds(digits: Digits) -> set[Padding]:
    return {kind for digit in all_digits(digits) for _, kind in digit.pads}


def normalize(expression: Expression) -> Digits:
    digits = merge(_term_digit(term) for term in terms_of(expression))
    while True:
        for group in dict.fromkeys(d.base for d in digits if isinstance(d.base, Group)):
            pieces = [_dissolve(d, group) if d.base == group else (d,) for d in digits]
            if None not in pieces:
                digits = merge(digit for piece in pieces for digit in piece or ())
                break
        else:
            return digits


def _term_digit(term: Expression) -> Digit:
    if isinstance(term, Operation):
        digit = _term_digit(term.inner)
        if term.operator == "/":
            return digit.stride(term.amount)
        if term.operator in ("%", "="):
            return digit.truncate(term.amount)
        return digit.pad(term.amount, Padding(term.operator))
    base: Base | None = term if isinstance(term, Axis) else None
    if isinstance(term, Pair):
        inside = normalize(term)
        if len(inside) == 1:
            return inside[0]
        base = Group(inside)
    return _digit(base, 1, term.size, (), term.size)


def merge(digits: Iterable[Digit]) -> Digits:
    """Joins neighbours that count as one digit, and drops digits of size 1."""
    merged: list[Digit] = []
    for digit in digits:
        if digit.size > 1:
            while merged and (joined := _join(merged[-1], digit)):
                digit = joined
                merged.pop()
            merged.append(digit)
    return tuple(merged)


def _join(outer: Digit, inner: Digit) -> Digit | None:
    pads = [(end * inner.size, kind) for end, kind in outer.pads]
    if outer.live == 1:
        return _digit(inner.base, inner.step, inner.live, [*inner.pads, *pads], inner.extent)
    if outer.base != inner.base or inner.pads or inner.limit:
        return None
    size = outer.live * inner.size
    if outer.base is None:
        return _digit(None, 1, size, pads, size)
    if outer.step != inner.extent:
        return None
    overshoot = (size, pads[0][1] if pads else Padding.TOP)
    live = -(-outer.extent // inner.step)
    return _digit(inner.base, inner.step, live, [overshoot, *pads], outer.extent)


def split(digits: Digits, n: int) -> tuple[Digits, Digits] | None:
    """The digits of `position // n` and of `position % n`, if they are digits at all."""
    outer, inner = list(digits), list[Digit]()
    while n > 1 and outer:
        digit = outer.pop()
        if n % digit.size == 0:
            inner.insert(0, digit)
            n //= digit.size
        elif digit.size % n == 0 or (not outer and n < digit.size):
            return (*outer, digit.stride(n)), (digit.truncate(n), *inner)
        else:
            return None
    return (tuple(outer), tuple(inner)) if n == 1 else None


def _dissolve(digit: Digit, group: Group) -> Digits | None:
    """A digit of a group as digits of the group's members."""
    low = split(group.digits, digit.extent)
    kept = low and split(low[1], digit.step)
    if not kept or not kept[0]:
        return None
    top, *rest = kept[0]
    below = size_of(tuple(rest))
    for end, kind in digit.pads:
        if end % below:
            return None
        top = top.pad(end // below, kind)
    return (top, *rest)


def find_run(digits: Digits, run: Digits) -> tuple[Digits, Digits, Digits] | None:
    """Splits `digits` round the consecutive positions that count as `run`.

    The outermost digit of the run may carry padding that `run` does not mention.
    """
    last = run[-1]
    for digit, stride in with_strides(digits):
        if digit.base != last.base or last.step % digit.step or last.step >= digit.extent:
            continue
        factor = last.step // digit.step
        if digit.size % factor or not (halves := split(digits, stride * factor)):
            continue
        upper, inner = halves
        below = size_of(run[1:])
        for found_size in (size_of(run), *(s * d.size for d, s in with_strides(upper))):
            parts = split(upper, found_size) if size_of(upper) % found_size == 0 else None
            if parts and found_size >= size_of(run) and found_size % below == 0:
                found = parts[1]
                if found[1:] == run[1:] and found[0]._replace(pads=()) == run[0]._replace(pads=()):
                    return parts[0], found, inner
    return None


def to_expression(digits: Digits) -> Expression:
    return pair(*(_to_term(digit) for digit in digits if digit.size > 1))


def _to_term(digit: Digit) -> Expression:
    term: Expression
    if digit.base is None:
        term = Broadcast(digit.live)
    else:
        base, reach = digit.base, digit.step * digit.live
        term = base if isinstance(base, Axis) else to_expression(base.digits)
        if digit.limit is None and term.size % digit.step == 0:
            if digit.step > 1:
                term = Operation(term, "/", digit.step)
            term = _shrunk(term, digit.live)
        else:
            term = _shrunk(term, digit.extent)
            if digit.limit:
                term = Operation(term, "#", reach)
            term = Operation(term, "/", digit.step)
    for end, kind in digit.pads:
        term = Operation(term, kind.value, end)
    return term


def _shrunk(term: Expression, size: int) -> Expression:
    return term if term.size == size else Operation(term, "=" if term.size % size else "%", size)
