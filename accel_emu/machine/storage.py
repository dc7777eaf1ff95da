"""The memory behind a tensor, and references to parts of it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple
from weakref import ref

from accel_emu.backend.base import Buffer, Operand
from accel_emu.errors import Site
from accel_emu.ir.program import Program
from accel_emu.layout import placement as placements
from accel_emu.layout import regions
from accel_emu.layout.dtypes import BITS, DType
from accel_emu.layout.placement import Placement, address
from accel_emu.layout.plan import Plan
from accel_emu.layout.regions import Box
from accel_emu.layout.symbols import is_zero, present
from accel_emu.machine import holes
from accel_emu.machine.capacity import HbmClaim, Lease
from accel_emu.machine.holes import Holes, Origin, State
from accel_emu.machine.machine import Machine
from accel_emu.machine.ranks import shares
from accel_emu.machine.shape import SPATIAL, Shape


class Storage:
    """A buffer, where each position lies in it, and which positions hold no value.

    It may borrow another storage's buffer. A borrower takes its own copy before either is
    written, so no program can tell.
    """

    origin = 0  # the cell of the buffer at which position 0 lies
    first_chip = 0  # at which position 0 lies, if it stands for a tile of the chips
    name = 0  # by which ranks know that they mean one tensor
    holes: State = ()
    tenant: tuple[int, Site, Shape] | None = None  # its room, which names it in a profile
    tenant_start = 0  # of its position 0, if it holds a view of that tenant
    claim: HbmClaim | None = None
    lease: Lease | None = None
    borrowers: "set[ref[Storage]] | None" = None  # shared by all who use the buffer
    borrowed = False
    exported = False  # the user holds the array, and may write to it at any time
    has_padding = False  # whether padding is stored, and tracked among the holes
    log: Callable[..., None] | None = None  # of its holes, while a recording has it
    is_masked = False  # whether its `#{0}` padding was zeroed by `fetch_mask`
    is_reshaped = False  # so one view's padding may be another's live cells

    def __init__(
        self,
        machine: Machine,
        dtype: DType,
        shape: Shape,
        site: Site,
        buffer: Buffer,
        placement: Placement,
    ) -> None:
        self.machine = machine
        self.dtype = dtype
        self.shape = shape
        self.site = site
        self.buffer = buffer
        self.placement = placement

    @staticmethod
    def allocate(
        machine: Machine, dtype: DType, shape: Shape, site: Site, placement: Placement
    ) -> "Storage":
        buffer = _buffer(machine, dtype, shape, placement, machine.held(shape))
        return Storage(machine, dtype, shape, site, buffer, placement)

    def lend(
        self, dtype: DType, shape: Shape, site: Site, placement: Placement, origin: int
    ) -> "Storage":
        borrower = Storage(self.machine, dtype, shape, site, self.buffer, placement)
        if self.borrowers is None:
            self.borrowers = set()
        self.borrowers.add(ref(borrower, self.borrowers.discard))
        borrower.origin, borrower.borrowers, borrower.borrowed = origin, self.borrowers, True
        return borrower

    def _copy_to(self, target: Placement) -> Buffer:
        """A new buffer in which the live cells lie as `target` says."""
        backend, held = self.machine.backend, self.machine.held(self.shape, self.first_chip)
        buffer = _buffer(self.machine, self.dtype, self.shape, target, held)
        plan = shares.within(self.shape.identity, 0, held)
        plan = address(address(plan, 1, self.placement)[0], 0, target)[0]
        program = Program((BITS[self.dtype],) * 2)
        backend.map(plan, program, [(buffer, 0), (self.buffer, self.origin)])
        return buffer

    def rearrange(self, target: Placement) -> None:
        """Moves into a buffer of its own."""
        self.adopt(self._copy_to(target), target)

    def adopt(self, buffer: Buffer, placement: Placement) -> None:
        if self.borrowers:
            self.borrowers.discard(ref(self))
        self.buffer, self.placement, self.origin = buffer, placement, 0
        self.borrowers, self.borrowed = None, False

    def stop_borrowing(self) -> None:
        if self.borrowed:
            self.rearrange(_compacted(self.shape, self.placement))

    def release_borrowers(self, spared: Sequence["Storage"] = ()) -> None:
        for weak in list(self.borrowers or ()):
            if (borrower := weak()) and borrower not in spared:
                borrower.stop_borrowing()

    def read_holes(self, plan: Plan, column: int, start: int) -> Holes:
        found = holes.read(self.holes, plan, column, present(start) if self.log else int(start))
        if self.log:
            self.log(start, True, (plan, column), found)
        return found

    def write_holes(self, written: tuple[Box, ...], unknown: Holes, start: int) -> None:
        given = self.shape.size, written, unknown
        self.holes = holes.write(self.holes, *given, present(start) if self.log else int(start))
        if self.log:
            self.log(start, False, given, bool(self.holes))

    def make_writable(self) -> None:
        if self.borrowed or self.placement.has_replicas:
            self.rearrange(placements.private(self.shape.digits))
        self.release_borrowers()

    def make_dense(self) -> None:
        """Lays the buffer out as the chip would, so that positions are addresses."""
        whole = placements.dense(self.shape.size)
        if self.borrowed or self.placement.modes != whole.modes:
            self.rearrange(whole)

    def store_padding(self) -> None:
        """Starts to track padding, since some is about to be treated as live."""
        if self.has_padding:
            return
        self.make_dense()
        self.has_padding = True
        if self.machine.check:
            padding = regions.subtract([regions.interval(0, self.shape.size)], self.shape.live)
            self.write_holes((), holes.holes_in(padding, self.padding_origin()), 0)

    def padding_origin(self) -> Origin:
        cause = f"padding of the {self.shape.memory.label} tensor made at {self.site}"
        return Origin(cause, self.site, is_padding=True)

    def export(self) -> Buffer:
        """The buffer, dense and private from now on. All that it holds counts as defined."""
        self.store_padding()
        self.make_writable()
        self.holes, self.exported = (), True
        return self.buffer


def _buffer(
    machine: Machine, dtype: DType, shape: Shape, where: Placement, held: range | None
) -> Buffer:
    return machine.backend.allocate_part(
        *shares.extent(shares.addresses(shape, where, held), dtype)
    )


@lru_cache(maxsize=1024)
def _compacted(shape: Shape, borrowed: Placement) -> Placement:
    return placements.compact(address(shape.identity, 1, borrowed)[0].nests, shape.digits)


class Ref(NamedTuple):
    """What a tensor or a view denotes: `shape`'s positions in a storage, counted from `start`."""

    storage: Storage
    shape: Shape
    start: int = 0
    windowed: bool = False  # whether its padding stands for cells outside it
    revealed_by: tuple[str, Site] | None = None  # the operation that made padding live

    @property
    def corner(self) -> tuple[int, ...]:
        """The chip, and in DM the cluster and the slice, in which its first position lies."""
        shape = self.shape
        if is_zero(self.start):
            return shape.origin
        levels = SPATIAL[: len(shape.origin)]
        return tuple(self.start // shape.stride(name) % shape[name].size for name in levels)

    @property
    def first_chip(self) -> int:
        """Only ranks need it, since it holds a recording to one chip."""
        if not self.storage.machine.ranks or is_zero(self.start):
            return self.storage.first_chip
        return self.storage.first_chip + int(self.start // self.shape.stride("chip"))

    @property
    def held(self) -> range | None:
        """Its positions on this rank, unless that has them all."""
        machine = self.storage.machine
        return machine.held(self.shape, self.first_chip) if machine.ranks else None

    def holes(self, plan: Plan, column: int = 1) -> Holes:
        """The holes that reading this through a plan leaves in the plan's destination.

        A rank knows only those of its own chips.
        """
        if not self.storage.holes:
            return ()
        found = self.storage.read_holes(shares.within(plan, column, self.held), column, self.start)
        if not self.revealed_by:
            return found
        operation, site = self.revealed_by
        suffix = f", which the {operation} at {site} made live"
        return tuple(
            (box, Origin(origin.cause + suffix, site) if origin.is_padding else origin)
            for box, origin in found
        )


def addressed(plan: Plan, sources: Sequence[Ref]) -> tuple[Plan, list[Operand]]:
    """The plan with its sources' positions turned into addresses, and where those count from."""
    operands: list[Operand] = []
    for source in sources:
        storage = source.storage
        plan, offset = address(plan, len(operands) + 1, storage.placement, source.start)
        operands.append((storage.buffer, storage.origin + offset))
    return plan, operands
