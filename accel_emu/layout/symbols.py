"""Integers that remember how they were worked out, so that a recording serves other values too.

Arithmetic is noted, and each comparison becomes a condition. Any other use, such as a size, a hash
or a loop's bound, holds the recording to that one value.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_Operator = Callable[[int, int], int]


class Ledger:
    def __init__(self) -> None:
        self.is_open = True
        self.values: list[int] = []
        self.required: dict[int, int] = {}
        self._inputs: list[int] = []
        self._constants: dict[int, int] = {}
        self._steps: dict[tuple[_Operator, int, int], int] = {}

    def _add(self, value: int) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def input(self, value: int) -> Any:
        self._inputs.append(place := self._add(value))
        return Symbol(self, place)

    def place_of(self, number: "int | Symbol") -> int:
        if isinstance(number, Symbol) and number.ledger is self:
            return number.place
        if (value := operator.index(number)) not in self._constants:
            self._constants[value] = self._add(value)
        return self._constants[value]

    def derive(self, function: _Operator, *numbers: "int | Symbol") -> "Symbol":
        left, right = map(self.place_of, numbers)
        if (key := (function, left, right)) not in self._steps:
            self._steps[key] = self._add(function(self.values[left], self.values[right]))
        return Symbol(self, self._steps[key])

    def evaluate(self, inputs: Sequence[int]) -> list[int] | None:
        """Every value for other inputs, unless a condition fails."""
        values = self.values.copy()
        for place, value in zip(self._inputs, inputs, strict=True):
            values[place] = value
        try:
            for (function, left, right), place in self._steps.items():
                values[place] = function(values[left], values[right])
        except (ZeroDivisionError, ValueError):
            return None
        holds = all(values[place] == value for place, value in self.required.items())
        return values if holds else None


def _noted(function: Callable[[Any, Any], Any], is_swapped: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        is_noted = self.is_free and isinstance(other, int | np.integer | Symbol)
        sides = (self if is_noted else int(self), other)[:: -1 if is_swapped else 1]
        return self.ledger.derive(function, *sides) if is_noted else function(*sides)

    return method


def _decided(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    noted = _noted(function)

    def method(self: "Symbol", other: Any) -> Any:
        result = noted(self, other)
        return bool(int(result)) if isinstance(result, Symbol) else result

    return method


class Symbol:
    __slots__ = ("ledger", "place")

    def __init__(self, ledger: Ledger, place: int) -> None:
        self.ledger, self.place = ledger, place

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` and `match` in a recorded function."""
        return int

    @property
    def is_free(self) -> bool:
        return self.ledger.is_open and self.place not in self.ledger.required

    def __index__(self) -> int:
        value = int(self.ledger.values[self.place])
        if self.ledger.is_open:
            self.ledger.required[self.place] = value
        return value

    __add__ = __radd__ = _noted(operator.add)
    __mul__, __rmul__ = _noted(operator.mul), _noted(operator.mul, True)
    __sub__, __rsub__ = _noted(operator.sub), _noted(operator.sub, True)
    __floordiv__, __rfloordiv__ = _noted(operator.floordiv), _noted(operator.floordiv, True)
    __mod__, __rmod__ = _noted(operator.mod), _noted(operator.mod, True)
    __lshift__, __rlshift__ = _noted(operator.lshift), _noted(operator.lshift, True)
    __rshift__, __rrshift__ = _noted(operator.rshift), _noted(operator.rshift, True)
    __and__ = __rand__ = _noted(operator.and_)
    __or__ = __ror__ = _noted(operator.or_)
    __xor__ = __rxor__ = _noted(operator.xor)
    __lt__, __le__, __eq__ = map(_decided, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_decided, (operator.gt, operator.ge, operator.ne))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self, *_: Any) -> Any:
        return self

    __trunc__ = __floor__ = __ceil__ = __copy__ = __deepcopy__ = __pos__

    def __round__(self, digits: int = 0) -> Any:
        return self if digits >= 0 else round(int(self), digits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)

    def __neg__(self) -> Any:
        return 0 - self

    def __invert__(self) -> Any:
        return self ^ -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, *others: Any) -> Any:
        return pow(int(self), *(int(x) if isinstance(x, Symbol) else x for x in others))

    def __rpow__(self, other: Any) -> Any:
        return other ** int(self)

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __repr__(self) -> str:
        return str(int(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(int(self), name)


def present(number: "int | Symbol") -> int:
    """The value of this call. The caller must note what depends on it."""
    return number.ledger.values[number.place] if isinstance(number, Symbol) else number


def is_zero(number: int) -> bool:
    """For shortcuts, which a symbol must not take."""
    return type(number) is int and not number
