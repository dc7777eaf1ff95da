"""Gather and scatter: rows of an HBM table, chosen by an index tensor."""

from functools import lru_cache

from accel_emu.backend import rows as row_moves
from accel_emu.backend.base import Fault, RowMove
from accel_emu.backend.rows import INDEX, ORDER, ROWS, TABLE, Rows
from accel_emu.errors import (
    HardwareRuleError,
    OutOfBoundsError,
    Site,
    UndefinedValueError,
    user_site,
)
from accel_emu.layout import placement as placements
from accel_emu.layout import regions
from accel_emu.layout.dtypes import BITS, NAMES, DType, byte_size, i32
from accel_emu.layout.mapping import Mapping, Spelling, concatenate, spell
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.placement import Placement, address
from accel_emu.layout.plan import Plan
from accel_emu.machine import execute, holes, rules
from accel_emu.machine.holes import Holes
from accel_emu.machine.machine import Geometry
from accel_emu.machine.ranks import shares
from accel_emu.machine.row_plans import RowPlan, plan_rows
from accel_emu.machine.shape import Memory, Shape, derive, read_beside
from accel_emu.machine.storage import Ref, Storage
from accel_emu.machine.trace import Move
from accel_emu.machine.transfers import check_destination, route


def _check_index(index: Ref, data: Ref, operation: str) -> None:
    data.storage.machine.check_owns(index.storage.machine, f"the index of {operation}")
    if index.storage.dtype != i32:
        raise HardwareRuleError(
            f"{operation} takes an i32 index, not {NAMES[index.storage.dtype]}; "
            "convert it with astype(ae.i32) before the upload"
        )
    if found := index.holes(index.shape.identity):
        box, origin = found[0]
        raise UndefinedValueError(
            f"the index of {operation} is undefined at {index.shape.describe(box.offsets[0])}: "
            f"it comes from {origin.cause}",
            origin=origin.site,
        )


@lru_cache(maxsize=1024)
def _in_buffer(planned: RowPlan, table: Placement, start: int) -> tuple[Plan, int] | None:
    """The plan with the table's addresses, and its rows' stride, if they are evenly spaced."""
    chosen = Loop(planned.table_rows, (0, planned.row_stride, 0, 0, 1))
    marked = (nest.append().shift(TABLE, start) for nest in planned.plan.nests)
    nests, strides = [], set()
    for nest in table.resolve((Nest(n.offsets, (chosen, *n.loops)) for n in marked), TABLE):
        steps = [loop for loop in nest.loops if loop.strides[-1]]
        if [loop.extent for loop in steps] != [planned.table_rows] * (planned.table_rows > 1):
            return None
        strides |= {loop.strides[TABLE] for loop in steps}
        others = tuple(loop for loop in nest.loops if loop not in steps)
        nests.append(Nest(nest.offsets, others).select(ROWS, TABLE, INDEX, ORDER))
    return (Plan(tuple(nests)), max(strides, default=0)) if len(strides) <= 1 else None


@lru_cache(maxsize=1024)
def _reaches_padding(planned: RowPlan, table: Shape) -> bool:
    """Whether a row number can name padding, as on the last chip of a ragged table."""
    chosen = Loop(planned.table_rows, (planned.row_stride,))
    nests = (nest.select(TABLE) for nest in planned.plan.nests)
    reach = regions.boxes((Nest(n.offsets, (chosen, *n.loops)) for n in nests), 0)
    return bool(regions.subtract(reach, table.live))


def _row_holes(source: Ref, moved: list[Rows]) -> Holes:
    """The holes that rows carry from the source to the destination."""
    suspects: list[Nest] = []
    if state := source.storage.holes:
        for rows in moved:
            starts = rows.starts()
            near = holes.may_meet(state, Nest((0, 0), rows.loops), starts[:, 1] + source.start)
            suspects += (Nest(tuple(row), rows.loops) for row in starts[near].tolist())
    return source.holes(Plan(tuple(suspects)))


class _Rows:
    """One gather or scatter, checked against the hardware's rules."""

    def __init__(
        self, planned: RowPlan, table: Ref, index: Ref, scatter: bool, operation: str, site: Site
    ) -> None:
        self.planned, self.table, self.index, self.scatter = planned, table, index, scatter
        self._own = shares.within(planned.plan, TABLE, table.held)
        self.bits = BITS[table.storage.dtype]
        if planned.row_stride * self.bits % 8:
            raise HardwareRuleError(
                f"{operation} addresses bytes, but the table's rows are "
                f"{planned.row_stride} 4-bit cells apart; pad them to an even size"
            )
        # The mapping of a tile of one row does not say where the next row of its tensor starts.
        is_scaled = index.shape.memory is Memory.HBM and planned.table_rows > 1
        self.divisor = planned.row_stride * self.bits // 8 if is_scaled else 1
        self.fault = _fault(operation, site, planned.table_rows, self.divisor if is_scaled else 0)

    def _move(self, plan: Plan, row_stride: int) -> tuple[RowMove, int]:
        index = self.index.storage
        plan, offset = address(plan, INDEX, index.placement, self.index.start)
        count = self.planned.table_rows
        move = RowMove(plan, self.bits, self.scatter, count, row_stride, self.divisor)
        return move, index.origin + offset

    def on_host(self) -> list[Rows]:
        """The positions that really move. This waits for the index."""
        index = self.index.storage
        move, origin = self._move(self._own, self.planned.row_stride)
        values = index.machine.backend.index_values(index.buffer)[origin:]
        index.machine.faults.raise_first()
        return row_moves.resolve(move, values, self.fault) if move.plan.nests else []

    def in_table(self) -> tuple[Plan, int]:
        storage = self.table.storage
        if _reaches_padding(self.planned, self.table.shape):
            storage.store_padding()
        while not (found := _in_buffer(self.planned, storage.placement, self.table.start)):
            storage.store_padding()
        return found

    def run(self, rows: Ref) -> None:
        plan, row_stride = self.in_table()
        if not (plan := shares.within(plan, ROWS, rows.held)).nests:
            return
        plan, offset = address(plan, ROWS, rows.storage.placement, rows.start)
        move, index_origin = self._move(plan, row_stride)
        operands = [
            (rows.storage.buffer, rows.storage.origin + offset),
            (self.table.storage.buffer, self.table.storage.origin),
            (self.index.storage.buffer, index_origin),
        ]
        machine = rows.storage.machine
        machine.backend.move_rows(move, operands, self.fault, machine.faults)

    def record(self, operation: str, site: Site, target: Ref, source: Ref) -> None:
        machine, dtype = target.storage.machine, target.storage.dtype
        work = _work(self.planned, self.scatter, target.shape, source.shape, dtype)
        way, nbytes = (
            route(work.source.memory, work.target.memory),
            byte_size(dtype, work.plan.cells),
        )
        machine.trace.record(operation, "tdma", way, nbytes, site, work, target, source, self.index)


@lru_cache(maxsize=1024)
def _work(planned: RowPlan, scatter: bool, target: Shape, source: Shape, dtype: DType) -> Move:
    nests = (nest.select(*row_moves.sides(scatter), INDEX) for nest in planned.plan.nests)
    return Move(Plan(tuple(nests)), target, source, dtype, planned.row_stride)


def _fault(operation: str, site: Site, count: int, row_bytes: int) -> Fault:
    def fault(value: int) -> Exception:
        if count == 1:
            rule = "one row takes only 0"
        elif row_bytes:
            last = (count - 1) * row_bytes
            rule = f"{count} rows take byte offsets from 0 to {last}, in steps of {row_bytes}"
        else:
            rule = f"{count} rows take row numbers from 0 to {count - 1}"
        message = f"the index of {operation} holds {value}, but the table's {rule}"
        return OutOfBoundsError(message, site, value=value, count=count)

    return fault


@lru_cache(maxsize=1024)
def _plan_gather(
    geometry: Geometry,
    table: Shape,
    index: Shape,
    dtype: DType,
    levels: tuple[Spelling | None, ...],
    operation: str,
) -> tuple[Shape, RowPlan]:
    given = read_beside(table, *levels, *index.spellings)[:3]
    kept = [index.levels.get(name) for name in ("cluster", "slice")]
    spellings = [spell(new or old) for new, old in zip(given, [*kept, None], strict=True)]
    shape = derive(table, Memory.DM, None, *spellings)
    rules.footprint(geometry, shape, dtype)
    planned = plan_rows(shape, table, index, None, operation)
    rules.check_bursts(geometry, planned.plan, shape, dtype, operation)
    return shape, planned


@lru_cache(maxsize=1024)
def _gathered_placement(reads: Plan, shape: Shape) -> Placement:
    return placements.compact([n.select(ROWS, TABLE, ORDER) for n in reads.nests], shape.digits)


def gather(table: Ref, index: Ref, operation: str, *levels: Spelling | None) -> Ref:
    """`levels` are the result's cluster, slice and element."""
    machine, dtype, site = table.storage.machine, table.storage.dtype, user_site()
    _check_index(index, table, operation)
    rules.check_same_corner(operation, table.corner, index.corner, ("the table", "the index"))
    shape, planned = _plan_gather(
        machine.geometry, table.shape, index.shape, dtype, levels, operation
    )
    rows = _Rows(planned, table, index, False, operation, site)
    room = execute.reserve(machine, shape, dtype)
    placement = _gathered_placement(rows.in_table()[0], shape)
    result = Storage.allocate(machine, dtype, shape, site, placement)
    if table.storage.holes:
        result.holes = _row_holes(table, rows.on_host())
    rows.run(Ref(result, shape))
    ref = execute.settle(result, room, index.storage.lease)
    rows.record(operation, site, ref, table)
    return ref


@lru_cache(maxsize=1024)
def _key(source: Shape, index: Shape, key: Spelling | None) -> Mapping:
    local = [mapping for level, mapping in index.levels.items() if level in ("slice", "element")]
    return read_beside(source, key, *index.spellings)[0] or concatenate(*local)


def scatter(source: Ref, index: Ref, table: Ref, operation: str, key: Spelling | None) -> None:
    machine, dtype, site = source.storage.machine, source.storage.dtype, user_site()
    check_destination(table, source, dtype, operation)
    _check_index(index, source, operation)
    for role, other in (("the source", source), ("the index", index)):
        rules.check_same_corner(operation, table.corner, other.corner, ("the table", role))
    chosen = _key(source.shape, index.shape, key)
    planned = plan_rows(source.shape, table.shape, index.shape, chosen, operation)
    if index.storage is table.storage:
        index = execute.copy_of(index, site)
    rows = _Rows(planned, table, index, True, operation, site)
    rows.in_table()  # which may turn padding into holes
    moved = rows.on_host() if table.storage.holes or source.storage.holes else None
    leases = source.storage.lease, index.storage.lease
    machine.use(*leases, only_check=True)
    table.storage.make_writable()
    rows.run(source)
    machine.use(*leases)
    if moved:
        state, size = table.storage.holes, table.storage.shape.size
        for each in moved:
            starts = each.starts()[:, 0] + table.start
            state = holes.fill_rows(state, size, Nest((0, 0), each.loops), starts)
        table.storage.holes = holes.write(state, size, (), _row_holes(source, moved), table.start)
    rows.record(operation, site, table, source)
