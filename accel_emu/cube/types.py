"""The types of a kernel's values, and the type that two of them have together."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from accel_emu.ir import floats, nodes
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import BITS, DType, f32, i32, i64, u32, u64

boolean: DType = np.dtype(bool)
_INDICES = i32, u32, i64, u64


def as_dtype(value: Any) -> DType:
    """In a kernel, Python's `int` and `float` have 32 bits."""
    if value is bool or value is np.bool_ or value is boolean:
        return boolean
    return i32 if value is int else f32 if value is float else dtypes.as_dtype(value)


def name(dtype: DType) -> str:
    return dtypes.NAMES.get(dtype, "bool")


def width(dtype: DType) -> int:
    return BITS.get(dtype, 8)


@cache
def is_float(dtype: DType) -> bool:
    return dtype != boolean and dtypes.is_float(dtype)


@cache
def ir_type(dtype: DType) -> nodes.Type:
    """A narrow float is held as its bits, and an i4 in a byte."""
    if dtype == boolean:
        return nodes.BOOL
    if dtype in floats.FORMATS:
        return nodes.Type("u", 8 * dtype.itemsize)
    return nodes.Type(
        "f" if is_float(dtype) else "i" if limits(dtype)[0] else "u", 8 * dtype.itemsize
    )


@cache
def limits(dtype: DType) -> tuple[int, int]:
    if dtype == boolean or is_float(dtype):
        return 0, 1
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def holds(dtype: DType, low: int, high: int) -> bool:
    least, most = limits(dtype)
    return least <= low and high <= most


def holding(low: int, high: int) -> DType | None:
    return next((each for each in _INDICES if holds(each, low, high)), None)


def promote(one: DType, other: DType) -> DType:
    """A float wins over an integer, then the wider type, then, as in C, the unsigned one."""
    if one == other or boolean in (one, other):
        return other if one == boolean else one
    if is_float(one) and is_float(other) and width(one) == width(other):
        return f32
    return max(one, other, key=lambda each: (is_float(each), width(each), each.kind == "u"))
