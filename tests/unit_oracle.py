"""The Tensor Unit's arithmetic, one cell at a time, on Python's integers and exact fractions.

A value is its 32 bits, or None if it is undefined.
"""

import math
import struct
from fractions import Fraction
from functools import reduce

NAN, SIGN = 0x7FC00000, 1 << 31


def signed(word):
    return word - (word & SIGN) * 2


def number(word):
    return struct.unpack("f", struct.pack("I", word))[0]


def word(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def normal(value):
    return math.copysign(0, value) if abs(value) < 2.0**-126 else value


def rounded(approximate, exact):
    """The f32 nearest to `exact()`. Python's own result settles zeros, infinities and NaNs."""
    if math.isnan(approximate):
        return NAN
    if not math.isfinite(approximate) or not (value := exact()):
        return word(approximate)
    power = max(-126, math.frexp(value)[1] - 1)
    near = round(value / Fraction(2) ** (power - 23)) * 2.0 ** (power - 23)
    return word(math.copysign(normal(near) if abs(near) < 2.0**128 else math.inf, value))


def arithmetic(function):
    def result(*words):
        values = [normal(number(each)) for each in words]
        return rounded(function(*values), lambda: function(*map(Fraction, values)))

    return result


def quotient(x, y):
    x, y = normal(number(x)), normal(number(y))
    if y == 0:
        return (
            NAN
            if x == 0 or math.isnan(x)
            else word(math.copysign(math.inf, x) * math.copysign(1, y))
        )
    return rounded(x / y, lambda: 0 if math.isinf(y) else Fraction(x) / Fraction(y))


def root(x):
    x = normal(number(x))
    return word(math.sqrt(x)) if x >= 0 else NAN


def picking(first_wins):
    def result(*words):
        x, y = (normal(number(each)) for each in words)
        chosen = x if first_wins(x, y) else y
        return NAN if math.isnan(chosen) else word(chosen)

    return result


def wrapping(function):
    return lambda *words: function(*map(signed, words)) % 2**32


def clamp(value):
    return max(-SIGN, min(SIGN - 1, value))


def saturating(function):
    return wrapping(lambda *values: clamp(function(*values)))


def half_up(value):
    return math.floor(value + Fraction(1, 2))


INTEGER = {
    "BIT_AND": int.__and__,
    "BIT_OR": int.__or__,
    "BIT_XOR": int.__xor__,
    "LEFT_SHIFT": wrapping(lambda x, n: x * 2 ** (n % 32)),
    "LEFT_SHIFT_SAT": saturating(lambda x, n: x * 2 ** (n % 32)),
    "LOGIC_RIGHT_SHIFT": lambda x, n: x // 2 ** (n % 32),
    "ARITH_RIGHT_SHIFT": wrapping(lambda x, n: x // 2 ** (n % 32)),
    "ARITH_RIGHT_SHIFT_ROUND": wrapping(lambda x, n: half_up(Fraction(x, 2 ** (n % 32)))),
    **dict.fromkeys(("ADD", "ADD_FXP"), wrapping(int.__add__)),
    **dict.fromkeys(("ADD_SAT", "ADD_FXP_SAT"), saturating(int.__add__)),
    "SUB_FXP": wrapping(int.__sub__),
    "SUB_FXP_SAT": saturating(int.__sub__),
    "MUL_INT": wrapping(int.__mul__),
    "MUL_FXP": saturating(lambda x, y: half_up(Fraction(x * y, SIGN))),
    "MIN": wrapping(min),
    "MAX": wrapping(max),
    "ABS_MIN": wrapping(lambda x, y: min(y, x, key=abs)),
    "ABS_MAX": wrapping(lambda x, y: max(y, x, key=abs)),
}
FLOAT = {
    **{name: INTEGER[name] for name in ("BIT_AND", "BIT_OR", "BIT_XOR")},
    **dict.fromkeys(("ADD", "ADD_F"), arithmetic(lambda x, y: x + y)),
    "SUB_F": arithmetic(lambda x, y: x - y),
    **dict.fromkeys(
        ("MUL", "MUL_F_MUL0", "MUL_F_MUL1", "MUL_F_FMA"), arithmetic(lambda x, y: x * y)
    ),
    "DIV_F": quotient,
    "SQRT": root,
    "FMA_F": arithmetic(lambda x, y, z: x * y + z),
    "MIN": picking(lambda x, y: math.isnan(y) or x <= y),
    "MAX": picking(lambda x, y: math.isnan(y) or x >= y),
    "ABS_MIN": picking(lambda x, y: abs(x) < abs(y)),
    "ABS_MAX": picking(lambda x, y: abs(x) > abs(y)),
}


def compute(op, *words):
    kind = type(op).__name__
    table = FLOAT if kind.startswith("Fp") or kind.endswith("F32") else INTEGER
    return None if None in words else table[op.name](*words)


def to_float(x, int_width):
    return word(signed(x) * 2.0 ** (int_width - 31))


def to_fixed(x, int_width):
    size = abs(number(x))
    whole = half_up(Fraction(size) * 2 ** (31 - int_width)) if math.isfinite(size) else 2**32
    return clamp(-whole if x & SIGN else whole) % 2**32


def compares(test, x, boundary, is_float):
    if not test.endswith("Unsigned"):
        x, boundary = (normal(number(each)) if is_float else signed(each) for each in (x, boundary))
    return {"E": x == boundary, "L": x < boundary, "G": x > boundary}[test[0]]


SKIPPED = object()  # padding, which a reducer leaves out


def chained(op, values):
    live = [each for each in values if each is not SKIPPED]
    return reduce(lambda x, y: compute(op, x, y), live) if live else SKIPPED


def tree(op, values):
    half = len(values) // 2
    return chained(op, [tree(op, values[:half]), tree(op, values[half:])]) if half else values[0]
