"""Floats narrower than f32, converted as a GPU converts them. They are held as unsigned bits.

Subnormals are kept and ties go to even. Overflow gives infinity at 16 bits, and saturates below.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, F64, I32, U32, Type
from accel_emu.ir.numerics import INFINITY, MAGNITUDE, round_to_even
from accel_emu.layout.dtypes import BITS, DType, bf16, is_float, scalar_bits


class _Format(NamedTuple):
    fraction: int
    bias: int
    finite: int  # the code of the greatest finite value
    overflow: int  # what greater values become
    has_infinity: bool


def _format(dtype: DType) -> _Format:
    info = ml_dtypes.finfo(dtype)
    assert scalar_bits(-0.0, dtype), "`widen` and `narrow` take a float to have a signed zero"
    finite, has_infinity = scalar_bits(info.max, dtype), bool(np.isinf(np.array(np.inf, dtype)))
    overflow = finite + (BITS[dtype] == 16)
    return _Format(int(info.nmant), 1 - int(info.minexp), finite, overflow, has_infinity)


FORMATS = {dtype: _format(dtype) for dtype, bits in BITS.items() if is_float(dtype) and bits < 32}


def widen(bits: Value, dtype: DType) -> Value:
    """The value as an f32."""
    word, width = bits.convert(U32), BITS[dtype]
    if dtype == bf16:
        return (word << 16).bitcast(F32)
    fraction, bias, finite, _, has_infinity = FORMATS[dtype]
    magnitude = word & (1 << width - 1) - 1
    normal = (magnitude << 23 - fraction) + (127 - bias << 23)
    subnormal = magnitude.bitcast(I32).convert(F32) * 2.0 ** (1 - bias - fraction)
    result = (magnitude < 1 << fraction).select(subnormal.bitcast(U32), normal)
    result = (magnitude <= finite).select(result, normal | INFINITY if has_infinity else MAGNITUDE)
    return (result | (word >> width - 1 << 31)).bitcast(F32)


def narrow(value: Value, dtype: DType) -> Value:
    """The bits of the nearest value to an f32 or an f64. Every NaN has all its low bits set."""
    bits = (value if value.type.bits == 32 else _round_to_odd(value)).bitcast(U32)
    (fraction, bias, _, overflow, _), width = FORMATS[dtype], BITS[dtype]
    magnitude = bits & MAGNITUDE
    if dtype == bf16:
        signed = round_to_even(bits, 16)
    else:
        normal = round_to_even(magnitude, 23 - fraction) - (127 - bias << fraction)
        # The last place of this power is the least subnormal, so the addition does the rounding.
        power = 24 - bias - fraction
        subnormal = (magnitude.bitcast(F32) + 2.0**power).bitcast(U32) - (127 + power << 23)
        code = (magnitude < 128 - bias << 23).select(subnormal, normal.minimum(overflow))
        signed = code | (bits >> 31 << width - 1)
    nan = (1 << width - 1) - 1
    return (magnitude > INFINITY).select(nan, signed).convert(Type("u", max(8, width)))


def _round_to_odd(value: Value) -> Value:
    """An f32 that rounds onwards as the f64 itself would."""
    near = value.convert(F32)
    back, bits = near.convert(F64), near.bitcast(U32)
    is_above = (value > 0.0).select(back > value, back < value)
    inexact = (back < value) | (back > value)
    return ((bits - is_above.convert(U32)) | inexact.convert(U32)).bitcast(F32)
