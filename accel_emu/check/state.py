"""The checker's memory, as its compiled routines and Python both see it.

An *agent* is whatever accesses memory in an order of its own: a unit, or a stream of copies. A
*clock* has the latest time of each agent that its owner is ordered after. A *stamp* packs an
access into one word: from the top, its cube + 1, its time, its agent, its site, the role of the
matrix fragment that it moves, and its `Kind`.
"""

import enum
from typing import NamedTuple

from accel_emu.ir.cube_nodes import PLANE_DIM, CubeKernel
from accel_emu.ir.records import words

KIND_BITS, SITE_SHIFT = 3, 5
FRAGMENT_ROLES = "", "a", "b", "c"
WHOLE_PLANE = (1 << PLANE_DIM) - 1
# A cube has a clock for each of the first locations of its atomics. The rest are hashed by primes,
# so that no usual stride puts them together.
CUBE_LOCATIONS, SHARED_LOCATIONS, GRID_LOCATIONS = 32, 31, 4093
MOST_EXPORTS = 1 << 16
REMEMBERED = 65521  # findings, so that each is reported once; a prime
NODE_BYTES = 16

# The codes of an HBM tensor's undefined values come first, then reads of fresh memory, then marks.
FIRST_READ_CODE, FIRST_MARK, NEVER_WRITTEN = 128, 238, 255


class Kind(enum.IntEnum):
    """A duplicate is a copy of the same bytes as one that it is not ordered after."""

    READ, WRITE, ATOMIC_LOAD, ATOMIC_WRITE, COPY_READ, COPY_WRITE, DUPLICATE, OTHER = range(8)


class Hazard(enum.IntEnum):
    RACE, NO_FENCE, UNDEFINED, DIVERGENT_SYNC = range(1, 5)
    TOO_EARLY, TOO_LATE, LAPPED, WRONG_PHASE, EXCESS_BYTES = range(5, 10)
    IN_FLIGHT_AT_END, IN_FLIGHT_AT_FREE = range(10, 12)


ROUTINES = (
    "begin", "sync", "end", "flip", "transfer", "quick_read", "quick_write", "access", "undefined",
    "reach_cube_sync", "pass_cube_syncs", "reach_plane_sync", "pass_plane_syncs",
    "sync_plane", "fence", "acquire", "release", "init", "arrive", "expect", "commit", "wait",
    "copy", "mark_copy", "commit_group", "wait_group", "free", "fragment",
    "box1", "box2", "box3", "box4", "box5",
)  # fmt: skip


class Layout(NamedTuple):
    """Where a clock's agents start, and then byte offsets in a cube's state."""

    loose: int  # each unit's `copy_async`; the units themselves come first
    fenced: int  # of the agents before this, the times that a proxy fence covers
    phases: int  # each barrier's copies, timed in phases
    sources: int  # each unit's TMA stores, timed in groups, as they read
    targets: int  # and as they write
    imports: int  # the latest release by any cube
    width: int
    units: int
    planes: int
    at_slots: int  # which of its plane's clocks each unit has
    at_fences: int
    at_groups: int
    at_plane_syncs: int
    at_base: int  # the clock that all units have
    at_scratch: int
    at_location_keys: int
    at_ledgers: int
    ledger_bytes: int
    at_clocks: int
    at_locations: int
    at_barriers: int
    barrier_bytes: int
    at_cube_syncs: int
    at_undefined: int
    shared_bytes: int
    at_shadow: int


LAUNCH = words(
    "hazard earlier later region cell barrier "  # the finding, if `hazard` is not 0
    "agent_shift time_shift cube_shift most_time is_ordered clear_bytes regions maps remembered "
    "nodes free_node used_nodes most_nodes locations exports releases " + " ".join(Layout._fields),
    routines=len(ROUTINES),
)
ROUTINES_AT = LAUNCH.itemsize - 8 * len(ROUTINES)
CUBE = words(
    "number now floor version sync_stamp sync_number sync_lap shared source_mark target_mark"
)
# A memory's shadow. For shared memory its addresses count from the cube's state.
REGION = words("data bias shift writes reads seconds undefined is_shared has_atomics")
MAP = words("region rows row_bytes extent pitch swizzle is_exact", axes=20)
# After it come the arrivals' clock, the last phase's, a stamp for each unit and one for each plane.
BARRIER = words("flips origin count pending expected issued last_copy last_arrival joined version")
# A unit's groups of TMA stores: how many are committed and known to be done, and its last wait.
GROUPS = words("committed read written wait committed_at_wait")
# What must be complete by the cube's end or a `free`. A clock and a stamp for each agent follow.
LEDGER = words("arrived last")
# For each sync that units may go round: who has got furthest past it, and for a plane each lane.
CUBE_SYNC, PLANE_SYNC = words("lap stamp"), words("reached", missed=PLANE_DIM, passed=PLANE_DIM)


class Needs(NamedTuple):
    """Which agents and clocks a kernel has."""

    has_clocks: bool
    has_loose: bool
    has_fences: bool
    has_stores: bool
    is_ordered: bool
    ledgers: int
    cube_syncs: int
    plane_syncs: int


def lay_out(kernel: CubeKernel, needs: Needs) -> Layout:
    units, barriers = kernel.planes * PLANE_DIM, len(kernel.barriers)
    fenced = units * (1 + needs.has_loose)
    phases = fenced * (1 + needs.has_fences)
    sources = phases + barriers + -barriers % PLANE_DIM
    imports = sources + 2 * units * needs.has_stores
    width = imports + PLANE_DIM
    clock, end = 4 * width * needs.has_clocks, CUBE.itemsize

    def take(nbytes: int) -> int:
        nonlocal end
        start = end + -end % 64
        end = start + nbytes
        return start

    ledger_bytes = 64 + 3 * clock
    barrier_bytes = 128 + 2 * clock + 8 * units + 8 * PLANE_DIM
    return Layout(
        units, fenced, phases, sources, sources + units, imports, width, kernel.units,
        kernel.planes, take(units), take(4 * units),
        take(GROUPS.itemsize * units * needs.has_stores),
        take(needs.plane_syncs * kernel.planes * PLANE_SYNC.itemsize), take(4 * width),
        take(4 * width), take(8 * CUBE_LOCATIONS * needs.is_ordered),
        take(needs.ledgers * ledger_bytes), ledger_bytes, take(units * clock),
        take(CUBE_LOCATIONS * clock * needs.is_ordered),
        take(barriers * barrier_bytes), barrier_bytes, take(needs.cube_syncs * CUBE_SYNC.itemsize),
        take(kernel.shared_bytes + 64), kernel.shared_bytes, take(0),
    )  # fmt: skip
