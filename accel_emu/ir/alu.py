"""The Vector engine's arithmetic, written once in the IR so that both back ends give its bits.

Every function takes and gives u32 lanes. Those of floats expect inputs that `flush` has seen, and
may give any NaN.
"""

import math
from collections.abc import Callable

from accel_emu.ir import maths
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, I32, I64, U32
from accel_emu.ir.numerics import MAGNITUDE, SIGN, Function, flush

FLUSHING: set[Function] = {flush}  # the functions whose results need no flush


def _signed(function: Callable[..., Value]) -> Function:
    return lambda *bits: function(*(each.bitcast(I32) for each in bits)).bitcast(U32)


def _saturating(function: Callable[..., Value]) -> Function:
    def clamped(*values: Value) -> Value:
        wide = function(*(each.convert(I64) for each in values))
        return wide.maximum(-SIGN).minimum(MAGNITUDE).convert(I32)

    return _signed(clamped)


def _floating(function: Callable[..., Value], can_underflow: bool = True) -> Function:
    def rounded(*bits: Value) -> Value:
        result = function(*(each.bitcast(F32) for each in bits)).bitcast(U32)
        return flush(result) if can_underflow else result

    FLUSHING.add(rounded)
    return rounded


def _magnitude(bits: Value) -> Value:
    return (bits < SIGN).select(bits, 0 - bits)


add, subtract, multiply = Value.__add__, Value.__sub__, Value.__mul__
bit_and, bit_or, bit_xor = Value.__and__, Value.__or__, Value.__xor__
add_saturating, subtract_saturating = _saturating(add), _saturating(subtract)
multiply_q31 = _saturating(lambda x, y: (x * y >> 30) + 1 >> 1)
minimum, maximum = _signed(Value.minimum), _signed(Value.maximum)
shift_left = _signed(lambda x, n: x << (n & 31))
shift_left_saturating = _saturating(lambda x, n: x << (n & 31))
shift_right = _signed(lambda x, n: x >> (n & 31))
shift_right_rounding = _saturating(lambda x, n: (x * 2 >> (n & 31)) + 1 >> 1)


def shift_right_logical(bits: Value, count: Value) -> Value:
    return bits >> (count & 31)


def smaller(x: Value, y: Value) -> Value:
    return (_magnitude(x) < _magnitude(y)).select(x, y)


def larger(x: Value, y: Value) -> Value:
    return (_magnitude(x) > _magnitude(y)).select(x, y)


def last(_: Value, later: Value) -> Value:
    return later


def _within_a_turn(wave: int) -> Function:
    def value(x: Value) -> Value:
        is_near = maths.absolute(x) <= 2 * math.pi
        return is_near.select(maths.sine_and_cosine(x, is_small=True)[wave], math.nan)

    return _floating(value)


add_f, subtract_f, multiply_f = _floating(add), _floating(subtract), _floating(multiply)
divide_f = _floating(Value.__truediv__)
fma_f = _floating(lambda x, y, z: x.apply("fma", y, z))
minimum_f, maximum_f = (_floating(pick, False) for pick in (Value.minimum, Value.maximum))
smaller_f = _floating(lambda x, y: (maths.absolute(x) < maths.absolute(y)).select(x, y))
larger_f = _floating(lambda x, y: (maths.absolute(x) > maths.absolute(y)).select(x, y))
exp, log, tanh, erf = map(_floating, (maths.normal_exp, maths.log, maths.tanh, maths.erf))
negative_exp = _floating(lambda x: maths.normal_exp(maths.negate(x)))
sigmoid = _floating(lambda x: 1.0 / (maths.normal_exp(maths.negate(x)) + 1.0))
sqrt = _floating(lambda x: x.apply("sqrt"))
sin, cos = _within_a_turn(0), _within_a_turn(1)


def fixed_to_float(bits: Value, int_width: Value) -> Value:
    scale = (int_width + (127 - 31) << 23).bitcast(F32)
    return (bits.bitcast(I32).convert(F32) * scale).bitcast(U32)


def float_to_fixed(bits: Value, int_width: Value) -> Value:
    """Ties go away from zero. Overflow saturates, and so does a NaN, by its sign."""
    size = (bits & MAGNITUDE).bitcast(F32) * ((127 + 31) - int_width << 23).bitcast(F32)
    whole = size.apply("floor")
    rounded = whole.minimum(2.0**31 - 128).convert(I32).bitcast(U32)
    rounded += (size - whole >= 0.5).convert(U32)
    limit = (bits >> 31) + MAGNITUDE
    return (size < 2.0**31).select((bits < SIGN).select(rounded, 0 - rounded), limit)


FLUSHING.add(fixed_to_float)


def _test(function: Callable[[Value, Value], Value]) -> dict[str, Function]:
    """A comparison that gives 0 or 1, of signed, unsigned and float values."""
    return {
        scalar.kind: lambda x, y, t=scalar: function(x.bitcast(t), y.bitcast(t)).convert(U32)
        for scalar in (I32, U32, F32)
    }


EQUAL, LESS, GREATER = _test(Value.equals), _test(Value.__lt__), _test(Value.__gt__)
