"""What a back end must do."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from accel_emu.backend.cubes import DriverMap, Grid
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.ir.numerics import Function
from accel_emu.ir.program import Program
from accel_emu.layout.dtypes import Array, DType
from accel_emu.layout.plan import Plan, flat
from accel_emu.layout.traversal import Traversal


@dataclass(slots=True, weakref_slot=True, eq=False)
class Buffer:
    memory: Any  # what keeps the bytes alive
    pointer: int
    nbytes: int
    skipped: int = 0  # the bytes from `pointer` to the memory, which other ranks hold


Operand: TypeAlias = tuple[Buffer, int]  # and the cell that the plan's addresses count from

# Takes the operands and the program's scalars. The destination, first, overlaps no source.
Command: TypeAlias = Callable[[Sequence[Operand], Sequence[int]], None]


Fault: TypeAlias = Callable[[int], Exception]  # makes the error for a bad index value


class FaultLog:
    """One context's errors that come to light after the call that caused them has returned."""

    def raise_first(self) -> None:
        """Raises the earliest since the last look. A back end that raises at once has none."""


class RowMove(NamedTuple):
    """A gather or a scatter. `rows.py` names the plan's columns; the first three are operands."""

    plan: Plan
    bits: int
    scatter: bool
    table_rows: int
    row_stride: int  # cells from one row of the table to the next
    divisor: int  # an index value divided by this is a row number


@dataclass(frozen=True, eq=False)
class BoxMove:
    """Loads of boxes from a tensor into their stages, or stores. It compares by identity."""

    traversal: Traversal
    store: bool
    fill: int = 0  # the bits that a load gives outside the tensor, over 64 bits
    function: Function | None = None  # of a loaded value, or of the old and the stored one

    @cached_property
    def alignment(self) -> int:
        return math.gcd(self.traversal.unit, *(axis.stride for axis in self.traversal.axes))

    @cached_property
    def payload_bytes(self) -> int:
        return self.traversal.rows * self.traversal.row_bytes

    def unit(self, *offsets: int) -> int:
        """The bytes that move together, given all the further offsets that a launch adds."""
        unit, item = math.gcd(self.alignment, *offsets), self.traversal.item
        return unit if unit > item else item


class BoxTable(NamedTuple):
    """A table of `layout.traversal`, in the back end's memory."""

    buffer: Buffer
    boxes: int
    alignment: int  # divides every box's stage and column


class Repeats(NamedTuple):
    """How often a table's boxes are moved, each time so many bytes further on."""

    times: int = 1
    in_tensor: int = 0
    in_stage: int = 0


# Takes the addresses of the tensor and of the stages. No two stored boxes overlap.
BoxCommand: TypeAlias = Callable[[int, int, BoxTable, Repeats], None]


class MapArgument(NamedTuple):
    """A tensor map, as one direction of a cube kernel's copies uses it."""

    move: BoxMove
    driver: DriverMap
    address: int


# Takes the kernel's parameters and maps. It returns when the grid has run, or raises its error.
CubeCommand: TypeAlias = Callable[[Grid, bytes, Sequence[MapArgument]], None]


class Gemm(NamedTuple):
    """`out[b, m, n]` = the f32 sum over `first <= k < stop` of `left[b, m, k] * right[b, n, k]`."""

    batch: int
    m: int
    n: int
    k: int
    first: int
    stop: int
    first_batch: int = 0


class Backend(ABC):
    name: str
    reason: str  # why this one runs, and on what
    gemm_dtype: DType  # the type in which `gemm` takes its operands
    skinny_rows = 0  # a product with a side this short is faster as a fold than through `gemm`
    has_values = True
    runs_host_arrays = False  # whether its kernels can be given any NumPy array's address

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Memory with arbitrary contents, aligned to 16 bytes and padded to a multiple of 16."""

    def allocate_part(self, nbytes: int, skipped: int) -> Buffer:
        buffer = self.allocate(nbytes)
        buffer.pointer, buffer.skipped = buffer.pointer - skipped, skipped
        return buffer

    @property
    def real(self) -> "Backend":
        """Itself, past any recording."""
        return self

    def recorded(self, command: Command) -> Command:
        """A command of the caller's own, which a recording must keep too."""
        return command

    def depends_on_data(self) -> None:  # noqa: B027
        """Says that the next call may issue other commands, so this one cannot be replayed."""

    @abstractmethod
    def from_host(self, array: Array) -> tuple[Buffer, tuple[int, ...]]:
        """A buffer to read a host array from, for one command, and the strides of its cells."""

    @abstractmethod
    def to_host(self, buffer: Buffer) -> Array:
        """A buffer's bytes, once queued work is done. They may share its memory."""

    def holds(self, array: Any) -> bool:
        """Whether an array's memory is this back end's to use in place."""
        return isinstance(array, np.ndarray)

    def shown(self, dtype: DType) -> DType:
        """The dtype that `expose` gives such values."""
        return dtype

    def overwriting(self, buffer: Buffer) -> None:  # noqa: B027
        """Warns that a box command is about to write to a buffer."""

    def index_values(self, buffer: Buffer) -> Array:
        """A buffer's i32 values, to be read only. It waits for the device only if it must."""
        values = self.to_host(buffer).view(np.int32)
        return np.pad(values, (buffer.skipped // 4, 0)) if buffer.skipped else values

    @abstractmethod
    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any:
        """The buffer itself as an array of the back end's library."""

    def expose_part(self, buffer: Buffer, dtype: DType, start: int, shape: tuple[int, ...]) -> Any:
        """From a cell on, which counts from the buffer's pointer."""
        start, cells = start - buffer.skipped // dtype.itemsize, math.prod(shape)
        if not (start and cells):
            return self.expose(buffer, dtype, shape)
        return self.expose(buffer, dtype, (start + cells,))[start:].reshape(shape)

    @abstractmethod
    def command(self, plan: Plan, program: Program) -> Command:
        """Prepares to run a program on each cell of a plan. Equal arguments share the result."""

    def map(
        self, plan: Plan, program: Program, operands: Sequence[Operand], scalars: Sequence[int] = ()
    ) -> None:
        self.command(plan, program)(operands, scalars)

    def zero(self, buffer: Buffer) -> None:
        self.map(
            flat(-(-buffer.nbytes // 8), 1), Program((64,)), [(buffer, buffer.skipped // 8)], [0]
        )

    def upload(self, words: Array) -> Buffer:
        """A copy of an array of 32-bit values."""
        buffer, source = self.allocate(words.nbytes), self.from_host(words.ravel())[0]
        self.map(flat(words.size, 2), Program((32, 32)), [(buffer, 0), (source, 0)])
        return buffer

    @cached_property
    def _zero_and_one(self) -> Buffer:
        return self.upload(np.arange(2, dtype=np.int32))

    def zero_and_one(self) -> Buffer:
        """These two i32 values, to be read only."""
        return self._zero_and_one

    @abstractmethod
    def move_rows(
        self, move: RowMove, operands: Sequence[Operand], fault: Fault, log: FaultLog
    ) -> None:
        """Gathers or scatters; of the rows scattered to one place, the last in the index wins.

        With an index value out of range it moves nothing, and raises `fault(value)`: at once
        if the host knows the index, else from the log.
        """

    def fault_log(self) -> FaultLog:
        return FaultLog()

    @abstractmethod
    def box_command(self, move: BoxMove) -> BoxCommand: ...

    @abstractmethod
    def cube_command(self, kernel: CubeKernel) -> CubeCommand: ...

    def checked_command(self, checked: Any, kernel: CubeKernel) -> Callable[..., None]:
        """Runs a form of a `check.instrument.Checked`, on a back end that runs host arrays."""
        raise NotImplementedError

    def read(self, address: int, into: Array) -> None:
        """Copies bytes to the host, once queued work is done."""
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    @abstractmethod
    def gemm(self, shape: Gemm, out: Buffer, left: Buffer, right: Buffer) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def dlpack(self, array: Any, **options: Any) -> Any:
        """A DLPack capsule of an exposed array, ordered after the work queued so far."""
        return array.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<{self.name} back end: {self.reason}>"
