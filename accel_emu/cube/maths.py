"""The mathematical functions. Each takes scalars and vectors, and an integer counts as an f32."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from accel_emu.cube import arithmetic, types
from accel_emu.cube.casts import as_float, as_scalar, bits_of, coerce, common_type, from_float
from accel_emu.cube.values import Scalar, Vector, elementwise
from accel_emu.errors import KernelError
from accel_emu.ir import maths
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import I32
from accel_emu.layout.dtypes import f32, i32


def _of_floats(function: Callable[..., Value], keeps_integers: bool = False) -> Callable[..., Any]:
    def on_scalars(*numbers: Any) -> Scalar:
        dtype, is_weak = common_type(numbers)
        if not types.is_float(dtype):
            if keeps_integers:
                return as_scalar(*numbers)
            dtype = f32
        result = function(*(as_float(coerce(each, dtype)) for each in numbers))
        return (
            Scalar(result, types.boolean)
            if result.type.kind == "b"
            else from_float(result, dtype, is_weak)
        )

    return lambda *operands: elementwise(on_scalars, *operands)


def _of_bits(function: Callable[[Value, int], Value]) -> Callable[[Any], Any]:
    def on_scalar(number: Any) -> Scalar:
        if (scalar := as_scalar(number)).is_float:
            raise KernelError("bits are counted in integers; reinterpret the float as one")
        width = types.width(scalar.dtype)
        return Scalar(function(bits_of(scalar), width).convert(I32), i32, (0, width))

    return lambda operand: elementwise(on_scalar, operand)


def _extreme(name: str) -> Callable[..., Any]:
    return lambda *operands: reduce(lambda x, y: arithmetic.binary(name, x, y), operands)


exp, exp2, expm1 = (_of_floats(each) for each in (lambda x: maths.exp(x), maths.exp2, maths.expm1))
log, log2, log1p = (_of_floats(each) for each in (maths.log, maths.log2, maths.log1p))
sin, cos, tan = (_of_floats(each) for each in (maths.sin, maths.cos, maths.tan))
asin, acos, atan, atan2 = (_of_floats(x) for x in (maths.asin, maths.acos, maths.atan, maths.atan2))
sinh, cosh, tanh, erf = (
    _of_floats(each) for each in (maths.sinh, maths.cosh, maths.tanh, maths.erf)
)
is_nan, is_inf, copysign = (
    _of_floats(each) for each in (maths.is_nan, maths.is_inf, maths.copysign)
)
is_finite = _of_floats(lambda x: maths.absolute(x) < math.inf)
log10 = _of_floats(lambda x: maths.log(x) * math.log10(math.e))
powf = _of_floats(maths.power)
sqrt = _of_floats(lambda x: x.apply("sqrt"))
inverse_sqrt = _of_floats(lambda x: 1.0 / x.apply("sqrt"))
recip = _of_floats(lambda x: 1.0 / x)
floor = _of_floats(lambda x: x.apply("floor"), keeps_integers=True)
round = _of_floats(lambda x: x.apply("rint"), keeps_integers=True)
ceil, trunc = (_of_floats(each, keeps_integers=True) for each in (maths.ceil, maths.trunc))
count_ones = _of_bits(lambda bits, _: bits.apply("count_ones"))
leading_zeros = _of_bits(lambda bits, width: bits.apply("leading_zeros") - (bits.type.bits - width))
trailing_zeros = _of_bits(lambda bits, width: bits.apply("trailing_zeros").minimum(width))
min, max = _extreme("min"), _extreme("max")
_fused = _of_floats(lambda x, y, z: x.apply("fma", y, z))


def abs(value: Any) -> Any:
    return elementwise(lambda each: arithmetic.absolute(as_scalar(each)), value)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return min(max(value, low), high)


def fma(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, with floats rounded once."""
    firsts = [each.items[0] if isinstance(each, Vector) else each for each in (x, y, z)]
    return _fused(x, y, z) if types.is_float(common_type(firsts)[0]) else x * y + z


def dot(x: Vector, y: Vector) -> Any:
    return sum(x * y)
