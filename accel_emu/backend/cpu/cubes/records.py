"""The memory in which one cube runs, as compiled code and Python both see it."""

import enum
from typing import Any, NamedTuple

import numpy as np

from accel_emu.ir.builder import Index, Value
from accel_emu.ir.cube_nodes import MOST_FACTS, PLANE_DIM, SHARED_ALIGNMENT, CubeKernel
from accel_emu.ir.nodes import I64


class Outcome(enum.IntEnum):
    FINISHED, FAULT, STUCK, STOPPED = range(4)


class Request(enum.IntEnum):
    """What compiled code asks of Python, without returning."""

    POLL, PRINT, ENTRIES = range(3)


class Status(enum.IntEnum):
    """Of a strand. The first three are worth running."""

    READY, WAITING, SPINNING, SYNCING, CONVERGING, DONE = range(6)


def _words(names: str, **arrays: int) -> np.dtype[Any]:
    return np.dtype(
        [(name, "i8") for name in names.split()] + [(k, "i8", n) for k, n in arrays.items()]
    )


# Shared by the threads of a launch.
CONTROL = _words("next stop finished")
HEADER = _words(
    "outcome next stop finished cube end strands progressed is_restless request number unit "
    "thread release acquire invoke host move clear free",
    facts=MOST_FACTS,
)
# The units of a plane that move together: all of them, unless some had to wait for the others.
STRAND = _words("status point plane alive blocked returned is_apart barrier parity")
BARRIER = _words("count pending outstanding holds phase expected first last")
UNIT = _words("loose_first loose_last stores_first stores_last groups committed_to")
# A copy in flight. `map` is 0 for plain bytes.
ENTRY = _words("next counted holds group target source nbytes size map", box=17)


class Record:
    """The fields of a record at an address, for compiled code to read and assign."""

    def __init__(self, layout: np.dtype[Any], address: Value) -> None:
        self.__dict__.update(layout=layout, address=address)

    def field(self, name: str) -> Value:
        """Its address."""
        address: Value = self.address + self.layout.fields[name][1]
        return address

    def __getattr__(self, name: str) -> Any:
        return self.address.builder.load(I64, self.address, self.layout.fields[name][1], 8)

    def __setattr__(self, name: str, value: Index) -> None:
        b = self.address.builder
        word = value.convert(I64) if isinstance(value, Value) else b.constant(I64, int(value))
        b.store(self.address, self.layout.fields[name][1], word, 8)


def record_at(layout: np.dtype[Any], base: Value, number: Value) -> Record:
    return Record(layout, base + number.convert(I64) * layout.itemsize)


class Areas(NamedTuple):
    """Offsets from the header. The frames come last, since their size is found last."""

    barriers: int
    units: int
    shared: int
    locals: int
    plane_bytes: int  # of local arrays
    strands: int
    most_strands: int
    frames: int


def lay_out(kernel: CubeKernel, suspends: bool, splits: bool) -> Areas:
    def aligned(offset: int, to: int = 64) -> int:
        return offset + -offset % to

    barriers = aligned(HEADER.itemsize)
    units = barriers + len(kernel.barriers) * BARRIER.itemsize
    shared = aligned(units + kernel.units * UNIT.itemsize, SHARED_ALIGNMENT)
    locals = aligned(shared + kernel.shared_bytes)
    plane_bytes = sum(aligned(type.nbytes * n * PLANE_DIM) for type, n in kernel.locals.values())
    strands = locals + plane_bytes * (kernel.planes if suspends else 1)
    most = kernel.units if splits else kernel.planes
    frames = aligned(strands + most * STRAND.itemsize)
    return Areas(barriers, units, shared, locals, plane_bytes, strands, most, frames)
