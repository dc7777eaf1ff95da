"""A plane's control flow under a mask of its active lanes, and the points at which it suspends.

No statement runs with an empty mask. A lane that leaves a block early joins that block's pending
mask, and becomes active again at its end.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from accel_emu.backend.cpu.cubes import lanes as lane_values
from accel_emu.backend.cpu.cubes.copies import Copies
from accel_emu.backend.cpu.cubes.coroutines import Suspension
from accel_emu.backend.cpu.cubes.lanes import (
    MASK,
    Held,
    Lanes,
    Runs,
    bits,
    has_any,
    scalar_of,
    uniform,
)
from accel_emu.backend.cpu.cubes.records import STRAND, Status
from accel_emu.backend.cpu.cubes.workspace_code import WorkspaceCode
from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.builder import Value, Variable
from accel_emu.ir.cube_nodes import EXIT, PLANE_DIM, CubeKernel
from accel_emu.ir.nodes import BOOL, I32, I64, Constant, Operand, Statement
from accel_emu.ir.records import Record
from accel_emu.ir.uniformity import Uniformity

WAITS = cube_nodes.Wait, cube_nodes.Spin
SUSPENDING = *WAITS, cube_nodes.SyncCube
_HEAVY = cube_nodes.Copy, cube_nodes.BoxCopy, cube_nodes.MatrixProduct, cube_nodes.Print
_UNPOLLED = 1 << 18  # the most statements that a loop may run without a poll


def cost(body: list[Statement]) -> int:
    """Roughly the statements that run between polls."""
    total = 0
    for statement in body:
        inner = sum(map(cost, walk.bodies(statement)))
        if isinstance(statement, nodes.Loop) and _is_short(statement, inner):
            inner *= statement.trips or 0
        total += inner + (1000 if isinstance(statement, _HEAVY) else 1)
    return total


def _is_short(loop: nodes.Loop, each: int) -> bool:
    return loop.trips is not None and loop.trips * each <= _UNPOLLED


def may_split(body: list[Statement], uniformity: Uniformity, is_parted: bool = False) -> bool:
    """Whether some units of a plane may have to wait for the others."""
    for statement in body:
        if isinstance(statement, SUSPENDING if is_parted else WAITS):
            return True
        parts = isinstance(statement, nodes.If) and uniformity.varies(statement.condition)
        parts |= isinstance(statement, nodes.Block) and statement.label in uniformity.divergent - {
            EXIT
        }
        if any(
            may_split(inner, uniformity, is_parted or parts) for inner in walk.bodies(statement)
        ):
            return True
    return False


class Flow:
    """The scheduler sets `strand`, and reads `progress`, which is set by any step forward."""

    def __init__(
        self, space: WorkspaceCode, kernel: CubeKernel, uniformity: Uniformity, splits: bool
    ) -> None:
        self.space, self.b, self.kernel, self.uniformity = space, space.b, kernel, uniformity
        self.lanes, self.copies, self.splits = Lanes(space.b), Copies(space, kernel), splits
        self.strand, self.progress = self.b.variable(I64), self.b.variable(BOOL)
        self.values: dict[str, Held] = {cube_nodes.LANE.name: self.lanes.numbers}
        self.points: list[Suspension] = []
        self.places: list[int] = []  # of each point, among the kernel's
        self._is_full = kernel.units % PLANE_DIM == 0 and not splits
        self._may_be_apart = False
        self._variables: dict[str, tuple[Variable, int]] = {}
        self._stepped: dict[str, tuple[list[Variable], tuple[int, ...]]] = {}  # as `Runs`
        self._pending: dict[str, Variable] = {}
        self._skips: list[str] = []  # where to go when no lane is left

    def lower(self, alive: Value) -> None:
        self._mask = self.b.variable(MASK, alive)
        with self._skippable():
            self.body(self.kernel.body)

    def held(self, operand: Operand) -> Held:
        if isinstance(operand, Constant):
            return uniform(Value(self.b, operand))
        if operand.name in self._stepped:
            bases, offsets = self._stepped[operand.name]
            return Runs(tuple(each.get() for each in bases), offsets)
        if operand.name not in self._variables:
            return self.values[operand.name]
        value = self._variables[operand.name][0].get()
        return value if value.type.lanes > 1 else uniform(value)

    def vector(self, operand: Operand) -> Value:
        return self.lanes.vector(self.held(operand))

    @property
    def mask(self) -> Value:
        return self.b.constant(MASK, 1) if self._is_full else self._mask.get()

    @property
    def partial_mask(self) -> Value | None:
        return None if self._is_full else self._mask.get()

    def body(self, statements: list[Statement]) -> None:
        for statement in statements:
            self.b.site = statement.site
            if isinstance(statement, cube_nodes.PlaneOperation) and self._may_be_apart:
                self._converge()
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        b = self.b
        match statement:
            case nodes.Declare(variable, value) if (
                variable.name in self.uniformity.stepped
                and isinstance(runs := self.held(value), Runs)
            ):
                self._stepped[variable.name] = (
                    [b.variable(x.type, x) for x in runs.bases],
                    runs.offsets,
                )
            case nodes.Assign(variable, value) if variable.name in self._stepped:
                moved = self.held(value)
                assert isinstance(moved, Runs)
                for target, base in zip(self._stepped[variable.name][0], moved.bases, strict=True):
                    target.set(base)
            case nodes.Declare(variable, value):
                start = self._as_variable(variable, value)
                self._variables[variable.name] = b.variable(start.type, start), len(self._skips)
            case nodes.Assign(variable, value):
                (target, depth), new = (
                    self._variables[variable.name],
                    self._as_variable(variable, value),
                )
                is_masked = new.type.lanes > 1 and depth < len(self._skips)
                target.set(self.mask.select(new, target.get()) if is_masked else new)
            case nodes.Leave(label) if label in self._pending:
                self._pending[label].set(self._pending[label].get() | self.mask)
                self._mask.set(0)
                b.leave(self._skips[-1])
            case nodes.Leave(label):
                b.leave(label)
            case nodes.If() | nodes.Block() | nodes.Loop():
                self._construct(statement)
            case cube_nodes.SyncCube(place):
                self._suspend(Status.SYNCING, place, self.mask)
            case cube_nodes.Spin(place, changed):
                self._suspend(
                    Status.SPINNING, place, self.mask, has_any(self.mask & self.vector(changed))
                )
            case cube_nodes.Wait():
                self._wait(statement)
            case _:
                raise TypeError(f"no CPU form for {statement}")

    def _as_variable(self, variable: nodes.Register, operand: Operand) -> Value:
        return self.vector(operand) if self.uniformity.varies(variable) else self._scalar(operand)

    def _scalar(self, operand: Operand) -> Value:
        scalar = scalar_of(self.held(operand))
        assert scalar is not None
        return scalar

    @contextmanager
    def _skippable(self) -> Iterator[None]:
        with self.b.block() as label:
            self._skips.append(label)
            yield
            self._skips.pop()

    def _skip_if_idle(self) -> None:
        self.b.leave(self._skips[-1], ~has_any(self._mask.get()))

    def _construct(self, statement: nodes.If | nodes.Block | nodes.Loop) -> None:
        b, was_full = self.b, self._is_full
        loses_lanes = bool(walk.escapes(statement) & self.uniformity.divergent)
        suspends = self.splits and walk.contains([statement], SUSPENDING)
        self._may_be_apart |= suspends and isinstance(statement, nodes.Loop)
        was_apart = self._may_be_apart
        match statement:
            case nodes.If(condition) if self.uniformity.varies(condition):
                self._both_arms(statement, loses_lanes)
                if loses_lanes or self.splits:
                    self._skip_if_idle()
            case nodes.If(condition, then, otherwise):
                with b.when(self._scalar(condition)):
                    self.body(then)
                self._is_full, self._may_be_apart = was_full, was_apart
                with b.otherwise():
                    self.body(otherwise)
            case nodes.Block(label, body) if label in self.uniformity.divergent:
                pending = self._pending[label] = b.variable(MASK)
                with self._skippable():
                    self.body(body)
                self._mask.set(self._mask.get() | pending.get())
                del self._pending[label]
                if loses_lanes or self.splits:
                    self._skip_if_idle()
            case nodes.Block(label, body):
                b.emit(block := nodes.Block(label, []))
                with b.inside(block.body):
                    self.body(body)
            case nodes.Loop(body):
                self._is_full &= not loses_lanes
                b.emit(loop := nodes.Loop([]))
                with b.inside(loop.body):
                    self.body(body)
                    if not _is_short(statement, each := cost(body)):
                        self.space.charge(each + 1)
        self._is_full, self._may_be_apart = was_full and not loses_lanes, was_apart or suspends

    def _both_arms(self, branch: nodes.If, loses_lanes: bool) -> None:
        b, outer, condition = self.b, self.mask, self.vector(branch.condition)
        was_apart, after = self._may_be_apart, []
        for arm, taken in (
            (branch.then, outer & condition),
            (branch.otherwise, outer & ~condition),
        ):
            self._is_full, self._may_be_apart = False, was_apart
            self._mask.set(taken)
            if arm:
                with b.when(has_any(taken)), self._skippable():
                    self.body(arm)
            after.append(self._mask.get())
        self._mask.set(after[0] | after[1] if loses_lanes else outer)

    def _suspend(
        self, status: Status, place: int, blocked: Value, progress: Value | int = 1
    ) -> None:
        """If the strand is split meanwhile, every mask comes back cut down to its own lanes."""
        b, strand = self.b, Record(STRAND, self.strand.get())
        returned = self._pending[EXIT].get() if EXIT in self._pending else b.constant(MASK, 0)
        strand.returned, blocked = bits(returned), blocked | returned  # they have nothing to do
        self.points.append(Suspension(b.name(), []))
        self.places.append(place)
        strand.status, strand.point, strand.blocked = status, len(self.points), bits(blocked)
        self.progress.set(self.progress.get() | progress)
        b.emit(self.points[-1])
        if self.splits:
            self._skip_if_idle()
            self._may_be_apart = True

    def _converge(self) -> None:
        with self.b.when(Record(STRAND, self.strand.get()).is_apart > 0, is_rare=True):
            self._suspend(Status.CONVERGING, -1, self.mask)
        self._may_be_apart = False

    def _wait(self, wait: cube_nodes.Wait) -> None:
        """Serves one barrier and parity at a time, so that the strand waits for one thing."""
        b, lanes = self.b, self.lanes
        waiting, progress = b.variable(MASK, self.mask), b.variable(BOOL, 1)
        with b.forever() as done:
            b.leave(done, ~has_any(waiting.get()))
            first = lane_values.lowest(bits(waiting.get()))
            number, parity = (
                lanes.at(self.held(each), first) for each in (wait.barrier, wait.parity)
            )
            alike = waiting.get()
            for operand, value in ((wait.barrier, number), (wait.parity, parity)):
                if scalar_of(self.held(operand)) is None:
                    alike &= self.vector(operand).equals(value.splat(PLANE_DIM))
            phase = self.copies.barrier(number).phase
            with b.when((phase.convert(I32) & 1).equals(parity)):
                strand = Record(STRAND, self.strand.get())
                strand.barrier, strand.parity = number, parity
                self._suspend(Status.WAITING, wait.place, alike, progress.get())
                progress.set(0)
            with b.otherwise():
                waiting.set(waiting.get() & ~alike)
                progress.set(1)
