"""What every pass asks of statements."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cache
from typing import Any

from accel_emu.ir import cube_nodes, nodes
from accel_emu.ir.nodes import Register, Statement

PURE = nodes.Compute, nodes.Convert, nodes.Bitcast
_REMOVABLE = *PURE, nodes.Declare, nodes.Assign, cube_nodes.FragmentPlace
_DEFINING = "result", "results", "variable", "counter"


@cache
def _fields(kind: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the fields that define registers, and of those that may use some."""
    names = [(f.name, str(f.type)) for f in fields(kind)]
    defining = tuple(name for name, _ in names if name in _DEFINING)
    return defining, tuple(
        name for name, type in names if "Register" in type and name not in defining
    )


def _registers(statement: Any, role: int) -> list[Register]:
    found = []
    for name in _fields(statement.__class__)[role]:
        value = getattr(statement, name)
        if type(value) is Register:
            found.append(value)
        elif type(value) is tuple:
            found += [each for each in value if type(each) is Register]
    return found


def defined(statement: Statement) -> list[Register]:
    return _registers(statement, 0)


def used(statement: Statement) -> list[Register]:
    found = _registers(statement, 1)
    for probe in getattr(statement, "probes", ()):
        found += _registers(probe, 1)
    return found


def bodies(statement: Statement) -> tuple[list[Statement], ...]:
    if isinstance(statement, nodes.If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, nodes.Block | nodes.Loop | nodes.For) else ()


def hollow(statement: Any) -> Any:
    """A copy of a construct, with nothing in it."""
    names = ("then", "otherwise") if isinstance(statement, nodes.If) else ("body",)
    return replace(statement, **{name: [] for name in names})


def flatten(body: list[Statement]) -> list[Statement]:
    """Every statement, in the order of the text."""
    found = []
    for statement in body:
        found.append(statement)
        for inner in bodies(statement):
            found += flatten(inner)
    return found


def contains(body: list[Statement], kinds: Any) -> bool:
    return any(isinstance(statement, kinds) for statement in flatten(body))


def escapes(statement: Statement) -> set[str]:
    """The labels of the enclosing blocks that it may leave."""
    inner = flatten([statement])
    left = {each.label for each in inner if isinstance(each, nodes.Leave)}
    return left - {each.label for each in inner if isinstance(each, nodes.Block)}


def sources(statements: list[Statement], roots: list[Register]) -> set[str]:
    """The registers whose values flow into the roots, and the roots."""
    inputs: dict[str, list[Register]] = {}
    for statement in statements:
        for register in defined(statement):
            inputs.setdefault(register.name, []).extend(used(statement))
    found, waiting = set(), list(roots)
    while waiting:
        if (name := waiting.pop().name) not in found:
            found.add(name)
            waiting += inputs.get(name, ())
    return found


def tidy(body: list[Statement]) -> list[Statement]:
    """Drops the values that nothing needs, and opens the blocks that nothing leaves."""
    statements = flatten(body)
    roots = [each for s in statements if not isinstance(s, _REMOVABLE) for each in used(s)]
    needed = sources(statements, roots)
    labels = {each.label for each in statements if isinstance(each, nodes.Leave)}

    def kept(body: list[Statement]) -> Iterator[Statement]:
        for statement in body:
            for inner in bodies(statement):
                inner[:] = list(kept(inner))
            if isinstance(statement, nodes.Block) and statement.label not in labels:
                yield from statement.body
            elif isinstance(statement, _REMOVABLE):
                if any(register.name in needed for register in defined(statement)):
                    yield statement
            elif not isinstance(statement, nodes.If) or statement.then or statement.otherwise:
                yield statement

    return list(kept(body))
