"""Moves between memories: check the rules, look up the plan, run it, record the event."""

from functools import lru_cache
from typing import Any, NamedTuple

from accel_emu.backend.base import Backend
from accel_emu.errors import HardwareRuleError, user_site
from accel_emu.ir.formulas import FIRST
from accel_emu.layout.dtypes import BITS, NAMES, DType, byte_size, scalar_bits
from accel_emu.layout.mapping import Spelling
from accel_emu.layout.placement import Placement, address
from accel_emu.layout.plan import Plan
from accel_emu.machine import execute, rules
from accel_emu.machine.machine import Engine, Geometry, check_engine
from accel_emu.machine.ranks import shares
from accel_emu.machine.ranks.moves import crossing
from accel_emu.machine.shape import HBM, Memory, Shape, derive, plan_between
from accel_emu.machine.storage import Ref
from accel_emu.machine.trace import Move, move_of

_ENGINES = {
    (Memory.HOST, Memory.HBM): ("pdma",),
    (Memory.HBM, Memory.HOST): ("pdma",),
    (Memory.HBM, Memory.HBM): ("tdma", "pdma"),
    (Memory.HBM, Memory.DM): ("tdma",),
    (Memory.DM, Memory.HBM): ("tdma",),
    (Memory.DM, Memory.DM): ("tdma",),
}


class Transfer(NamedTuple):
    """All of a move that depends only on its shapes."""

    shape: Shape
    plan: Plan
    engines: tuple[str, ...]
    route: str
    nbytes: int
    work: Move


def engines_between(source: Memory, destination: Memory) -> tuple[str, ...]:
    return _ENGINES[source, destination]


def route(source: Memory, destination: Memory) -> str:
    return f"{source.label} -> {destination.label}"


@lru_cache(maxsize=8192)
def _between(
    geometry: Geometry, source: Shape, destination: Shape, dtype: DType, operation: str
) -> Transfer:
    rules.check_level_sizes(source, destination, operation)
    plan = plan_between(source, destination, operation)
    ends = source.memory, destination.memory
    if operation == "to_dm_view_pcopy":
        rules.check_no_broadcast(source, destination, operation)
        rules.check_same_clusters(source, destination, operation)
    if ends == (Memory.DM, Memory.HBM):
        rules.check_store(source, destination, operation)
    if destination.memory is Memory.DM:
        rules.check_bursts(geometry, plan, destination, dtype, operation)
    engines = ("sub",) if operation.endswith("pcopy") else _ENGINES[ends]
    nbytes, work = byte_size(dtype, plan.cells), Move(plan, destination, source, dtype)
    return Transfer(destination, plan, engines, route(*ends), nbytes, work)


@lru_cache(maxsize=8192)
def prepare(
    geometry: Geometry,
    source: Shape,
    dtype: DType,
    operation: str,
    memory: Memory,
    levels: tuple[Spelling | None, ...],
) -> Transfer:
    """The transfer into a new tensor, whose mappings are given level by level."""
    destination = derive(source, memory, *levels)
    if memory is not Memory.HOST:
        rules.footprint(geometry, destination, dtype)
    return _between(geometry, source, destination, dtype, operation)


@lru_cache(maxsize=8192)
def _prepare_move(
    backend: Backend,
    geometry: Geometry,
    source: Shape,
    where: Placement,
    start: int,
    is_exported: bool,
    dtype: DType,
    operation: str,
    memory: Memory,
    levels: tuple[Spelling | None, ...],
    chips: range | None,
) -> tuple[Transfer, int, execute.Recipe, int]:
    """All that a repeated move can reuse, behind one look-up."""
    transfer = prepare(geometry, source, dtype, operation, memory, levels)
    reads, offset = address(transfer.plan, 1, where, start)
    # The host gives each 4-bit value a byte.
    bits = 8 * dtype.itemsize if source.memory is Memory.HOST else BITS[dtype]
    may_borrow = (source.memory, memory) == (Memory.HBM, Memory.DM) and not is_exported
    held = chips and shares.positions(chips, transfer.shape, 0)
    recipe = execute.recipe(
        backend, reads, transfer.shape, dtype, (bits,), FIRST, 0, may_borrow, None, held
    )
    return transfer, rules.footprint(geometry, transfer.shape, dtype), recipe, offset


def move(
    source: Ref, engine: Engine, operation: str, memory: Memory, *levels: Spelling | None
) -> Ref:
    storage, shape, start, _, _ = source
    machine = storage.machine
    ranks = machine.ranks
    prepared = _prepare_move if type(start) is int else _prepare_move.__wrapped__  # for a symbol
    (made, plan, engines, way, nbytes, work), room, recipe, offset = prepared(
        machine.backend, machine.geometry, shape, storage.placement, start, storage.exported,
        storage.dtype, operation, memory, levels, ranks and ranks.own,
    )  # fmt: skip
    check_engine(engine, machine, operation, engines)
    if memory is HBM:
        machine.hbm.check(room)
    site = user_site()
    if ranks and (across := crossing(source, plan, made, 0, operation, site)):
        result = execute.receive(across, source, plan, made, site)
    else:
        result = recipe.make(storage, [(storage.buffer, storage.origin + offset)], (), site)
        if storage.holes:
            result.holes = source.holes(plan)
    ref = execute.settle(result, room, storage.lease)
    machine.trace.record(operation, engine.name, way, nbytes, site, work, ref, source)
    return ref


def check_destination(destination: Ref, source: Ref, dtype: DType, operation: str) -> None:
    """The rules for writing values of `dtype` into a view that exists."""
    target = destination.storage
    source.storage.machine.check_owns(target.machine, f"the destination of {operation}")
    if target.dtype != dtype:
        raise HardwareRuleError(
            f"{operation} does not convert, but it would write {NAMES[dtype]} into a tensor of "
            f"{NAMES[target.dtype]}; cast in the Tensor Unit first"
        )
    if destination.shape.memory is Memory.DM:
        geometry = target.machine.geometry
        rules.check_window_start(geometry, destination.shape, destination.start, dtype)


def move_into(source: Ref, engine: Engine, operation: str, destination: Ref) -> None:
    storage = source.storage
    machine, dtype = storage.machine, storage.dtype
    check_destination(destination, source, dtype, operation)
    _, plan, engines, way, nbytes, work = _between(
        machine.geometry, source.shape, destination.shape, dtype, operation
    )
    check_engine(engine, machine, operation, engines)
    if engine.name == "sub":
        roles = "the source", "the destination"
        rules.check_same_corner(operation, source.corner[:2], destination.corner, roles)
    site = user_site()
    machine.use(storage.lease, destination.storage.lease)
    # All of the source is read before any of the destination is written.
    read = execute.copy_of(source, site) if storage is destination.storage else source
    across = None
    if machine.ranks:
        destination.storage.make_writable()  # which may move the source
        across = crossing(read, plan, destination.shape, destination.first_chip, operation, site)
    execute.write(destination, [read], plan, crossing=across)
    machine.trace.record(operation, engine.name, way, nbytes, site, work, destination, source)


@lru_cache(maxsize=1024)
def _check_window_fill(geometry: Geometry, shape: Shape, dtype: DType) -> None:
    rules.check_bursts(geometry, shape.identity, shape, dtype, "memset")


@lru_cache(maxsize=1024)
def _fill_plan(shape: Shape) -> Plan:
    return Plan(shape.live)


def memset(destination: Ref, value: Any, engine: Engine) -> None:
    storage, shape = destination.storage, destination.shape
    machine, dtype = storage.machine, storage.dtype
    check_engine(engine, machine, "memset", ("sub",))
    bits = scalar_bits(value, dtype)
    if destination.windowed:
        check_destination(destination, destination, dtype, "memset")
        _check_window_fill(machine.geometry, shape, dtype)
    machine.use(storage.lease)
    plan, as_signed_word = _fill_plan(shape), bits - (bits >> 63 << 64)
    execute.write(destination, [], plan, execute.Work(scalars=(as_signed_word,)))
    nbytes, work = byte_size(dtype, plan.cells), move_of(shape.identity, shape, shape, dtype)
    machine.trace.record("memset", "sub", "DM -> DM", nbytes, user_site(), work, destination)
