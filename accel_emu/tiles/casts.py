"""The cast that a tile's or a writer's values get on their way in."""

import ml_dtypes
import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import NAMES, Array, DType

_CELLS_AT_ONCE = 1 << 16


def _saturated(wide: Array, dtype: DType) -> Array:
    if dtypes.is_float(dtype):
        most = float(ml_dtypes.finfo(dtype).max)
        return np.asarray(wide.clip(-most, most))
    limits = np.iinfo(dtype)
    clipped = np.nan_to_num(wide).clip(limits.min, limits.max).astype(dtype)
    # f64 rounds the greatest 64-bit integer up, and out of range.
    return np.where(wide >= limits.max, dtype.type(limits.max), clipped)


def cast(values: Array, dtype: DType) -> Array:
    """As CUDA converts: f8 saturates, and so does a float that becomes an integer."""
    if values.dtype.kind not in "biufV" or values.dtype.names:
        raise ArgumentError(f"cannot write values of {values.dtype} as {NAMES[dtype]}")
    saturates = dtype.itemsize == 1 if dtypes.is_float(dtype) else values.dtype.kind not in "biu"
    with np.errstate(all="ignore"):
        if not saturates:
            return values.astype(dtype)
        result = np.empty(values.size, dtype)
        flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
        for at in range(0, values.size, _CELLS_AT_ONCE):
            part = slice(at, at + _CELLS_AT_ONCE)
            result[part] = _saturated(flat[part].astype(np.float64), dtype)
        return result.reshape(values.shape)
