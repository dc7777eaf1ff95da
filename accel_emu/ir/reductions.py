"""What the TMA does to the values that it moves: tf32 rounding, and a store's reductions.

As in `numerics`, each function takes and gives bit patterns in unsigned lanes. These are a GPU's
numerics, so subnormals are kept.
"""

from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, I32, U32, Type
from accel_emu.ir.numerics import INFINITY, MAGNITUDE, SIGN, Function, round_to_even
from accel_emu.layout.dtypes import DType, bf16, f16, f32, i32, i64, u32, u64

_U16 = Type("u", 16)
_NAN_16 = 0x7FFF


def _is_nan(bits: Value) -> Value:
    return (bits & MAGNITUDE) > INFINITY


def round_to_tf32(bits: Value) -> Value:
    return _is_nan(bits).select(bits, round_to_even(bits, 13) << 13)


def _add_f32(old: Value, new: Value) -> Value:
    total = (old.bitcast(F32) + new.bitcast(F32)).bitcast(U32)
    return _is_nan(total).select(MAGNITUDE, total)


def _add_bf16(old: Value, new: Value) -> Value:
    # f32 has more than twice the digits of either 16-bit type, so rounding twice does no harm.
    total = _add_f32(old.convert(U32) << 16, new.convert(U32) << 16)
    return _is_nan(total).select(_NAN_16, round_to_even(total, 16)).convert(_U16)


def _f16_to_f32(bits: Value) -> Value:
    word = bits.convert(U32)
    magnitude = word & 0x7FFF
    subnormal = (magnitude.bitcast(I32).convert(F32) * 2.0**-24).bitcast(U32)
    normal = (magnitude << 13) + (112 << 23)
    finite = (magnitude < 0x400).select(subnormal, normal)
    return ((word & 0x8000) << 16) | (magnitude < 0x7C00).select(finite, normal | INFINITY)


def _add_f16(old: Value, new: Value) -> Value:
    total = _add_f32(_f16_to_f32(old), _f16_to_f32(new))
    magnitude = total & MAGNITUDE
    normal = (round_to_even(magnitude, 13) - (112 << 10)).minimum(0x7C00)
    # The last place of 0.5 is the least subnormal, so the addition does the rounding.
    subnormal = (magnitude.bitcast(F32) + 0.5).bitcast(U32) - (126 << 23)
    signed = ((total & SIGN) >> 16) | (magnitude < 113 << 23).select(subnormal, normal)
    return _is_nan(total).select(_NAN_16, signed).convert(_U16)


def _extreme(dtype: DType, greatest: bool) -> Function:
    width = 8 * dtype.itemsize
    sign = 1 << width - 1
    infinity = {f16: 0x7C00, bf16: 0x7F80}.get(dtype)

    def rank(bits: Value) -> Value:
        """An unsigned number that orders as the value does, with -0 below +0."""
        if infinity:
            return (bits >= sign).select(bits ^ 0xFFFF, bits | sign)
        return bits ^ sign if dtype.kind == "i" else bits

    def choose(old: Value, new: Value) -> Value:
        chosen = (rank(old) < rank(new) if greatest else rank(new) < rank(old)).select(new, old)
        if not infinity:
            return chosen
        old_is_nan, new_is_nan = ((bits & sign - 1) > infinity for bits in (old, new))
        return new_is_nan.select(old_is_nan.select(_NAN_16, old), old_is_nan.select(new, chosen))

    return choose


_INTEGERS = (u32, i32, u64, i64)
_ORDERED = (*_INTEGERS, f16, bf16)
REDUCTIONS: dict[str, dict[DType, Function]] = {
    "add": {
        **dict.fromkeys((u32, i32, u64), lambda old, new: old + new),
        f32: _add_f32,
        f16: _add_f16,
        bf16: _add_bf16,
    },
    "min": {dtype: _extreme(dtype, greatest=False) for dtype in _ORDERED},
    "max": {dtype: _extreme(dtype, greatest=True) for dtype in _ORDERED},
    "inc": {u32: lambda old, new: (old >= new).select(0, old + 1)},
    "dec": {u32: lambda old, new: (old.equals(0) | (old > new)).select(new, old - 1)},
    "and": dict.fromkeys(_INTEGERS, lambda old, new: old & new),
    "or": dict.fromkeys(_INTEGERS, lambda old, new: old | new),
    "xor": dict.fromkeys(_INTEGERS, lambda old, new: old ^ new),
}
