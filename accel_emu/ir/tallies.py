"""The pass that makes a cube kernel count its accesses to shared and global memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from accel_emu.errors import Site
from accel_emu.ir import cube_nodes, walk
from accel_emu.ir.cube_nodes import COUNTERS, SHARED, CubeKernel, Tally
from accel_emu.ir.nodes import I32, Constant, Operand, Pointer, Statement


class Accesses(NamedTuple):
    """What one line does to one memory. A request is one plane's turn at it."""

    site: Site
    action: str
    memory: str  # "shared" or "global"
    requests: int
    nbytes: int
    bank_conflicts: int  # extra turns in shared memory, where units want one bank's other words
    uncoalesced: int  # requests that touch more global sectors than their bytes need
    sectors: int  # of 32 bytes


COUNTS = len(Accesses._fields) - 3


def totalled(parts: Iterable[Accesses]) -> list[Accesses]:
    """The lines with most waste come first."""
    totals: dict[tuple[Site, str, str], list[int]] = {}
    for part in parts:
        old = totals.get(part[:3], [0] * COUNTS)
        totals[part[:3]] = [*map(int.__add__, old, part[3:])]
    found = (Accesses(*key, *counts) for key, counts in totals.items() if counts[0])
    return sorted(found, key=lambda x: (-x.bank_conflicts - x.uncoalesced, x.site))


class Tallied:
    """A kernel whose last parameter is the address of `COUNTS` words for each of `places`."""

    def __init__(self, kernel: CubeKernel, original: CubeKernel) -> None:
        """`kernel` may be the checked form of `original`, whose own memories do not count."""
        self.places: list[tuple[Site, str, str]] = []
        self._maps = kernel.maps
        self._memories = {SHARED, *(x for x in original.parameters if isinstance(x, Pointer))}
        parameters, body = [*kernel.parameters, COUNTERS], self._counted(kernel.body)
        self.kernel = replace(kernel, parameters=parameters, body=body)

    def accesses(self, counts: Sequence[Sequence[int]]) -> list[Accesses]:
        return [Accesses(*place, *row) for place, row in zip(self.places, counts, strict=True)]

    def _counted(self, body: list[Statement]) -> list[Statement]:
        found: list[Statement] = []
        for statement in body:
            twin = walk.hollow(statement) if walk.bodies(statement) else statement
            for inner, target in zip(walk.bodies(statement), walk.bodies(twin), strict=True):
                target += self._counted(inner)
            for action, memory, nbytes, index, item in self._parts(statement):
                if statement.site and (memory is None or memory in self._memories):
                    found.append(Tally(len(self.places), memory == SHARED, nbytes, index, item))
                    kind = "shared" if memory == SHARED else "global"
                    self.places.append((statement.site, action, kind))
            found.append(twin)
        return found

    def _parts(
        self, statement: Statement
    ) -> Iterator[tuple[str, Pointer | None, Operand, Operand | None, int]]:
        """Each has an action, a memory, a unit's bytes, and perhaps an index and its step."""
        match statement:
            case cube_nodes.Read(values, memory, index) | cube_nodes.Write(memory, index, values):
                item, reads = values[0].type.nbytes, isinstance(statement, cube_nodes.Read)
                nbytes = Constant(I32, item * len(values))
                if statement.fragment:  # which unit takes which cell is the back end's choice
                    yield "cmma.load" if reads else "cmma.store", memory, nbytes, None, 0
                else:
                    yield "read" if reads else "write", memory, nbytes, index, item
            case cube_nodes.Update(result, _, memory, index):
                action = "atomic" if statement.is_visible else "write"
                yield action, memory, Constant(I32, result.type.nbytes), index, result.type.nbytes
            case cube_nodes.Copy(target=target, source=source, nbytes=taken, size=size):
                yield "copy from", source, taken, None, 0
                yield "copy to", target, size, None, 0
            case cube_nodes.BoxCopy(map, barrier=barrier):
                nbytes = Constant(I32, self._maps[map].rows * self._maps[map].row_bytes)
                yield "TMA load" if barrier else "TMA store", None, nbytes, None, 0
