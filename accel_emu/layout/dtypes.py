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

NAMES: dict[DType, str] = {}
BITS: dict[DType, int] = {}
TENSOR_UNIT_TYPES: set[DType] = set()
# NumPy and CuPy do not export all of these, so they leave as integers under DLPack's own code.
DLPACK_CODES: dict[DType, int] = {}
SAFETENSORS_NAMES: dict[str, DType] = {}


def _declare(
    name: str, scalar: Any, bits: int, on_chip: bool, in_files: str = "", dlpack: int = 0
) -> DType:
    """`on_chip` is whether the Tensor Unit takes it. All can be moved, and used in cube kernels."""
    dtype: DType = np.dtype(scalar)
    NAMES[dtype], BITS[dtype] = name, bits
    TENSOR_UNIT_TYPES.update([dtype] * on_chip)
    DLPACK_CODES.update({dtype: dlpack} if dlpack else {})
    SAFETENSORS_NAMES.update({in_files: dtype} if in_files else {})
    return dtype


i4 = _declare("i4", ml_dtypes.int4, 4, True)
i8 = _declare("i8", np.int8, 8, True, "I8")
u8 = _declare("u8", np.uint8, 8, True, "U8")
i16 = _declare("i16", np.int16, 16, True, "I16")
i32 = _declare("i32", np.int32, 32, True, "I32")
f4e2m1 = _declare("f4e2m1", ml_dtypes.float4_e2m1fn, 4, True)
f8e4m3 = _declare("f8e4m3", ml_dtypes.float8_e4m3fn, 8, True, "F8_E4M3", dlpack=10)
f8e5m2 = _declare("f8e5m2", ml_dtypes.float8_e5m2, 8, True, "F8_E5M2", dlpack=12)
bf16 = _declare("bf16", ml_dtypes.bfloat16, 16, True, "BF16", dlpack=4)
f32 = _declare("f32", np.float32, 32, True, "F32")
u16 = _declare("u16", np.uint16, 16, False, "U16")
u32 = _declare("u32", np.uint32, 32, False, "U32")
i64 = _declare("i64", np.int64, 64, False, "I64")
u64 = _declare("u64", np.uint64, 64, False, "U64")
f16 = _declare("f16", np.float16, 16, False, "F16")
f64 = _declare("f64", np.float64, 64, False, "F64")

BY_NAME = {name: dtype for dtype, name in NAMES.items()}


def as_dtype(value: Any) -> DType:
    """One of the supported dtypes, in native byte order, from its name or what `np.dtype` takes."""
    if isinstance(value, np.dtype) and value in NAMES:
        return value
    dtype: DType | None
    try:
        # To NumPy, "i8" is eight bytes.
        dtype = np.dtype(BY_NAME.get(value, value) if isinstance(value, str) else value)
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
