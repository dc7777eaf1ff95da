"""The elementary functions of f32 and f64 values.

They use only operations that round correctly, so every back end gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from accel_emu.ir.builder import Number, Value
from accel_emu.ir.nodes import F64, I32, Type

_LN2 = Fraction(sum(2**200 // (k << k) for k in range(1, 200)), 2**200)


def _is_double(x: Value) -> bool:
    return x.type.bits == 64


def _digits(x: Value) -> tuple[int, int]:
    """The bits of the fraction, and the exponent's bias."""
    return (52, 1023) if _is_double(x) else (23, 127)


def _bits(x: Value) -> Value:
    return x.bitcast(Type("i", x.type.bits))


def _floats(bits: Value) -> Value:
    return bits.bitcast(Type("f", bits.type.bits))


def absolute(x: Value) -> Value:
    return _floats(_bits(x) & (1 << x.type.bits - 1) - 1)


def negate(x: Value) -> Value:
    return _floats(_bits(x) ^ 1 << x.type.bits - 1)


def copysign(x: Value, sign: Value) -> Value:
    return _floats(_bits(absolute(x)) | _bits(sign) & 1 << x.type.bits - 1)


def is_nan(x: Value) -> Value:
    return ~x.equals(x)


def is_inf(x: Value) -> Value:
    return absolute(x).equals(math.inf)


def ceil(x: Value) -> Value:
    return negate(negate(x).apply("floor"))


def trunc(x: Value) -> Value:
    return copysign(absolute(x).apply("floor"), x)


def _fma(x: Value, y: Number, z: Number) -> Value:
    return x.apply("fma", y, z)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.builder.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _split(number: Fraction, x: Value) -> tuple[float, float]:
    """Two numbers of x's type whose sum is twice as precise."""
    head = float(number) if _is_double(x) else float(np.float32(float(number)))
    return head, float(number - Fraction(head))


def _in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: function(*(x.convert(F64) for x in values)).convert(values[0].type)


def _scaled(x: Value, power: Value) -> Value:
    """In two steps, since the result may be subnormal."""
    fraction, bias = _digits(x)
    whole = power.convert(I32)
    for part in (whole >> 1, whole - (whole >> 1)):
        x = x * _floats((part + bias).convert(Type("i", x.type.bits)) << fraction)
    return x


def _clamped(x: Value, scale: float = 1.0) -> Value:
    """Past these limits the exponential is zero or infinite. A NaN becomes a number."""
    limit = (750 if _is_double(x) else 105) * scale
    return x.maximum(-limit).minimum(limit)


def _small_expm1(r: Value) -> Value:
    terms = [1 / math.factorial(n) for n in range(2, 14 if _is_double(r) else 9)]
    return _fma(r * r, _polynomial(r, terms), r)


def _exp_parts(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """`k` and `q` for which the exponential is `2**k * (1 + q)`."""
    return _unclamped_parts(_clamped(x), tail)


def _unclamped_parts(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    head, rest = _split(_LN2, x)
    k = (x * float(1 / _LN2)).apply("rint")
    r = _fma(k, -rest, _fma(k, -head, x))
    return k, _small_expm1(r if tail is None else r + tail)


def exp(x: Value, tail: Value | None = None) -> Value:
    k, q = _exp_parts(x, tail)
    return is_nan(x).select(x, _scaled(q + 1.0, k))


def normal_exp(x: Value) -> Value:
    """Of an f32, in half the operations. A subnormal result has the wrong fraction."""
    k, q = _unclamped_parts(x)
    scaled = _floats(_bits(q + 1.0) + (k.convert(I32) << 23))
    return (x <= 88.72283).select((x < -87.5).select(0.0, scaled), x + math.inf)


def exp2(x: Value) -> Value:
    near = _clamped(x, 1.45)
    k = near.apply("rint")
    return is_nan(x).select(x, _scaled(_small_expm1((near - k) * float(_LN2)) + 1.0, k))


def expm1(x: Value) -> Value:
    k, q = _exp_parts(x)
    half = _scaled(x.builder.constant(x.type, 1.0), k - 1.0)
    result = (k < 60.0).select(_fma(half, q, half - 0.5) * 2.0, _scaled(q + 1.0, k))
    return (is_nan(x) | x.equals(0.0)).select(x, k.equals(0.0).select(q, result))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """`e` and `log(m)` for `x = m * 2**e` with `m` near 1."""
    fraction, bias = _digits(x)
    is_tiny = x < 2.0 ** (1 - bias)
    bits = _bits(is_tiny.select(x * 2.0**fraction, x))
    least = (bias - 1 << fraction) + int((math.sqrt(2) - 1) * 2**fraction)
    exponent = bits - least >> fraction
    f = _floats(bits - (exponent << fraction)) - 1.0
    s = f / (f + 2.0)
    z = s * s
    series = z * _polynomial(z, [2 / n for n in range(3, 25 if _is_double(x) else 13, 2)])
    e = exponent.convert(I32).convert(x.type)
    return is_tiny.select(e - float(fraction), e), _fma(s, series - f, f)


def _logarithm(x: Value, finite: Value) -> Value:
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(finite, special)


def log(x: Value) -> Value:
    (e, rest), (head, tail) = _log_parts(x), _split(_LN2, x)
    return _logarithm(x, _fma(e, head, _fma(e, tail, rest)))


def log2(x: Value) -> Value:
    e, rest = _log_parts(x)
    return _logarithm(x, _fma(rest, float(1 / _LN2), e))


def log1p(x: Value) -> Value:
    u = x + 1.0
    result = ((u > 0.0) & (u < math.inf)).select(log(u) + (x - (u - 1.0)) / u, log(u))
    return u.equals(1.0).select(x, result)


@_in_double
def power(x: Value, y: Value) -> Value:
    size = absolute(x)
    (e, rest), (head, tail) = _log_parts(size), _split(_LN2, x)
    # The logarithm and the product keep their rounding errors, which the exponential magnifies.
    whole = e * head
    logarithm = whole + rest
    low = (whole - logarithm) + rest + _fma(e, tail, _fma(e, head, negate(whole)))
    product = y * _logarithm(size, logarithm)
    error = _fma(y, low, _fma(y, logarithm, negate(product)))
    result = exp(product, (absolute(product) < 750.0).select(error, 0.0))
    is_whole, half = y.apply("floor").equals(y), y * 0.5
    result = (is_whole & ~half.apply("floor").equals(half)).select(copysign(result, x), result)
    result = ((x < 0.0) & (size < math.inf) & ~is_whole).select(math.nan, result)
    return (y.equals(0.0) | x.equals(1.0) | (size.equals(1.0) & is_inf(y))).select(1.0, result)


def tanh(x: Value) -> Value:
    t = expm1(absolute(x).minimum(20.0) * 2.0)
    return is_nan(x).select(x, copysign(t / (t + 2.0), x))


def _half_exp(size: Value) -> Value:
    k, q = _exp_parts(size)
    return is_nan(size).select(size, _scaled(q + 1.0, k - 1.0))


def sinh(x: Value) -> Value:
    size = absolute(x)
    t = expm1(size)
    return copysign((size < 20.0).select((t + t / (t + 1.0)) * 0.5, _half_exp(size)), x)


def cosh(x: Value) -> Value:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


@cache
def _two_over_pi() -> list[float]:
    """Its bits, 53 at a time, each group scaled to lie below 1."""
    one = 1 << 1200

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(260))

    bits = 2 * one * one // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))
    return [(bits >> 1200 - 53 * (n + 1)) % 2**53 / 2**53 for n in range(22)]


def _quarter_turns(x: Value, is_small: bool) -> tuple[Value, Value]:
    """The quadrant, and the angle from its axis."""
    b, wide = x.builder, x.convert(F64)
    pieces = _two_over_pi()[: 22 if _is_double(x) else 4]
    turns, rest = b.variable(wide.type), b.variable(wide.type)

    def accumulate(numbers: range) -> None:
        # Whole turns are dropped from each exact product, and the sum keeps its error.
        total, error = turns.get(), rest.get()
        for n in numbers:
            scaled = wide * 2.0 ** (-53 * (n // 2)) * 2.0 ** (-53 * (n - n // 2))
            product = scaled * pieces[n]
            for part in (product, _fma(scaled, pieces[n], negate(product))):
                part = _fma((part * 0.25).apply("rint"), -4.0, part)
                new = total + part
                taken = new - total
                total, error = new, error + ((total - (new - taken)) + (part - taken))
        turns.set(total)
        rest.set(error)

    product = wide * pieces[0]
    turns.set(product)
    rest.set(_fma(wide, pieces[1] * 2.0**-53, _fma(wide, pieces[0], negate(product))))
    if not is_small:
        with b.when(~(absolute(wide) < 2.0**20)):
            turns.set(0.0)
            rest.set(0.0)
            accumulate(range(len(pieces)))
    k = turns.get().apply("rint")
    angle = ((turns.get() - k) + rest.get()) * (math.pi / 2)
    angle = (absolute(wide) < 0.75).select(wide, angle)
    return k.maximum(-(2.0**30)).convert(I32), angle.convert(x.type)


def sine_and_cosine(x: Value, is_small: bool = False) -> tuple[Value, Value]:
    """An angle that is known to lie below 2**20 needs no branch, so it may be a vector."""
    quadrant, r = _quarter_turns(x, is_small)
    z, count = r * r, 10 if _is_double(x) else 6
    odd, even = ([(-1) ** n / math.factorial(2 * n + k) for n in range(count)] for k in (1, 0))
    s, c = copysign(_fma(r * z, _polynomial(z, odd[1:]), r), r), _polynomial(z, even)

    def turned(by: Value) -> Value:
        chosen = (by & 1).equals(0).select(s, c)
        return (by & 2).equals(0).select(chosen, negate(chosen))

    return turned(quadrant), turned(quadrant + 1)


def sin(x: Value) -> Value:
    return sine_and_cosine(x)[0]


def cos(x: Value) -> Value:
    return sine_and_cosine(x)[1]


def tan(x: Value) -> Value:
    sine, cosine = sine_and_cosine(x)
    return sine / cosine


def atan2(y: Value, x: Value) -> Value:
    rise, run = absolute(y), absolute(x)
    t = rise.equals(run).select((run > 0.0).convert(x.type), rise.minimum(run) / rise.maximum(run))
    is_steep = t > math.sqrt(2) - 1
    t = is_steep.select((t - 1.0) / (t + 1.0), t)
    terms = [(-1) ** n / (2 * n + 1) for n in range(1, 21 if _is_double(x) else 10)]
    angle = _fma(t * (t * t), _polynomial(t * t, terms), t)
    angle = is_steep.select(angle + math.pi / 4, angle)
    angle = (rise > run).select(math.pi / 2 - angle, angle)
    angle = (_bits(x) < 0).select(math.pi - angle, angle)
    return (is_nan(x) | is_nan(y)).select(math.nan, copysign(angle, y))


def atan(x: Value) -> Value:
    return atan2(x, x.builder.constant(x.type, 1.0))


def _other_side(x: Value) -> Value:
    return ((1.0 - x) * (x + 1.0)).apply("sqrt")


def asin(x: Value) -> Value:
    return atan2(x, _other_side(x))


def acos(x: Value) -> Value:
    return atan2(_other_side(x), x)


def erf(x: Value) -> Value:
    size = absolute(x).minimum(6.0)
    z, is_double = size * size, _is_double(x)
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(26 if is_double else 15)]
    near = size * _polynomial(z, [term * 2 / math.sqrt(math.pi) for term in terms])
    # Beyond 1.5, a continued fraction gives the complement. Its terms are kept as a ratio.
    depth = 48 if is_double else 9
    above, below = z * 2.0 + float(4 * depth + 1), x.builder.constant(x.type, 1.0)
    for n in range(depth, 0, -1):
        step = _fma(z, 2.0, float(4 * n - 3))
        above, below = _fma(step, above, below * float(-2 * n * (2 * n - 1))), above
    far = 1.0 - exp(negate(z)) * (size * below / above * (2 / math.sqrt(math.pi)))
    return is_nan(x).select(x, copysign((size < 1.5).select(near, far), x))


def floored_divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """As Python's `divmod`. The remainder is exact."""
    b, size, (fraction, bias) = x.builder, absolute(y), _digits(x)
    digits = (
        _bits((size < 2.0 ** (1 - bias)).select(size * 2.0**fraction, size)) & (1 << fraction) - 1
    )
    left = b.variable(x.type, is_inf(x).select(math.nan, absolute(x)))
    with b.forever() as done:
        now = left.get()
        b.leave(done, ~((now >= size) & (size > 0.0)))
        # Takes away a multiple of `size` whose quotient has few enough digits to be exact.
        step = _floats(((_bits(now) >> fraction) - (fraction - 3)).maximum(1) << fraction | digits)
        step = (step > now).select(size, step.maximum(size))
        quotient = (now / step).apply("floor")
        rest = _fma(negate(quotient), step, now)
        left.set((rest < 0.0).select(_fma(negate(quotient) + 1.0, step, now), rest))
    rest = (size > 0.0).select(copysign(left.get(), x), math.nan)
    wraps = (absolute(rest) > 0.0) & ((rest < 0.0) ^ (y < 0.0))
    quotient = ((x - rest) / y - wraps.convert(x.type)).apply("rint")
    remainder = wraps.select(rest + y, rest.equals(0.0).select(copysign(rest, y), rest))
    return y.equals(0.0).select(x / y, quotient), remainder
