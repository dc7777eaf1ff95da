"""The IR of cube kernels: the program of one unit, in scalars.

It shares `Compute`, `Convert`, `Bitcast`, the variables, `If`, `Block`, `Loop` and `Leave` with
the plain IR. An index counts elements of the type that is accessed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from accel_emu.errors import Site
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import I32, I64, Operand, Pointer, Register, Statement, Type
from accel_emu.layout.dtypes import DType

PLANE_DIM = 32
SHARED_ALIGNMENT = 1024  # of a cube's shared memory, so offsets in it swizzle as addresses do
BARRIER_BYTES = 8
BANKS, BANK_BYTES, SECTOR_BYTES = 32, 4, 32
MOST_FACTS = 8

SHARED = Pointer("shared")
LANE, PLANE = Register(I32, "lane"), Register(I32, "plane")
CUBE = tuple(Register(I32, f"cube_{axis}") for axis in "xyz")
# Every kernel's first parameters.
COUNTS, CHIP = tuple(Register(I32, f"count_{axis}") for axis in "xyz"), Register(I32, "chip")
EXIT = "unit"  # labels the block that holds the whole kernel


# In a kernel that is being checked: the launch's state, and which shared bytes are undefined.
WATCH, UNDEFINED = Register(I64, "watch"), Pointer("undefined")


@dataclass
class Probe(Statement):
    """Calls one of the checker's routines, for a plane or for each of its units."""

    routine: int
    arguments: tuple[Operand, ...]
    lanes: Operand | None = None  # passed first, as the address of all 32 values
    is_per_unit: bool = False


COUNTERS = Pointer("counters")


@dataclass
class Tally(Statement):
    """Adds the plane's next access to one row of `COUNTERS`. See tallies.py."""

    row: int
    is_shared: bool
    nbytes: Operand  # of each unit; a constant where there is an index
    index: Operand | None
    item: int  # the bytes of one step of the index


@dataclass
class Effect(Statement):
    """Acts on memory or on a barrier."""

    subject: Any = field(default=None, kw_only=True, repr=False)  # the memories, for reports
    probes: tuple[Probe, ...] = field(default=(), kw_only=True)  # run before each unit's turn
    fragment: str = field(default="", kw_only=True, repr=False)  # the role of one that it moves


@dataclass
class Free(Effect):
    pass


@dataclass
class Read(Effect):
    """Consecutive elements, aligned as one access."""

    results: tuple[Register, ...]
    memory: Pointer
    index: Operand


@dataclass
class Write(Effect):
    memory: Pointer
    index: Operand
    values: tuple[Operand, ...]


@dataclass
class Update(Effect):
    """An atomic, with the operations of `nodes.Atomic`."""

    result: Register
    operation: str
    memory: Pointer
    index: Operand
    values: tuple[Operand, ...]
    is_visible: bool = True  # False where it only stands in for another operation


def updated(operation: str, old: Value, values: Sequence[Value]) -> Value:
    """What an atomic other than a load leaves in memory."""
    if operation == "cas":
        return old.equals(values[0]).select(values[1], old)
    return values[0] if operation == "swap" else old.apply(operation, values[0])


@dataclass
class Check(Statement):
    """Ends the launch with one of the kernel's faults unless the condition holds."""

    condition: Operand
    fault: int
    facts: tuple[Operand, ...]
    is_of_index: bool = False  # then it says that the first fact is 0 or more, and below the second


@dataclass
class Print(Statement):
    text: int
    values: tuple[Operand, ...]  # as unsigned bits


@dataclass
class PlaneOperation(Statement):
    """Involves the units of a plane that have come the same way."""

    active: Operand | None = field(default=None, kw_only=True)  # their mask; see convergence.py


@dataclass
class Ballot(PlaneOperation):
    result: Register
    condition: Operand


@dataclass
class Exchange(PlaneOperation):
    """Another lane's value, or the unit's own if that lane takes no part."""

    result: Register
    value: Operand
    source: Operand


@dataclass
class Reduce(PlaneOperation):
    """Joins neighbours, then pairs of them and so on, with the lower lanes on the left."""

    result: Register
    operation: str
    value: Operand


@dataclass
class SyncPlane(PlaneOperation):
    pass


@dataclass
class FragmentPlace(Statement):
    """Where in a matrix a unit's numbered element lies. The back end chooses."""

    results: tuple[Register, Register]  # the row and the column
    role: str  # "a", "b" or "c"
    columns: int
    element: Operand


@dataclass
class MatrixProduct(PlaneOperation):
    """`d = a @ b + c` on fragments in local arrays, for a depth of 16. Sums are f32 or i32."""

    dtype: DType
    rows: int
    columns: int
    fragments: tuple[Pointer, Pointer, Pointer, Pointer]
    codes: tuple[Pointer, ...] = ()  # when checked, which of their elements are undefined


@dataclass
class SyncCube(Statement):
    place: int  # among the kernel's


@dataclass
class Spin(Statement):
    """Ends a pass of a loop that has atomics, and lets other units run. See spins.py."""

    place: int
    changed: Operand  # whether the next pass could go another way unaided


@dataclass
class BarrierOperation(Effect):
    """One of:

    - "init" (count);
    - "count", which gives 0 if there was no "init";
    - "expect" (bytes), which gives the bytes outstanding;
    - "arrive" (count), which gives the phase's parity, or -1 if fewer arrivals were pending;
    - "commit", which holds the phase open for the unit's loose copies.
    """

    result: Register
    operation: str
    barrier: Operand
    amount: Operand


@dataclass
class Wait(Statement):
    place: int
    barrier: Operand
    parity: Operand


@dataclass
class Copy(Effect):
    """An asynchronous copy. Offsets count bytes, and what the source lacks of `size` is zero.

    A "held" copy keeps its barrier's phase open, a "counted" one reports its bytes to it, and a
    "loose" one has no barrier until a "commit".
    """

    kind: str
    target: Pointer
    target_offset: Operand
    source: Pointer
    source_offset: Operand
    nbytes: Operand
    size: Operand
    barrier: Operand


@dataclass
class BoxCopy(Effect):
    """A TMA load, or with no barrier a store."""

    map: int
    address: Operand  # in shared memory
    box: tuple[Operand, ...]  # a row of `traversal`'s table, from its column on
    coordinates: tuple[Operand, ...]
    offsets: tuple[Operand, ...]
    barrier: Operand | None


@dataclass
class StoreGroup(Effect):
    """Commits the unit's TMA stores, or waits until at most `pending` groups are left."""

    operation: str  # "commit", "wait" or "wait_read"
    pending: int = 0


@dataclass
class ProxyFence(Statement):
    pass


class MapShape(NamedTuple):
    """What a kernel's code knows of a tensor map."""

    axes: int
    item: int
    rows: int
    row_bytes: int
    tf32: bool


# Makes the error from the words "cube …, unit …" and the facts of a check.
FaultMaker: TypeAlias = Callable[[str, Sequence[int]], Exception]


class Text(NamedTuple):
    """What a `print` writes, given its values' bits."""

    render: Callable[[Sequence[int]], str]
    values: int


class Hooks(NamedTuple):
    """What the checker needs of whoever runs its kernel. The last four are routines' numbers."""

    nbytes: int  # of a cube's state, which must start as zeros
    undefined_at: int  # in that
    routines_at: int  # in the launch's state, whose first word is not 0 when there is a finding
    begin: int | None
    sync: int | None
    end: int | None
    flip: int | None


@dataclass
class CubeKernel:
    name: str
    dim: tuple[int, int, int]
    parameters: list[Pointer | Register] = field(default_factory=list)  # a 64-bit word each
    locals: dict[Pointer, tuple[Type, int]] = field(default_factory=dict)
    maps: list[MapShape] = field(default_factory=list)
    shared_bytes: int = 0
    body: list[Statement] = field(default_factory=list)
    hooks: Hooks | None = None
    # The rest serves reports.
    allocations: list[Any] = field(default_factory=list, repr=False)  # freed ones too
    barriers: list[Any] = field(default_factory=list, repr=False)  # `str` names each
    places: list[Site] = field(default_factory=list, repr=False)
    faults: list[FaultMaker] = field(default_factory=list, repr=False)
    texts: list[Text] = field(default_factory=list, repr=False)

    @property
    def units(self) -> int:
        return self.dim[0] * self.dim[1] * self.dim[2]

    @property
    def planes(self) -> int:
        return -(-self.units // PLANE_DIM)
