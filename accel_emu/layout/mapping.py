"""`Mapping` and `axes`: how positions in a memory correspond to the cells of a tensor."""

import math
import operator
from collections import defaultdict
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TypeAlias

from accel_emu.errors import MappingError, OutOfBoundsError
from accel_emu.layout.digits import Base, Digit, Digits, all_digits, normalize, to_expression
from accel_emu.layout.expression import (
    Axis,
    Broadcast,
    Cell,
    Expression,
    Operation,
    Padding,
    axes_of,
    cell_at,
    pair,
    terms_of,
)
from accel_emu.layout.parser import MAX_SIZE, Scope, parse
from accel_emu.tables import Table, as_html


class Mapping:
    """A parsed mapping expression. Make one with `ae.axes(...)(text)`."""

    def __init__(self, expression: Expression, scope: Scope) -> None:
        self.expression = expression
        self.scope = scope
        self.size: int = expression.size
        self._text = str(expression)

    def map(self, position: int) -> Cell:
        """The axis coordinates at a position, or the kind of padding that it is."""
        if not hasattr(position, "__index__") or not 0 <= position < self.size:
            raise OutOfBoundsError(f"`{self}` has {self.size} positions, so none is {position!r}")
        return cell_at(self.expression, operator.index(position))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The size of each comma-separated term."""
        return tuple(term.size for term in terms_of(self.expression))

    @cached_property
    def digits(self) -> Digits:
        return normalize(self.expression)

    def equivalent(self, other: "MappingLike") -> bool:
        """Whether both have one normal form, as `A` and `A / 4, A % 4` do."""
        if not isinstance(other, Mapping):
            other = read(spell(other) or "", self.scope)
        return self.digits == other.digits

    def apply(self, operator: str, amount: int) -> "Mapping":
        """This mapping under one more operator, left out if it changes nothing."""
        if amount == (1 if operator == "/" else self.size):
            return self
        expression = Operation(self.expression, operator, amount)
        return Mapping(expression if expression.size > 1 else Broadcast(1), self.scope)

    def simplified(self) -> "Mapping":
        """The normal form, which keeps its axes of size 1."""
        units = dict.fromkeys(axis for axis in axes_of(self.expression) if axis.size == 1)
        terms = [*units, to_expression(self.digits)] if self.digits else [*units]
        return Mapping(pair(*terms), self.scope)

    def with_digits(self, digits: Digits) -> "Mapping":
        return Mapping(to_expression(digits), self.scope)

    def with_plain_padding(self) -> "Mapping":
        """This mapping with `#` for each `#{!}`."""
        return self.repadded(Padding.BOTTOM, Padding.TOP)

    def repadded(self, old: Padding, new: Padding) -> "Mapping":
        """This mapping with one kind of padding turned into another."""
        text = self._text.replace(f"{old.value} ", f"{new.value} ")
        return self if text == self._text else read((text, self.scope))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self.expression == other.expression

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Mapping({self._text!r}, size={self.size})"

    def _repr_html_(self) -> str:
        terms = zip(terms_of(self.expression), self.shape, strict=True)
        rows = [(x, n, math.prod(self.shape[at + 1 :])) for at, (x, n) in enumerate(terms)]
        return as_html([repr(self), Table(1, [("term", "size", "stride"), *rows])])


MappingLike: TypeAlias = Mapping | str | int
Spelling: TypeAlias = str | tuple[str, Scope]


def spell(mapping: MappingLike | None) -> Spelling | None:
    """A mapping argument in a form that caches can key on, axis sizes included."""
    if mapping is None or isinstance(mapping, str):
        return mapping
    if isinstance(mapping, Mapping):
        return mapping._text, mapping.scope
    try:
        return str(operator.index(mapping))
    except TypeError:
        raise MappingError(f"expected a mapping or its text, not {mapping!r}") from None


def scope_of(*sources: Mapping | Spelling | None) -> Scope:
    """All the axes that were declared with any of the mappings."""
    spellings = (spell(each) if isinstance(each, Mapping) else each for each in sources)
    return tuple({axis: 0 for each in spellings if isinstance(each, tuple) for axis in each[1]})


@lru_cache(maxsize=4096)
def read(spelling: Spelling, scope: Scope = ()) -> Mapping:
    """The mapping that an argument stands for. Bare text is read against `scope`."""
    text, scope = (spelling, scope) if isinstance(spelling, str) else spelling
    return Mapping(parse(text, scope), scope)


def concatenate(*mappings: Mapping) -> Mapping:
    """The mappings paired, outermost first, less those that are just `1`."""
    terms = [each.expression for each in mappings if each.expression != Broadcast(1)]
    return Mapping(pair(*terms), scope_of(*mappings))


def check_axis_sizes(*mappings: Mapping) -> None:
    sizes: dict[str, int] = {}
    for mapping in mappings:
        for axis in axes_of(mapping.expression):
            if sizes.setdefault(axis.name, axis.size) != axis.size:
                raise MappingError(
                    f"axis {axis} has size {sizes[axis.name]} in one mapping and {axis.size} "
                    f"in `{mapping}`; declare it once, or rename one of them"
                )


def check_disjoint(mapping: Mapping) -> None:
    """A tensor's mapping may use each part of an axis once."""
    by_base: dict[Base, list[Digit]] = defaultdict(list)
    for digit in all_digits(mapping.digits):
        if digit.base is not None:
            by_base[digit.base].append(digit)
    for digits in by_base.values():
        digits.sort(key=lambda digit: digit.step)
        for lower, upper in pairwise(digits):
            if lower.extent > upper.step:
                one, other = (to_expression((d._replace(pads=()),)) for d in (upper, lower))
                raise MappingError(
                    f"in `{mapping}`, `{one}` and `{other}` overlap; "
                    "each part of an axis may appear once"
                )


class Axes:
    """A set of named axes. Call it on a mapping's text."""

    def __init__(self, sizes: dict[str, int]) -> None:
        for name, size in sizes.items():
            if not name.isidentifier():
                raise MappingError(f"{name!r} cannot name an axis; use a Python identifier")
            if not hasattr(size, "__index__") or not 1 <= size <= MAX_SIZE:
                raise MappingError(f"axis {name} needs a size from 1 to 2**62, not {size!r}")
        self.sizes = {name: operator.index(size) for name, size in sizes.items()}
        self._scope = tuple(Axis(name, size) for name, size in self.sizes.items())

    def __call__(self, text: MappingLike) -> Mapping:
        spelling = spell(text)
        if spelling is None:
            raise MappingError("expected a mapping's text, not None")
        return read(spelling, self._scope)

    def __repr__(self) -> str:
        return f"axes({', '.join(f'{name}={size}' for name, size in self.sizes.items())})"


def axes(**sizes: int) -> Axes:
    """Declares axes: `m = axes(A=8, B=512)`, then `m("A, B / 64, B % 64")`."""
    return Axes(sizes)
