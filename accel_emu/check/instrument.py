"""The pass that puts a probe at everything that accesses memory or makes order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from accel_emu.check import intervals, state
from accel_emu.check.definedness import Definedness
from accel_emu.check.divergence import Laps
from accel_emu.check.state import FRAGMENT_ROLES, KIND_BITS, ROUTINES, SITE_SHIFT, Kind, Needs
from accel_emu.check.transfers import COPY_KINDS, SHARED_REGION
from accel_emu.errors import Site
from accel_emu.ir import cube_nodes, walk
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import SHARED, WATCH, CubeKernel, Hooks, Probe
from accel_emu.ir.nodes import I64, Constant, Operand, Pointer, Statement

BARRIER_REGION, FIRST_ARGUMENT_REGION = 1, 2
_MOST_LEDGERS = 31
_CLOCKED = (
    cube_nodes.BarrierOperation,
    cube_nodes.SyncPlane,
    cube_nodes.MatrixProduct,
    cube_nodes.FragmentPlace,
)
_COPIES = cube_nodes.Copy, cube_nodes.BoxCopy


class Use(NamedTuple):
    """How a launch uses the memory of one argument, together with all that it overlaps."""

    is_written: bool
    has_atomics: bool
    is_tracked: bool  # whether it has a mirror of undefined cells
    is_packed: bool


class Place(NamedTuple):
    """What a stamp's site stands for."""

    site: Site
    action: str
    subject: Any  # the memories that it names


class Checked:
    """A kernel with its probes, and what is needed to run it and to read its findings."""

    def __init__(self, kernel: CubeKernel, uses: Sequence[Use]) -> None:
        self.original, self.places = kernel, dict[Place, int]()
        memories = [each for each in kernel.parameters if isinstance(each, Pointer)]
        statements = walk.flatten(kernel.body)
        self._regions = {x: n for n, x in enumerate(memories, FIRST_ARGUMENT_REGION)} | {
            SHARED: SHARED_REGION
        }
        self._used = {register for each in statements for register in walk.used(each)}
        updates = [each for each in statements if isinstance(each, cube_nodes.Update)]
        self.shared_use = Use(
            True,
            any(x.memory == SHARED for x in updates),
            False,
            any(x.is_packed for x in kernel.allocations),
        )
        self._safe = intervals.safe_reads(kernel)
        self._uses = dict(zip(memories, uses, strict=True)) | {SHARED: self.shared_use}
        copies = [each for each in statements if isinstance(each, _COPIES)]
        frees = [each.subject for each in statements if isinstance(each, cube_nodes.Free)]
        self._ledgers = frees[: _MOST_LEDGERS * bool(copies)]
        is_ordered = any(each.is_visible and each.result in self._used for each in updates)
        self._is_quick = not (is_ordered or copies or walk.contains(kernel.body, _CLOCKED))
        self.routines = {
            "begin",
            "sync",
            *["end", "transfer"] * bool(copies),
            *["flip"] * bool(kernel.barriers),
        }
        of_cube = Laps(kernel, "cube", self._lap_probe)
        of_plane = Laps(replace(kernel, body=of_cube.body), "plane", self._lap_probe)
        self.needs = Needs(
            not self._is_quick or bool(updates),
            any(getattr(each, "kind", "") == "loose" for each in copies),
            any(getattr(each, "kind", "counted") == "counted" for each in copies),
            any(each.barrier is None for each in copies),
            is_ordered,
            (1 + len(self._ledgers)) * bool(copies),
            of_cube.count,
            of_plane.count,
        )
        # Without these, a write need look only at the write before.
        self.has_shared_reads = not self._is_quick or any(
            isinstance(x, cube_nodes.Read | cube_nodes.Update)
            and x.memory == SHARED
            and id(x) not in self._safe
            for x in statements
        )
        self.layout = state.lay_out(kernel, self.needs)

        self.tracked = [x for x in memories if self._uses[x].is_tracked]
        untracked = {SHARED} if self.shared_use.is_packed else set[Pointer]()
        probed = self._probed(of_plane.body)
        codes = Definedness(
            replace(kernel, body=probed),
            self.tracked,
            untracked,
            self._report,
            partial(self._probe, "mark_copy"),
        )
        self.first_reads = codes.reads

        self.shared_shift = (
            min((x.item_bytes for x in kernel.allocations), default=1).bit_length() - 1
        )
        self.shared_cells = (kernel.shared_bytes >> self.shared_shift) + len(kernel.barriers) + 16
        begin, sync, ended, flip = (
            ROUTINES.index(x) if x in self.routines else None for x in ROUTINES[:4]
        )
        nbytes = self.layout.at_shadow + 24 * self.shared_cells
        self.kernel = replace(
            kernel,
            parameters=[*kernel.parameters, WATCH, *(codes.mirrors[each] for each in self.tracked)],
            locals=kernel.locals | codes.locals,
            body=walk.tidy(codes.b.kernel.body),
            hooks=Hooks(
                nbytes, self.layout.at_undefined, state.ROUTINES_AT, begin, sync, ended, flip
            ),
        )

    def _tag(self, statement: Statement, action: str, kind: Kind = Kind.OTHER) -> int:
        assert statement.site
        place = Place(statement.site, action, getattr(statement, "subject", None))
        number = self.places.setdefault(place, len(self.places))
        role = FRAGMENT_ROLES.index(getattr(statement, "fragment", ""))
        return number << SITE_SHIFT | role << KIND_BITS | kind

    def _probe(
        self,
        name: str,
        *words: Operand | int,
        lanes: Operand | None = None,
        is_per_unit: bool = False,
    ) -> Probe:
        self.routines.add(name)
        operands = tuple(Constant(I64, int(x)) if isinstance(x, int) else x for x in words)
        return Probe(ROUTINES.index(name), operands, lanes, is_per_unit)

    def _lap_probe(
        self, name: str, statement: Statement, action: str, words: list[Operand | int]
    ) -> Probe:
        return self._probe(name, self._tag(statement, action), *words)

    def _report(self, b: Builder, code: Value, statement: Statement, role: str) -> None:
        b.emit(self._probe("undefined", code.operand, self._tag(statement, role), is_per_unit=True))

    def _probed(self, body: list[Statement]) -> list[Statement]:
        found = []
        for statement in body:
            if walk.bodies(statement):
                found.append(twin := walk.hollow(statement))
                for inner, target in zip(walk.bodies(statement), walk.bodies(twin), strict=True):
                    target += self._probed(inner)
                continue
            for each in self._with_probes(statement):
                each.site = statement.site
                found.append(each)
        return found

    def _access(self, statement: Any, kind: Kind, size: int, count: int) -> list[Probe]:
        if (
            not (use := self._uses.get(statement.memory))
            or not use.is_written
            or id(statement) in self._safe
        ):
            return []
        action = {Kind.READ: "read", Kind.WRITE: "write"}.get(kind, "atomic")
        if use.is_packed and kind is Kind.READ and any(x.is_packed for x in statement.subject):
            kind = Kind.ATOMIC_LOAD  # another unit may be writing the other half of the byte
        name = f"quick_{action}" if self._is_quick and not use.has_atomics else "access"
        if statement.fragment:
            name, action = "fragment", "cmma.store" if kind is Kind.WRITE else "cmma.load"
        words = self._regions[statement.memory], self._tag(statement, action, kind), size, count
        return [self._probe(name, *words, lanes=statement.index)]

    def _atomic(self, update: cube_nodes.Update) -> list[Statement]:
        kind, size = (
            Kind.ATOMIC_WRITE if update.values else Kind.ATOMIC_LOAD,
            update.result.type.nbytes,
        )
        access = self._access(update, kind, size, 1)
        if not (self.needs.is_ordered and update.is_visible):
            return [*access, update]
        # Lanes take turns, so each must see the release of the one before.
        words = update.index, self._regions[update.memory], size
        before = [self._probe("acquire", *words)] * (update.result in self._used)
        return [
            replace(
                update,
                probes=(*before, *access, *[self._probe("release", *words)] * bool(update.values)),
            )
        ]

    def _owed(self, statement: Any) -> int:
        return 1 | sum(2 << n for n, freed in enumerate(self._ledgers) if freed & statement.subject)

    def _with_probes(self, statement: Statement) -> list[Statement]:
        probe, tag = self._probe, self._tag
        match statement:
            case cube_nodes.Read(results):
                return [
                    *self._access(statement, Kind.READ, results[0].type.nbytes, len(results)),
                    statement,
                ]
            case cube_nodes.Write(_, _, values):
                return [
                    *self._access(statement, Kind.WRITE, values[0].type.nbytes, len(values)),
                    statement,
                ]
            case cube_nodes.Update():
                return self._atomic(statement)
            case cube_nodes.SyncPlane() | cube_nodes.MatrixProduct():
                return [statement, probe("sync_plane")]
            case cube_nodes.ProxyFence() if self.needs.has_fences:
                return [probe("fence")]
            case cube_nodes.Wait(_, barrier):
                return [statement, probe("wait", tag(statement, "wait"), lanes=barrier)]
            case cube_nodes.BarrierOperation(_, operation, barrier, amount):
                # A barrier is memory too: its init must be ordered before its uses.
                kind, action = (Kind.WRITE, "init") if operation == "init" else (Kind.READ, "use")
                access = probe(
                    "access", BARRIER_REGION, tag(statement, action, kind), 1, 1, lanes=barrier
                )
                if operation == "count":
                    return [access, statement]
                action = {
                    "arrive": "arrival",
                    "expect": "expect_tx",
                    "commit": "commit_copy_async",
                }.get(operation, "init")
                own = replace(
                    statement, probes=(probe(operation, barrier, amount, tag(statement, action)),)
                )
                return [access, own] if operation == "init" else [own]
            case cube_nodes.Copy(kind_, target, to, source, origin, nbytes, size, barrier):
                action = {
                    "held": "memcpy_async",
                    "counted": "memcpy_async_tx",
                    "loose": "copy_async",
                }[kind_]
                regions = self._regions[target], self._regions[source]
                words = (
                    tag(statement, action),
                    COPY_KINDS.index(kind_),
                    *regions,
                    self._owed(statement),
                )
                return [
                    replace(
                        statement,
                        probes=(probe("copy", barrier, to, origin, nbytes, size, *words),),
                    )
                ]
            case cube_nodes.BoxCopy(map, address, box, barrier=signalled):
                name, action = (
                    f"box{self.original.maps[map].axes}",
                    "TMA load" if signalled else "TMA store",
                )
                own_probe = probe(
                    name,
                    signalled or -1,
                    address,
                    *box,
                    tag(statement, action),
                    map,
                    self._owed(statement),
                )
                return [replace(statement, probes=(own_probe,))]
            case cube_nodes.StoreGroup("commit") if self.needs.has_stores:
                return [replace(statement, probes=(probe("commit_group"),))]
            case cube_nodes.StoreGroup(operation, pending) if self.needs.has_stores:
                own_probe = probe(
                    "wait_group", pending, operation == "wait", tag(statement, "wait")
                )
                return [replace(statement, probes=(own_probe,))]
            case cube_nodes.Free() if statement.subject in self._ledgers:
                ledger = 1 + self._ledgers.index(statement.subject)
                return [probe("free", tag(statement, "free"), ledger), statement]
        return [statement]
