"""Moves between tensors, and to and from the host, whose cells may change ranks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from accel_emu.backend.base import Buffer, Operand
from accel_emu.backend.select import select
from accel_emu.errors import Site, user_site
from accel_emu.layout import placement as placements
from accel_emu.layout.dtypes import BITS, NAMES, DType
from accel_emu.layout.plan import Plan, flat
from accel_emu.machine.ranks import exchanges, shares
from accel_emu.machine.ranks.exchanges import End, Exchange
from accel_emu.machine.ranks.link import Step
from accel_emu.machine.ranks.shares import Ranks
from accel_emu.machine.shape import Memory, Shape

if TYPE_CHECKING:
    from accel_emu.machine.storage import Ref


@lru_cache(maxsize=4096)
def _held(chips: tuple[range, ...], shape: Shape, first_chip: int) -> tuple[range, ...]:
    if shape.memory is Memory.HOST:
        return (range(shape.size),) * len(chips)
    return tuple(shares.positions(each, shape, first_chip) for each in chips)


@lru_cache(maxsize=4096)
def _step(operation: str, source: Shape, dtype: DType, plan: Plan, other: int | None) -> Step:
    return Step(f"{operation} of {NAMES[dtype]} with {source}", hash((plan.nests, other or -1)))


def _end(ranks: Ranks, ref: "Ref") -> End:
    storage, held = ref.storage, _held(ranks.chips, ref.shape, ref.first_chip)
    if ref.shape.memory is Memory.HOST:
        return End(select("cpu"), 8 * storage.dtype.itemsize, storage.placement, held)
    return End(storage.machine.backend.real, BITS[storage.dtype], storage.placement, held)


class Crossing:
    """A move that every rank has agreed to. `holes` are those that it gives its target."""

    def __init__(self, ranks: Ranks, source: "Ref", plan: Plan, step: Step, site: Site) -> None:
        self._ranks, self._source, self._plan, self._step, self._site = (
            ranks,
            source,
            plan,
            step,
            site,
        )
        storage, self.holes, self.rank = source.storage, source.holes(plan), ranks.link.rank
        if source.shape.memory is Memory.HOST:
            return
        named = step._replace(details=hash((step.details, storage.name)))
        is_alike, holes = ranks.link.agree(named, site, hash(storage.placement.modes), self.holes)
        self.holes = tuple(hole for each in holes for hole in each)
        if holes or not is_alike:
            storage.machine.backend.depends_on_data()
        if not is_alike:  # some rank took its `.array`, but both ends must know how it lies
            storage.make_dense()

    def write(self, target: "Ref") -> None:
        plan, step, site, link = self._plan, self._step, self._site, self._ranks.link
        ends = _end(self._ranks, target), _end(self._ranks, self._source)
        is_upload = self._source.shape.memory is Memory.HOST

        def command(operands: Sequence[Operand], starts: Sequence[int]) -> None:
            if not is_upload:
                link.agree(step._replace(details=hash((step.details, *starts))), site)
            (exchange := Exchange(plan, ends, operands, starts)).copy_own(link.rank)
            if not is_upload:
                exchange.swap(link)

        refs = target, self._source
        operands = [(ref.storage.buffer, ref.storage.origin) for ref in refs]
        run = command if is_upload else target.storage.machine.backend.recorded(command)
        run(operands, [ref.start for ref in refs])

    def download(self, buffer: Buffer, size: int, root: int | None) -> None:
        """Into a host buffer of so many cells, on every rank or on one."""
        ranks, storage = self._ranks, self._source.storage
        held = tuple(range(size * (root in (None, rank))) for rank in range(ranks.link.size))
        host = End(select("cpu"), 8 * storage.dtype.itemsize, placements.dense(size), held)
        operands = (buffer, 0), (storage.buffer, storage.origin)
        ends, starts = (host, _end(ranks, self._source)), (0, int(self._source.start))
        (exchange := Exchange(self._plan, ends, operands, starts)).copy_own(ranks.link.rank)
        exchange.swap(ranks.link)


def crossing(
    source: "Ref", plan: Plan, shape: Shape, first_chip: int, operation: str, site: Site
) -> Crossing | None:
    """None if each rank can move its own cells. The target has this shape, from this chip on."""
    machine = source.storage.machine
    if not (ranks := machine.ranks):
        return None
    if source.shape.memory is Memory.HOST:
        # A GPU is sent only its own part, which the CPU picks out.
        is_needed = not machine.backend.runs_host_arrays
    else:
        sides = (shape, first_chip), (source.shape, source.first_chip)
        is_needed = exchanges.crosses(plan, *(_held(ranks.chips, *side) for side in sides))
    step = _step(operation, source.shape, source.storage.dtype, plan, first_chip + 1)
    return Crossing(ranks, source, plan, step, site) if is_needed else None


def to_hosts(
    ranks: Ranks, source: "Ref", plan: Plan, operation: str, root: int | None, site: Site
) -> Crossing:
    name = operation if root is None else f"{operation}(root={root})"
    step = _step(name, source.shape, source.storage.dtype, plan, int(source.start))
    return Crossing(ranks, source, plan, step, site)


def share(ranks: Ranks, source: "Ref", array: tuple[Any, int], nbytes: int, operation: str) -> None:
    """Each rank has filled its own chips' bytes of an array, which is its owner and its address."""
    backend, stride = source.storage.machine.backend, source.shape.stride("chip")
    backend.depends_on_data()
    ranks.link.agree(
        Step(f"{operation} of {source.shape}", hash((nbytes, source.storage.name))), user_site()
    )
    each, skew = nbytes // source.shape["chip"].size, array[1] % 16
    chips = _held(ranks.chips, source.shape, source.first_chip)
    held = tuple(range(x.start // stride * each, x.stop // stride * each) for x in chips)
    whole = End(backend.real, 8, placements.dense(nbytes), (range(nbytes),) * len(held))
    operands = [(Buffer(array[0], array[1] - skew, 0), skew)] * 2
    Exchange(flat(nbytes, 2), (whole, whole._replace(held=held)), operands, (0, 0)).swap(ranks.link)
