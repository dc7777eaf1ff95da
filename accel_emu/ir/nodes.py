"""The IR's data: typed values, assigned once, in structured statements."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from accel_emu.errors import Site


class Type(NamedTuple):
    kind: Literal["i", "u", "f", "b"]  # signed, unsigned, float, boolean
    bits: int
    lanes: int = 1

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8

    def vector(self, lanes: int) -> "Type":
        return self._replace(lanes=lanes)


I32, I64, U8, U32, F32 = Type("i", 32), Type("i", 64), Type("u", 8), Type("u", 32), Type("f", 32)


class Register(NamedTuple):
    type: Type
    name: str


class Constant(NamedTuple):
    """The same number in every lane."""

    type: Type
    value: int | float


Operand = Register | Constant


class Pointer(NamedTuple):
    """A buffer argument or a local array. Offsets from it count bytes."""

    name: str


@dataclass
class Statement:
    site: Site | None = field(default=None, kw_only=True)


@dataclass
class Compute(Statement):
    result: Register
    operation: str  # a key of `ops.OPERATIONS`
    arguments: tuple[Operand, ...]


@dataclass
class Convert(Statement):
    """Keeps the number. Integers wrap; floats round to nearest, or towards zero into integers."""

    result: Register
    value: Operand


@dataclass
class Bitcast(Statement):
    result: Register
    value: Operand


@dataclass
class Shuffle(Statement):
    """Picks lanes from the concatenation of equally typed values."""

    result: Register
    values: tuple[Operand, ...]
    picks: tuple[int, ...]


@dataclass
class Load(Statement):
    result: Register
    pointer: Pointer
    offset: Operand
    alignment: int


@dataclass
class Store(Statement):
    pointer: Pointer
    offset: Operand
    value: Operand
    alignment: int
    streaming: bool  # bypass the caches


@dataclass
class AtomicXor(Statement):
    pointer: Pointer
    offset: Operand
    value: Operand


@dataclass
class Prefetch(Statement):
    """A hint, which may point anywhere."""

    pointer: Pointer
    offset: Operand


@dataclass
class For(Statement):
    counter: Register
    start: Operand
    stop: Operand
    step: int
    body: list[Statement]


@dataclass
class If(Statement):
    condition: Operand
    then: list[Statement]
    otherwise: list[Statement]


@dataclass
class Kernel:
    """A body that runs once for each work item, in any order and in parallel.

    Every parameter is passed as one 64-bit word: a pointer, or an `I64`.
    """

    parameters: list[Pointer | Register] = field(default_factory=list)
    locals: dict[Pointer, int] = field(default_factory=dict)  # bytes, private to a work item
    item: Register = field(default=Register(I64, "item"))
    body: list[Statement] = field(default_factory=list)
