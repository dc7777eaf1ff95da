"""The chip's conversions, written once in the IR so both back ends give its bits.

Every function takes and gives bit patterns in unsigned lanes. A 4-bit value is the low half of
a byte, whose high half is arbitrary.
"""

from collections.abc import Callable

from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, I32, U8, U32, Type
from accel_emu.layout import dtypes

Function = Callable[..., Value]

SIGN, MAGNITUDE = 0x80000000, 0x7FFFFFFF
INFINITY, QUIET_NAN = 0x7F800000, 0x7FC00000


def flush(bits: Value) -> Value:
    """The chip has no f32 subnormals."""
    return (bits & INFINITY).equals(0).select(bits & SIGN, bits)


def one_nan(bits: Value) -> Value:
    number = bits.bitcast(F32)
    return number.equals(number).select(bits, QUIET_NAN)


def round_to_even(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def widen_bf16(bits: Value) -> Value:
    """To f32, with any NaN."""
    return flush(bits.convert(U32) << 16)


def _f32_to_bf16(bits: Value) -> Value:
    return round_to_even(one_nan(flush(bits)), 16).convert(Type("u", 16))


def relu_to_bf16(bits: Value) -> Value:
    clean = one_nan(bits)
    return _f32_to_bf16((clean < SIGN).select(clean, 0))


def _f4e2m1_to_f32(bits: Value) -> Value:
    word = bits.convert(U32)
    magnitude = word & 7
    finite = (magnitude < 2).select(magnitude * (126 << 23), (magnitude << 22) + (126 << 23))
    return (word & 8) << 28 | finite


def _widen_f8(bits: Value, fraction: int, bias: int) -> tuple[Value, Value, Value]:
    """An f8's sign in f32's place, its magnitude, and that magnitude as a finite f32."""
    word = bits.convert(U32)
    magnitude = word & 0x7F
    normal = (magnitude << 23 - fraction) + (127 - bias << 23)
    subnormal = magnitude.convert(I32).convert(F32) * 2.0 ** (1 - bias - fraction)
    finite = (magnitude < 1 << fraction).select(subnormal.bitcast(U32), normal)
    return (word & 0x80) << 24, magnitude, finite


def _f8e4m3_to_f32(bits: Value) -> Value:
    sign, magnitude, finite = _widen_f8(bits, fraction=3, bias=7)
    return magnitude.equals(0x7F).select(QUIET_NAN, sign | finite)


def _f8e5m2_to_f32(bits: Value) -> Value:
    sign, magnitude, finite = _widen_f8(bits, fraction=2, bias=15)
    return sign | (magnitude > 0x7C).select(
        QUIET_NAN, magnitude.equals(0x7C).select(INFINITY, finite)
    )


def _signed_f8(bits: Value, magnitude: Value, nan: int) -> Value:
    signed = ((bits & SIGN) >> 24) | magnitude
    return ((bits & MAGNITUDE) > INFINITY).select(nan, signed).convert(U8)


def _f32_to_f8e4m3(bits: Value) -> Value:
    """Ties go to even, and overflow clamps to 448."""
    magnitude = bits & MAGNITUDE
    normal = (round_to_even(magnitude, 20) - (120 << 3)).minimum(0x7E)
    # The last place of 2**14 is the least subnormal, so the addition does the rounding.
    subnormal = (magnitude.bitcast(F32) + 2.0**14).bitcast(U32) - (141 << 23)
    return _signed_f8(bits, (magnitude < 121 << 23).select(subnormal, normal), 0x7F)


def _f32_to_f8e5m2(bits: Value) -> Value:
    """Ties go away from zero, overflow gives infinity, and a subnormal never rounds to normal."""
    magnitude = bits & MAGNITUDE
    normal = (((magnitude + (1 << 20)) >> 21) - (112 << 2)).minimum(0x7C)
    halves = (magnitude.minimum(113 << 23).bitcast(F32) * 2.0**17).convert(I32).bitcast(U32)
    subnormal = ((halves + 1) >> 1).minimum(3)
    return _signed_f8(bits, (magnitude < 113 << 23).select(subnormal, normal), 0x7E)


def _sign_extend(width: int) -> Function:
    return lambda bits: ((bits.convert(I32) << 32 - width) >> 32 - width).bitcast(U32)


def _wrap(width: int) -> Function:
    return lambda bits: bits.convert(Type("u", width))


CASTS: dict[tuple[dtypes.DType, dtypes.DType], Function] = {
    (dtypes.bf16, dtypes.f32): lambda bits: one_nan(widen_bf16(bits)),
    (dtypes.f4e2m1, dtypes.f32): _f4e2m1_to_f32,
    (dtypes.f8e4m3, dtypes.f32): _f8e4m3_to_f32,
    (dtypes.f8e5m2, dtypes.f32): _f8e5m2_to_f32,
    (dtypes.f32, dtypes.bf16): _f32_to_bf16,
    (dtypes.f32, dtypes.f8e4m3): _f32_to_f8e4m3,
    (dtypes.f32, dtypes.f8e5m2): _f32_to_f8e5m2,
    (dtypes.i4, dtypes.i32): _sign_extend(4),
    (dtypes.i8, dtypes.i32): _sign_extend(8),
    (dtypes.i16, dtypes.i32): _sign_extend(16),
    (dtypes.i32, dtypes.i4): _wrap(8),
    (dtypes.i32, dtypes.i8): _wrap(8),
    (dtypes.i32, dtypes.i16): _wrap(16),
    (dtypes.i32, dtypes.f32): lambda bits: bits.bitcast(I32).convert(F32).bitcast(U32),
    (dtypes.f32, dtypes.i32): lambda bits: bits.bitcast(F32).convert(I32).bitcast(U32),
}
