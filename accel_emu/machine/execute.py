"""Carries plans out on storage, and follows the undefined cells."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend.base import Backend, Operand
from accel_emu.errors import Site
from accel_emu.ir.formulas import FIRST, Formula
from accel_emu.ir.program import Program
from accel_emu.layout import placement as placements
from accel_emu.layout import regions
from accel_emu.layout.digits import Digit, Group, is_solid
from accel_emu.layout.dtypes import BITS, DType
from accel_emu.layout.expression import Padding
from accel_emu.layout.placement import Placement, address
from accel_emu.layout.plan import Plan, live_boxes
from accel_emu.layout.regions import Box
from accel_emu.machine import holes, rules
from accel_emu.machine.capacity import HbmClaim, Lease
from accel_emu.machine.dependence import carried_holes
from accel_emu.machine.machine import Machine
from accel_emu.machine.ranks import shares
from accel_emu.machine.ranks.moves import Crossing
from accel_emu.machine.shape import DM, HBM, Shape
from accel_emu.machine.storage import Ref, Storage, addressed


class Work(NamedTuple):
    """What happens to each cell between the sources and the destination."""

    formula: Formula = FIRST
    scalars: tuple[int, ...] = ()


COPY = Work()


def reserve(machine: Machine, shape: Shape, dtype: DType) -> int:
    """The bytes that a new tensor takes, if it may exist and, in HBM, fits."""
    nbytes = rules.footprint(machine.geometry, shape, dtype)
    if shape.memory is HBM:
        machine.hbm.check(nbytes)
    return nbytes


def settle(storage: Storage, nbytes: int, source: Lease | None = None) -> Ref:
    """Gives a new HBM or DM tensor its room, beside the DM tensor that it was made from."""
    machine, shape = storage.machine, storage.shape
    storage.tenant = tenant = nbytes, storage.site, shape
    if machine.ranks:
        storage.name = machine.ranks.name_at(storage.site)
    if shape.memory is HBM:
        if source:
            source.memory.use((source,))
        storage.claim = HbmClaim(machine.hbm, nbytes)
    else:
        storage.lease = lease = Lease(machine.dm, tenant)
        machine.dm.use((lease, source) if source else (lease,))
    return tuple.__new__(Ref, (storage, shape, 0, False, None))  # twice as fast as Ref(...)


def undefined(machine: Machine, shape: Shape, dtype: DType, site: Site) -> Storage:
    storage = Storage.allocate(machine, dtype, shape, site, placements.private(shape.digits))
    if machine.check:
        cause = f"the {shape.memory.label} tensor made at {site}, where nothing wrote to it"
        held = machine.held(shape)
        live = shape.live if held is None else shares.between(shape.live, 0, held)
        storage.holes = holes.holes_in(live, holes.Origin(cause, site))
    return storage


def new(machine: Machine, shape: Shape, dtype: DType, site: Site) -> Ref:
    room = reserve(machine, shape, dtype)
    storage = undefined(machine, shape, dtype, site)
    if shape.memory in (HBM, DM):
        return settle(storage, room)
    lease_for(storage, room)
    return Ref(storage, shape)


def lease_for(storage: Storage, nbytes: int) -> Lease:
    """Gives a new on-chip tensor a place, which it occupies from its first use."""
    storage.tenant = nbytes, storage.site, storage.shape
    if ranks := storage.machine.ranks:
        storage.name = ranks.name_at(storage.site)
    storage.lease = Lease(storage.machine.memories[storage.shape.memory], storage.tenant)
    return storage.lease


class Recipe:
    """How to make new storage from a plan whose sources are already addresses."""

    def __init__(
        self,
        backend: Backend,
        reads: Plan,
        shape: Shape,
        dtype: DType,
        source_bits: tuple[int, ...],
        formula: Formula,
        scalars: int,
        may_borrow: bool,
        placement: Placement | None,
        held: range | None,
    ) -> None:
        self.shape, self.dtype, self.command = shape, dtype, None
        program = Program((BITS[dtype], *source_bits), formula, scalars)
        is_copy = formula == FIRST
        if may_borrow and is_copy and (modes := placements.fit(reads.nests, shape.digits)):
            self.placement = placements.placement(modes)
            (self.origin,) = (nest.offsets[1] for nest in reads.nests if nest.offsets[0] == 0)
            return
        choose = placements.compact_folded if program.folds else placements.compact
        self.placement = placement or choose(reads.nests, shape.digits)
        self.extent = shares.extent(shares.addresses(shape, self.placement, held), dtype)
        own = shares.within(reads, 0, held)
        self.command = backend.command(address(own, 0, self.placement)[0], program)

    def make(
        self, first: Storage, operands: list[Operand], scalars: tuple[int, ...], site: Site
    ) -> Storage:
        if self.command is None:
            origin = operands[0][1] + self.origin
            return first.lend(self.dtype, self.shape, site, self.placement, origin)
        machine, (nbytes, skipped) = first.machine, self.extent
        backend = machine.backend
        buffer = backend.allocate_part(nbytes, skipped) if skipped else backend.allocate(nbytes)
        self.command([(buffer, 0), *operands], scalars)
        return Storage(machine, self.dtype, self.shape, site, buffer, self.placement)


recipe = lru_cache(maxsize=8192)(Recipe)


def produce(
    sources: Sequence[Ref],
    plan: Plan,
    shape: Shape,
    dtype: DType,
    site: Site,
    work: Work = COPY,
    may_borrow: bool = False,
    placement: Placement | None = None,
    first_chip: int = 0,
) -> Storage:
    """New storage that a plan fills. Unless a placement is given, replicas are stored once."""
    first, (reads, operands) = sources[0].storage, addressed(plan, sources)
    bits, may_borrow = _bits(sources), may_borrow and not first.exported
    backend, (formula, scalars) = first.machine.backend, work
    held = first.machine.held(shape, first_chip)
    how = recipe(
        backend, reads, shape, dtype, bits, formula, len(scalars), may_borrow, placement, held
    )
    result = how.make(first, operands, scalars, site)
    result.first_chip = first_chip
    result.holes = carried_holes(shares.within(plan, 0, held), sources, formula, scalars)
    return result


def copy_of(source: Ref, site: Site) -> Ref:
    """A view's present values, for an operation that is about to overwrite them."""
    shape, dtype, chip = source.shape, source.storage.dtype, source.first_chip
    copied = produce([source], shape.identity, shape, dtype, site, first_chip=chip)
    copied.name = source.storage.name
    return Ref(copied, shape)


@lru_cache(maxsize=1024)
def compact(reads: Plan, shape: Shape) -> Placement:
    return placements.compact(reads.nests, shape.digits)


def receive(crossing: Crossing, source: Ref, like: Plan, shape: Shape, site: Site) -> Storage:
    """New storage that other ranks help to fill. Replicas that `like` reads are stored once."""
    machine, where = source.storage.machine, compact(addressed(like, [source])[0], shape)
    result = Storage.allocate(machine, source.storage.dtype, shape, site, where)
    crossing.write(Ref(result, shape))
    result.holes = crossing.holes
    return result


def _bits(sources: Sequence[Ref]) -> tuple[int, ...]:
    return tuple([BITS[source.storage.dtype] for source in sources])


def write(
    destination: Ref,
    sources: Sequence[Ref],
    plan: Plan,
    work: Work = COPY,
    only: tuple[Box, ...] | None = None,
    crossing: Crossing | None = None,
) -> None:
    """Fills a view, or the part that `only` names.

    The sources must be other storages, or borrowers of the view's.
    """
    storage = destination.storage
    storage.make_writable()
    plan = shares.within(plan, 0, destination.held)
    if crossing:
        crossing.write(destination)
    else:
        reads, operands = addressed(plan, sources)
        reads, offset = address(reads, 0, storage.placement, destination.start)
        operands.insert(0, (storage.buffer, storage.origin + offset))
        program = Program(_bits([destination, *sources]), work.formula, len(work.scalars))
        storage.machine.backend.map(reads, program, operands, work.scalars)
    if storage.machine.check:
        written = only or destination.shape.live
        unknown = crossing.holes if crossing else carried_holes(plan, sources, *work)
        if (storage.has_padding or storage.is_reshaped) and not only:
            unknown += holes.holes_in(_overwritable(destination.shape), storage.padding_origin())
            written += _overwritable(destination.shape)
        if storage.holes or unknown:
            storage.write_holes(written, unknown, destination.start)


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
