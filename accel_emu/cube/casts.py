"""Conversions between a kernel's types."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from accel_emu.cube import types
from accel_emu.cube.tracer import current
from accel_emu.cube.types import boolean, ir_type, is_float
from accel_emu.cube.values import Scalar, Vector, elementwise, is_number
from accel_emu.errors import ArgumentError, KernelError
from accel_emu.ir import floats, maths
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, F64, U8, Type
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import DType, f32, f64, i32
from accel_emu.tiles import casts as array_casts


def _constant(number: Any, dtype: DType, is_weak: bool = False) -> Scalar:
    tracer, type = current(), ir_type(dtype)
    if not is_float(dtype):
        return Scalar(tracer.constant(type, int(number)), dtype, (int(number),) * 2, is_weak)
    rounded = array_casts.cast(np.array(float(number)), dtype)
    bits = float(rounded) if type.kind == "f" else int(rounded.view(dtypes.unsigned(dtype)))
    return Scalar(tracer.constant(type, bits), dtype, None, is_weak)


def as_scalar(value: Any) -> Scalar:
    if isinstance(value, Scalar):
        return value
    if not is_number(value):
        raise KernelError(f"this takes a number, not {value!r}")
    if isinstance(value, np.generic | bool):
        return _constant(value, types.as_dtype(type(value)))
    dtype = f64 if isinstance(value, float) else types.holding(value, value)
    if dtype is None:
        raise KernelError(f"{value} fits no integer type")
    return _constant(value, dtype, is_weak=True)


def common_type(values: Sequence[Any], widens: bool = False) -> tuple[DType, bool]:
    """The type in which values meet, and whether it is still weak.

    With `widens` it grows to hold a constant that would otherwise be refused.
    """
    scalars = [as_scalar(each) for each in values]
    weak = [each for each in scalars if each.is_weak]
    dtype = reduce(types.promote, (each.dtype for each in scalars if not each.is_weak), boolean)
    is_weak = len(weak) == len(scalars)
    if not weak or is_float(dtype):
        return dtype, False
    if any(each.is_float for each in weak):
        # Python scalars among themselves are worked on as Python would.
        is_double = all(x.dtype != f32 for x in weak)
        return (f64 if is_weak and is_double else f32), is_weak
    # A small scalar argument takes any integer type. A large one keeps its value.
    kept = [x for x in weak if (widens if x.constant() is not None else x.dtype != i32)]
    if dtype == boolean or not all(types.holds(dtype, x.low, x.high) for x in kept):
        ends = [*types.limits(dtype), *(end for x in weak for end in (x.low, x.high))]
        dtype = types.holding(min(ends), max(ends)) or dtypes.u64
    return dtype, is_weak


def coerce(value: Any, dtype: DType) -> Scalar:
    """An implicit conversion. It does not wrap a literal."""
    if type(value) is float and is_float(dtype):
        return _constant(value, dtype)
    scalar = as_scalar(value)
    is_literal = scalar.is_weak and not scalar.is_float and scalar.constant() is not None
    if (
        is_literal
        and dtype != boolean
        and not is_float(dtype)
        and not types.holds(dtype, scalar.low, scalar.low)
    ):
        wider = types.holding(scalar.low, scalar.low) or dtypes.i64
        raise KernelError(
            f"{scalar.low} does not fit {types.name(dtype)}; cast the other operand to a type "
            f"that holds it, as in ae.{types.name(wider)}(x)"
        )
    if (
        scalar.is_weak
        and not is_literal
        and not (scalar.is_float or is_float(dtype) or dtype == boolean)
    ):
        least, most = types.limits(dtype)
        current().refuse_where(
            (scalar < least) | (scalar > most),
            lambda n: ArgumentError(
                f"the scalar {n} does not fit {types.name(dtype)}; cast it, or the other operand"
            ),
            scalar,
        )
    return convert(scalar, dtype)


def as_float(scalar: Scalar) -> Value:
    """A float's value in f32 or f64."""
    return (
        floats.widen(scalar.value, scalar.dtype) if scalar.dtype in floats.FORMATS else scalar.value
    )


def from_float(value: Value, dtype: DType, is_weak: bool = False) -> Scalar:
    rounded = (
        floats.narrow(value, dtype) if dtype in floats.FORMATS else value.convert(ir_type(dtype))
    )
    return Scalar(rounded, dtype, None, is_weak)


def from_integer(
    value: Value, dtype: DType, bounds: tuple[int, int] | None = None, is_weak: bool = False
) -> Scalar:
    """`bounds` hold before it wraps."""
    if bounds and bounds[0] == bounds[1]:
        least, most = types.limits(dtype)
        bounds = ((bounds[0] - least) % (most - least + 1) + least,) * 2
    if _is_nibble(dtype) and not (bounds and types.holds(dtype, *bounds)):
        value = value << 4 >> 4
    return Scalar(value, dtype, bounds, is_weak)


def _saturated(value: Value, dtype: DType) -> Scalar:
    """Towards zero. A NaN becomes 0."""
    least, most = types.limits(dtype)
    is_over = value >= float(most + 1)
    inside = (is_over | maths.is_nan(value)).select(0.0, value.maximum(float(least)))
    return Scalar(is_over.select(most, inside.convert(ir_type(dtype))), dtype)


def convert(scalar: Scalar, dtype: DType) -> Scalar:
    if scalar.is_weak and scalar.constant() is None and dtype != (f32 if scalar.is_float else i32):
        current().adapted += 1
    value, bounds = scalar.value, (scalar.low, scalar.high)
    if scalar.dtype == dtype:
        return Scalar(value, dtype, bounds) if scalar.is_weak else scalar
    if dtype == boolean:
        return truth(scalar)
    if is_float(dtype) and (known := scalar.constant()) is not None and abs(known) < 2**53:
        return _constant(known, dtype)
    if scalar.is_float:
        value = as_float(scalar)
        return from_float(value, dtype) if is_float(dtype) else _saturated(value, dtype)
    if is_float(dtype):
        is_direct = dtype == f32 or (dtype != f64 and max(map(abs, bounds)) < 2**24)
        return from_float(value.convert(F32 if is_direct else F64), dtype)
    return from_integer(value.convert(ir_type(dtype)), dtype, bounds)


def truth(value: Any) -> Scalar:
    if isinstance(value, Vector):
        if len(value) > 1:
            raise KernelError(f"{value} is neither true nor false; use any() or all()")
        value = value.items[0]
    scalar = as_scalar(value)
    if scalar.dtype == boolean:
        return scalar
    if (known := scalar.constant()) is not None:
        return _constant(bool(known), boolean)
    return Scalar(~(as_float(scalar) if scalar.is_float else scalar.value).equals(0), boolean)


def cast(value: Any, dtype: Any) -> Any:
    """Integers wrap. A float that becomes an integer is cut towards zero and saturates."""
    return elementwise(lambda each: convert(as_scalar(each), types.as_dtype(dtype)), value)


def bits_of(scalar: Scalar) -> Value:
    """As memory holds it, unsigned."""
    if scalar.dtype == boolean:
        return scalar.value.convert(U8)
    bits = scalar.value.bitcast(Type("u", scalar.value.type.bits))
    return bits & 0xF if _is_nibble(scalar.dtype) else bits


def _is_nibble(dtype: DType) -> bool:
    return types.width(dtype) == 4 and not types.is_float(dtype)


def from_bits(bits: Value, dtype: DType) -> Scalar:
    if dtype == boolean:
        return Scalar(bits > 0, dtype)
    value = bits.bitcast(ir_type(dtype))
    return from_integer(value, dtype) if _is_nibble(dtype) else Scalar(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits, lowest first, as one or several values of another type."""
    target = types.as_dtype(dtype)
    items = value.items if isinstance(value, Vector) else Vector([value]).items
    have, want = types.width(items[0].dtype), types.width(target)
    if have * len(items) % want or boolean in (target, items[0].dtype):
        raise KernelError(
            f"the bits of {value!r} do not make up whole values of {types.name(target)}"
        )
    word, bits = Type("u", max(8, want)), [bits_of(each) for each in items]
    if have >= want:
        parts = [(each >> at).convert(word) for each in bits for at in range(0, have, want)]
        parts = [each & 0xF for each in parts] if want == 4 else parts
    else:
        shifted = [each.convert(word) << n * have % want for n, each in enumerate(bits)]
        groups = (shifted[at : at + want // have] for at in range(0, len(bits), want // have))
        parts = [reduce(operator.or_, group) for group in groups]
    results = [from_bits(each, target) for each in parts]
    return (
        Vector(results)
        if len(results) > 1 or (isinstance(value, Vector) and have == want)
        else results[0]
    )
