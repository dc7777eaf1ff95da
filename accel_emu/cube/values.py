"""`Scalar` and `Vector`: the numbers that a kernel knows only when it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np

from accel_emu.cube import types
from accel_emu.cube.tracer import Tracer, current
from accel_emu.errors import KernelError
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import Constant
from accel_emu.layout.dtypes import DType

_MOST_LANES = 256


def _arithmetic() -> Any:
    from accel_emu.cube import arithmetic  # it is written on the classes below

    return arithmetic


def _operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not (is_number(other) or isinstance(other, Vector)):
            return NotImplemented
        return _arithmetic().binary(name, *((other, self) if swapped else (self, other)))

    return method


class Traced:
    """Anything that exists only inside a kernel."""

    __array_ufunc__ = None  # so that a NumPy scalar leaves an operation to this side
    run_time_fields: ClassVar[tuple[str, ...]] = ()  # those that may differ between two paths

    @property
    def builder(self) -> Tracer:
        return current()


class Arithmetic(Traced):
    dtype: DType

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", True)
    __floordiv__, __rfloordiv__ = _operator("div"), _operator("div", True)
    __mod__, __rmod__ = _operator("rem"), _operator("rem", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__ = less_than = _operator("lt")
    __le__ = less_equal = _operator("le")
    __gt__ = greater_than = _operator("lt", True)
    __ge__ = greater_equal = _operator("le", True)
    __eq__ = equal = _operator("eq")
    __ne__ = not_equal = _operator("ne")
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return elementwise(_arithmetic().negate, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return elementwise(_arithmetic().absolute, self)

    def __invert__(self) -> Any:
        return elementwise(_arithmetic().invert, self)

    def __bool__(self) -> NoReturn:
        raise KernelError(
            "this needs a value that is known when the kernel is compiled, but this one is known "
            "only when it runs; pass it as a cube.Constexpr"
        )

    __index__ = __int__ = __float__ = __bool__

    def select(self, chosen: Any, otherwise: Any) -> Any:
        return _arithmetic().select(self, chosen, otherwise)

    def cast(self, dtype: Any) -> Any:
        return _arithmetic().cast(self, dtype)

    astype = cast

    def reinterpret(self, dtype: Any) -> Any:
        return _arithmetic().reinterpret(self, dtype)


class Scalar(Arithmetic):
    """An integer also knows bounds on itself, which spare it checks.

    A weak one stands for a Python number, and takes the type of what it meets.
    """

    def __init__(
        self,
        value: Value,
        dtype: DType,
        bounds: tuple[int, int] | None = None,
        is_weak: bool = False,
    ) -> None:
        if bounds is None or not types.holds(dtype, *bounds):
            bounds = types.limits(dtype)
        elif bounds[0] == bounds[1]:
            value = Value(value.builder, Constant(value.type, bounds[0]))
        self.value, self.dtype, self.is_weak = value, dtype, is_weak
        self.low, self.high = bounds

    @property
    def is_float(self) -> bool:
        return types.is_float(self.dtype)

    def constant(self) -> Any:
        """Its value if that is known already, else None."""
        operand = self.value.operand
        if not isinstance(operand, Constant):
            return None
        if self.is_float and operand.type.kind != "f":
            return float(np.array(operand.value, f"u{self.dtype.itemsize}").view(self.dtype))
        return bool(operand.value) if self.dtype == types.boolean else operand.value

    def as_index(self) -> "Scalar":
        """The integer, in a type that holds an index."""
        if self.is_float or self.dtype == types.boolean:
            raise KernelError(f"an index must be an integer, not {types.name(self.dtype)}")
        dtype = types.promote(self.dtype, self.builder.index_type)
        index: Scalar = self.cast(dtype if dtype.kind == "i" else "i64")
        return index

    def vector_size(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> NoReturn:
        raise KernelError(f"{self} is a scalar, so it cannot be indexed")

    def __repr__(self) -> str:
        return f"a run-time {types.name(self.dtype)}"


@dataclass(eq=False, init=False, repr=False)
class Vector(Arithmetic):
    """A few scalars of one type. It is a value: changing one changes no other name's."""

    items: tuple[Scalar, ...]
    run_time_fields = ("items",)

    def __init__(self, items: Any, dtype: Any = None) -> None:
        items = tuple(items)
        check_vector_size(len(items))
        common = _arithmetic().common_type(items)[0] if dtype is None else dtype
        self.items = tuple(_arithmetic().cast(each, common) for each in items)

    @classmethod
    def new(cls, value: Any, size: int, dtype: Any = None) -> "Vector":
        return cls([value] * check_vector_size(size), dtype)

    @classmethod
    def zeroed(cls, dtype: Any, size: int) -> "Vector":
        return cls.new(0, size, dtype)

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.items[0].dtype

    def size(self) -> int:
        return len(self.items)

    vector_size = __len__ = size

    def constant(self) -> tuple[Any, ...] | None:
        known = tuple(each.constant() for each in self.items)
        return None if None in known else known

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Vector(self.items[index])
        return _arithmetic().pick(self.items, index, "a vector")

    extract = __getitem__

    def insert(self, index: Any, value: Any) -> None:
        self.items = _arithmetic().replaced(self.items, index, scalar_as(value, self.dtype))

    __setitem__ = insert

    def __repr__(self) -> str:
        return f"a vector of {len(self.items)} {types.name(self.dtype)}"


def known_integer(value: Any, name: str, least: int = 0) -> int:
    """An integer that must be known when the kernel is compiled."""
    number = value.constant() if isinstance(value, Scalar) else value
    if isinstance(value, Scalar) and number is None:
        raise KernelError(
            f"{name} must be known when the kernel is compiled; pass a cube.Constexpr"
        )
    if not isinstance(number, int | np.integer) or number < least:
        raise KernelError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(number)


def check_vector_size(size: Any) -> int:
    if (number := known_integer(size, "a vector's size", 1)) > _MOST_LANES:
        raise KernelError(
            f"a vector has at most {_MOST_LANES} elements, not {size}; use cube.Array"
        )
    return number


def is_number(value: Any) -> bool:
    is_numpys = isinstance(value, np.generic) and not isinstance(value, np.character)
    return is_numpys or isinstance(value, Scalar | int | float)


def scalar_as(value: Any, dtype: DType) -> Scalar:
    """A value on its way into memory or a vector. A Python integer must fit."""
    if isinstance(value, Vector) and len(value) == 1:
        value = value.items[0]
    if not is_number(value):
        raise KernelError(f"this takes one {types.name(dtype)}, not {value!r}")
    scalar: Scalar = _arithmetic().coerce(value, dtype)
    return scalar


def elementwise(function: Callable[..., Scalar], *operands: Any) -> Any:
    """A scalar, or a vector of one element, stands for each element of a longer vector."""
    sizes = {len(each) for each in operands if isinstance(each, Vector)}
    if not sizes:
        return function(*operands)
    if len(sizes - {1}) > 1:
        raise KernelError(f"vectors of sizes {sorted(sizes)} cannot be combined")
    columns = [each.items if isinstance(each, Vector) else (each,) for each in operands]
    return Vector(function(*(each[n % len(each)] for each in columns)) for n in range(max(sizes)))
