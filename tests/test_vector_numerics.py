"""Each operation of the Vector engine, bit for bit."""

import math

import numpy as np
import pytest

import accel_emu as ae

import unit_oracle
from helpers import assert_same_bits, awkward, collected, in_one_slice, tagged
from oracle import bits

M = ae.axes(A=2048)
METHODS = {
    ae.LogicBinaryOpI32: ("vector_logic", ae.i32),
    ae.LogicBinaryOpF32: ("vector_logic", ae.f32),
    ae.FxpBinaryOp: ("vector_fxp", ae.i32),
    ae.FpBinaryOp: ("vector_fp_binary", ae.f32),
    ae.ClipBinaryOpI32: ("vector_clip", ae.i32),
    ae.ClipBinaryOpF32: ("vector_clip", ae.f32),
}


def streamed(ctx, values):
    return collected(ctx.main, in_one_slice(ctx, values, M("A")), "1", "A")


def assert_cells(stream, function, *operands):
    expected = [function(*cell) for cell in zip(*(bits(each).tolist() for each in operands))]
    assert bits(stream.peek().filled(0)).tolist() == expected


@pytest.mark.parametrize("op", [op for kind in METHODS for op in kind], ids=str)
def test_binary_operations(ctx, op):
    method, dtype = METHODS[type(op)]
    x, y = awkward(2048, dtype), awkward(2048, dtype, 1)
    vrf, stream = streamed(ctx, y).to_vrf(), tagged(streamed(ctx, x))
    stream = stream.vector_narrow_split() if "fp" in method else stream
    assert_cells(getattr(stream, method)(op, vrf), lambda *x: unit_oracle.compute(op, *x), x, y)


@pytest.mark.parametrize("mode", ae.TernaryArgMode, ids=str)
def test_a_fused_multiply_add_rounds_once(ctx, mode):
    x, y, z = awkward(2048, ae.f32), awkward(2048, ae.f32, 1), np.full(2048, -1, ae.f32)
    x[0], y[0] = 1 + 2.0**-23, 1 - 2.0**-23
    op, stream = ae.FpTernaryOp.FMA_F, tagged(streamed(ctx, x)).vector_narrow_split()
    stream = stream.vector_fp_ternary_with_mode(op, mode, (streamed(ctx, y).to_vrf(), -1))
    arguments = ((x, y, z)[int(digit)] for digit in mode.name[-3:])
    assert_cells(stream, lambda *x: unit_oracle.compute(op, *x), *arguments)


@pytest.mark.parametrize("int_width", [0, 7, 30, 31])
def test_fixed_point(ctx, int_width):
    whole, real = awkward(2048, ae.i32), awkward(2048, ae.f32)
    real[:4] = np.array([0.5 - 2**-25, 2.5, -2.5, 2**23 + 1]) * 2.0 ** (int_width - 31)
    stream = tagged(streamed(ctx, whole)).vector_fxp_to_fp(int_width)
    assert_cells(stream, lambda x: unit_oracle.to_float(x, int_width), whole)
    stream = tagged(streamed(ctx, real)).vector_fp_to_fxp(int_width)
    assert_cells(stream, lambda x: unit_oracle.to_fixed(x, int_width), real)


def within_a_turn(wave):
    return lambda x: np.where(abs(x) <= np.float32(2 * np.pi), wave(x), np.nan)


FUNCTIONS = {
    "EXP": np.exp,
    "NEG_EXP": lambda x: np.exp(-x),
    "SQRT": np.sqrt,
    "TANH": np.tanh,
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "ERF": np.vectorize(math.erf),
    "LOG": np.log,
    "SIN": within_a_turn(np.sin),
    "COS": within_a_turn(np.cos),
}


@pytest.mark.parametrize("op", ae.FpUnaryOp, ids=str)
def test_unary_operations(ctx, op):
    def run(context):
        return tagged(streamed(context, x)).vector_narrow_split().vector_fp_unary(op).peek().data

    x = awkward(2048, ae.f32)
    x[:1200] = np.linspace(-7, 7, 1200)
    x[1200:1400] = np.linspace(-104, 104, 200)
    ours, tiny = run(ctx), np.finfo("f4").tiny
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[op.name](np.where(abs(x) < tiny, x * 0, x).astype("f8")).astype("f4")
    exact = np.where(abs(exact) < tiny, np.float32(0), exact)
    np.testing.assert_array_equal(bits(ours) == unit_oracle.NAN, np.isnan(exact))
    np.testing.assert_array_max_ulp(*(np.nan_to_num(y) for y in (ours, exact)), 4)
    assert_same_bits(ours, run(ae.Context(backend="cpu")))


def test_the_relu_of_a_commit(ctx):
    words = [0x80000000, 0xBF800000, 0xFF800000, 0xFFC00001, 0x00000001, 0x3F808000, 0x3F818000]
    x = np.resize(np.array(words, "u4"), 2048).view(ae.f32)
    result = streamed(ctx, x).commit_trim().commit_cast_relu(ae.bf16).commit().peek()
    assert bits(result.data)[:7].tolist() == [0, 0, 0, 0x7FC0, 0, 0x3F80, 0x3F82]


def test_zero_over_zero_is_nan_when_the_compiler_knows_both(ctx):
    same, stream = ae.BinaryArgMode.MODE00, tagged(streamed(ctx, awkward(2048, ae.f32)))
    zeros = stream.vector_logic_with_mode(ae.LogicBinaryOpF32.BIT_XOR, same, 0)
    assert np.isnan(zeros.vector_narrow_split().vector_fp_div_with_mode(same, 0).peek()).all()


def test_a_pass_that_only_reinterprets_changes_the_type(ctx):
    x = awkward(2048, ae.f32)
    stream = tagged(streamed(ctx, x)).vector_reinterpret(ae.i32).vector_final()
    assert_same_bits(stream.commit_trim().commit().peek().data, x.view(ae.i32))
