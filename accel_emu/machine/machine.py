"""The state that all engines of one context share."""

import itertools
import operator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from accel_emu.backend.base import Backend
from accel_emu.backend.select import select
from accel_emu.check import findings
from accel_emu.errors import ArgumentError, ForeignTensorError, WrongEngineError, user_site
from accel_emu.machine.capacity import Hbm, Lease, SliceMemory
from accel_emu.machine.ranks.link import Step, digest, link_of
from accel_emu.machine.ranks.shares import Ranks, positions
from accel_emu.machine.shape import Memory, Shape
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import Trace


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be an integer, not {value!r}") from None


class Geometry:
    """All that the hardware rules depend on. Interned, so that caches key on its identity."""

    def __init__(self, spec: ChipSpec, chips: int, pe: int | None) -> None:
        """`pe` holds every tensor to the one size of each level that so many PEs have."""
        self.spec, self.chips = spec, chips
        self.owner = f"@device(chip={chips}, pe={pe})" if pe else None
        self.sizes = {
            "chip": sorted({1, chips}),
            "cluster": list(range(1, spec.clusters + 1)),
            "slice": sorted(spec.slice_counts),
        }
        if pe:
            slices, most = pe * min(spec.slice_counts), max(spec.slice_counts)
            clusters = -(-slices // most)
            self.sizes = {"chip": [chips], "cluster": [clusters], "slice": [min(slices, most)]}


geometry_of = cache(Geometry)


class Machine:
    def __init__(
        self, chips: int, backend: str | Backend, spec: ChipSpec, check: bool, exact: bool,
        comm: Any = None,
    ) -> None:  # fmt: skip
        link = None if comm is None else link_of(comm)  # first, so that any error ends the job
        self.chips = integer(chips, "chips")
        if self.chips < 1:
            raise ArgumentError(f"a context needs at least one chip, not {chips}")
        if not isinstance(spec, ChipSpec):
            raise ArgumentError(f"spec must be a ChipSpec, not {spec!r}")
        if findings.is_collecting():
            backend, check = "cpu", True
        self.ranks = Ranks(link, self.chips) if link else None
        self.local_chips = self.ranks.own if self.ranks else range(self.chips)
        self.backend = select(backend)
        if self.ranks:
            given = f"chips={self.chips}, check={bool(check)}, exact={bool(exact)}"
            details = digest(f"{spec} {self.backend.has_values}")
            self.ranks.link.agree(Step(f"Context({given})", details), user_site())
            self.ranks = (
                self.ranks if self.ranks.link.size > 1 and self.backend.has_values else None
            )
        self.spec, self.exact = spec, bool(exact)
        self.check = bool(check) and self.backend.has_values
        self.geometry = geometry_of(spec, self.chips, None)
        self.faults = self.backend.fault_log()
        self.trace = Trace()
        self.recordings: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # by function
        self.recording_numbers = itertools.count(1)
        self.hbm = Hbm(spec.hbm_bytes)
        sizes = {Memory.DM: spec.dm_bytes, Memory.TRF: spec.trf_bytes, Memory.VRF: spec.vrf_bytes}
        self.memories = {memory: SliceMemory(memory.label, n) for memory, n in sizes.items()}
        self.dm = self.memories[Memory.DM]

    @property
    def rank_count(self) -> int:
        return self.ranks.link.size if self.ranks else 1

    def held(self, shape: Shape, first_chip: int = 0) -> range | None:
        """The positions that this rank has of a shape from that chip on, unless it has all."""
        if not self.ranks or shape.memory is Memory.HOST:
            return None
        return positions(self.local_chips, shape, first_chip)

    def synchronize(self) -> None:
        """Waits for all queued work."""
        self.backend.synchronize()
        self.faults.raise_first()

    def use(self, *leases: Lease | None, only_check: bool = False) -> None:
        """Notes that one operation needs these on-chip tensors at once, if they all fit."""
        by_memory: dict[SliceMemory, list[Lease]] = {}
        for lease in leases:
            if lease and lease not in (mine := by_memory.setdefault(lease.memory, [])):
                mine.append(lease)
        # One memory refuses before it changes; of several, all must agree first.
        for dry_run in (True, False) if len(by_memory) > 1 and not only_check else (only_check,):
            for memory, mine in by_memory.items():
                memory.use(mine, dry_run)

    def check_owns(self, other: "Machine", what: str) -> None:
        if other is not self:
            raise ForeignTensorError(
                f"{what} belongs to another context; bring data across with to_host and to_hbm"
            )


class Engine:
    """One of `ctx.pdma`, `ctx.tdma`, `ctx.main` and `ctx.sub`."""

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine, self.name = machine, name

    def __repr__(self) -> str:
        return f"ctx.{self.name}"


def check_engine(
    engine: Engine, machine: Machine | None, operation: str, allowed: tuple[str, ...]
) -> None:
    if not isinstance(engine, Engine) or engine.name not in allowed:
        options = " or ".join(f"ctx.{name}" for name in allowed)
        raise WrongEngineError(f"{operation} runs on {options}, not on {engine!r}")
    if machine is not None and engine.machine is not machine:
        engine.machine.check_owns(machine, f"the tensor given to {operation}")
