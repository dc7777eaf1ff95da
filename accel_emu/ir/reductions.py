"""What the TMA does to the values that it moves: tf32 rounding, and a store's reductions.

As in `numerics`, each function takes and gives bit patterns in unsigned lanes. These are a GPU's
numerics, so subnormals are kept.
"""

from accel_emu.ir import floats
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, U32
from accel_emu.ir.numerics import INFINITY, MAGNITUDE, Function, round_to_even
from accel_emu.layout.dtypes import DType, bf16, f16, f32, i32, i64, u32, u64

_NAN_16 = 0x7FFF


def _is_nan(bits: Value) -> Value:
    return (bits & MAGNITUDE) > INFINITY


def round_to_tf32(bits: Value) -> Value:
    return _is_nan(bits).select(bits, round_to_even(bits, 13) << 13)


def _add_f32(old: Value, new: Value) -> Value:
    total = (old.bitcast(F32) + new.bitcast(F32)).bitcast(U32)
    return _is_nan(total).select(MAGNITUDE, total)


def _add_narrow(dtype: DType) -> Function:
    # f32 has more than twice the digits of either 16-bit type, so rounding twice does no harm.
    return lambda old, new: floats.narrow(
        floats.widen(old, dtype) + floats.widen(new, dtype), dtype
    )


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
        f16: _add_narrow(f16),
        bf16: _add_narrow(bf16),
    },
    "min": {dtype: _extreme(dtype, greatest=False) for dtype in _ORDERED},
    "max": {dtype: _extreme(dtype, greatest=True) for dtype in _ORDERED},
    "inc": {u32: lambda old, new: (old >= new).select(0, old + 1)},
    "dec": {u32: lambda old, new: (old.equals(0) | (old > new)).select(new, old - 1)},
    "and": dict.fromkeys(_INTEGERS, lambda old, new: old & new),
    "or": dict.fromkeys(_INTEGERS, lambda old, new: old | new),
    "xor": dict.fromkeys(_INTEGERS, lambda old, new: old ^ new),
}
