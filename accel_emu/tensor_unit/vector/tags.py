"""Tags, the guards that test them, and operands that depend on a guard."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, ClassVar, NamedTuple

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.ir.formulas import ONE, ZERO, Formula, choose
from accel_emu.layout.mapping import MappingLike
from accel_emu.tensor_unit.vector.operations import Named

BITS_IN_A_TAG, _IMMEDIATES = 4, 3


class _Stash(Named):
    STASH = 0

    def __str__(self) -> str:
        return "Stash"


Stash = _Stash.STASH


def _four(items: Any, kind: type, name: str) -> tuple[Any, ...]:
    found = tuple(items) if isinstance(items, Iterable) else ()
    if len(found) != BITS_IN_A_TAG or not all(isinstance(each, kind) for each in found):
        raise ArgumentError(f"{name} takes four of ae.{kind.__name__}, not {items!r}")
    return found


@dataclass(frozen=True)
class Cmp:
    """`Cmp.Less(0)` and its kin, `Cmp.TRUE` or `Cmp.FALSE`. Unsigned ones compare the bits."""

    test: str
    boundary: float | None = None

    TRUE: ClassVar["Cmp"]
    FALSE: ClassVar["Cmp"]
    Equal: ClassVar[Callable[[float], "Cmp"]]
    Less: ClassVar[Callable[[float], "Cmp"]]
    Greater: ClassVar[Callable[[float], "Cmp"]]
    LessUnsigned: ClassVar[Callable[[float], "Cmp"]]
    GreaterUnsigned: ClassVar[Callable[[float], "Cmp"]]


Cmp.TRUE, Cmp.FALSE = Cmp("True"), Cmp("False")
for _test in ("Equal", "Less", "Greater", "LessUnsigned", "GreaterUnsigned"):
    setattr(Cmp, _test, staticmethod(partial(Cmp, _test)))


@dataclass(frozen=True)
class TagMode:
    """How each cell gets its four tag bits. Bit 3 is its group."""

    comparisons: tuple[Cmp, ...] = (Cmp.FALSE,) * BITS_IN_A_TAG
    axis: MappingLike | None = None

    ZERO: ClassVar["TagMode"]

    @staticmethod
    def Comparison(comparisons: Iterable[Cmp]) -> "TagMode":
        """Comparison n sets bit n."""
        return TagMode(_four(comparisons, Cmp, "TagMode.Comparison"))

    @staticmethod
    def AxisToggle(axis: MappingLike) -> "TagMode":
        """The cells at odd coordinates of the axis are group 1."""
        return TagMode(axis=axis)


TagMode.ZERO = TagMode()


class BitReq(Named):
    ZERO, ONE, IGNORE = 0, 1, 2


class GroupId(Named):
    ZERO, ONE = 0, 1


_ANY = (BitReq.IGNORE,) * BITS_IN_A_TAG


class TagGuard(NamedTuple):
    """A test of a cell's tag. Patterns start at bit 0."""

    pattern: tuple[BitReq, ...]
    is_negated: bool = False

    @staticmethod
    def all() -> "TagGuard":
        return ALWAYS

    @staticmethod
    def group(group: GroupId) -> "TagGuard":
        if not isinstance(group, GroupId):
            raise ArgumentError(f"TagGuard.group takes an ae.GroupId, not {group!r}")
        return TagGuard((*_ANY[1:], BitReq(group.value)))

    @staticmethod
    def matches(pattern: Iterable[BitReq]) -> "TagGuard":
        return TagGuard(_four(pattern, BitReq, "TagGuard.matches"))

    @staticmethod
    def not_matches(pattern: Iterable[BitReq]) -> "TagGuard":
        return TagGuard(_four(pattern, BitReq, "TagGuard.not_matches"), is_negated=True)

    def holds(self, tag: tuple[Formula, ...]) -> Formula:
        found: Formula = ONE
        for wanted, bit in zip(self.pattern, tag, strict=True):
            if wanted is not BitReq.IGNORE:
                found = choose(bit, found, ZERO) if wanted.value else choose(bit, ZERO, found)
        return choose(found, ZERO, ONE) if self.is_negated else found


ALWAYS = TagGuard(_ANY)


def check_guard(guard: object, name: str) -> None:
    if not isinstance(guard, TagGuard):
        raise ArgumentError(f"{name} takes an ae.TagGuard, not {guard!r}")
    if guard == (_ANY, True):
        raise HardwareRuleError(f"{name} has a guard that no tag satisfies; leave it out")


class Slot(NamedTuple):
    guard: TagGuard
    operand: Any
    is_port: bool  # whether it reads a VRF tensor or the stash


class _Adding:
    """A method that starts from no slots when it is called on the class."""

    def __init__(self, method: Callable[["Branched", TagGuard, Any], "Branched"]) -> None:
        self._method = method

    def __get__(self, given: "Branched | None", _: type) -> Callable[[TagGuard, Any], "Branched"]:
        return MethodType(self._method, given or Branched())


@dataclass(frozen=True)
class Branched:
    """`Branched.imm(guard, 1).rf(guard, vrf)`. A cell takes the first slot whose guard it passes.

    One that passes none keeps its value.
    """

    slots: tuple[Slot, ...] = ()

    @_Adding
    def imm(self, guard: TagGuard, value: Any) -> "Branched":
        """One of up to three constants."""
        if len(self.slots) == _IMMEDIATES:
            raise HardwareRuleError(f"Branched has {_IMMEDIATES} slots for constants; use rf")
        return self._with(Slot(guard, value, False), "Branched.imm")

    @_Adding
    def rf(self, guard: TagGuard, source: Any) -> "Branched":
        """A VRF tensor or the stash, as the last slot."""
        return self._with(Slot(guard, source, True), "Branched.rf")

    def _with(self, slot: Slot, name: str) -> "Branched":
        check_guard(slot.guard, name)
        if self.slots and (self.slots[-1].is_port or self.slots[-1].guard == ALWAYS):
            raise HardwareRuleError(f"{name} cannot follow rf, or a slot that every tag satisfies")
        return Branched((*self.slots, slot))
