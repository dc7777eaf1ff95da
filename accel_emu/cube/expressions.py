"""Evaluates a kernel's expressions. What is known now is worked out now, by Python itself."""

import ast
import builtins
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from accel_emu.cube import arithmetic, natives, printing
from accel_emu.cube.casts import truth
from accel_emu.cube.guards import MISSING, Guards, cell_value
from accel_emu.cube.joins import Join, Mismatch, Names, combine, is_run_time, known, parts, rebuilt
from accel_emu.cube.loops import bounded
from accel_emu.cube.positions import Builtin
from accel_emu.cube.slices import Slice
from accel_emu.cube.source import Definition, Function
from accel_emu.cube.tracer import Tracer
from accel_emu.cube.values import Arithmetic, Scalar, Traced, Vector
from accel_emu.errors import KernelError, Site
from accel_emu.ir import walk

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
}  # fmt: skip
_MUTATORS = frozenset(
    [
        "append",
        "extend",
        "insert",
        "pop",
        "reverse",
        "sort",
        "clear",
        "remove",
        "update",
        "setdefault",
        "add",
    ]
)
_RESULT = "the result"


class Closure(NamedTuple):
    """A `def` or a `lambda` inside a kernel."""

    definition: Definition
    frame: Any
    defaults: tuple[Any, ...]


class Place(NamedTuple):
    """The target of an assignment, whose parts have been evaluated once."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    lanes: Callable[[], Slice] | None = None  # of a vector in memory


def as_condition(value: Any) -> bool | Scalar:
    if not isinstance(value, Arithmetic):
        return bool(value)
    test = truth(value)
    return test if test.constant() is None else bool(test.constant())


def _occurrences(value: Any, among: Any) -> int:
    return (among is value) + sum(
        _occurrences(value, each) for each in (parts(among) or {}).values()
    )


class Expressions:
    """One call of one function. `statements.Frame` adds its statements."""

    b: Tracer
    guards: Guards
    function: Function
    names: Names
    enclosing: "Expressions | None"  # in which a closure was made
    caller: "Expressions | None"

    def inline(self, callee: Function | Closure, arguments: list[Any], options: Names) -> Any:
        raise NotImplementedError

    def locate(self, node: ast.expr | ast.stmt) -> None:
        self.b.site = Site(self.function.source.file, node.lineno)

    def refuse(self, node: ast.expr | ast.stmt) -> NoReturn:
        self.locate(node)
        raise KernelError(f"Python's {type(node).__name__} cannot be compiled here")

    def evaluate(self, node: ast.expr) -> Any:
        value = getattr(self, f"_{type(node).__name__}", self.refuse)(node)
        return value.resolve() if type(value) is Builtin else value

    def _all(self, items: Sequence[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for each in items:
            found += (
                bounded(self.evaluate(each.value))
                if isinstance(each, ast.Starred)
                else [self.evaluate(each)]
            )
        return found

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        name, python = node.id, self.function.python
        if name in self.names:
            return known(f"`{name}`", self.names[name])
        if self.enclosing:
            return self.enclosing._Name(node)
        code = python.__code__
        if name in code.co_freevars:
            value = self.guards.read(
                cell_value, (python.__closure__ or ())[code.co_freevars.index(name)]
            )
        elif name in code.co_varnames or name in code.co_cellvars:
            value = MISSING
        elif (value := self.guards.read(python.__globals__.get, name, MISSING)) is MISSING:
            value = getattr(builtins, name, MISSING)
        if value is MISSING:
            raise KernelError(f"`{name}` is not defined here")
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        if (
            natives.is_ours(owner)
            or isinstance(owner, np.dtype | int | float | str | tuple | list | dict)
            or is_run_time(owner)
        ):
            return getattr(owner, name)
        return self.guards.read(getattr, owner, name)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.locate(node)
        return self.attribute(owner, node.attr)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Traced):
            return owner[key]  # type: ignore[index]
        if isinstance(key, Scalar) and isinstance(owner, tuple | list) and owner:
            try:
                return arithmetic.pick(owner, key, "a tuple", _choose)
            except Mismatch as mismatch:
                raise KernelError(
                    f"the item {mismatch}; unroll the loop with cube.unroll"
                ) from None
        if is_run_time(key):
            raise KernelError(
                f"this {type(owner).__name__} cannot be indexed at run time; pass it as an argument"
            )
        if isinstance(owner, tuple | list | dict | str | range | np.ndarray):
            return owner[key]
        return self.guards.read(operator.getitem, owner, key)

    def _Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.locate(node)
        return self.item(owner, key)

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(
            *(each and self.evaluate(each) for each in (node.lower, node.upper, node.step))
        )

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._all(node.elts))

    def _List(self, node: ast.List) -> list[Any]:
        return self._all(node.elts)

    def _Dict(self, node: ast.Dict) -> dict[Any, Any]:
        pairs = zip(node.keys, node.values, strict=True)
        return {
            self.evaluate(key) if key else self.refuse(node): self.evaluate(x) for key, x in pairs
        }

    def _BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        self.locate(node)
        return OPERATORS[type(node.op)](left, right)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.evaluate(node.operand)
        return (
            _negated(as_condition(value))
            if isinstance(node.op, ast.Not)
            else OPERATORS[type(node.op)](value)
        )

    def choose(self, test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Only the chosen expression runs."""
        b, condition = self.b, as_condition(test)
        if isinstance(condition, bool):
            return chosen() if condition else otherwise()
        join, before, start = Join(b, self.names), self.names, len(b.statements)
        for arm, branch in ((chosen, b.when(condition.value)), (otherwise, b.otherwise())):
            self.names = dict(before)
            with branch:
                value = arm()
                join.arrive({**self.names, _RESULT: value}, jumps=False)
        work = [each for arm in walk.bodies(b.statements[start]) for each in arm[:-1]]
        results = [names[_RESULT] for _, names, _ in join.edges]
        is_plain = all(names.get(k) is x for _, names, _ in join.edges for k, x in before.items())
        is_plain &= all(len(names) == len(before) + 1 for _, names, _ in join.edges)
        if is_plain and len(work) < 32 and all(isinstance(each, walk.PURE) for each in work):
            # Neither can fail, so both are worked out and no branch is needed.
            b.statements[start:], self.names = work, before
            try:
                return _choose(condition, *results)
            except Mismatch as mismatch:
                raise KernelError(f"{_RESULT} {mismatch}") from None
        self.names = join.close() or {}
        return known(_RESULT, self.names.pop(_RESULT))

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(
            self.evaluate(node.test),
            lambda: self.evaluate(node.body),
            lambda: self.evaluate(node.orelse),
        )

    def _BoolOp(self, node: ast.BoolOp, first: int = 0) -> Any:
        value = self.evaluate(node.values[first])
        if first + 1 == len(node.values):
            return value
        arms = lambda: self._BoolOp(node, first + 1), lambda: value
        return self.choose(value, *arms[:: 1 if isinstance(node.op, ast.And) else -1])

    def _Compare(self, node: ast.Compare, first: int = 0, left: Any = MISSING) -> Any:
        left = self.evaluate(node.left) if left is MISSING else left
        right, kind = self.evaluate(node.comparators[first]), type(node.ops[first])
        if kind in OPERATORS:
            result = OPERATORS[kind](left, right)
        else:
            is_known = not is_run_time([left, right])
            found = (
                left in right
                if is_known
                else natives.call(any, [[left == x for x in bounded(right)]], {}, self.guards)
            )
            result = found if kind is ast.In else _negated(as_condition(found))
        if first + 1 == len(node.ops):
            return result
        return self.choose(result, lambda: self._Compare(node, first + 1, right), lambda: False)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        found: list[Any] = []
        for each in node.values:
            if not isinstance(each, ast.FormattedValue):
                found.append(self.evaluate(each))
                continue
            value, spec = (
                self.evaluate(each.value),
                self.evaluate(each.format_spec) if each.format_spec else "",
            )
            is_repr = each.conversion == ord("r") and not is_run_time(value)
            found += printing.parts_of(repr(value) if is_repr else value, spec)
        return (
            "".join(found)
            if all(isinstance(x, str) for x in found)
            else printing.Formatted(tuple(found))
        )

    def _generate(self, element: ast.expr, loops: Sequence[ast.comprehension]) -> Iterator[Any]:
        if not loops:
            yield self.evaluate(element)
            return
        for item in bounded(self.evaluate(loops[0].iter)):
            self.assign(loops[0].target, item)
            if all(self.evaluate(test) for test in loops[0].ifs):
                yield from self._generate(element, loops[1:])

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        outer, self.names = self.names, dict(self.names)
        found = list(self._generate(node.elt, node.generators))
        self.names = outer
        return found

    _GeneratorExp = _ListComp

    def _Lambda(self, node: Definition) -> Closure:
        defaults = [*node.args.defaults, *(each for each in node.args.kw_defaults if each)]
        return Closure(node, self, tuple(map(self.evaluate, defaults)))

    def _Call(self, node: ast.Call) -> Any:
        place = changed = None
        if isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            place = self.place(node.func.value)
            if isinstance(owner := place.get(), list | dict | set | Vector):
                owner = changed = self._own_copy(owner)
            callee = self.attribute(owner, node.func.attr)
        else:
            callee = self.evaluate(node.func)
        arguments, options = self._all(node.args), dict[str, Any]()
        for each in node.keywords:
            options.update(
                {each.arg: self.evaluate(each.value)} if each.arg else self.evaluate(each.value)
            )
        self.locate(node)
        if isinstance(callee, MethodType) and isinstance(callee.__func__, Function):
            arguments, callee = [callee.__self__, *arguments], callee.__func__
        if (
            isinstance(callee, FunctionType)
            and callee.__name__ == "<lambda>"
            and not natives.is_ours(callee)
        ):
            callee = Function(callee)
        if isinstance(callee, Function | Closure):
            result = self.inline(callee, arguments, options)
            self.locate(node)
            return result
        result = natives.call(callee, arguments, options, self.guards)
        if place and changed is not None:
            place.set(changed)
        return result

    def _own_copy(self, value: Any) -> Any:
        """Each path keeps its own names, so a change goes to a copy, which nothing may share."""
        frames: list[Expressions] = [self]
        while frames[-1].caller:
            frames.append(frames[-1].caller)
        if (
            not isinstance(value, Vector)
            and _occurrences(value, [each.names for each in frames]) > 1
        ):
            raise KernelError(
                f"this {type(value).__name__} has another name too, which would not see the "
                "change; return a new one, or keep the values in a cube.Array"
            )
        return copy.copy(value)

    def place(self, node: ast.expr) -> Place:
        match node:
            case ast.Name(name):
                return Place(lambda: self.evaluate(node), lambda value: self._bind(name, value))
            case ast.Attribute(inner, name):
                outer = self.place(inner)
                return Place(
                    lambda: self.attribute(outer.get(), name),
                    lambda value: self._set_field(outer, name, value),
                )
            case ast.Subscript(inner, index):
                outer = self.place(inner)
                owner = outer.lanes() if outer.lanes else outer.get()
                key = self.evaluate(index)
                self.locate(node)
                if not isinstance(owner, Slice):
                    return Place(
                        lambda: self.item(owner, key),
                        lambda value: self._set_item(outer, key, value),
                    )
                lanes = (
                    (lambda: owner.lanes_at(key))
                    if owner.lanes and not isinstance(key, slice)
                    else None
                )
                return Place(lambda: owner[key], lambda value: owner.__setitem__(key, value), lanes)
        value = self.evaluate(node)
        return Place(lambda: value, lambda _: self.refuse(node))

    def _bind(self, name: str, value: Any) -> None:
        code = self.function.python.__code__
        is_outer = (
            name not in self.names
            and isinstance(value, list | dict | set)
            and name in code.co_names + code.co_freevars
        )
        if is_outer and name not in code.co_varnames + code.co_cellvars and not self.enclosing:
            raise KernelError(f"`{name}` lives outside the kernel, which cannot change it")
        for origin in getattr(value, "origins", ()) if isinstance(value, Traced) else ():
            origin.name = origin.name or name
        self.names[name] = value

    def _set_item(self, outer: Place, key: Any, value: Any) -> None:
        if not isinstance(owner := outer.get(), list | dict | Vector):
            raise KernelError(
                f"a kernel cannot assign to an item of {owner!r:.60}; pass it as an argument"
            )
        twin = self._own_copy(owner)
        if isinstance(twin, list) and isinstance(key, Scalar):
            twin[:] = arithmetic.replaced(twin, key, value, "a list")
        else:
            twin[key] = value
        outer.set(twin)

    def _set_field(self, outer: Place, name: str, value: Any) -> None:
        fields = parts(owner := outer.get()) or {}
        if (
            name not in fields
            or isinstance(owner, Traced)
            or not is_run_time(list(vars(owner).values()))
        ):
            raise KernelError(f"a kernel cannot assign to `{name}` of {owner!r:.60}")
        outer.set(rebuilt(self._own_copy(owner), {name: value}))

    def assign(self, target: ast.expr, value: Any) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return self.place(target).set(value)
        items, targets = list(bounded(value)), list(target.elts)
        for at, each in enumerate(targets):
            if isinstance(each, ast.Starred) and (end := len(items) - len(targets) + at + 1) >= at:
                items[at:end], targets[at] = [items[at:end]], each.value
        if len(items) != len(targets):
            raise KernelError(f"{len(items)} values cannot be assigned to {len(targets)} targets")
        for each, item in zip(targets, items, strict=True):
            self.assign(each, item)


def _negated(condition: bool | Scalar) -> Any:
    return not condition if isinstance(condition, bool) else ~condition


def _choose(condition: Scalar, chosen: Any, otherwise: Any) -> Any:
    return combine(
        [chosen, otherwise],
        lambda pair: pair[0] if pair[0] is pair[1] else arithmetic.select(condition, *pair),
    )
