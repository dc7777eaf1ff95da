"""Builds kernels with Python's operators."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from accel_emu.errors import Site
from accel_emu.ir import nodes
from accel_emu.ir.nodes import I64, Constant, Kernel, Operand, Pointer, Register, Type
from accel_emu.ir.ops import OPERATIONS

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def _operator(
    name: str, swapped: bool = False, identity: int | None = None
) -> Callable[["Value", Number], "Value"]:
    def method(self: "Value", other: Number) -> "Value":
        if isinstance(other, int) and other == identity and self.type.kind != "f":
            return self
        return self.builder.compute(name, *((other, self) if swapped else (self, other)))

    return method


class Value:
    """An operand that records the operations on it. Python numbers take its type."""

    def __init__(self, builder: "Builder", operand: Operand) -> None:
        self.builder, self.operand, self.type = builder, operand, operand.type

    __add__ = __radd__ = _operator("add", identity=0)
    __sub__, __rsub__ = _operator("sub", identity=0), _operator("sub", swapped=True)
    __mul__ = __rmul__ = _operator("mul", identity=1)
    __floordiv__, __mod__ = _operator("div", identity=1), _operator("rem")
    __lshift__, __rshift__ = _operator("shl", identity=0), _operator("shr", identity=0)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    equals = _operator("eq")

    def __divmod__(self, other: Index) -> tuple["Value", "Value"]:
        """Of numbers that are not negative."""
        unsigned = Type("u", self.type.bits)
        left = self.bitcast(unsigned)
        right = other.bitcast(unsigned) if isinstance(other, Value) else other
        scalar = self.type.vector(1)
        return (left // right).bitcast(scalar), (left % right).bitcast(scalar)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is built")

    def select(self, chosen: Number, otherwise: Number) -> "Value":
        return self.builder.compute("select", self, chosen, otherwise)

    def minimum(self, other: Number) -> "Value":
        return (self < other).select(self, other)

    def maximum(self, other: Number) -> "Value":
        return (self > other).select(self, other)

    def convert(self, scalar: Type) -> "Value":
        target = scalar.vector(self.type.lanes)
        if target == self.type:
            return self
        return self.builder.define(target, lambda result: nodes.Convert(result, self.operand))

    def bitcast(self, scalar: Type) -> "Value":
        """The same bits as lanes of `scalar`, lowest bits first."""
        target = scalar.vector(self.type.bits * self.type.lanes // scalar.bits)
        if target == self.type:
            return self
        return self.builder.define(target, lambda result: nodes.Bitcast(result, self.operand))

    def splat(self, lanes: int) -> "Value":
        return self.builder.shuffle([self], [0] * lanes)


class Builder:
    def __init__(self) -> None:
        self.kernel = Kernel()
        self.item = Value(self, self.kernel.item)
        self.site: Site | None = None  # attached to the statements that follow
        self._block = self.kernel.body
        self._names = (f"v{number}" for number in itertools.count())

    def pointer(self) -> Pointer:
        pointer = Pointer(next(self._names))
        self.kernel.parameters.append(pointer)
        return pointer

    def scalar(self) -> Value:
        register = Register(I64, next(self._names))
        self.kernel.parameters.append(register)
        return Value(self, register)

    def local(self, nbytes: int) -> Pointer:
        pointer = Pointer(next(self._names))
        self.kernel.locals[pointer] = nbytes
        return pointer

    def constant(self, type: Type, number: Number) -> Value:
        """`number` as a value. One that is a value already must have this type."""
        if not isinstance(number, Value):
            return Value(self, Constant(type, number))
        if number.type != type:
            raise TypeError(f"expected a value of {type}, not of {number.type}")
        return number

    def emit(self, statement: nodes.Statement) -> None:
        statement.site = self.site
        self._block.append(statement)

    def define(self, type: Type, statement: Callable[[Register], nodes.Statement]) -> Value:
        result = Register(type, next(self._names))
        self.emit(statement(result))
        return Value(self, result)

    def compute(self, name: str, *arguments: Number) -> Value:
        type = next(each.type for each in reversed(arguments) if isinstance(each, Value))
        boolean = Type("b", 1, type.lanes)
        types = [boolean, type, type] if name == "select" else [type] * len(arguments)
        operands = tuple(self.constant(t, a).operand for t, a in zip(types, arguments, strict=True))
        result = boolean if OPERATIONS[name].gives_boolean else type
        return self.define(result, lambda register: nodes.Compute(register, name, operands))

    def shuffle(self, values: Sequence[Value], picks: Sequence[int]) -> Value:
        type = values[0].type
        if list(picks) == list(range(type.lanes)):
            return values[0]
        operands = tuple(self.constant(type, value).operand for value in values)
        return self.define(
            type.vector(len(picks)), lambda result: nodes.Shuffle(result, operands, tuple(picks))
        )

    def _index(self, number: Index) -> Operand:
        return self.constant(I64, number).operand

    def load(self, type: Type, pointer: Pointer, offset: Index, alignment: int = 1) -> Value:
        at = self._index(offset)
        return self.define(type, lambda result: nodes.Load(result, pointer, at, alignment))

    def store(
        self,
        pointer: Pointer,
        offset: Index,
        value: Value,
        alignment: int = 1,
        streaming: bool = False,
    ) -> None:
        self.emit(nodes.Store(pointer, self._index(offset), value.operand, alignment, streaming))

    def atomic_xor(self, pointer: Pointer, offset: Index, value: Value) -> None:
        self.emit(nodes.AtomicXor(pointer, self._index(offset), value.operand))

    def prefetch(self, pointer: Pointer, offset: Index) -> None:
        self.emit(nodes.Prefetch(pointer, self._index(offset)))

    @contextmanager
    def _inside(self, block: list[nodes.Statement]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    @contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        counter = Register(I64, next(self._names))
        loop = nodes.For(counter, self._index(start), self._index(stop), step, [])
        self.emit(loop)
        with self._inside(loop.body):
            yield Value(self, counter)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        branch = nodes.If(condition.operand, [], [])
        self.emit(branch)
        with self._inside(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just ended."""
        branch = self._block[-1]
        if not isinstance(branch, nodes.If):
            raise TypeError("`otherwise` must follow `when`")
        with self._inside(branch.otherwise):
            yield
