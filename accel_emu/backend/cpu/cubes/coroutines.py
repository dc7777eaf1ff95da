"""Lets a body stop at marked points and go on later, by keeping what is live in a frame."""

from dataclasses import dataclass, field
from typing import NamedTuple

from accel_emu.backend.cpu.cubes.lanes import MASK
from accel_emu.ir import nodes, walk
from accel_emu.ir.builder import Builder, Value, Variable
from accel_emu.ir.nodes import U8, U32, Statement, Type


@dataclass
class Suspension(nodes.Block):
    """An empty block, which `fill` gives the code that saves, leaves, lands and restores."""

    live: set[str] = field(default_factory=set)


class Slot(NamedTuple):
    offset: int
    size: int  # of one lane's value; a mask has 0
    lanes: int


def _live_before(body: list[Statement], after: set[str], at: dict[str, set[str]]) -> set[str]:
    """`at` has what is live at the end of each open block."""
    live = set(after)
    for statement in reversed(body):
        match statement:
            case Suspension():
                statement.live = set(live)
            case nodes.Leave(label):
                live = set(at.get(label, ()))
            case nodes.Block(label, inner):
                at[label] = live
                live = _live_before(inner, live, at)
            case nodes.If(_, then, otherwise):
                live = _live_before(then, live, at) | _live_before(otherwise, live, at)
            case nodes.Loop(inner):
                live = _live_before(inner, set(), at)
                if walk.contains(inner, Suspension):
                    live = _live_before(inner, live, at)
            case nodes.For(body=inner):
                live |= _live_before(inner, live, at)
        live.difference_update(register.name for register in walk.defined(statement))
        live.update(register.name for register in walk.used(statement))
    return live


def _stored(type: Type) -> Type:
    return U32 if type == MASK else U8 if type.kind == "b" else type


def fill(
    b: Builder, body: list[Statement], points: list[Suspension], frame: Variable, parked: str
) -> tuple[list[list[Slot]], int]:
    """Gives each point's slots, and the bytes in a frame."""
    definitions = (each for each in walk.flatten(body) if not isinstance(each, nodes.Assign))
    own = {register.name: register for each in definitions for register in walk.defined(each)}
    _live_before(body, set(), {})
    layouts, most = [], 0
    for number, point in enumerate(points, 1):
        kept = [own[name] for name in sorted(point.live) if name in own]
        kept.sort(key=lambda register: -_stored(register.type).nbytes)
        b.kernel.variables.update((register.name, register) for register in kept)
        slots, end = [], 0
        for type, _ in kept:
            slots.append(Slot(end, _stored(type.vector(1)).nbytes * (type != MASK), type.lanes))
            end += _stored(type).nbytes
        with b.inside(point.body):
            address = frame.get()
            for register, slot in zip(kept, slots, strict=True):
                value, stored = Value(b, register), _stored(register.type)
                b.store(address, slot.offset, _as(value, stored))
            b.leave(parked)
            b.emit(nodes.Landing(number))
            address = frame.get()
            for register, slot in zip(kept, slots, strict=True):
                value = b.load(_stored(register.type), address, slot.offset)
                Variable(b, register).set(_as(value, register.type))
        layouts.append(slots)
        most = max(most, end)
    return layouts, most + -most % 64


def _as(value: Value, type: Type) -> Value:
    return value.convert(type) if type.lanes == value.type.lanes else value.bitcast(type)
