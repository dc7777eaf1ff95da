"""The syntax tree of a mapping, and its meaning cell by cell.

`cell_at` is the definition. Plans never call it, so the tests use it as their oracle.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias


class Padding(enum.Enum):
    """What a position that holds no tensor cell may be used for. The value is its operator."""

    TOP = "#"  # arbitrary contents; may be read and overwritten
    ZERO = "#{0}"  # promised to hold zero; nothing fills it
    BOTTOM = "#{!}"  # must not be touched


class Axis(NamedTuple):
    name: str
    size: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Broadcast:
    size: int

    def __str__(self) -> str:
        return str(self.size)


@dataclass(frozen=True)
class Pair:
    """Two or more terms, outermost first. None of them is itself a bare pair."""

    terms: tuple["Expression", ...]

    @cached_property
    def size(self) -> int:
        return math.prod(term.size for term in self.terms)

    def __str__(self) -> str:
        return ", ".join(map(str, self.terms))


@dataclass(frozen=True)
class Operation:
    """`inner / n`, `inner % n`, `inner = n`, or one of the paddings."""

    inner: "Expression"
    operator: str
    amount: int

    @cached_property
    def size(self) -> int:
        return self.inner.size // self.amount if self.operator == "/" else self.amount

    def __str__(self) -> str:
        inner = f"[{self.inner}]" if isinstance(self.inner, Pair) else self.inner
        return f"{inner} {self.operator} {self.amount}"


Expression: TypeAlias = Axis | Broadcast | Pair | Operation
Cell: TypeAlias = dict[str, int] | Padding
_Bounds: TypeAlias = list[
    tuple[int, Padding]
]  # where each padding of a term starts, outermost first


def terms_of(expression: Expression) -> tuple[Expression, ...]:
    return expression.terms if isinstance(expression, Pair) else (expression,)


def pair(*parts: Expression) -> Expression:
    terms = tuple(term for part in parts for term in terms_of(part))
    return Pair(terms) if len(terms) > 1 else terms[0] if terms else Broadcast(1)


def axes_of(expression: Expression) -> Iterator[Axis]:
    for term in terms_of(expression):
        if isinstance(term, Axis):
            yield term
        elif isinstance(term, Operation):
            yield from axes_of(term.inner)


def _depth(expression: Expression) -> int:
    if isinstance(expression, Pair):
        return 1 + max(map(_depth, expression.terms))
    return _depth(expression.inner) if isinstance(expression, Operation) else 0


class _Walk:
    """Adds up what each term contributes to the axis or bracketed group that it is cut from."""

    def __init__(self) -> None:
        self.parts: dict[Expression, list[tuple[int, int]]] = defaultdict(list)  # (step, amount)
        self.bounds: dict[Expression, list[_Bounds]] = defaultdict(list)

    def visit(self, expression: Expression, position: int) -> Padding | None:
        below = expression.size
        for term in terms_of(expression):
            below //= term.size
            index, position = divmod(position, below)
            if padding := self._visit_term(term, index):
                return padding
        return None

    def _visit_term(self, term: Expression, index: int) -> Padding | None:
        step = 1
        bounds: _Bounds = []
        while isinstance(term, Operation):
            if term.operator == "/":
                index, step = index * term.amount, step * term.amount
                bounds = [(bound * term.amount, kind) for bound, kind in bounds]
            elif term.operator[0] == "#":
                if index >= term.inner.size:
                    return Padding(term.operator)
                bounds.append((term.inner.size, Padding(term.operator)))
            term = term.inner
        if not isinstance(term, Broadcast):
            self.parts[term].append((step, index))
            if bounds:
                self.bounds[term].append(bounds)
        return None

    def overshoot(self, base: Expression) -> Padding | None:
        """The pieces of a padded term can each be live while their sum is padding."""
        for bounds in self.bounds[base]:
            live = min(bound for bound, _ in bounds)
            total = sum(amount for step, amount in self.parts[base] if step < live)
            for bound, kind in bounds:
                if total >= bound:
                    return kind
        return None

    def take(self, base: Expression) -> int:
        return sum(amount for _, amount in self.parts.pop(base))


def cell_at(expression: Expression, position: int) -> Cell:
    """The axis coordinates that a position holds, or its kind of padding."""
    walk = _Walk()
    padding = walk.visit(expression, position)
    coordinates: dict[str, int] = {}
    while walk.parts and not padding:
        base = max(walk.parts, key=_depth)
        if padding := walk.overshoot(base):
            break
        if isinstance(base, Axis):
            coordinates[base.name] = walk.take(base)
        else:
            padding = walk.visit(base, walk.take(base))
    return padding or coordinates
