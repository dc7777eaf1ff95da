"""Finds the reads of shared memory that cannot race, and so need no probe.

All of a cube's units pass the same `sync_cube` together. So a read can race only with a write that
can be reached from the same sync, with no other sync on the way. This clears whole inner loops.
"""

from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.cube_nodes import SHARED, CubeKernel
from accel_emu.ir.nodes import Statement

_Syncs = frozenset[int]
_START, _NONE = frozenset([-1]), frozenset[int]()


def _follow(body: list[Statement], syncs: _Syncs, at: dict[int | str, _Syncs]) -> _Syncs:
    """Notes which syncs may be the last before each statement, and before each block's end."""
    for statement in body:
        syncs = at[id(statement)] = at.get(id(statement), _NONE) | syncs
        match statement:
            case cube_nodes.SyncCube(place):
                syncs = frozenset([place])
            case nodes.If(_, then, otherwise):
                syncs = _follow(then, syncs, at) | _follow(otherwise, syncs, at)
            case nodes.Block(label, inner):
                syncs = _follow(inner, syncs, at) | at.get(label, _NONE)
            case nodes.Leave(label):
                at[label], syncs = at.get(label, _NONE) | syncs, _NONE
            case nodes.Loop(inner):
                while not (again := _follow(inner, syncs, at)) <= syncs:
                    syncs |= again
                syncs = _NONE
    return syncs


def _overlap(one: cube_nodes.Effect, other: cube_nodes.Effect) -> bool:
    spans = ((x.span, y.span) for x in one.subject for y in other.subject)
    return any(max(x.start, y.start) < min(x.stop, y.stop) for x, y in spans)


def safe_reads(kernel: CubeKernel) -> set[int]:
    """Their `id`s."""
    at: dict[int | str, _Syncs] = {}
    _follow(kernel.body, _START, at)
    statements = walk.flatten(kernel.body)
    writes = [x for x in statements if isinstance(x, cube_nodes.Write | cube_nodes.Update)]
    # A copy may be in flight across any number of syncs.
    copies = [x for x in statements if isinstance(x, cube_nodes.Copy | cube_nodes.BoxCopy)]
    return {
        id(read)
        for read in statements
        if isinstance(read, cube_nodes.Read)
        and read.memory == SHARED
        and not any(_overlap(read, each) for each in copies)
        and not any(at[id(read)] & at[id(each)] and _overlap(read, each) for each in writes)
    }
