"""Carries plans out on storage, and follows the undefined cells."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend.base import Operand
from accel_emu.errors import Site
from accel_emu.ir.program import Program, Step
from accel_emu.layout import placement as placements
from accel_emu.layout import regions
from accel_emu.layout.digits import Digit, Group, is_solid
from accel_emu.layout.dtypes import BITS, DType
from accel_emu.layout.expression import Padding
from accel_emu.layout.placement import Placement, address
from accel_emu.layout.plan import Plan, live_boxes
from accel_emu.layout.regions import Box
from accel_emu.machine import holes, rules
from accel_emu.machine.capacity import Lease, Tenant
from accel_emu.machine.holes import Holes
from accel_emu.machine.machine import Machine
from accel_emu.machine.shape import Memory, Shape
from accel_emu.machine.storage import Ref, Storage


class Work(NamedTuple):
    """What happens to each cell between the sources and the destination."""

    steps: tuple[Step, ...] = ()
    scalars: tuple[int, ...] = ()


COPY = Work()


def reserve(machine: Machine, shape: Shape, dtype: DType, site: Site) -> Lease | int:
    """Room for a new tensor: its bytes of HBM, or a lease for `Machine.use`."""
    nbytes = rules.footprint(machine.geometry, shape, dtype)
    if shape.memory is Memory.HBM:
        machine.hbm.check(nbytes)
        return nbytes
    return Lease(machine.memories[shape.memory], Tenant(nbytes, site, shape))


def settle(storage: Storage, room: Lease | int, *used: Lease | None) -> Ref:
    """Puts a new tensor into its room, beside the on-chip tensors that it was made from."""
    machine = storage.machine
    if isinstance(room, int):
        if any(used):
            machine.use(*used)
        storage.hbm_bytes = room
        machine.hbm.used += room
    else:
        machine.use(room, *used)
        storage.lease = room
    return Ref(storage, storage.shape)


def new(machine: Machine, shape: Shape, dtype: DType, site: Site) -> Ref:
    room = reserve(machine, shape, dtype, site)
    storage = Storage.allocate(machine, dtype, shape, site, placements.private(shape.digits))
    if machine.check:
        cause = f"the {shape.memory.label} tensor made at {site}, where nothing wrote to it"
        storage.holes = holes.holes_in(shape.live, holes.Origin(cause, site))
    return settle(storage, room)


def addressed(plan: Plan, sources: Sequence[Ref]) -> tuple[Plan, list[Operand]]:
    """The plan with its sources' positions turned into addresses, and where those count from."""
    operands = []
    for column, (storage, _, start, _, _) in enumerate(sources, 1):
        plan, offset = address(plan, column, storage.placement, start)
        operands.append((storage.buffer, storage.origin + offset))
    return plan, operands


def _carried_holes(plan: Plan, sources: Sequence[Ref]) -> Holes:
    found: Holes = ()
    for column, source in enumerate(sources, 1):
        if source.storage.holes:
            found += source.holes(plan, column)
    return found


@lru_cache(maxsize=8192)
def _in_place(reads: Plan, shape: Shape) -> tuple[Placement, int] | None:
    """A placement and origin that find every cell of the result in the source's buffer."""
    if (modes := placements.fit(reads.nests, shape.digits)) is None:
        return None
    (first,) = (nest.offsets[1] for nest in reads.nests if nest.offsets[0] == 0)
    return placements.placement(modes), first


@lru_cache(maxsize=8192)
def _compact(reads: Plan, shape: Shape) -> tuple[Placement, Plan]:
    placement = placements.compact(reads.nests, shape.digits)
    return placement, address(reads, 0, placement)[0]


def produce(
    sources: Sequence[Ref],
    plan: Plan,
    shape: Shape,
    dtype: DType,
    site: Site,
    work: Work = COPY,
    *,
    may_borrow: bool = False,
    placement: Placement | None = None,
) -> Storage:
    """New storage that a plan fills. Unless a placement is given, replicas are stored once."""
    first = sources[0].storage
    reads, operands = addressed(plan, sources)
    if may_borrow and not work.steps and not first.exported and (found := _in_place(reads, shape)):
        result = first.lend(shape, site, found[0], operands[0][1] + found[1])
    else:
        if placement is None:
            placement, reads = _compact(reads, shape)
        else:
            reads = address(reads, 0, placement)[0]
        result = Storage.allocate(first.machine, dtype, shape, site, placement)
        program = Program((BITS[dtype], *[ref.storage.bits for ref in sources]), work.steps)
        first.machine.backend.map(reads, program, [(result.buffer, 0), *operands], work.scalars)
    result.holes = _carried_holes(plan, sources)
    return result


def write(destination: Ref, sources: Sequence[Ref], plan: Plan, work: Work = COPY) -> None:
    """Fills a view. The sources must be other storages, or borrowers of the view's."""
    storage = destination.storage
    storage.make_writable()
    reads, operands = addressed(plan, sources)
    reads, offset = address(reads, 0, storage.placement, destination.start)
    bits = (storage.bits, *[ref.storage.bits for ref in sources])
    operands.insert(0, (storage.buffer, storage.origin + offset))
    storage.machine.backend.map(reads, Program(bits, work.steps), operands, work.scalars)
    if storage.machine.check:
        written, undefined = destination.shape.live, _carried_holes(plan, sources)
        if storage.has_padding or storage.is_reshaped:
            undefined += holes.holes_in(_overwritable(destination.shape), storage.padding_origin())
            written += _overwritable(destination.shape)
        if storage.holes or undefined:
            size = storage.shape.size
            storage.holes = holes.write(storage.holes, size, written, undefined, destination.start)


@lru_cache(maxsize=1024)
def _overwritable(shape: Shape) -> tuple[Box, ...]:
    """The `#` padding, which a write may fill with anything."""
    digits = []
    for digit in shape.digits:
        if isinstance(digit.base, Group) and not is_solid(digit.base.digits):
            return ()
        end = digit.pads[0][0] if digit.pads and digit.pads[0][1] is Padding.TOP else digit.live
        digits.append(Digit(None, 1, end, ((digit.size, Padding.BOTTOM),)))
    return tuple(regions.subtract(live_boxes(tuple(digits)), shape.live))
