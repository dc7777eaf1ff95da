"""Evaluates a kernel's expressions. What is known now is worked out now, by Python itself."""

import ast
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from accel_emu.cube import natives, printing
from accel_emu.cube.casts import truth
from accel_emu.cube.guards import MISSING
from accel_emu.cube.joins import Join, Mismatch, Names, is_run_time, known
from accel_emu.cube.loops import bounded
from accel_emu.cube.positions import Builtin
from accel_emu.cube.scopes import Scope, chosen_from
from accel_emu.cube.source import Definition, Function
from accel_emu.cube.values import Arithmetic, Scalar, Vector
from accel_emu.errors import KernelError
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


def as_condition(value: Any) -> bool | Scalar:
    if not isinstance(value, Arithmetic):
        return bool(value)
    test = truth(value)
    return test if test.constant() is None else bool(test.constant())


class Expressions(Scope):
    def inline(
        self, callee: Function | Closure, arguments: list[Any], options: Names, lends: bool = False
    ) -> tuple[Any, Any]:
        """Gives the result and, if it `lends` its first argument, what has become of that."""
        raise NotImplementedError

    def evaluate(self, node: ast.expr) -> Any:
        return self._resolved(getattr(self, f"_{type(node).__name__}", self.refuse)(node))

    @staticmethod
    def _resolved(value: Any) -> Any:
        return value.resolve() if type(value) is Builtin else value

    def _all(self, items: Sequence[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for each in items:
            found += (
                self.items(self.evaluate(each.value))
                if isinstance(each, ast.Starred)
                else [self.evaluate(each)]
            )
        return found

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.locate(node)
        return self.attribute(owner, node.attr)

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
        return self.operate(node.op, left, right)

    def operate(self, symbol: ast.AST, *operands: Any) -> Any:
        self.guards.watch(operands)
        if (
            isinstance(symbol, ast.Is | ast.IsNot)
            and any(isinstance(x, Arithmetic) for x in operands)
            and not any(x is None for x in operands)
        ):
            raise KernelError("`is` cannot compare a value that is known only at run time; use ==")
        is_pair = all(isinstance(x, tuple) for x in operands) and is_run_time(operands)
        if is_pair and isinstance(symbol, ast.Eq | ast.NotEq):
            items = [self.operate(ast.Eq(), x, y) for x, y in zip(*operands, strict=True)]
            is_equal = as_condition(natives.call(all, [items], {}, self.guards))
            return is_equal if isinstance(symbol, ast.Eq) else _negated(is_equal)
        return OPERATORS[type(symbol)](*operands)

    def condition(self, value: Any) -> bool | Scalar:
        self.guards.watch(value)
        return as_condition(value)

    def items(self, value: Any) -> tuple[Any, ...]:
        self.guards.watch(value)
        return bounded(value)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.evaluate(node.operand)
        return (
            _negated(self.condition(value))
            if isinstance(node.op, ast.Not)
            else self.operate(node.op, value)
        )

    def choose(self, test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Only the chosen expression runs."""
        b, condition = self.b, self.condition(test)
        if isinstance(condition, bool):
            return chosen() if condition else otherwise()
        join, before, start = Join(b, self.names), self.names, len(b.statements)
        for arm, branch in (
            (chosen, b.when(condition.value, is_users=True)),
            (otherwise, b.otherwise()),
        ):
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
                return chosen_from(condition, *results)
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
            result = self.operate(node.ops[first], left, right)
        else:
            self.guards.watch([left, right])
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
        for item in self.items(self.evaluate(loops[0].iter)):
            self.assign(loops[0].target, item)
            if all(self.condition(self.evaluate(test)) for test in loops[0].ifs):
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
        if isinstance(node.func, ast.Attribute):
            place = self.place(node.func.value)
            owner = self._resolved(place.get())
            if node.func.attr in _MUTATORS and isinstance(owner, list | dict | set | Vector):
                owner = changed = self._own_copy(owner)
            self.locate(node)
            callee = self.attribute(owner, node.func.attr)
        else:
            callee = self.evaluate(node.func)
        arguments, options = self._all(node.args), dict[str, Any]()
        for each in node.keywords:
            options.update(
                {each.arg: self.evaluate(each.value)} if each.arg else self.evaluate(each.value)
            )
        self.locate(node)
        if isinstance(callee, MethodType) and isinstance(method := callee.__func__, Function):
            result, after = self.inline(method, [callee.__self__, *arguments], options, lends=True)
            self.locate(node)
            if place and after is not callee.__self__ and after is not place.get():
                place.set(after)
            return result
        if (
            isinstance(callee, FunctionType)
            and callee.__name__ == "<lambda>"
            and not natives.is_ours(callee)
        ):
            callee = Function(callee)
        if isinstance(callee, Function | Closure):
            result, _ = self.inline(callee, arguments, options)
            self.locate(node)
            return result
        result = natives.call(callee, arguments, options, self.guards)
        if place and changed is not None:
            place.set(changed)
        return result


def _negated(condition: bool | Scalar) -> Any:
    return not condition if isinstance(condition, bool) else ~condition
