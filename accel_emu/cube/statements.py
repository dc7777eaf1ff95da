"""Traces a function's statements. A branch or a loop whose course is known now leaves no trace."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accel_emu.cube import printing
from accel_emu.cube.expressions import Closure, Expressions
from accel_emu.cube.guards import Guards
from accel_emu.cube.joins import Carried, Join, Names, known
from accel_emu.cube.loops import Counter, Numbered, Range
from accel_emu.cube.scopes import Scope
from accel_emu.cube.slices import Slice
from accel_emu.cube.source import Function
from accel_emu.cube.tracer import Tracer
from accel_emu.cube.values import Scalar, elementwise, scalar_as
from accel_emu.errors import EmulatorError, KernelAssertionError, KernelError
from accel_emu.ir import nodes, spins
from accel_emu.ir.cube_nodes import EXIT, MOST_FACTS

_MOST_DEPTH, _MOST_TRIES, _MOST_VALUES = 32, 12, 400_000
_RETURNED, _LENT = "the returned value", "self"


class Frame(Expressions):
    """Each method for a statement gives whether any path goes on past it."""

    def __init__(
        self,
        b: Tracer,
        guards: Guards,
        function: Function,
        names: Names,
        caller: "Frame | None" = None,
        enclosing: Scope | None = None,
    ) -> None:
        self.b, self.guards, self.function, self.names = b, guards, function, names
        self.caller, self.enclosing = caller, enclosing
        self._depth: int = caller._depth + 1 if caller else 0
        self._returns: Join | None = None  # a kernel has none
        self._loops: list[tuple[Join, Join]] = []  # where `break` and `continue` go

    def inline(
        self, callee: Function | Closure, arguments: list[Any], options: Names, lends: bool = False
    ) -> tuple[Any, Any]:
        if self._depth >= _MOST_DEPTH:
            raise KernelError(
                f"calls are inlined, so a recursion must end within {_MOST_DEPTH} calls on values "
                "that are known when the kernel is compiled; write it as a loop"
            )
        if isinstance(callee, Closure):
            definition, function, enclosing = callee.definition, callee.frame.function, callee.frame
            signature = _signature(callee)
        else:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self.guards.read(getattr, callee.python, name)
            definition, function, enclosing = callee.source.definition, callee, None
            signature = inspect.signature(callee.python)
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        frame = Frame(self.b, self.guards, function, dict(bound.arguments), self, enclosing)
        frame._returns = returns = Join(self.b, {})
        frame.lent, body = next(iter(bound.arguments)) if lends else None, definition.body
        if frame.body(
            body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
        ):
            returns.arrive(frame._results(None), jumps=False)
        if (names := returns.close()) is None:
            raise _NeverReturns
        return known(_RETURNED, names[_RETURNED]), known(f"`{frame.lent}`", names[_LENT])

    def _results(self, value: Any) -> Names:
        return {_RETURNED: value, _LENT: self.names.get(self.lent or "")}

    def body(self, statements: Sequence[ast.stmt]) -> bool:
        for statement in statements:
            self.locate(statement)
            try:
                if self.b.names > _MOST_VALUES:
                    raise KernelError("the kernel is too large to compile; unroll and inline less")
                if not getattr(self, f"_{type(statement).__name__}", self.refuse)(statement):
                    return False
            except _NeverReturns:
                return False
            except Exception as error:
                raise self._placed(error, statement) from None
        return True

    def _placed(self, error: Exception, statement: ast.stmt) -> Exception:
        """The error, at the innermost line of kernel code."""
        if hasattr(error, "source_line"):
            return error
        if not isinstance(error, EmulatorError):
            error = KernelError(f"{type(error).__name__}: {error}")
        site, source = self.b.site, self.function.source
        if (
            not site
            or site.file != source.file
            or not statement.lineno <= site.line <= (statement.end_lineno or 0)
        ):
            self.locate(statement)
        error.site = self.b.site or error.site
        vars(error)["source_line"] = line = source.quote(error.site.line)
        error.message += f"\n    {line}"
        return error

    def _Pass(self, node: ast.Pass) -> bool:
        return True

    def _Expr(self, node: ast.Expr) -> bool:
        self.evaluate(node.value)
        return True

    def _Assign(self, node: ast.Assign) -> bool:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)
        return True

    def _AnnAssign(self, node: ast.AnnAssign) -> bool:
        if node.value:
            value, dtype = self.evaluate(node.value), None
            with contextlib.suppress(Exception):  # Python never evaluates it, so it may be anything
                dtype = self.evaluate(node.annotation)
            self.assign(
                node.target,
                elementwise(lambda x: scalar_as(x, dtype), value)
                if isinstance(dtype, np.dtype)
                else value,
            )
        return True

    def _AugAssign(self, node: ast.AugAssign) -> bool:
        place = self.place(node.target)
        old, value = place.get(), self.evaluate(node.value)
        self.locate(node)
        old = (
            self._own_copy(old) if isinstance(old, list) else old
        )  # Python would change it in place
        place.set(self.operate(node.op, old, value))
        return True

    def _FunctionDef(self, node: ast.FunctionDef) -> bool:
        if any(self.evaluate(each) is not Function for each in node.decorator_list):
            self.refuse(node)
        self.names[node.name] = self._Lambda(node)
        return True

    def _Assert(self, node: ast.Assert) -> bool:
        holds = self.condition(self.evaluate(node.test))
        if holds is True:
            return True
        text = self.evaluate(node.msg) if node.msg else f"`{ast.unparse(node.test)}` is false"
        render, bits = printing.compose(printing.parts_of(text))
        if len(bits) > MOST_FACTS:
            raise KernelError(f"an assert's message can show at most {MOST_FACTS} run-time values")
        self.b.refuse_where(
            holds is False or ~holds, lambda *words: KernelAssertionError(render(words)), *bits
        )
        return holds is not False

    def _Return(self, node: ast.Return) -> bool:
        value = node.value and self.evaluate(node.value)
        if self._returns:
            self._returns.arrive(self._results(value))
        elif value is None:
            self.b.leave(EXIT)
        else:
            raise KernelError("a kernel returns nothing; write its results to a tensor")
        return False

    def _Break(self, node: ast.Break) -> bool:
        self._loops[-1][0].arrive(self.names)
        return False

    def _Continue(self, node: ast.Continue) -> bool:
        self._loops[-1][1].arrive(self.names)
        return False

    def _close(self, join: Join, goes_on: bool = False) -> bool:
        if goes_on:
            join.arrive(self.names, jumps=False)
        names = join.close()
        self.names = names or {}
        return names is not None

    def _If(self, node: ast.If) -> bool:
        b, condition = self.b, self.condition(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.body(node.body if condition else node.orelse)
        join, before = Join(b, self.names), self.names
        self.locate(node)
        for statements, branch in (
            (node.body, b.when(condition.value, is_users=True)),
            (node.orelse, b.otherwise()),
        ):
            self.names = dict(before)
            with branch:
                if self.body(statements):
                    join.arrive(self.names, jumps=False)
        return self._close(join)

    def _pass(self, node: ast.For | ast.While, end: Join) -> bool:
        again = Join(self.b, self.names)
        self._loops.append((end, again))
        goes_on = self.body(node.body)
        self._loops.pop()
        self.locate(node)
        return self._close(again, goes_on)

    def _For(self, node: ast.For) -> bool:
        items = self.evaluate(node.iter)
        if isinstance(items, range) and items and isinstance(node.target, ast.Name):
            self.names[node.target.id] = items[0]  # it is sure to be assigned
        if isinstance(items, Numbered):
            return self._loop(
                node,
                Range(0, items.items.len()),
                lambda index: (items.start + index, items.items[index]),
            )
        if isinstance(items, range | Range):
            return self._loop(node, items, lambda index: index)
        if isinstance(items, Slice):
            return self._loop(node, Range(0, items.len()), items.__getitem__)
        end = Join(self.b, self.names)
        for item in self.items(items):
            self.assign(node.target, item)
            if not self._pass(node, end):
                return self._close(end)
        return self._close(end, self.body(node.orelse))

    def _While(self, node: ast.While) -> bool:
        return self._loop(node, None, lambda index: index)

    def _loop(
        self, node: ast.For | ast.While, steps: range | Range | None, item: Callable[[Scalar], Any]
    ) -> bool:
        b, carried = self.b, Carried(self.b, self.names, _assigned(node))
        joins = [each for pair in self._loops for each in pair] + [self._returns] * bool(
            self._returns
        )
        roll_back, arrivals, before = b.checkpoint(), [len(x.edges) for x in joins if x], self.names
        for _ in range(_MOST_TRIES):
            end = Join(b, before)
            loop, counter = nodes.Loop(carried.declare()), None if steps is None else Counter(steps)
            self.names = dict(carried.names)
            with b.inside(loop.body):
                goes_on = self._enter(node, end, counter, item) and self._pass(node, end)
                is_settled = carried.carry(self.names if goes_on else None)
                if counter and goes_on:
                    counter.end_pass()
            if is_settled:
                break
            roll_back()
            for join, count in zip(filter(None, joins), arrivals, strict=True):
                del join.edges[count:]
        else:
            raise KernelError(
                "the types of this loop's variables keep changing; cast their first values"
            )
        loop.trips = counter.trips if counter else None
        if goes_on and (not counter or len(end.edges) > 1) and spins.is_spin(loop.body):
            spins.mark(b, loop, b.place())
        b.emit(loop)
        return self._close(end)

    def _enter(
        self,
        node: ast.For | ast.While,
        end: Join,
        counter: Counter | None,
        item: Callable[[Scalar], Any],
    ) -> bool:
        """The test at the start of a pass."""
        more, index = counter.begin_pass() if counter else (self.evaluate(node.test), None)  # type: ignore[union-attr]
        if (condition := self.condition(more)) is not True:
            names, self.names = self.names, dict(self.names)
            is_over = self.b.constant(nodes.BOOL, 1) if condition is False else ~condition.value
            with self.b.when(is_over, is_users=True):
                if self.body(node.orelse):
                    end.arrive(self.names)
            self.names = names
        if condition is False:
            return False
        if isinstance(node, ast.For) and index is not None:
            self.assign(node.target, item(index))
        return True


class _NeverReturns(Exception):
    """No path goes on past a call."""


def _assigned(loop: ast.For | ast.While) -> set[str]:
    """A guess at the names that a loop changes. A miss costs another try."""
    found = set()
    for node in ast.walk(loop):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            while isinstance(node, ast.Subscript):
                node = node.value
            found.add(getattr(node, "id", ""))
    return found


def _signature(closure: Closure) -> inspect.Signature:
    listed, defaults = closure.definition.args, list(closure.defaults)
    kind, empty = inspect.Parameter, inspect.Parameter.empty
    plain = [*listed.posonlyargs, *listed.args]
    found = [
        kind(
            each.arg,
            kind.POSITIONAL_OR_KEYWORD,
            default=defaults.pop(0) if at >= len(plain) - len(listed.defaults) else empty,
        )
        for at, each in enumerate(plain)
    ]
    found += [kind(listed.vararg.arg, kind.VAR_POSITIONAL)] if listed.vararg else []
    found += [
        kind(each.arg, kind.KEYWORD_ONLY, default=defaults.pop(0) if given else empty)
        for each, given in zip(listed.kwonlyargs, listed.kw_defaults, strict=True)
    ]
    return inspect.Signature(
        found + ([kind(listed.kwarg.arg, kind.VAR_KEYWORD)] if listed.kwarg else [])
    )
