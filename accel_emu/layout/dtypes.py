"""The element types. Each is a NumPy dtype, so it also works with `astype` and `np.zeros`."""

import math
import struct
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.layout.symbols import Symbol

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

i4: DType = np.dtype(ml_dtypes.int4)
i8: DType = np.dtype(np.int8)
u8: DType = np.dtype(np.uint8)
i16: DType = np.dtype(np.int16)
u16: DType = np.dtype(np.uint16)
i32: DType = np.dtype(np.int32)
u32: DType = np.dtype(np.uint32)
i64: DType = np.dtype(np.int64)
u64: DType = np.dtype(np.uint64)
f4e2m1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
f8e4m3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
f8e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
bf16: DType = np.dtype(ml_dtypes.bfloat16)
f16: DType = np.dtype(np.float16)
f32: DType = np.dtype(np.float32)
f64: DType = np.dtype(np.float64)

_CHIP_NAMES = {
    i4: "i4", i8: "i8", u8: "u8", i16: "i16", i32: "i32",
    f4e2m1: "f4e2m1", f8e4m3: "f8e4m3", f8e5m2: "f8e5m2", bf16: "bf16", f32: "f32",
}  # fmt: skip
NAMES = _CHIP_NAMES | {u16: "u16", u32: "u32", i64: "i64", u64: "u64", f16: "f16", f64: "f64"}
_BY_NAME = {name: dtype for dtype, name in NAMES.items()}
TENSOR_UNIT_TYPES = frozenset(_CHIP_NAMES)
BITS = {dtype: 4 if dtype in (i4, f4e2m1) else 8 * dtype.itemsize for dtype in NAMES}


def as_dtype(value: Any) -> DType:
    """One of the supported dtypes, in native byte order, from its name or what `np.dtype` takes."""
    if isinstance(value, np.dtype) and value in NAMES:
        return value
    dtype: DType | None
    try:
        # To NumPy, "i8" is eight bytes.
        dtype = np.dtype(_BY_NAME.get(value, value) if isinstance(value, str) else value)
    except TypeError:
        dtype = None
    if dtype is not None and not dtype.isnative:
        dtype = dtype.newbyteorder()
    if value is None or dtype is None or dtype not in NAMES:
        raise ArgumentError(
            f"{value} is not a supported dtype; use one of {', '.join(NAMES.values())}"
        )
    supported: DType = dtype
    return supported


def is_float(dtype: DType) -> bool:
    return NAMES[dtype][0] not in "iu"


def byte_size(dtype: DType, count: int) -> int:
    """Device bytes of `count` elements. 4-bit values are packed two to a byte."""
    return (count * BITS[dtype] + 7) // 8


def unsigned(dtype: DType) -> DType:
    """The unsigned type that shows a host array's bits."""
    return np.dtype(f"u{dtype.itemsize}")


def poison(dtype: DType) -> Array:
    """What an undefined cell reads as: NaN where the type has one, else its 0xA5 pattern."""
    if is_float(dtype) and dtype != f4e2m1:
        return np.array(np.nan, dtype)
    return np.array(0xA5A5A5A5A5A5A5A5 % (1 << BITS[dtype]), unsigned(dtype)).view(dtype)


def scalar_bits(value: Any, dtype: DType) -> int:
    """The bit pattern of a number in `dtype`. Floats round; integers must be exact."""
    try:
        number = float(value) if is_float(dtype) else int(value)
        exact = not isinstance(value, str | bytes) and (is_float(dtype) or number == value)
    except (TypeError, ValueError, OverflowError):
        exact = False
    if not exact:
        raise ArgumentError(f"{value!r} is not a value of type {NAMES[dtype]}")
    if is_float(dtype):
        with np.errstate(over="ignore"):
            rounded = np.array(number).astype(dtype)
        if math.isfinite(number) and not np.isfinite(rounded):
            most = ml_dtypes.finfo(dtype).max
            raise ArgumentError(f"{NAMES[dtype]} holds finite values up to {most}, not {value}")
        return int(rounded.view(unsigned(dtype)))
    limits = ml_dtypes.iinfo(dtype)
    if not limits.min <= number <= limits.max:
        raise ArgumentError(f"{NAMES[dtype]} holds {limits.min} to {limits.max}, not {value}")
    return int(number) % (1 << BITS[dtype])


_FLOAT, _WORD = struct.Struct("f"), struct.Struct("I")


def word_of(value: Any, dtype: DType) -> int:
    """`scalar_bits` for i32 and f32, quickly for Python's own numbers."""
    if type(value) is float and dtype is f32 and abs(value) < 1e38:
        return int(_WORD.unpack(_FLOAT.pack(value))[0])
    if type(value) in (int, Symbol) and dtype is i32 and -(2**31) <= value < 2**31:
        return cast(int, value & 0xFFFFFFFF)
    return scalar_bits(value, dtype)
