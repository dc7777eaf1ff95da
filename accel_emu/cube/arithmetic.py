"""Python's operators on a kernel's numbers. Every result is defined, and the same everywhere."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from accel_emu.cube import types
from accel_emu.cube.casts import (
    as_float,
    as_scalar,
    cast,
    coerce,
    common_type,
    convert,
    from_float,
    from_integer,
    reinterpret,
    truth,
)
from accel_emu.cube.tracer import current
from accel_emu.cube.types import boolean, is_float
from accel_emu.cube.values import Scalar, Vector, elementwise
from accel_emu.errors import ArgumentError, DivisionByZeroError, KernelError, OutOfBoundsError
from accel_emu.ir import maths
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import Type
from accel_emu.layout.dtypes import DType, f32, f64, i32, u64

__all__ = ["cast", "coerce", "common_type", "reinterpret"]  # `values` reaches these through here

_MONOTONIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_MOST_MULTIPLIED = 16  # the greatest power of a float that is worked out by multiplying


def binary(name: str, left: Any, right: Any) -> Any:
    return elementwise(partial(_binary, name), left, right)


def _binary(name: str, left: Any, right: Any) -> Scalar:
    x, y = as_scalar(left), as_scalar(right)
    if name in ("lt", "le", "eq", "ne"):
        return invert(_compare("eq", x, y)) if name == "ne" else _compare(name, x, y)
    if name in ("shl", "shr", *_BITWISE) and (x.is_float or y.is_float):
        raise KernelError("floats have no bitwise operations; reinterpret them as integers")
    if name in ("shl", "shr") and not (x.is_weak or x.dtype == boolean):
        return _shift(name, x, y)
    dtype, is_weak = common_type([x, y])
    if name == "fdiv" and not is_float(dtype):
        dtype = f64 if is_weak else f32
    elif dtype == boolean and name not in (*_BITWISE, "min", "max"):
        dtype = i32
    exponent = y.constant() if name == "pow" else None
    x = coerce(x, dtype)
    if exponent is not None and 0 <= exponent <= _MOST_MULTIPLIED and exponent % 1 == 0:
        result = _multiplied(x, int(exponent))
    elif is_float(dtype):
        result = from_float(_float(name, as_float(x), as_float(coerce(y, dtype))), dtype)
    else:
        result = _integer(name, x, coerce(y, dtype))
    return Scalar(result.value, dtype, (result.low, result.high), is_weak)


def _float(name: str, x: Value, y: Value) -> Value:
    if name in ("div", "rem"):
        return maths.floored_divmod(x, y)[name == "rem"]
    return maths.power(x, y) if name == "pow" else x.apply(name, y)


def _multiplied(x: Scalar, exponent: int) -> Scalar:
    if exponent < 2:
        return x if exponent else coerce(1, x.dtype)
    half = _multiplied(x, exponent // 2)
    result: Scalar = half * half * x if exponent % 2 else half * half
    return result


def _corners(function: Any, x: Scalar, low: int, high: int) -> tuple[int, int]:
    found = list(itertools.starmap(function, itertools.product((x.low, x.high), (low, high))))
    return min(found), max(found)


def _integer(name: str, x: Scalar, y: Scalar) -> Scalar:
    if name in ("shl", "shr"):
        return _shift(name, x, y)
    if name in ("div", "rem"):
        return _divide(name, x, y)
    if name == "pow":
        return _power(x, y)
    if x.dtype == boolean:
        name = {"min": "and", "max": "or"}.get(name, name)
    bounds: tuple[int, int] | None = None
    if name in _MONOTONIC:
        bounds = _corners(_MONOTONIC[name], x, y.low, y.high)
        if y.constant() == {"add": 0, "sub": 0, "mul": 1}.get(name, ""):
            return x
        if x.constant() == {"add": 0, "mul": 1}.get(name, ""):
            return y
    elif x.low == x.high and y.low == y.high:
        bounds = (_BITWISE[name](x.low, y.low),) * 2
    elif name == "and" and max(x.low, y.low) >= 0:
        bounds = 0, min(each.high for each in (x, y) if each.low >= 0)
    elif min(x.low, y.low) >= 0:
        bounds = 0, (1 << max(x.high, y.high).bit_length()) - 1
    return from_integer(x.value.apply(name, y.value), x.dtype, bounds)


def _shift(name: str, x: Scalar, by: Scalar) -> Scalar:
    """Past the width, or by a negative amount, all the bits go."""
    width, function = types.width(x.dtype), operator.lshift if name == "shl" else operator.rshift
    if by.constant() == 0:
        return x
    amount = by.value.convert(x.value.type)
    if by.low >= 0 and by.high < width:
        # An idle lane's amount may be anything.
        amount = (
            x.value.builder.constant(x.value.type, by.low)
            if by.low == by.high
            else amount & width - 1
        )
        return from_integer(
            x.value.apply(name, amount), x.dtype, _corners(function, x, by.low, by.high)
        )
    fits = ((by >= 0) & (by < width)).value
    gone = x.value >> width - 1 if name == "shr" and x.low < 0 else 0
    return from_integer(fits.select(x.value.apply(name, amount & width - 1), gone), x.dtype)


def _divide(name: str, x: Scalar, y: Scalar) -> Scalar:
    """Rounds down, as Python does. The least integer over -1 wraps to itself."""
    if y.low == y.high > 0 and y.low & y.low - 1 == 0:
        if name == "rem":
            return (
                x
                if x.low >= 0 and x.high < y.low
                else _integer("and", x, coerce(y.low - 1, x.dtype))
            )
        return _shift("shr", x, as_scalar(y.low.bit_length() - 1))
    current().refuse_where(
        y == 0, lambda left: DivisionByZeroError(f"{left} is divided by zero"), x
    )
    if y.constant() == 0:
        return x
    type, unsigned = x.value.type, Type("u", x.value.type.bits)
    sizes = [
        (v.value if v.low >= 0 else v.value.maximum(0 - v.value)).bitcast(unsigned) for v in (x, y)
    ]
    result = sizes[0].apply(name, sizes[1]).bitcast(type)
    if min(x.low, y.low) < 0:
        differ = ((x < 0) ^ (y < 0)).value
        rest = (
            result
            if name == "rem"
            else (sizes[0] - result.bitcast(unsigned) * sizes[1]).bitcast(type)
        )
        wraps = differ & ~rest.equals(0)
        if name == "div":
            result = differ.select(0 - result, result) - wraps.convert(type)
        else:
            result = (x < 0).value.select(0 - rest, rest) + wraps.select(y.value, 0)
    bounds = None
    if y.low >= 0:
        is_known = x.low == x.high and y.low == y.high
        rests = (x.low % y.low,) * 2 if is_known else (0, y.high - 1)
        bounds = rests if name == "rem" else _corners(operator.floordiv, x, max(1, y.low), y.high)
    return from_integer(result, x.dtype, bounds)


def _power(x: Scalar, y: Scalar) -> Scalar:
    b = current()
    b.refuse_where(
        y < 0,
        lambda n: ArgumentError(
            f"an integer cannot be raised to the power {n}; cast it to a float"
        ),
        y,
    )
    result = b.variable(x.value.type, 1)
    with b.block() as done:
        base, left = b.variable(x.value.type, x.value), b.variable(y.value.type, y.value)
        with b.forever():
            b.leave(done, left.get().equals(0))
            result.set((left.get() & 1).equals(0).select(result.get(), result.get() * base.get()))
            base.set(base.get() * base.get())
            left.set(left.get() >> 1)
    return from_integer(result.get(), x.dtype)


def _compare(name: str, x: Scalar, y: Scalar) -> Scalar:
    """Integers are compared by value, whatever their types."""
    if x.is_float or y.is_float:
        dtype = common_type([x, y])[0]
        return Scalar(as_float(coerce(x, dtype)).apply(name, as_float(coerce(y, dtype))), boolean)
    least, most = x.low - y.high, x.high - y.low
    is_true = {"lt": most < 0, "le": most <= 0, "eq": least == most == 0}[name]
    if is_true or {"lt": least >= 0, "le": least > 0, "eq": least > 0 or most < 0}[name]:
        return as_scalar(is_true)
    low, high = min(x.low, y.low), max(x.high, y.high)
    fitting = (
        each.dtype
        for each in (x, y)
        if each.dtype != boolean and types.holds(each.dtype, low, high)
    )
    if (shared := next(fitting, None) or types.holding(low, high)) is None:
        by_sign = _compare(name, convert(x < 0, i32) * -1, convert(y < 0, i32) * -1)
        return _select((x < 0) | (y < 0), by_sign, _compare(name, convert(x, u64), convert(y, u64)))
    adapted = current().adapted  # a comparison is the same in any type that holds both
    result = Scalar(convert(x, shared).value.apply(name, convert(y, shared).value), boolean)
    current().adapted = adapted
    return result


def negate(x: Scalar) -> Scalar:
    return (
        from_float(maths.negate(as_float(x)), x.dtype, x.is_weak)
        if x.is_float
        else _binary("sub", 0, x)
    )


def absolute(x: Scalar) -> Scalar:
    if x.is_float:
        return from_float(maths.absolute(as_float(x)), x.dtype, x.is_weak)
    bounds = max(0, x.low, -x.high), max(-x.low, x.high)
    return (
        x if x.low >= 0 else from_integer(x.value.maximum(0 - x.value), x.dtype, bounds, x.is_weak)
    )


def invert(x: Scalar) -> Scalar:
    if x.is_float:
        raise KernelError("floats have no bitwise operations; reinterpret them as integers")
    top = sum(types.limits(x.dtype))
    return Scalar(~x.value, x.dtype, (top - x.high, top - x.low), x.is_weak)


def united_type(values: Sequence[Any]) -> DType:
    """The one type of alternatives."""
    dtype, is_weak = common_type(values, widens=True)
    return f32 if is_weak and is_float(dtype) else dtype


def unite(values: Sequence[Any]) -> tuple[list[Scalar], DType, tuple[int, int]]:
    """Alternatives in their one type, and the bounds that hold for all."""
    dtype = united_type(values)
    scalars = [coerce(each, dtype) for each in values]
    return scalars, dtype, (min(x.low for x in scalars), max(x.high for x in scalars))


def _select(condition: Any, chosen: Any, otherwise: Any) -> Scalar:
    (x, y), dtype, bounds = unite([chosen, otherwise])
    is_weak = any(isinstance(v, Scalar) for v in (chosen, otherwise)) and common_type(
        [chosen, otherwise]
    ) == (f64, True)
    if is_weak:  # a Python scalar keeps its precision until it meets a type
        x, y, dtype = coerce(chosen, f64), coerce(otherwise, f64), f64
    if (test := truth(condition)).constant() is not None:
        return x if test.constant() else y
    return Scalar(test.value.select(x.value, y.value), dtype, bounds, is_weak)


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Both values are worked out, unlike those of `a if c else b`."""
    return elementwise(_select, condition, chosen, otherwise)


def check_index(index: Any, length: Any, what: str) -> Scalar:
    """Gives the index in the kernel's type for indices."""
    if isinstance(index, Vector) and len(index) == 1:
        index = index.items[0]
    if not isinstance(index, Scalar) and not hasattr(index, "__index__"):
        raise KernelError(f"an index is one integer, not {index!r}; memory is indexed flat")
    at, b = as_scalar(index), current()
    wide, limit = at.as_index(), as_scalar(length).as_index()
    if wide.low < 0 and wide.high >= limit.low:
        # One unsigned comparison tests both ends.
        unsigned = f"u{max(wide.value.type.bits, limit.value.type.bits)}"
        is_bad = wide.cast(unsigned) >= limit.cast(unsigned)
    else:
        is_bad = wide < 0 if wide.low < 0 else wide >= limit
    b.refuse_where(
        is_bad,
        lambda i, n: OutOfBoundsError(
            f"index {i} is outside {what}, whose length is {n}; guard the access with an `if`",
            index=i,
            length=n,
        ),
        at,
        limit,
        is_of_index=True,
    )
    bounds = max(0, wide.low), min(wide.high, limit.high - 1)
    value = convert(wide, b.index_type).value
    return Scalar(value, b.index_type, bounds if bounds[0] <= bounds[1] else None)


def _position(index: Any, count: int, what: str) -> Scalar:
    """A constant may count from the end, as in Python."""
    return check_index(
        index + count if type(index) is int and -count <= index < 0 else index, count, what
    )


def pick(items: Sequence[Any], index: Any, what: str, choose: Callable[..., Any] = select) -> Any:
    at = _position(index, len(items), what)
    if at.constant() is not None:
        return items[at.low]
    result = items[0]
    for number, item in enumerate(items[1:], 1):
        result = choose(at == number, item, result)
    return result


def replaced(
    items: Sequence[Any], index: Any, value: Any, what: str = "a vector"
) -> tuple[Any, ...]:
    at = _position(index, len(items), what)
    return tuple(select(at == number, value, item) for number, item in enumerate(items))
