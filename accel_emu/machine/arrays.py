"""Arrays of other libraries, coming in and going out."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import DLPACK_CODES, NAMES, Array, DType


def _on_host(data: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        data = data.detach().cpu().resolve_conj().resolve_neg()
        name = str(data.dtype).removeprefix("torch.")
        if name in (dtype.name for dtype in DLPACK_CODES):
            bits = data.view(torch.int16 if data.element_size() == 2 else torch.uint8)
            return np.asarray(bits.numpy()).view(name)
    elif type(data).__module__.partition(".")[0] == "cupy":
        data = data.get()
    elif isinstance(data, np.ma.MaskedArray) and np.ma.getmaskarray(data).any():
        raise ArgumentError("the array has masked cells; give them values with .filled(...)")
    return data


def as_numpy(data: Any) -> Array:
    """A NumPy array of any host or GPU array's values, sharing its memory where that can be."""
    if type(data) not in (np.ndarray, list):
        data = _on_host(data)
    try:
        return np.asarray(data)
    except (TypeError, ValueError) as error:
        cause = error.message if isinstance(error, ArgumentError) else error
        raise ArgumentError(
            f"cannot read this {type(data).__name__} as an array: {cause}"
        ) from None


def converted(array: Array, dtype: DType) -> Array:
    """Floats round. Integers must keep their values."""
    if array.dtype.kind in "SUc":
        raise ArgumentError(f"the values are {array.dtype}, not real numbers")
    try:
        with np.errstate(invalid="ignore"):
            result = array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the values do not convert to {NAMES[dtype]}: {error}") from None
    if not dtypes.is_float(dtype):
        wrapped = (result < 0) != (array < 0)
        if (wrapped | (result.astype(array.dtype) != array)).any():
            raise ArgumentError(f"not all of the values fit {NAMES[dtype]}")
    return result


def native(array: Array) -> Array:
    """The array in a supported dtype, in this machine's byte order, with whole-cell strides."""
    dtype = dtypes.as_dtype(array.dtype)
    if dtype != array.dtype or any(stride % dtype.itemsize for stride in array.strides):
        return array.astype(dtype, order="C")
    return array


class _Tensor(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_dlpack(array: Any, dtype: DType, export: Callable[[Any], Any]) -> Any:
    """The capsule that `export` makes of a NumPy or CuPy array that holds `dtype`'s bits."""
    if dtypes.BITS[dtype] == 4 and array.dtype == dtype:
        raise ArgumentError(f"DLPack cannot show {NAMES[dtype]} a value to a byte; use numpy()")
    if dtype not in DLPACK_CODES:
        return export(array)
    capsule = export(array.view(dtypes.unsigned(dtype)))
    name = _capsule_name(capsule)
    at = _capsule_pointer(capsule, name)
    tensor = _Tensor.from_address(at) if name == b"dltensor" else _Versioned.from_address(at).tensor
    tensor.code = DLPACK_CODES[dtype]
    return capsule
