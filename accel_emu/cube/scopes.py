"""The names of one call of one function, and what reads and assigns them."""

import ast
import builtins
import copy
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from accel_emu.cube import arithmetic, natives
from accel_emu.cube.guards import MISSING, Guards, cell_value
from accel_emu.cube.joins import Mismatch, Names, combine, is_run_time, known, parts, rebuilt
from accel_emu.cube.loops import bounded
from accel_emu.cube.slices import Slice
from accel_emu.cube.source import Function
from accel_emu.cube.tracer import Tracer
from accel_emu.cube.values import Scalar, Traced, Vector
from accel_emu.errors import KernelError, Site


class Place(NamedTuple):
    """The target of an assignment, whose parts have been evaluated once."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    lanes: Callable[[], Slice] | None = None  # of a vector in memory


def _occurrences(value: Any, among: Any) -> int:
    return (among is value) + sum(
        _occurrences(value, each) for each in (parts(among) or {}).values()
    )


def chosen_from(condition: Scalar, chosen: Any, otherwise: Any) -> Any:
    return combine(
        [chosen, otherwise],
        lambda pair: pair[0] if pair[0] is pair[1] else arithmetic.select(condition, *pair),
    )


class Scope:
    """`Expressions` and `statements.Frame` add the syntax."""

    b: Tracer
    guards: Guards
    function: Function
    names: Names
    enclosing: "Scope | None"  # in which a closure was made
    caller: "Scope | None"
    lent: str | None = None  # a method's `self`, whose changes go back to the caller

    def evaluate(self, node: ast.expr) -> Any:
        raise NotImplementedError

    def locate(self, node: ast.expr | ast.stmt) -> None:
        self.b.site = Site(self.function.source.file, node.lineno)

    def refuse(self, node: ast.expr | ast.stmt) -> NoReturn:
        self.locate(node)
        raise KernelError(f"Python's {type(node).__name__} cannot be compiled here")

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
            if not natives.is_ours(owner):
                self.guards.watch(type(owner))  # a property is run as it stands
            return getattr(owner, name)
        return self.guards.read(getattr, owner, name)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Traced):
            return owner[key]  # type: ignore[index]
        if isinstance(owner, MethodType):
            raise KernelError(f"{owner.__name__} is a method; call it, as in {owner.__name__}(0)")
        if isinstance(key, Scalar) and isinstance(owner, tuple | list) and owner:
            try:
                return arithmetic.pick(owner, key, "a tuple", chosen_from)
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

    def _own_copy(self, value: Any) -> Any:
        """Each path keeps its own names, so a change goes to a copy, which nothing may share."""
        frames: list[Scope] = [self]
        while frames[-1].caller:
            frames.append(frames[-1].caller)
        allowed = 1 + sum(each.lent is not None for each in frames)
        if (
            not isinstance(value, Vector)
            and _occurrences(value, [x.names for x in frames]) > allowed
        ):
            raise KernelError(
                f"this {type(value).__name__} has another name too, which would not see the "
                "change; return a new one, or keep the values in a cube.Array"
            )
        return copy.copy(value)

    def place(self, node: ast.expr) -> Place:
        """Of something that is changed, rather than assigned anew."""
        match node:
            case ast.Name(name):
                return Place(lambda: self.evaluate(node), lambda value: self._change(name, value))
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

    def _change(self, name: str, value: Any) -> None:
        if name not in self.names:
            raise KernelError(f"`{name}` lives outside this function, which cannot change it")
        self.names[name] = value

    def _bind(self, name: str, value: Any) -> None:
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
        is_frozen = getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
        if name not in fields or isinstance(owner, Traced) or is_frozen:
            raise KernelError(f"a kernel cannot assign to `{name}` of {owner!r:.60}")
        outer.set(rebuilt(self._own_copy(owner), {name: value}))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            return self._bind(target.id, value)
        if not isinstance(target, ast.Tuple | ast.List):
            return self.place(target).set(value)
        self.guards.watch(value)
        items, targets = list(bounded(value)), list(target.elts)
        for at, each in enumerate(targets):
            if isinstance(each, ast.Starred) and (end := len(items) - len(targets) + at + 1) >= at:
                items[at:end], targets[at] = [items[at:end]], each.value
        if len(items) != len(targets):
            raise KernelError(f"{len(items)} values cannot be assigned to {len(targets)} targets")
        for each, item in zip(targets, items, strict=True):
            self.assign(each, item)
