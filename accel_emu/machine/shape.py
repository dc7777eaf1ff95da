"""The mappings of one tensor, level by level."""

import enum
import threading
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

from accel_emu.errors import MappingError
from accel_emu.layout import mapping as mappings
from accel_emu.layout.digits import Digits, normalize
from accel_emu.layout.dtypes import NAMES, DType
from accel_emu.layout.expression import (
    Axis,
    Broadcast,
    Expression,
    Operation,
    Padding,
    axes_of,
    pair,
    terms_of,
)
from accel_emu.layout.mapping import Mapping, Spelling
from accel_emu.layout.plan import Plan, identity, live_boxes, plan_move
from accel_emu.layout.regions import Box
from accel_emu.tables import Table, as_html

SPATIAL = ("chip", "cluster", "slice")


class Memory(enum.Enum):
    """Where a tensor is, with the levels of its mapping, outermost first."""

    HOST = "host", ("element",)
    HBM = "HBM", ("chip", "element")
    DM = "DM", (*SPATIAL, "element")
    TRF = "TRF", (*SPATIAL, "lane", "element")
    VRF = "VRF", (*SPATIAL, "element")
    STREAM = "stream", (*SPATIAL, "time", "packet")
    PRODUCT = "product", (*SPATIAL, "time", "lane", "packet")

    def __init__(self, label: str, levels: tuple[str, ...]) -> None:
        self.label, self.levels = label, levels

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is a hot cache key


HBM, DM = Memory.HBM, Memory.DM  # a look-up on an enum is slow enough to show in a small move


class Shape:
    """Shapes are interned, so caches key on their identity."""

    def __init__(self, memory: Memory, levels: dict[str, Mapping], pitch: int) -> None:
        self.memory, self.levels = memory, levels
        # `pad` and `unpad` restate the innermost level's size, but move no slice and no chip.
        self.pitch = pitch
        inner = levels[memory.levels[-1]]
        self.stored = dict(levels)
        self.stored[memory.levels[-1]] = inner.apply("=" if pitch < inner.size else "#", pitch)
        self.mapping = mappings.concatenate(*self.stored.values())
        self.digits = self.mapping.digits
        self.size = self.mapping.size
        self.origin = tuple(0 for level in SPATIAL if level in levels)
        mappings.check_axis_sizes(*levels.values())
        mappings.check_disjoint(self.mapping)

    def __getitem__(self, level: str) -> Mapping:
        return self.levels[level]

    @cached_property
    def spellings(self) -> tuple[Spelling | None, ...]:
        """Its mappings as arguments, which bring their axes into scope."""
        return tuple(map(mappings.spell, self.levels.values()))

    @cached_property
    def live(self) -> tuple[Box, ...]:
        return live_boxes(self.digits)

    @cached_property
    def identity(self) -> Plan:
        return identity(self.live)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that it uses, in the order of their declaration."""
        used = set(axes_of(self.mapping.expression))
        return tuple(axis for axis in self.mapping.scope if axis in used)

    @cached_property
    def with_zeros_live(self) -> "Shape":
        """The same positions, with an axis of its own for each term that has `#{0}` padding."""
        levels = {
            name: each if name in SPATIAL else Mapping(_name_zeros(each.expression), each.scope)
            for name, each in self.levels.items()
        }
        return shape_of(self.memory, levels, self.pitch)

    def stride(self, level: str) -> int:
        """The positions from one index of a level to the next."""
        stride = 1
        for name in reversed(self.memory.levels[self.memory.levels.index(level) + 1 :]):
            stride *= self.stored[name].size
        return stride

    def describe(self, position: int) -> str:
        cell = self.mapping.map(position)
        known = cell if isinstance(cell, dict) else {}
        named = ", ".join(f"{axis}={known.get(axis.name, 0)}" for axis in self.axes)
        return named or f"position {position}"

    def as_html(self, owner: object, dtype: DType) -> str:
        """A tensor in a notebook. It reads no values."""
        axes = ", ".join(f"{axis.name}={axis.size}" for axis in self.axes) or "no axes"
        rows = [
            (name, each, each.size, sum(box.cells for box in live_boxes(each.digits)))
            for name, each in self.levels.items()
        ]
        title = f"{type(owner).__name__} of {NAMES[dtype]}, with {axes}"
        return as_html([title, Table(2, [("level", "mapping", "size", "live"), *rows])])

    def __str__(self) -> str:
        return ", ".join(f'{name}="{mapping}"' for name, mapping in self.levels.items())


def _name_zeros(expression: Expression) -> Expression:
    if not isinstance(expression, Operation):
        terms = terms_of(expression)
        return pair(*map(_name_zeros, terms)) if len(terms) > 1 else expression
    if expression.operator == Padding.ZERO.value:
        return Axis(f"({expression})", expression.size)
    return Operation(_name_zeros(expression.inner), expression.operator, expression.amount)


def shape_of(memory: Memory, levels: dict[str, Mapping], pitch: int | None = None) -> Shape:
    spellings = tuple(mappings.spell(levels[name]) for name in memory.levels)
    ordered = tuple(levels[name] for name in memory.levels)
    return _interned(memory, ordered, spellings, pitch or ordered[-1].size)


# The cache alone would make a second copy of a shape that it evicted, or that two threads ask for.
_alive: WeakValueDictionary[object, Shape] = WeakValueDictionary()
_lock = threading.Lock()


@lru_cache(maxsize=8192)
def _interned(memory: Memory, levels: tuple[Mapping, ...], scopes: object, pitch: int) -> Shape:
    shape = Shape(memory, dict(zip(memory.levels, levels, strict=True)), pitch)
    with _lock:
        return _alive.setdefault((memory, levels, scopes, pitch), shape)


def read_beside(source: Shape | None, *spellings: Spelling | None) -> list[Mapping | None]:
    """Mapping arguments, with bare text read against every axis that the operands know."""
    known = list(source.levels.values()) if source else []
    scope = mappings.scope_of(*known, *spellings)
    found = [None if each is None else mappings.read(each, scope) for each in spellings]
    mappings.check_axis_sizes(*known, *(each for each in found if each))
    return found


@lru_cache(maxsize=8192)
def derive(source: Shape | None, memory: Memory, *spellings: Spelling | None) -> Shape:
    """The shape that an operation's arguments give, one for each level. None keeps the source's."""
    levels = {}
    for name, given in zip(memory.levels, read_beside(source, *spellings), strict=True):
        kept = source.levels.get(name) if source else None
        if name == "element" and source and source.memory is not memory:
            kept = None
        if name == "chip" and not kept:
            kept = mappings.read("1")
        if not (mapping := given or kept):
            origin = f" made from a {source.memory.label} tensor" if source else ""
            raise MappingError(f"a {memory.label} tensor{origin} needs its `{name}=` mapping")
        levels[name] = mapping
    return shape_of(memory, levels)


def _name_number(term: Expression, name: str) -> Expression:
    if isinstance(term, Operation):
        return Operation(_name_number(term.inner, name), term.operator, term.amount)
    return Axis(name, term.size) if isinstance(term, Broadcast) else term


def _is_number(term: Expression) -> bool:
    return not any(axes_of(term)) and any(digit.live > 1 for digit in normalize(term))


def pair_numbers(*shapes: Shape) -> list[Digits]:
    """Each shape's digits, with the bare numbers that all of them have at one level named.

    A tensor with chip `4` then stays chip for chip, even once its copies have come to differ.
    """
    results: list[list[Expression]] = [[] for _ in shapes]
    for level in (*SPATIAL, None):
        sides = [
            [
                term
                for name, mapping in shape.stored.items()
                if (name if name in SPATIAL else None) == level
                for term in terms_of(mapping.expression)
            ]
            for shape in shapes
        ]
        numbers = [[normalize(t)[0].live for t in side if _is_number(t)] for side in sides]
        agree = all(each == numbers[0] for each in numbers)
        for result, side in zip(results, sides, strict=True):
            names = (f"#{level}{count}" for count in range(len(side)))
            result += (_name_number(t, next(names)) if agree and _is_number(t) else t for t in side)
    return [normalize(pair(*terms)) for terms in results]


@lru_cache(maxsize=8192)
def plan_between(source: Shape, destination: Shape, operation: str) -> Plan:
    mappings.check_axis_sizes(source.mapping, destination.mapping)
    context = f"{operation} from {source} to {destination}"
    from_digits, to_digits = pair_numbers(source, destination)
    return plan_move(from_digits, to_digits, context)
