"""Which values and which jumps are the same for all the active units of a plane."""

from collections.abc import Iterator
from functools import cached_property

from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.cube_nodes import EXIT, LANE, PLANE, CubeKernel
from accel_emu.ir.nodes import Operand, Register, Statement

_PER_UNIT = cube_nodes.Update, cube_nodes.BarrierOperation, cube_nodes.FragmentPlace
_PER_PLANE = cube_nodes.Ballot, cube_nodes.Reduce


class Uniformity:
    def __init__(self, kernel: CubeKernel, across_planes: bool = False) -> None:
        """`across_planes` asks the same of a whole cube, whose planes read at different times."""
        self._locals, self._across_planes = kernel.locals, across_planes
        self._varying = {LANE.name, PLANE.name} if across_planes else {LANE.name}
        self.divergent: set[str] = set()  # blocks that some units leave before others
        self._depths: dict[str, int] = {}
        self._parted: set[str] = set()  # variables that some units assign and others do not
        size = -1
        while size != (size := len(self._varying) + len(self.divergent)):
            self._visit(kernel.body, [])
        self._statements = walk.flatten(kernel.body)

    def varies(self, operand: Operand) -> bool:
        return type(operand) is Register and operand.name in self._varying

    def parted(self, body: list[Statement]) -> Iterator[Statement]:
        """The statements that some units may run while others, that have not returned, do not."""
        for statement in body:
            match statement:
                case nodes.If(condition) if self.varies(condition):
                    yield from walk.flatten([statement])[1:]
                case nodes.Block(label, inner) if label in self.divergent and label != EXIT:
                    yield from walk.flatten(inner)
                case _:
                    for inner in walk.bodies(statement):
                        yield from self.parted(inner)

    @cached_property
    def stepped(self) -> set[str]:
        """The variables that only ever grow by the same amount in all units."""
        roots: dict[Operand, Operand] = {}  # a value, and the variable that it is a step from
        found = set()
        for statement in self._statements:
            match statement:
                case nodes.Declare(variable) if variable.type.kind in "iu":
                    roots[variable] = variable
                    found.add(variable.name)
                case nodes.Compute(result, "copy" | "add" | "sub", (first, *rest)):
                    if first in roots and not any(map(self.varies, rest)):
                        roots[result] = roots[first]
                case nodes.Assign(variable, value) if roots.get(value) != variable:
                    found.discard(variable.name)
        return found - self._parted

    def _parts_units(self, name: str, around: list[Statement], skip: int = 0) -> bool:
        """Whether, since a block or a variable began, some of its units may have gone elsewhere."""
        return any(
            self.varies(each.condition)
            if isinstance(each, nodes.If)
            else isinstance(each, nodes.Block) and each.label in self.divergent
            for each in around[self._depths[name] + skip :]
        )

    def _visit(self, body: list[Statement], around: list[Statement]) -> None:
        for statement in body:
            varies = any(register.name in self._varying for register in walk.used(statement))
            match statement:
                case nodes.Block(name) | nodes.Declare(Register(_, name)):
                    self._depths[name] = len(around)
                case nodes.Assign(variable) if self._parts_units(variable.name, around):
                    self._parted.add(variable.name)
                    varies = True
                case nodes.Leave(label) if self._parts_units(label, around, 1):
                    self.divergent.add(label)
                case cube_nodes.Read() | cube_nodes.PlaneOperation() if self._across_planes:
                    self._varying.update(register.name for register in walk.defined(statement))
                case cube_nodes.Read(_, memory):
                    varies = varies or memory in self._locals
                case cube_nodes.Exchange():
                    varies = True
            if isinstance(statement, _PER_UNIT) or (
                varies and not isinstance(statement, _PER_PLANE)
            ):
                self._varying.update(register.name for register in walk.defined(statement))
            for inner in walk.bodies(statement):
                self._visit(inner, [*around, statement])
