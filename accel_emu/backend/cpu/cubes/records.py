"""The memory in which one cube runs, as compiled code and Python both see it."""

import enum
from typing import NamedTuple

from accel_emu.ir.cube_nodes import MOST_FACTS, PLANE_DIM, SHARED_ALIGNMENT, CubeKernel
from accel_emu.ir.records import words


class Outcome(enum.IntEnum):
    FINISHED, FAULT, STUCK, STOPPED = range(4)


class Request(enum.IntEnum):
    """What compiled code asks of Python, without returning."""

    POLL, PRINT, ENTRIES, FINDING = range(4)


class Status(enum.IntEnum):
    """Of a strand. The first three are worth running."""

    READY, WAITING, SPINNING, SYNCING, CONVERGING, DONE = range(6)


# Shared by the threads of a launch.
CONTROL = words("next stop finished")
HEADER = words(
    "outcome next stop finished cube end strands progressed is_restless request number unit "
    "thread release acquire invoke host move clear free",
    facts=MOST_FACTS,
)
# The units of a plane that move together: all of them, unless some had to wait for the others.
STRAND = words("status point plane alive blocked returned is_apart barrier parity")
BARRIER = words("count pending outstanding holds phase expected first last")
UNIT = words("loose_first loose_last stores_first stores_last groups committed_to")
# A copy in flight. `map` is 0 for plain bytes.
ENTRY = words("next counted holds group target source nbytes size map", box=17)


class Areas(NamedTuple):
    """Offsets from the header. The frames come last, since their size is found last."""

    barriers: int
    units: int
    shared: int
    locals: int
    plane_bytes: int  # of local arrays
    strands: int
    most_strands: int
    check: int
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
    check = aligned(strands + most * STRAND.itemsize)
    frames = aligned(check + (kernel.hooks.nbytes if kernel.hooks else 0))
    return Areas(barriers, units, shared, locals, plane_bytes, strands, most, check, frames)
