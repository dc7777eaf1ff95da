"""What a cell's value is, as an expression over the cells that a plan pairs it with.

Values are bit patterns in unsigned lanes. Formulas are interned, so they are cheap cache keys.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TypeAlias

from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.nodes import U32
from accel_emu.ir.numerics import Function


@dataclass(frozen=True)
class Source:
    index: int


@dataclass(frozen=True)
class Scalar:
    """A 32-bit word that is given at launch."""

    index: int


@dataclass(frozen=True)
class Constant:
    bits: int


@dataclass(frozen=True, eq=False)
class Apply:
    function: Function
    arguments: tuple["Formula", ...]


@dataclass(frozen=True, eq=False)
class Fold:
    """Combines the values at all the cells that differ only in `order`, as that column rises."""

    function: Function
    neutral: int
    value: "Formula"
    order: Source


Formula: TypeAlias = Source | Scalar | Constant | Apply | Fold
FIRST, ZERO, ONE = Source(0), Constant(0), Constant(1)


@lru_cache(maxsize=8192)
def apply(function: Function, *arguments: Formula) -> Formula:
    return Apply(function, arguments)


@lru_cache(maxsize=1024)
def fold(function: Function, neutral: int, value: Formula, order: Source) -> Formula:
    return Fold(function, neutral, value, order)


def _select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return condition.equals(0).select(otherwise, chosen)


def choose(condition: Formula, chosen: Formula, otherwise: Formula) -> Formula:
    """A condition is 0 or 1."""
    if isinstance(condition, Constant):
        return chosen if condition.bits else otherwise
    if chosen == otherwise:
        return chosen
    if (chosen, otherwise) == (ONE, ZERO):
        return condition
    return apply(_select, condition, chosen, otherwise)


def either(one: Formula, other: Formula) -> Formula:
    return choose(one, ONE, other)


def parts(formula: Formula) -> tuple[Formula, ...]:
    if isinstance(formula, Fold):
        return formula.value, formula.order
    return formula.arguments if isinstance(formula, Apply) else ()


def walk(formula: Formula) -> Iterator[Formula]:
    """Each distinct part, once."""
    found, seen = [formula], {formula}
    for each in found:
        yield each
        fresh = [part for part in dict.fromkeys(parts(each)) if part not in seen]
        seen.update(fresh)
        found += fresh


def substitute(formula: Formula, leaves: Mapping[Source, Source | Constant]) -> Formula:
    @cache
    def visit(each: Formula) -> Formula:
        if isinstance(each, Source):
            return leaves.get(each, each)
        if isinstance(each, Fold):
            return fold(each.function, each.neutral, *map(visit, parts(each)))
        if isinstance(each, Apply):
            arguments = map(visit, each.arguments)
            is_choice = each.function is _select
            return choose(*arguments) if is_choice else apply(each.function, *arguments)
        return each

    return visit(formula)


@lru_cache(maxsize=1024)
def needs(formula: Formula, source: Source) -> Formula:
    """The condition under which a cell of the source counts, which has no folds in it."""

    @cache
    def visit(each: Formula) -> Formula:
        if isinstance(each, Apply) and each.function is _select:
            condition, chosen, otherwise = each.arguments
            if not any(isinstance(part, Fold) for part in walk(condition)):
                return either(visit(condition), choose(condition, visit(chosen), visit(otherwise)))
        found: Formula = ONE if each == source else ZERO
        for part in parts(each):
            found = either(found, visit(part))
        return found

    return visit(formula)


def evaluate(
    formula: Formula, b: Builder, lanes: int, leaf: Callable[[Source | Scalar | Fold], Value]
) -> Value:
    @cache
    def visit(each: Formula) -> Value:
        if isinstance(each, Apply):
            return each.function(*map(visit, each.arguments))
        return (
            b.constant(U32.vector(lanes), each.bits) if isinstance(each, Constant) else leaf(each)
        )

    return visit(formula)
