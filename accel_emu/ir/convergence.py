"""Gives each plane operation the mask of the units that take part.

A GPU may run the units of a warp apart, so `__activemask()` promises nothing. The mask is worked
out by votes instead. A unit that leaves a block stops at the end of each construct on its way,
to tell the others that it has gone. One that returns does not, since they may be at a sync that
waits for it to end; votes leave out the units that have ended.
"""

from dataclasses import replace

from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import PLANE, PLANE_DIM, CubeKernel, PlaneOperation
from accel_emu.ir.nodes import I32, U32, Statement
from accel_emu.ir.uniformity import Uniformity

_ALL = (1 << PLANE_DIM) - 1


class _Votes:
    def __init__(self, kernel: CubeKernel) -> None:
        self.b = b = Builder("m")
        self.uniformity = Uniformity(kernel)
        is_last = Value(b, PLANE).equals(kernel.planes - 1)
        last = b.constant(U32, _ALL >> -kernel.units % PLANE_DIM)
        self.active = b.variable(U32, is_last.select(last, _ALL))
        self.leaving = b.variable(I32)  # the number of the block that the unit is leaving
        self.numbers: dict[str, int] = {}
        self.stops: list[str] = []  # the labels at which a leaving unit votes, innermost last
        self.body(kernel.body, False)

    def vote(self, among: Value, condition: Value) -> Value:
        return self.b.define(
            U32, lambda result: cube_nodes.Ballot(result, condition.operand, active=among.operand)
        )

    def body(self, statements: list[Statement], is_needed_later: bool) -> None:
        needs = [walk.contains([each], PlaneOperation) for each in statements]
        last = max((index for index, need in enumerate(needs) if need), default=-1)
        for index, statement in enumerate(statements):
            self.b.site = statement.site
            self.statement(statement, is_needed_later or index < last, needs[index])

    def nested(self, statements: list[Statement], is_needed_later: bool) -> list[Statement]:
        inner: list[Statement] = []
        with self.b.inside(inner):
            self.body(statements, is_needed_later)
        return inner

    def statement(self, statement: Statement, is_needed_later: bool, has_need: bool) -> None:
        b = self.b
        match statement:
            case PlaneOperation():
                b.emit(replace(statement, active=self.active.get().operand))
            case nodes.Leave(cube_nodes.EXIT):
                b.leave(self.stops[0])
            case nodes.Leave(label) if label in self.numbers:
                self.leaving.set(self.numbers[label])
                b.leave(self.stops[-1])
            case nodes.Loop(body):
                b.emit(replace(statement, body=self.nested(body, is_needed_later or has_need)))
            case nodes.If() | nodes.Block() if has_need or (
                is_needed_later and walk.escapes(statement)
            ):
                self.region(statement, is_needed_later)
            case nodes.If(_, then, otherwise):
                arms = self.nested(then, False), self.nested(otherwise, False)
                b.emit(replace(statement, then=arms[0], otherwise=arms[1]))
            case nodes.Block(_, body):
                b.emit(replace(statement, body=self.nested(body, False)))
            case _:
                b.emit(statement)

    def region(self, statement: nodes.If | nodes.Block, is_needed_later: bool) -> None:
        b, outer = self.b, self.active.get()
        with b.block() as stop:
            self.stops.append(stop)
            if isinstance(statement, nodes.Block):
                number = self.numbers[statement.label] = len(self.numbers) + 1
                self.body(statement.body, False)
            else:
                condition = Value(b, statement.condition)
                if self.uniformity.varies(statement.condition):
                    taken = self.vote(outer, condition)
                    self.active.set(condition.select(taken, outer & ~taken))
                then, otherwise = (self.nested(arm, False) for arm in walk.bodies(statement))
                b.emit(nodes.If(statement.condition, then, otherwise))
            self.stops.pop()
        if isinstance(statement, nodes.Block):
            self.leaving.set(self.leaving.get().equals(number).select(0, self.leaving.get()))
        if not walk.escapes(statement):
            self.active.set(outer)
            return
        stays = self.leaving.get().equals(0)
        if is_needed_later:
            self.active.set(self.vote(outer, stays))
        b.leave(self.stops[-1], ~stays)


def with_masks(kernel: CubeKernel) -> list[Statement]:
    if not walk.contains(kernel.body, PlaneOperation):
        return kernel.body
    return _Votes(kernel).b.kernel.body
