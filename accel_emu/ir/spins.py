"""Ends each pass of an open-ended loop over atomics with a `Spin`.

A pass that changed neither memory nor a variable that steers the loop will repeat exactly, until
another unit writes. That tells a wait from slow work, and so a deadlock from an endless loop.
"""

from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.builder import Builder, Value, Variable
from accel_emu.ir.cube_nodes import Update
from accel_emu.ir.nodes import BOOL, Operand, Statement, Type

_SIGNALS = cube_nodes.BarrierOperation, cube_nodes.SyncCube


def is_spin(body: list[Statement]) -> bool:
    """Whether a loop looks at what an atomic gives."""
    statements = walk.flatten(body)
    used = {register for each in statements for register in walk.used(each)}
    return any(isinstance(x, Update) and x.is_visible and x.result in used for x in statements)


def _differ(old: Value, new: Value) -> Value:
    if old.type.kind == "b":
        return old ^ new
    bits = Type("u", old.type.bits)
    return ~old.bitcast(bits).equals(new.bitcast(bits))


def _note_writes(b: Builder, body: list[Statement], changed: Variable) -> None:
    statements, body[:] = list(body), []
    with b.inside(body):
        for statement in statements:
            body.append(statement)
            for inner in walk.bodies(statement):
                _note_writes(b, inner, changed)
            if isinstance(statement, Update) and statement.operation != "load":
                old, *values = (Value(b, each) for each in (statement.result, *statement.values))
                differs = _differ(old, cube_nodes.updated(statement.operation, old, values))
                changed.set(changed.get() | differs)
            elif isinstance(statement, _SIGNALS):
                changed.set(1)


def mark(b: Builder, loop: nodes.Loop, place: int) -> None:
    """`b` stands just before the loop, which it has yet to emit."""
    statements = walk.flatten(loop.body)
    steering = [
        each for s in statements if isinstance(s, nodes.If | Update) for each in walk.used(s)
    ]
    relevant = walk.sources(statements, steering)
    inner = {s.variable for s in statements if isinstance(s, nodes.Declare)}
    assigned = {s.variable: None for s in statements if isinstance(s, nodes.Assign)}
    carried = [
        Variable(b, each) for each in assigned if each.name in relevant and each not in inner
    ]
    written = {s.memory for s in statements if isinstance(s, cube_nodes.Write)}
    steers_itself = any(
        isinstance(s, cube_nodes.Read)
        and s.memory in written
        and any(result.name in relevant for result in s.results)
        for s in statements
    )
    changed = b.variable(BOOL, 1)  # what came before the first pass is progress too
    _note_writes(b, loop.body, changed)
    head: list[Statement] = []
    with b.inside(head):
        before = [variable.get() for variable in carried]
    loop.body[:0] = head
    with b.inside(loop.body):
        moved = changed.get()
        for variable, old in zip(carried, before, strict=True):
            moved = moved | _differ(old, variable.get())
        verdict: Operand = nodes.Constant(BOOL, 1) if steers_itself else moved.operand
        b.emit(cube_nodes.Spin(place, verdict))
        changed.set(0)
