"""The IR's data: typed values in structured statements.

A register is assigned once, unless a `Declare` makes it a variable.
"""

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


I32, I64, U8, U32, U64 = Type("i", 32), Type("i", 64), Type("u", 8), Type("u", 32), Type("u", 64)
F32, F64, BOOL = Type("f", 32), Type("f", 64), Type("b", 1)


class Register(NamedTuple):
    type: Type
    name: str


class Constant(NamedTuple):
    """One number for every lane, or a number for each."""

    type: Type
    value: int | float | tuple[int, ...]


Operand = Register | Constant


class Pointer(NamedTuple):
    """A buffer argument or a local array. Offsets from it count bytes."""

    name: str


Base = Pointer | Operand  # an operand is an `I64` address, which only the CPU takes


@dataclass
class Statement:
    site: Site | None = field(default=None, kw_only=True, repr=False)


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
class Extract(Statement):
    result: Register
    value: Operand
    lane: Operand


@dataclass
class Load(Statement):
    """A vector of offsets counts elements, and gathers. Lanes outside the mask read as zero."""

    result: Register
    pointer: Base
    offset: Operand
    alignment: int
    mask: Operand | None = None


@dataclass
class Store(Statement):
    pointer: Base
    offset: Operand
    value: Operand
    alignment: int
    streaming: bool  # bypass the caches
    mask: Operand | None = None


@dataclass
class Atomic(Statement):
    """Gives the old value. The operation is "load", "swap", "cas" or a key of `OPERATIONS`."""

    result: Register
    operation: str
    pointer: Base
    offset: Operand
    values: tuple[Operand, ...]


@dataclass
class Prefetch(Statement):
    """A hint, which may point anywhere."""

    pointer: Base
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
    is_rare: bool = False
    is_users: bool = False  # whether a kernel's own text has it


@dataclass
class Declare(Statement):
    variable: Register
    value: Operand


@dataclass
class Assign(Statement):
    variable: Register
    value: Operand


@dataclass
class Block(Statement):
    label: str
    body: list[Statement]


@dataclass
class Leave(Statement):
    """Goes to the end of an enclosing block. This is `break`, `continue` and `return`."""

    label: str


@dataclass
class Loop(Statement):
    """Repeats until a `Leave`."""

    body: list[Statement]
    trips: int | None = None  # the most, where that is known


@dataclass
class AddressOf(Statement):
    """CPU only."""

    result: Register
    pointer: Pointer


@dataclass
class Call(Statement):
    """Calls a C function whose arguments and result are 64-bit words. CPU only."""

    result: Register
    function: Operand
    arguments: tuple[Operand, ...]


@dataclass
class Landing(Statement):
    """Where a `Dispatch` of its number goes. CPU only."""

    number: int


@dataclass
class Dispatch(Statement):
    """Jumps to the landing that the value names, if it is 1 to `count`. CPU only."""

    value: Operand
    count: int


@dataclass
class Kernel:
    """A body that runs once for each work item, in any order and in parallel.

    Every parameter is passed as one 64-bit word: a pointer, or an `I64`.
    """

    parameters: list[Pointer | Register] = field(default_factory=list)
    locals: dict[Pointer, int] = field(default_factory=dict)  # bytes, private to a work item
    item: Register = field(default=Register(I64, "item"))
    body: list[Statement] = field(default_factory=list)
    variables: dict[str, Register] = field(default_factory=dict)
