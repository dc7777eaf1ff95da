"""Builds kernels with Python's operators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from accel_emu.errors import Site
from accel_emu.ir import nodes
from accel_emu.ir.nodes import I64, Constant, Kernel, Operand, Pointer, Register, Statement, Type
from accel_emu.ir.ops import OPERATIONS

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"
Address: TypeAlias = "Pointer | Value"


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
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swapped=True)
    equals, minimum, maximum = _operator("eq"), _operator("min"), _operator("max")

    def __invert__(self) -> "Value":
        return self ^ -1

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

    def apply(self, name: str, *others: Number) -> "Value":
        return self.builder.compute(name, self, *others)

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
        if isinstance(self.operand, Constant) and self.type.lanes == 1:
            return Value(self.builder, Constant(self.type.vector(lanes), self.operand.value))
        return self.builder.shuffle([self], [0] * lanes)

    def extract(self, lane: Index) -> "Value":
        at = lane.operand if isinstance(lane, Value) else Constant(I64, lane)
        return self.builder.define(
            self.type.vector(1), lambda result: nodes.Extract(result, self.operand, at)
        )


class Variable:
    """A value that can be assigned again."""

    def __init__(self, builder: "Builder", register: Register) -> None:
        self.builder, self.register, self.type = builder, register, register.type

    def get(self) -> Value:
        return Value(self.builder, self.register).apply("copy")

    def set(self, number: Number) -> None:
        value = self.builder.constant(self.type, number)
        self.builder.emit(nodes.Assign(self.register, value.operand))


def _base(address: Address) -> nodes.Base:
    return address.operand if isinstance(address, Value) else address


class Builder:
    def __init__(self, prefix: str = "v") -> None:
        """A pass that adds to a kernel gives its names another prefix."""
        self.kernel = Kernel()
        self.item = Value(self, self.kernel.item)
        self.site: Site | None = None  # attached to the statements that follow
        self.statements = self.kernel.body  # the list that is being added to
        self.names, self._prefix = 0, prefix

    def name(self) -> str:
        self.names += 1
        return f"{self._prefix}{self.names}"

    def pointer(self) -> Pointer:
        pointer = Pointer(self.name())
        self.kernel.parameters.append(pointer)
        return pointer

    def variable(self, type: Type, start: Number = 0) -> Variable:
        register = Register(type, self.name())
        self.kernel.variables[register.name] = register
        self.emit(nodes.Declare(register, self.constant(type, start).operand))
        return Variable(self, register)

    def scalar(self) -> Value:
        register = Register(I64, self.name())
        self.kernel.parameters.append(register)
        return Value(self, register)

    def local(self, nbytes: int) -> Pointer:
        pointer = Pointer(self.name())
        self.kernel.locals[pointer] = nbytes
        return pointer

    def constant(self, type: Type, number: "Number | tuple[int, ...]") -> Value:
        """`number` as a value. One that is a value already must have this type."""
        if not isinstance(number, Value):
            return Value(self, Constant(type, number))
        if number.type != type:
            raise TypeError(f"expected a value of {type}, not of {number.type}")
        return number

    def emit(self, statement: nodes.Statement) -> None:
        statement.site = self.site
        self.statements.append(statement)

    def define(self, type: Type, statement: Callable[[Register], nodes.Statement]) -> Value:
        result = Register(type, self.name())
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

    def _offset(self, number: Index) -> Operand:
        is_vector = isinstance(number, Value) and number.type.lanes > 1
        return number.operand if isinstance(number, Value) and is_vector else self._index(number)

    def load(
        self,
        type: Type,
        pointer: Address,
        offset: Index,
        alignment: int = 1,
        mask: Value | None = None,
    ) -> Value:
        place = _base(pointer), self._offset(offset), alignment
        active = None if mask is None else mask.operand
        return self.define(type, lambda result: nodes.Load(result, *place, active))

    def store(
        self,
        pointer: Address,
        offset: Index,
        value: Value,
        alignment: int = 1,
        streaming: bool = False,
        mask: Value | None = None,
    ) -> None:
        place, active = (
            (_base(pointer), self._offset(offset)),
            None if mask is None else mask.operand,
        )
        self.emit(nodes.Store(*place, value.operand, alignment, streaming, active))

    def atomic(
        self, operation: str, type: Type, pointer: Address, offset: Index, *values: Number
    ) -> Value:
        place = _base(pointer), self._index(offset)
        operands = tuple(self.constant(type, value).operand for value in values)
        return self.define(type, lambda result: nodes.Atomic(result, operation, *place, operands))

    def prefetch(self, pointer: Address, offset: Index) -> None:
        self.emit(nodes.Prefetch(_base(pointer), self._index(offset)))

    def address(self, pointer: Pointer) -> Value:
        return self.define(I64, lambda result: nodes.AddressOf(result, pointer))

    def call(self, function: Index, *arguments: Index) -> Value:
        target, words = self._index(function), tuple(map(self._index, arguments))
        return self.define(I64, lambda result: nodes.Call(result, target, words))

    @contextmanager
    def inside(self, statements: list[Statement]) -> Iterator[None]:
        outer, self.statements = self.statements, statements
        try:
            yield
        finally:
            self.statements = outer

    @contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        counter = Register(I64, self.name())
        loop = nodes.For(counter, self._index(start), self._index(stop), step, [])
        self.emit(loop)
        with self.inside(loop.body):
            yield Value(self, counter)

    @contextmanager
    def block(self) -> Iterator[str]:
        """Gives the label for `leave`."""
        block = nodes.Block(self.name(), [])
        self.emit(block)
        with self.inside(block.body):
            yield block.label

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop. Gives the label that leaves it."""
        with self.block() as label:
            loop = nodes.Loop([])
            self.emit(loop)
            with self.inside(loop.body):
                yield label

    def leave(self, label: str, condition: Value | None = None) -> None:
        if condition is None:
            self.emit(nodes.Leave(label))
        else:
            self.emit(nodes.If(condition.operand, [nodes.Leave(label, site=self.site)], []))

    @contextmanager
    def when(
        self, condition: Value, is_rare: bool = False, is_users: bool = False
    ) -> Iterator[None]:
        branch = nodes.If(condition.operand, [], [], is_rare, is_users)
        self.emit(branch)
        with self.inside(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just ended."""
        branch = self.statements[-1]
        if not isinstance(branch, nodes.If):
            raise TypeError("`otherwise` must follow `when`")
        with self.inside(branch.otherwise):
            yield
