"""Finds the syncs that some units go round: a pass, and the routines that it calls.

A *lap* is one number for the passes of all the loops around a statement, and grows with time. When
a unit reaches a sync or returns, it says before which lap it has left each sync behind. It went
round one that others reach in an earlier lap than that.
"""

from collections.abc import Callable
from typing import NamedTuple

from accel_emu.check.clocks import Routine, bits, lanes, lowest
from accel_emu.check.state import CUBE_SYNC, PLANE_SYNC, Hazard
from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import EXIT, PLANE_DIM, CubeKernel, Probe
from accel_emu.ir.nodes import I64, Operand, Statement
from accel_emu.ir.records import record_at
from accel_emu.ir.uniformity import Uniformity

_LAP_BITS = 62
_NEVER = 1 << _LAP_BITS
_LAPS = I64.vector(PLANE_DIM)


class _Pass(NamedTuple):
    """Of a loop, or of the whole kernel."""

    lap: Value
    following: Value
    last: Value  # laps stop here, after which a fault may be missed but none is made up
    labels: set[str]  # of the blocks inside


class _Behind(NamedTuple):
    """Syncs, numbered in the order of the text, that a unit can no longer reach before a lap."""

    syncs: range
    lap: Value


def _always_jumps(body: list[Statement]) -> bool:
    last = body[-1] if body else None
    return isinstance(last, nodes.Leave) or (
        isinstance(last, nodes.If) and _always_jumps(last.then) and _always_jumps(last.otherwise)
    )


class Laps:
    """Probes the syncs of a "cube" or a "plane" that not all of its units are sure to reach."""

    def __init__(
        self,
        kernel: CubeKernel,
        scope: str,
        probe: Callable[[str, Statement, str, list[Operand | int]], Probe],
    ) -> None:
        self._b, self._scope, self._probe = Builder(f"{scope}_lap"), scope, probe
        kind = cube_nodes.SyncCube if scope == "cube" else cube_nodes.SyncPlane
        self._doubtful: set[int] = set()
        if walk.contains(kernel.body, kind):
            parted = Uniformity(kernel, across_planes=scope == "cube").parted(kernel.body)
            self._doubtful = {id(each) for each in parted if isinstance(each, kind)}
        self.count, self.body = 0, kernel.body
        if not self._doubtful:
            return
        self._depth = self._nesting(kernel.body)
        self._loops = 0  # around the statement at hand
        first, never = self._b.constant(I64, 0), self._b.constant(I64, _NEVER)
        self._body(kernel.body, [_Pass(first, never, never, set())], [])
        self.body, last = self._b.statements, walk.flatten(kernel.body)[-1]
        is_inside = isinstance(self.body[-1], nodes.Block) and self.body[-1].label == EXIT
        with self._b.inside(walk.bodies(self.body[-1])[0] if is_inside else self.body):
            self._go_past(last, [_Behind(range(self.count), never)])  # it is a `return` too

    def _syncs_in(self, body: list[Statement]) -> int:
        return sum(id(each) in self._doubtful for each in walk.flatten(body))

    def _nesting(self, body: list[Statement]) -> int:
        inner = ((x, each) for x in body for each in walk.bodies(x) if self._syncs_in(each))
        return max(
            (isinstance(x, nodes.Loop) + self._nesting(each) for x, each in inner), default=0
        )

    def _go_past(self, statement: Statement, behind: list[_Behind]) -> None:
        for syncs, lap in behind:
            if syncs:
                words: list[Operand | int] = [syncs.start, syncs.stop, lap.operand]
                self._b.emit(self._probe(f"pass_{self._scope}_syncs", statement, "return", words))

    def _body(self, body: list[Statement], passes: list[_Pass], behind: list[_Behind]) -> None:
        b, first = self._b, self.count
        if self._scope == "cube" and _always_jumps(body):
            # A way out of a loop, such as its `else`, is the same place in whichever pass.
            left = set[str]().union(*map(walk.escapes, body))
            while len(passes) > 1 and left.isdisjoint(passes[-1].labels):
                last = passes[-1].last
                passes = [*passes[:-2], passes[-2]._replace(lap=last)]
        for statement in body:
            b.site = statement.site
            so_far = [*behind, _Behind(range(first, self.count), passes[-1].following)]
            if id(statement) in self._doubtful:
                words: list[Operand | int] = [self.count, passes[-1].lap.operand]
                name = f"sync_{self._scope}"
                b.emit(self._probe(f"reach_{self._scope}_sync", statement, name, words))
                self.count += 1
            elif isinstance(statement, nodes.Leave) and statement.label == EXIT:
                self._go_past(statement, so_far)
            if not walk.bodies(statement):
                b.statements.append(statement)
            elif isinstance(statement, nodes.Loop) and self._syncs_in(statement.body):
                self._loop(statement, passes, so_far)
            else:
                b.statements.append(twin := walk.hollow(statement))
                for inner, target in zip(walk.bodies(statement), walk.bodies(twin), strict=True):
                    with b.inside(target):
                        self._body(inner, passes, so_far)

    def _loop(self, loop: nodes.Loop, passes: list[_Pass], behind: list[_Behind]) -> None:
        b, width = self._b, _LAP_BITS // self._depth
        self._loops += 1
        step = 1 << width * (self._depth - self._loops)
        last, counter = passes[-1].lap | (step << width) - 1, b.variable(I64, passes[-1].lap)
        labels = {each.label for each in walk.flatten(loop.body) if isinstance(each, nodes.Block)}
        b.statements.append(twin := walk.hollow(loop))
        with b.inside(twin.body):
            lap = counter.get()
            counter.set(following := (lap + step).minimum(last))
            earlier = _Behind(range(self.count, self.count + self._syncs_in(loop.body)), lap)
            self._body(
                loop.body, [*passes, _Pass(lap, following, last, labels)], [*behind, earlier]
            )
        self._loops -= 1


def _note_past(r: Routine, number: Value, lap: Value, stamp: Value) -> None:
    record = record_at(CUBE_SYNC, r.area("cube_syncs"), number)
    with r.b.when(r.is_foreign(record.stamp) | (lap > record.lap)):
        record.lap, record.stamp = lap, stamp


def pass_cube_syncs(r: Routine) -> None:
    tag, first, stop, lap = r.take(4)
    with r.b.loop(first, stop) as number:
        _note_past(r, number, lap, r.stamp(r.unit(), tag))


def reach_cube_sync(r: Routine) -> None:
    (tag, number, lap), cube = r.take(3), r.cube
    stamp = r.stamp(r.unit(), tag)
    _note_past(r, number, lap, stamp)
    with r.b.when(cube.sync_stamp.equals(0) | (lap < cube.sync_lap)):
        cube.sync_stamp, cube.sync_number, cube.sync_lap = stamp, number, lap


def judge_cube_sync(r: Routine) -> None:
    """Once all the units have reached a sync, or returned."""
    cube = r.cube
    with r.b.when(cube.sync_stamp > 0):
        record = record_at(CUBE_SYNC, r.area("cube_syncs"), cube.sync_number)
        with r.b.when(record.lap > cube.sync_lap, is_rare=True):
            r.find(Hazard.DIVERGENT_SYNC, record.stamp, cube.sync_stamp)
        cube.sync_stamp = 0


def _judge_plane_sync(r: Routine, number: Value, lap: Value, stamp: Value, is_here: bool) -> None:
    """A `sync_plane` waits for nobody, and a unit that missed it may yet return in another branch.

    So each lane has the first lap that it missed, counted down from `_NEVER`, and the last passed.
    """
    b, now = r.b, lap.splat(PLANE_DIM)
    record = record_at(PLANE_SYNC, r.area("plane_syncs"), number * r.launch.planes + r.plane)
    missed, passed = (b.load(_LAPS, record.field(name), 0) for name in ("missed", "passed"))
    passed = lanes(r.mask).select(now, passed)
    b.store(record.field("passed"), 0, passed)
    if is_here:
        missed = lanes(r.mask).select(missed, missed.maximum(_NEVER - now))
        b.store(record.field("missed"), 0, missed)
    culprits = bits(passed > _NEVER - missed)
    with b.when(culprits > 0, is_rare=True):
        tag = r.below(stamp, r.launch.agent_shift)
        culprit = r.stamp(r.plane * PLANE_DIM + lowest(culprits), tag)
        r.find(Hazard.DIVERGENT_SYNC, culprit, (record.reached > 0).select(record.reached, stamp))
        r.fill(record.field("missed"), r.number(_LAPS.nbytes))
    if is_here:
        record.reached = stamp


def pass_plane_syncs(r: Routine) -> None:
    tag, first, stop, lap = r.take(4)
    with r.b.loop(first, stop) as number:
        _judge_plane_sync(r, number, lap, r.stamp(r.unit(), tag), is_here=False)


def reach_plane_sync(r: Routine) -> None:
    tag, number, lap = r.take(3)
    _judge_plane_sync(r, number, lap, r.stamp(r.unit(), tag), is_here=True)
