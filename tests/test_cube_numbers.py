"""A kernel's arithmetic, against Python's integers and NumPy's floats."""

import itertools
import math
import operator
import struct

import ml_dtypes
import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import ALL_DTYPES, assert_same_bits, fails_here
from oracle import random_bits

INTEGERS = [ae.i4, ae.i8, ae.u8, ae.i16, ae.u16, ae.i32, ae.u32, ae.i64, ae.u64]
FLOATS = [ae.f4e2m1, ae.f8e4m3, ae.f8e5m2, ae.bf16, ae.f16, ae.f32, ae.f64]


@cube.kernel
def each(functions: cube.Constexpr, outs, inputs):
    if (i := cube.ABSOLUTE_POS) < len(inputs[0]):
        for function, out in zip(functions, outs):
            out[i] = function(*[x[i] for x in inputs])


def apply(ctx, functions, dtypes, *inputs):
    dtypes = dtypes if isinstance(dtypes, list) else [dtypes] * len(functions)
    outs = tuple(np.zeros(len(inputs[0]), dtype) for dtype in dtypes)
    each.launch(ctx, -(-len(inputs[0]) // 96), 96, functions, outs, inputs)
    return outs


def edges(dtype):
    limits = ml_dtypes.iinfo(dtype)
    near = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 33, 64, limits.max]
    found = {int(x) for x in near if limits.min <= x <= limits.max}
    return sorted(found | {int(x) for x in random_bits(6, dtype)})


def wrapped(number, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return (int(number) - int(limits.min)) % (1 << limits.bits) + int(limits.min)


def array(numbers, dtype):
    return np.array(list(numbers), np.uint64 if dtype == ae.u64 else np.int64).astype(dtype)


def assert_same_numbers(actual, expected):
    """The same bits, but for those of a NaN."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


INTEGER_OPERATIONS = (
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x // y if y else 0,
    lambda x, y: x % y if y else 0,
    lambda x, y: x // 4 + x % 4,
    lambda x, y: x // 7 - x % 7,
    lambda x, y: (x & y) + (x | 5) + (x ^ y) + ~x,
    lambda x, y: -x + abs(y),
    lambda x, y: min(x, y) - max(x, y, 3),
    lambda x, y: x**3 + x ** (y & 7),
    lambda x, y: 1 if x < y else 2 if x == y else 3,
    lambda x, y: (x <= y) + (x >= y) + (x != y) + (x > 2),
)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_as_python_does(ctx, dtype):
    pairs = list(itertools.product(edges(dtype), repeat=2))
    inputs = [array(column, dtype) for column in zip(*pairs)]
    shifts = (lambda x, y: x << y, lambda x, y: x >> y)
    *outs, left, right = apply(ctx, INTEGER_OPERATIONS + shifts, dtype, *inputs)
    for function, out in zip(INTEGER_OPERATIONS, outs):
        assert out.tolist() == [wrapped(function(x, y), dtype) for x, y in pairs]
    amounts = [y if 0 <= y < 64 else 64 for _, y in pairs]
    assert left.tolist() == [wrapped(x << n, dtype) for (x, _), n in zip(pairs, amounts)]
    assert right.tolist() == [x >> n for (x, _), n in zip(pairs, amounts)]


@pytest.mark.parametrize("kinds", [("i32", "u32"), ("i64", "u64"), ("u64", "i8"), ("u8", "i16")])
def test_integers_of_two_types_compare_by_value(ctx, kinds):
    dtypes = [getattr(ae, kind) for kind in kinds]
    pairs = list(itertools.product(*map(edges, dtypes)))
    tests = (lambda x, y: x < y, lambda x, y: x == y, lambda x, y: x >= y, lambda x, y: x > -1)
    outs = apply(ctx, tests, bool, *map(array, zip(*pairs), dtypes))
    assert [out.tolist() for out in outs] == [[test(*pair) for pair in pairs] for test in tests]


def saturated(wide, dtype):
    most = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        if dtype == ae.f4e2m1:
            wide = np.where(np.isnan(wide), most, wide)
        return (wide.clip(-most, most) if dtype.itemsize == 1 else wide).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_once_for_each_operation(ctx, dtype):
    x, y = random_bits(3000, dtype), random_bits(3000, dtype, 1)
    x[:500], y[:500] = (np.random.default_rng(n).integers(-6, 7, 500).astype(dtype) for n in (0, 1))
    operations = {
        lambda x, y: x + y: np.add,
        lambda x, y: x - y: np.subtract,
        lambda x, y: x * y: np.multiply,
        lambda x, y: x / y: np.divide,
        lambda x, y: x % y: np.remainder,
        lambda x, y: -abs(x): lambda x, y: -abs(x),
        lambda x, y: cube.sqrt(x): lambda x, y: np.sqrt(x),
        lambda x, y: cube.floor(x): lambda x, y: np.floor(x),
        lambda x, y: cube.ceil(x): lambda x, y: np.ceil(x),
        lambda x, y: cube.trunc(x): lambda x, y: np.trunc(x),
        lambda x, y: cube.round(x): lambda x, y: np.rint(x),
        lambda x, y: 1 if x < y else x == y: lambda x, y: np.where(x < y, 1.0, x == y),
    }
    extremes = (lambda x, y: min(x, y), lambda x, y: cube.max(x, y), lambda x, y: x // y)
    *outs, least, greatest, floored = apply(ctx, (*operations, *extremes), dtype, x, y)
    with np.errstate(all="ignore"):
        wide = [each.astype("f8" if dtype == ae.f64 else "f4") * 1 for each in (x, y)]
        for reference, out in zip(operations.values(), outs):
            expected = reference(*wide)
            # A NaN has no sign to rely on, and f4 has no NaN.
            kept = ~np.isnan(expected) | (dtype != ae.f4e2m1)
            assert_same_numbers(out[kept], saturated(expected, dtype)[kept])
        for out, reference in ((least, np.fmin), (greatest, np.fmax), (floored, np.floor_divide)):
            part = slice(500 if out is floored else None)
            expected = saturated(reference(*wide), dtype).astype("f8")
            np.testing.assert_array_equal(out[part].astype("f8"), expected[part])


def nearest(number, dtype):
    """By search, among all of a narrow float's values."""
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits - 1).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype("f8")
    values = values[np.isfinite(values)]
    size = np.abs(number)
    if dtype.itemsize == 2:
        values = np.append(values, 2 * values[-1] - values[-2])  # where infinity begins
    above = np.searchsorted(values, size).clip(1, len(values) - 1)
    middle = (values[above] + values[above - 1]) / 2
    code = above - ((size < middle) | ((size == middle) & (above % 2 == 1)))
    result = np.copysign(code.astype(codes.dtype).view(dtype).astype("f8"), number)
    return np.where(np.isnan(number), 6.0 if dtype == ae.f4e2m1 else np.nan, result).astype(dtype)


@pytest.mark.parametrize("source", ALL_DTYPES, ids=str)
def test_casts(ctx, source):
    values = random_bits(2000, source)
    if source in FLOATS:
        ties = [1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11, 2.0**31, -(2.0**31), 2.0**63, 2.0**64, 65520]
        some = [np.nan, np.inf, -np.inf, -0.9, *ties, *np.linspace(-300, 300, 900)]
        with np.errstate(all="ignore"):
            values[: len(some)] = np.array(some).astype(source)
    casts = tuple(lambda x, dtype=dtype: cube.cast(x, dtype) for dtype in ALL_DTYPES)
    with np.errstate(all="ignore"):
        wide = values.astype("f8")
    for dtype, out in zip(ALL_DTYPES, apply(ctx, casts, ALL_DTYPES, values)):
        if dtype == source:
            assert_same_bits(out, values)
        elif dtype in (ae.f32, ae.f64):
            with np.errstate(all="ignore"):
                assert_same_numbers(out, (wide if source in FLOATS else values).astype(dtype))
        elif dtype in FLOATS:
            assert_same_numbers(out, nearest(wide, dtype))
        elif source in FLOATS:
            limits = ml_dtypes.iinfo(dtype)
            clipped = (max(int(limits.min), min(int(limits.max), x)) for x in wide.tolist())
            assert out.tolist() == [0 if math.isnan(x) else int(y) for x, y in zip(wide, clipped)]
        else:
            assert out.tolist() == [wrapped(x, dtype) for x in values.tolist()]


def test_reinterpretation(ctx):
    words = random_bits(100, ae.u64)
    functions = (
        lambda x: cube.reinterpret(x, ae.f64),
        lambda x: x.reinterpret(ae.u16)[2],
        lambda x: x.reinterpret(ae.i4)[3],
        lambda x: x.reinterpret(ae.bf16)[2:].reinterpret(ae.f32),
        lambda x: x.reinterpret(ae.f4e2m1).reinterpret(ae.i64),
    )
    outs = apply(ctx, functions, [ae.f64, ae.u16, ae.i8, ae.f32, ae.i64], words)
    nibbles = words.view("i1")[1::8] >> 4
    expected = words.view("f8"), words.view("u2")[2::4], nibbles, words.view("f4")[1::2]
    for out, each in zip(outs, (*expected, words.view("i8"))):
        assert_same_bits(out, each)


def test_counting_bits(ctx):
    values = np.concatenate(
        [np.array([0, 1, -1, -(2**15)], "i2"), random_bits(60, ae.i16) >> 3 << 2]
    )
    functions = cube.count_ones, cube.leading_zeros, cube.trailing_zeros
    texts = [f"{x:016b}" for x in values.view("u2")]
    assert [out.tolist() for out in apply(ctx, functions, ae.i32, values)] == [
        [text.count("1") for text in texts],
        [16 - len(text.lstrip("0")) for text in texts],
        [16 - len(text.rstrip("0")) for text in texts],
    ]


MATHS = {
    name: getattr(np, name)
    for name in [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
    ]
} | {"erf": np.vectorize(lambda x: math.erf(float(x))), "atan2": np.atan2, "powf": np.power}
MOST_ULPS = 4


def maths_inputs(dtype, seed):
    rng = np.random.default_rng(seed)
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.5, 2, -3, 88.7, 89.3, 709.7, -745, -103]
    grid = np.repeat(special, len(special)) if seed else np.tile(special, len(special))
    spread = [rng.uniform(-limit, limit, 3000) for limit in (1, 4, 20 if seed else 100)]
    return np.concatenate(
        [np.concatenate([grid, *spread]).astype(dtype), random_bits(3000, dtype, seed)]
    )


def run_maths(ctx, dtype):
    calls = [(getattr(cube, name), 1 + (name in ("atan2", "powf"))) for name in MATHS]
    functions = tuple(lambda *xs, f=f, count=count: f(*xs[:count]) for f, count in calls)
    return apply(ctx, functions, dtype, maths_inputs(dtype, 0), maths_inputs(dtype, 1))


@pytest.mark.parametrize("dtype", [ae.f32, ae.f64], ids=str)
def test_maths_is_accurate_and_the_same_everywhere(ctx, dtype):
    on_cpu = run_maths(ae.Context(backend="cpu"), dtype)
    for (name, reference), out, twin in zip(MATHS.items(), run_maths(ctx, dtype), on_cpu):
        assert_same_numbers(out, twin)
        with np.errstate(all="ignore"):
            x, y = (maths_inputs(dtype, seed).astype(np.longdouble) for seed in (0, 1))
            exact = reference(x, y) if name in ("atan2", "powf") else reference(x)
            rounded = exact.astype(dtype)
            is_plain = np.isfinite(rounded) & (rounded != 0)
            ulps = np.abs(out - exact) / np.spacing(np.abs(rounded))
            most = MOST_ULPS + (
                np.nan_to_num(np.abs(y)) / 2 if name == "powf" and dtype == ae.f64 else 0
            )
        worst = np.argmax(np.where(is_plain, ulps - most, -9))
        assert not (is_plain & ~(ulps <= most)).any(), (name, x[worst], y[worst], ulps[worst])
        assert_same_numbers(out[~is_plain], rounded[~is_plain])


def test_literals_and_scalars_take_the_other_operands_type(ctx):
    @cube.kernel
    def kernel(doubles, halves, small, out, alpha, count, seed, typed: ae.u8):
        out[0] = doubles[0] * 0.1
        out[1] = doubles[0] * (alpha * 2)
        out[2] = halves[0] + 0.25
        out[3] = small[0] + count
        out[4] = count * 0.1
        out[5] = count / 7
        out[6] = ae.u32(7) * seed
        out[7] = cube.UNIT_POS - seed
        out[8] = typed * 2
        out[9] = small[0] < 1000
        total = 0.0
        for _ in range(count):
            total += doubles[0] * 0.1
        out[10] = total
        out[11] = cube.fma(ae.f32(1 + 2**-12), ae.f32(1 + 2**-12), -1)

    out = np.zeros(12)
    inputs = np.array([3.0]), np.array([1024], ae.f16), np.array([250], ae.u8)
    kernel.launch(ctx, 1, 1, *inputs, out, 0.1, 10, 2**31 + 5, 200)
    total = list(itertools.accumulate([3 * 0.1] * 10, operator.add))[-1]
    assert out.tolist() == [
        3 * 0.1, 3 * 0.2, 1024, 4, 10 * 0.1, 10 / 7, 7 * (2**31 + 5) % 2**32,
        -(2**31 + 5), 144, 1, total, 2**-11 + 2**-24,
    ]  # fmt: skip


def test_vectors(ctx):
    @cube.kernel
    def kernel(x, out, flags, lane):
        v, w = x.with_vector_size(4)[0], x.with_vector_size(4)[1]
        rows, tests = out.with_vector_size(4), flags.with_vector_size(4)
        rows[0] = 2 * v - w / 2
        kept = v
        v.insert(1, 50)
        v[lane] = v[-1] + 1
        rows[1], rows[2] = v, kept
        rows[3] = cube.select(kept > w, kept, 0)
        rows[4] = cube.Vector([cube.dot(kept, w), v.size(), max(w), any(w < 0)])
        rows[5] = x.with_vector_size(1)[2][0]
        rows[5][lane] += 0.5
        for n in cube.unroll(4):
            tests[n] = (kept.equal, kept.not_equal, kept.less_than, kept.greater_than)[n](w)
        tests[4], tests[5] = kept.less_equal(w), kept.greater_equal(w)

    x = np.array([1, 2, 3, 4, 4, 2, 8, -2], "f4")
    v, w, out, flags = x[:4], x[4:], np.zeros((6, 4), "f4"), np.zeros((6, 4), bool)
    kernel.launch(ctx, 1, 1, x, out, flags, 2)
    expected = [2 * v - w / 2, [1, 50, 5, 4], v, [0, 0, 0, 4], [24, 4, 8, 1], [3, 3, 3.5, 3]]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(flags, [v == w, v != w, v < w, v > w, v <= w, v >= w])


def test_constants_say_their_value(ctx):
    @cube.kernel
    def kernel(out):
        assert ae.i16(-3).constant() == -3 and ae.bf16(1.5).constant() == 1.5
        assert cube.UNIT_POS.constant() is None and out[0].vector_size() == 1
        out[cube.UNIT_POS + 1] = ae.f32(1e-45).reinterpret(ae.i32)

    out = np.zeros(3, "i4")
    kernel.launch(ctx, 1, 2, out)
    assert out.tobytes() == struct.pack("3f", 0, 1e-45, 1e-45)


@pytest.mark.parametrize("remainder", [False, True])
def test_division_by_zero(ctx, remainder):
    @cube.kernel
    def kernel(x, remainder: cube.Constexpr):
        i = cube.ABSOLUTE_POS
        x[i] = 12 % x[i] if remainder else 12 // x[i]  # here

    x = np.ones(128, "i4")
    x[70] = 0
    with fails_here(ae.DivisionByZeroError, r"cube \(1, 0, 0\), unit 6, 12 is divided by zero"):
        kernel.launch(ctx, 2, 64, x, remainder)
