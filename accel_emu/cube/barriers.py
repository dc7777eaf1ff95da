"""`Barrier`, with an mbarrier's state, and the copies that it waits for."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from accel_emu.cube import maps, maths, planes, positions
from accel_emu.cube.arithmetic import check_index, select
from accel_emu.cube.casts import as_scalar, truth
from accel_emu.cube.slices import Slice, check_alike
from accel_emu.cube.tracer import Origin, current
from accel_emu.cube.values import Scalar, Traced, known_integer
from accel_emu.errors import (
    BarrierError,
    EmulatorError,
    HardwareRuleError,
    KernelError,
    OutOfBoundsError,
)
from accel_emu.ir import cube_nodes
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I32, Operand
from accel_emu.layout.dtypes import i32, i64

_MOST = 2**20 - 1  # arrivals, or bytes outstanding


class _Name(NamedTuple):
    origin: Origin
    number: int | None

    def __str__(self) -> str:
        name = self.origin.name
        index = "" if self.number is None else f"[{self.number}]"
        return f"`{name}{index}`" if name else f"the barrier{index} made at {self.origin.site}"


def _allocate(count: int | None) -> tuple[int, frozenset[Origin]]:
    b = current()
    b.check_shared(1 if count is None else count)
    first, origin = len(b.cube.barriers), Origin(None, b.site)
    b.cube.barriers += [_Name(origin, n) for n in ([None] if count is None else range(count))]
    return first, frozenset([origin])


def _word(value: Any) -> Operand:
    operand: Operand = as_scalar(value).cast(i32).value.operand
    return operand


def _in_range(value: Any, least: int, what: str) -> Scalar:
    number = as_scalar(value).as_index()
    current().refuse_where(
        (number < least) | (number > _MOST),
        lambda n: HardwareRuleError(f"{what} is {n}, but a barrier takes {least} to {_MOST:,}"),
        number,
    )
    return number


def sync_cube() -> None:
    """Waits for all of the cube's units that have not returned."""
    b = current()
    b.emit(cube_nodes.SyncCube(b.place()))


def sync_async_proxy_shared() -> None:
    """Orders this unit's ordinary writes before later TMA accesses to the same bytes."""
    current().emit(cube_nodes.ProxyFence())


@dataclass(eq=False)
class BarrierToken(Traced):
    """Names the phase in which a unit arrived."""

    barrier: Any
    parity: Scalar
    run_time_fields = ("barrier", "parity")


@dataclass(eq=False, repr=False)
class Barrier(Traced):
    """A phase ends when no arrival is pending and no byte is outstanding."""

    number: Any
    origins: frozenset[Origin]
    run_time_fields = ("number", "origins")

    def __repr__(self) -> str:
        return "a barrier"

    @classmethod
    def shared_uninit(cls) -> "Barrier":
        return cls(*_allocate(None))

    @classmethod
    def shared(cls, arrival_count: Any, is_elected: Any) -> "Barrier":
        """The elected unit initialises it, and then the cube syncs."""
        barrier = cls.shared_uninit()
        with current().when(truth(is_elected).value):
            barrier.init_manual(arrival_count)
        sync_cube()
        return barrier

    @classmethod
    def local(cls) -> "Barrier":
        """One for each unit, with a count of 1."""
        barrier = Barriers.new(current().cube.units)[positions.unit(current())]
        barrier.init_manual(1)
        return barrier

    def _operate(self, operation: str, amount: Any = 0) -> Scalar:
        operands = _word(self.number), _word(amount)
        result = self.builder.define(
            I32, lambda result: cube_nodes.BarrierOperation(result, operation, *operands)
        )
        return Scalar(result, i32)

    def _refuse_where(
        self, is_bad: Any, text: str, *facts: Any, kind: type[EmulatorError] = HardwareRuleError
    ) -> None:
        """In the text, `{0}` is this barrier's name and the facts follow."""
        names = self.builder.cube.barriers
        self.builder.refuse_where(
            is_bad,
            lambda n, *rest: kind(text.format(names[n], *rest)),
            self.number,
            *facts,
        )

    def _count(self) -> Scalar:
        self._refuse_where(
            (count := self._operate("count")) == 0,
            "{0} is used, but nothing has initialised it; have one unit call init_manual, and "
            "then sync the cube",
        )
        return count

    def ready(self) -> Operand:
        """Its number, once it is seen to be initialised."""
        self._count()
        return _word(self.number)

    def init_manual(self, arrival_count: Any) -> None:
        """It neither elects a unit nor syncs."""
        self._operate("init", _in_range(arrival_count, 1, "the arrival count"))

    def _arrive(self, count: Any) -> BarrierToken:
        expected, parity = self._count(), self._operate("arrive", count)
        self._refuse_where(
            parity < 0,
            "{0} gets more arrivals than its phase has pending; its count is {1}, and a wait "
            "must see each phase end before the next one's arrivals",
            expected,
            kind=BarrierError,
        )
        return BarrierToken(self.number, parity)

    def arrive(self) -> BarrierToken:
        return self._arrive(1)

    def expect_tx(self, transaction_count: Any) -> None:
        self.ready()
        total = self._operate("expect", _in_range(transaction_count, 0, "the byte count"))
        self._refuse_where(
            total > _MOST, f"{{0}} expects {{1:,}} bytes, but it counts to {_MOST:,}", total
        )

    def arrive_and_expect_tx(self, arrival_count: Any, transaction_count: Any) -> BarrierToken:
        self.expect_tx(transaction_count)
        return self._arrive(_in_range(arrival_count, 1, "the arrival count"))

    def wait_parity(self, phase: Any) -> None:
        """Passes when the current phase's parity is not this one, so 1 passes at first."""
        parity = as_scalar(phase)
        parity = parity.cast(i32) if parity.dtype.kind == "b" else parity.as_index()
        self._refuse_where(
            (parity < 0) | (parity > 1), "{0} is awaited with parity {1}; pass `phase & 1`", parity
        )
        self.builder.emit(cube_nodes.Wait(self.builder.place(), self.ready(), _word(parity)))

    def wait(self, token: BarrierToken) -> None:
        if not isinstance(token, BarrierToken):
            raise KernelError(
                f"wait takes the token that arrive gave, not {token!r}; or use wait_parity"
            )
        self._refuse_where(
            as_scalar(token.barrier) != self.number, "{0} is given another barrier's token"
        )
        self.wait_parity(token.parity)

    def arrive_and_wait(self) -> None:
        self.wait(self.arrive())

    def commit_copy_async(self) -> None:
        """Holds the phase open until this unit's `copy_async` calls are done. It is no arrival."""
        self.ready()
        self._operate("commit")

    def memcpy_async(self, source: Slice, destination: Slice) -> None:
        """Holds the phase open until the copy is done. It is no arrival."""
        _check_copy(source, destination, "memcpy_async", source.cells)
        _copy("held", source, destination, source.cells, source.cells, self.ready())

    def memcpy_async_cooperative(self, source: Slice, destination: Slice) -> None:
        """All of the cube's units call it with the same slices, and each copies a part."""
        _check_copy(source, destination, "memcpy_async_cooperative", source.cells)
        here, plane = planes.vote(), positions.unit(self.builder) // PLANE_DIM
        self.builder.refuse_where(
            maths.count_ones(here)
            < maths.min(self.builder.cube.units - plane * PLANE_DIM, PLANE_DIM),
            lambda: HardwareRuleError(
                "all of the cube's units must call memcpy_async_cooperative; one unit "
                "calls memcpy_async"
            ),
        )
        b, group = self.builder, 16 // source.dtype.itemsize * (1 + source.is_packed)
        share = -(-as_scalar(source.cells).cast(i64) // (group * b.cube.units)) * group
        first, end = (maths.min((positions.unit(b) + n) * share, source.cells) for n in (0, 1))
        parts = (each.as_scalars()[first:end] for each in (source, destination))
        self.memcpy_async(*parts)

    def memcpy_async_tx(self, source: Slice, destination: Slice) -> None:
        """Reports its bytes as a TMA load does, so they must be expected."""
        _check_copy(source, destination, "memcpy_async_tx", source.cells, 16)
        nbytes = _bytes(source, source.cells)
        self.builder.refuse_where(
            nbytes % 16 != 0,
            lambda n: HardwareRuleError(f"memcpy_async_tx moves multiples of 16 bytes, not {n}"),
            nbytes,
        )
        _copy("counted", source, destination, source.cells, source.cells, self.ready())

    def _load(
        self, source: Any, destination: Slice, place: tuple[Any, ...], rank: int, im2col: bool
    ) -> None:
        if len(place) != (count := rank + (rank - 2) * im2col):
            raise KernelError(
                f"this load takes {count} integers after its destination, not {len(place)}"
            )
        maps.copy_box(source, destination, place[:rank], place[rank:], self.ready())

    def free(self) -> None:
        """Barriers keep their 8 bytes."""


def _add_load(rank: int, im2col: bool) -> None:
    def load(self: Barrier, source: Any, destination: Slice, *place: Any) -> None:
        """Starts a TMA load. Coordinates, and then any offsets, run outermost first."""
        self._load(source, destination, place, rank, im2col)

    setattr(Barrier, f"tma_load_{'im2col_' * im2col}{rank}d", load)


for _rank in range(1, 6):
    _add_load(_rank, im2col=False)
    if _rank >= 3:
        _add_load(_rank, im2col=True)


@dataclass(eq=False)
class Barriers(Traced):
    """Barriers that are indexed at run time. They start uninitialised."""

    first: int
    origins: frozenset[Origin]
    count: int

    @classmethod
    def new(cls, count: int) -> "Barriers":
        return cls(*_allocate(count), count)

    def __getitem__(self, index: Any) -> Barrier:
        (origin,) = self.origins
        return Barrier(self.first + check_index(index, self.count, str(origin)), self.origins)

    def __iter__(self) -> Any:
        return (self[n] for n in range(self.count))

    def len(self) -> int:
        return self.count

    free = Barrier.free


def _bytes(of: Slice, cells: Any) -> Any:
    wide = as_scalar(cells).cast(i64)
    return wide // 2 if of.is_packed else wide * of.dtype.itemsize


def _check_copy(source: Any, target: Any, name: str, cells: Any, aligned: int = 0) -> None:
    """A copy that needs its addresses `aligned` is one of the hardware's, from global to shared."""
    check_alike(source, target, name)
    spaces = source.space, target.space
    if "local" in spaces or (aligned and spaces != ("global", "shared")):
        raise HardwareRuleError(f"{name} cannot copy from {spaces[0]} to {spaces[1]} memory")
    if source.is_packed != target.is_packed:
        raise KernelError(
            f"{name} moves bytes, but an array's 4-bit values are not packed; use an HBM tensor"
        )
    source.note("read")
    target.note("write")
    target.note("copy")
    current().refuse_where(
        as_scalar(cells) > target.cells,
        lambda n, room: OutOfBoundsError(
            f"{name} copies {n} elements, but its part of {target} has {room}", index=n, length=room
        ),
        cells,
        target.cells,
    )
    if aligned or source.is_packed:
        for each in (source, target):
            each.check_aligned(aligned or 1, name)
    if source.is_packed:
        current().refuse_where(
            as_scalar(cells) % 2 != 0, lambda: HardwareRuleError(f"{name} copies whole bytes")
        )


def _copy(
    kind: str, source: Slice, target: Slice, cells: Any, written: Any, barrier: Operand
) -> None:
    to, origin, nbytes, size = (
        _bytes(source, each).value.operand for each in (target.start, source.start, cells, written)
    )
    current().emit(
        cube_nodes.Copy(
            kind,
            target.memory,
            to,
            source.memory,
            origin,
            nbytes,
            size,
            barrier,
            subject=source.origins | target.origins,
        )
    )


def _copy_loose(name: str, source: Slice, destination: Slice, copy_size: int, fills: bool) -> None:
    cells = known_integer(copy_size, "copy_size", 1)
    check_alike(source, destination, name)
    if (nbytes := _bytes(source, cells).constant()) not in (4, 8, 16):
        raise HardwareRuleError(
            f"{name} moves 4, 8 or 16 bytes, not {nbytes}; copy_size counts elements"
        )
    taken = maths.min(source.cells, cells) if fills else source.as_scalars()[:cells].cells
    if fills:  # an empty source is never read, so it may start anywhere
        source = source._plain(start=select(taken > 0, source.start, 0))
    _check_copy(source, destination, name, cells, nbytes)
    _copy("loose", source, destination, taken, cells, _word(0))


def copy_async(source: Slice, destination: Slice, copy_size: int) -> None:
    """Starts a copy of `copy_size` elements, which `commit_copy_async` ties to a barrier."""
    _copy_loose("copy_async", source, destination, copy_size, fills=False)


def copy_async_checked(source: Slice, destination: Slice, copy_size: int) -> None:
    """As `copy_async`, but what a short source lacks is zero."""
    _copy_loose("copy_async_checked", source, destination, copy_size, fills=True)
