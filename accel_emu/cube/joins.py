"""Where paths meet, a name that differs between them becomes a variable of the IR."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from accel_emu.cube import arithmetic, types
from accel_emu.cube.casts import coerce, common_type
from accel_emu.cube.guards import MISSING, freeze
from accel_emu.cube.tracer import Tracer
from accel_emu.cube.values import Scalar, Traced, Vector, is_number
from accel_emu.errors import KernelError
from accel_emu.ir import nodes
from accel_emu.ir.builder import Variable

Names: TypeAlias = dict[str, Any]
Leaf: TypeAlias = Callable[[Sequence[Any]], Any]


class Unknown(NamedTuple):
    """What a name holds if its paths disagree. Only reading it is an error."""

    reason: str


class Mismatch(Exception):
    pass


def parts(value: Any) -> dict[Any, Any] | None:
    """What may differ from path to path in a composite value."""
    if isinstance(value, tuple | list) and not isinstance(value, Unknown):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if hasattr(type(value), "run_time_fields"):
        return {name: getattr(value, name) for name in value.run_time_fields}
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return (
        vars(value) if is_record and not type(value).__module__.startswith("accel_emu.") else None
    )


def is_run_time(value: Any) -> bool:
    return isinstance(value, Traced) or any(map(is_run_time, (parts(value) or {}).values()))


def rebuilt(value: Any, new: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(new.values())
    if isinstance(value, dict):
        return new
    twin = copy.copy(value)
    vars(twin).update(new)
    return twin


def _fixed(value: Any, changing: dict[Any, Any]) -> Any:
    rest = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in changing}
    return (
        type(value),
        list(changing),
        {k: x if isinstance(x, nodes.Pointer) else freeze(x) for k, x in rest.items()},
    )


def combine(values: Sequence[Any], leaf: Leaf) -> Any:
    """One value of the same build as them all, whose numbers `leaf` makes from theirs."""
    first = values[0]
    if all(map(is_number, values)):
        return leaf(values)
    for each in values:
        if isinstance(each, Unknown):
            raise Mismatch(each.reason)
    if vector := next(([each] for each in values if isinstance(each, Vector)), None):
        # A number stands for a vector of itself.
        count = len(vector[0])
        columns = [(x,) * count if is_number(x) else getattr(x, "items", ()) for x in values]
        if all(isinstance(each, tuple) and len(each) == count for each in columns):
            items = [leaf(each) for each in zip(*columns, strict=True)]
            return (
                first
                if all(x is y for x, y in zip(items, columns[0], strict=True))
                and first is vector[0]
                else Vector(items)
            )
    elif isinstance(first, frozenset) and all(isinstance(each, frozenset) for each in values):
        return first if first.issuperset(union := first.union(*values)) else union
    elif (own := parts(first)) is None or not own:
        if all(each is first or freeze(each) == freeze(first) for each in values):
            return first
    else:
        found = [parts(each) or {} for each in values]
        shape = _fixed(first, own)
        if all(
            x is first or _fixed(x, theirs) == shape
            for x, theirs in zip(values, found, strict=True)
        ):
            new = {key: combine([each[key] for each in found], leaf) for key in own}
            return first if all(new[key] is own[key] for key in own) else rebuilt(first, new)
    other = next(each for each in values[::-1] if each is not first)
    raise Mismatch(f"is {first!r} on one path and {other!r} on another")


def _is_same(values: Sequence[Any]) -> bool:
    first = values[0]
    return all(
        each is first or (type(each) is type(first) is not Scalar and freeze(each) == freeze(first))
        for each in values
    )


def _merged(values: Sequence[Any], leaf: Leaf) -> Any:
    if any(each is MISSING for each in values):
        return Unknown("is not assigned on every path that leads here; give it a value beforehand")
    try:
        return combine(values, leaf)
    except Mismatch as mismatch:
        return Unknown(str(mismatch))


class Join:
    """The end of a construct, which starts where this is made."""

    def __init__(self, b: Tracer, names: Names) -> None:
        self._b, self._before, self._age = b, dict(names), b.names
        self._start, self._label = len(b.statements), b.name()
        self.edges: list[tuple[nodes.Block, Names, bool]] = []

    def arrive(self, names: Names, jumps: bool = True) -> None:
        """A path that does not jump runs into the construct's end by itself."""
        self._b.emit(holder := nodes.Block(self._b.name(), []))
        self.edges.append((holder, dict(names), jumps))

    def close(self) -> Names | None:
        """The names after the construct, or None if no path gets there."""
        b, statements = self._b, self._b.statements
        if not self.edges:
            return None
        if len(self.edges) == 1 and statements[-1] is self.edges[0][0]:
            statements.pop()
            return self.edges[0][1]
        block = nodes.Block(self._label, statements[self._start :], site=b.site)
        del statements[self._start :]
        self._after: list[nodes.Statement] = []
        merged: Names = {}
        for name in {name: None for _, names, _ in self.edges for name in names}:
            values = [names.get(name, MISSING) for _, names, _ in self.edges]
            is_untouched = all(each is self._before.get(name, MISSING) for each in values)
            merged[name] = values[0] if is_untouched else _merged(values, self._leaf)
        for holder, _, jumps in self.edges:
            holder.body += [nodes.Leave(self._label, site=holder.site)] * jumps
        statements += [block, *self._after]
        return merged

    def _leaf(self, values: Sequence[Any]) -> Any:
        b, first = self._b, values[0]
        operand = first.value.operand if isinstance(first, Scalar) else None
        is_inner = isinstance(operand, nodes.Register) and b.age(operand) > self._age
        if _is_same(values) and not is_inner:
            return first
        dtype = arithmetic.united_type(values)
        variable, scalars = b.variable(types.ir_type(dtype)), []
        for (holder, _, _), value in zip(self.edges, values, strict=True):
            with b.inside(holder.body):
                scalars.append(coerce(value, dtype))
                variable.set(scalars[-1].value)
        with b.inside(self._after):
            bounds = min(each.low for each in scalars), max(each.high for each in scalars)
            return Scalar(variable.get(), dtype, bounds)


class Carried:
    """The names that a loop changes. It is traced until their types stop changing."""

    def __init__(self, b: Tracer, names: Names, assigned: set[str]) -> None:
        self._b, self._entry = b, dict(names)
        self._guessed = {name for name in assigned if _is_numbers(names.get(name))}
        self._seen: dict[str, list[Any]] = {name: [] for name in sorted(self._guessed)}
        self._is_first = self._fits = True

    def declare(self) -> list[nodes.Statement]:
        """Sets `names` for the start of a pass, and gives the statements that read them."""
        self._reads: list[nodes.Statement] = []
        self._variables: dict[int, tuple[Scalar, Variable]] = {}
        self._adapted, self._has_weak = self._b.adapted, False
        self.names = dict(self._entry)
        for name, seen in self._seen.items():
            self._forces = name in self._guessed
            self.names[name] = _merged([self._entry[name], *seen], self._head)
        return self._reads

    def _head(self, values: Sequence[Any]) -> Any:
        b = self._b
        if _is_same(values) and not self._forces:
            return values[0]
        dtype = arithmetic.united_type(values)
        # A literal takes the type of what it first meets in the loop, which a second try then uses.
        is_weak = self._is_first and common_type(values)[1]
        self._has_weak |= is_weak
        variable = b.variable(types.ir_type(dtype), coerce(values[0], dtype).value)
        with b.inside(self._reads):
            head = Scalar(variable.get(), dtype, None, is_weak)
        self._variables[id(head)] = head, variable
        return head

    def _assign(self, values: Sequence[Any]) -> Any:
        head, new = values
        if id(head) not in self._variables:
            self._fits &= _is_same(values)
        elif arithmetic.united_type([Scalar(head.value, head.dtype), new]) != head.dtype or (
            head.is_weak and isinstance(new, Scalar) and not new.is_weak and new.dtype != head.dtype
        ):
            self._fits = False
        else:
            self._variables[id(head)][1].set(coerce(new, head.dtype).value)
        return head

    def carry(self, names: Names | None) -> bool:
        """Ends a pass. False means that the loop must be traced again."""
        is_settled = not (self._has_weak and self._b.adapted > self._adapted)
        for name, head in self.names.items() if names is not None else ():
            new = (names or {}).get(name, MISSING)
            if new is not head and not isinstance(head, Unknown):
                self._fits = True
                fits = _merged([head, new], self._assign) is head and self._fits
                self._seen.setdefault(name, []).append(new)
                is_settled &= fits
        self._is_first = False
        return is_settled


def _is_numbers(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_numbers, value))
    return is_number(value) or isinstance(value, Vector)


def known(name: str, value: Any) -> Any:
    if isinstance(value, Unknown):
        raise KernelError(f"{name} {value.reason}")
    return value
