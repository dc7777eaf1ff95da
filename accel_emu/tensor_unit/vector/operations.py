"""The Vector engine's operations. One row gives an operation its ALU and its arithmetic."""

import enum

from accel_emu.errors import ArgumentError
from accel_emu.ir import alu
from accel_emu.ir.numerics import MAGNITUDE, QUIET_NAN, SIGN, Function
from accel_emu.layout.dtypes import DType, f32, i32


class Named(enum.Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and these are hot cache keys

    def __repr__(self) -> str:
        return str(self)


class Operation(Named):
    def __init__(self, unit: str, function: Function) -> None:
        self.unit, self.function = unit, function


class Reduction(Named):
    def __init__(self, function: Function, neutral: int) -> None:
        self.function, self.neutral = function, neutral


class LogicBinaryOpI32(Operation):
    BIT_AND = "LogicAnd", alu.bit_and
    BIT_OR = "LogicOr", alu.bit_or
    BIT_XOR = "LogicXor", alu.bit_xor
    LEFT_SHIFT = "LogicLshift", alu.shift_left
    LOGIC_RIGHT_SHIFT = "LogicRshift", alu.shift_right_logical
    ARITH_RIGHT_SHIFT = "LogicRshift", alu.shift_right


class LogicBinaryOpF32(Operation):
    BIT_AND = "LogicAnd", alu.bit_and
    BIT_OR = "LogicOr", alu.bit_or
    BIT_XOR = "LogicXor", alu.bit_xor


class FxpBinaryOp(Operation):
    ADD_FXP = "FxpAdd", alu.add
    ADD_FXP_SAT = "FxpAdd", alu.add_saturating
    SUB_FXP = "FxpAdd", alu.subtract
    SUB_FXP_SAT = "FxpAdd", alu.subtract_saturating
    LEFT_SHIFT = "FxpLshift", alu.shift_left
    LEFT_SHIFT_SAT = "FxpLshift", alu.shift_left_saturating
    MUL_FXP = "FxpMul", alu.multiply_q31
    MUL_INT = "FxpMul", alu.multiply
    LOGIC_RIGHT_SHIFT = "FxpRshift", alu.shift_right_logical
    ARITH_RIGHT_SHIFT = "FxpRshift", alu.shift_right
    ARITH_RIGHT_SHIFT_ROUND = "FxpRshift", alu.shift_right_rounding


class FpUnaryOp(Operation):
    EXP = "FpExp", alu.exp
    NEG_EXP = "FpExp", alu.negative_exp
    SQRT = "FpFpu", alu.sqrt
    TANH = "FpFpu", alu.tanh
    SIGMOID = "FpFpu", alu.sigmoid
    ERF = "FpFpu", alu.erf
    LOG = "FpFpu", alu.log
    SIN = "FpFpu", alu.sin
    COS = "FpFpu", alu.cos


class FpMulAlu(Named):
    MUL0, MUL1, FMA = enum.auto(), enum.auto(), enum.auto()


class FpBinaryOp(Operation):
    ADD_F = "FpFma", alu.add_f
    SUB_F = "FpFma", alu.subtract_f
    DIV_F = "FpFpu", alu.divide_f
    MUL_F_MUL0 = "FpMul0", alu.multiply_f
    MUL_F_MUL1 = "FpMul1", alu.multiply_f
    MUL_F_FMA = "FpFma", alu.multiply_f

    @staticmethod
    def MulF(unit: FpMulAlu) -> "FpBinaryOp":
        """A multiplication, on one of three ALUs."""
        if not isinstance(unit, FpMulAlu):
            raise ArgumentError(f"MulF takes an ae.FpMulAlu, not {unit!r}")
        return _MULTIPLIERS[unit]

    def __str__(self) -> str:
        unit = self.name.removeprefix("MUL_F_")
        return f"FpBinaryOp.{self.name if unit == self.name else f'MulF(FpMulAlu.{unit})'}"


_MULTIPLIERS = {unit: FpBinaryOp[f"MUL_F_{unit.name}"] for unit in FpMulAlu}


class FpTernaryOp(Operation):
    FMA_F = "FpFma", alu.fma_f


class FpDivBinaryOp(Operation):
    DIV_F = "ReduceFpDiv", alu.divide_f


class ClipBinaryOpI32(Operation):
    MIN = "ClipMin", alu.minimum
    MAX = "ClipMax", alu.maximum
    ABS_MIN = "ClipMin", alu.smaller
    ABS_MAX = "ClipMax", alu.larger
    ADD_FXP = "ClipAdd", alu.add
    ADD_FXP_SAT = "ClipAdd", alu.add_saturating


class ClipBinaryOpF32(Operation):
    MIN = "ClipMin", alu.minimum_f
    MAX = "ClipMax", alu.maximum_f
    ABS_MIN = "ClipMin", alu.smaller_f
    ABS_MAX = "ClipMax", alu.larger_f
    ADD = "ClipAdd", alu.add_f


class IntraSliceReduceOpI32(Reduction):
    ADD_SAT = alu.add_saturating, 0
    MAX = alu.maximum, SIGN
    MIN = alu.minimum, MAGNITUDE


class IntraSliceReduceOpF32(Reduction):
    ADD = alu.add_f, SIGN
    MAX = alu.maximum_f, QUIET_NAN
    MIN = alu.minimum_f, QUIET_NAN


class InterSliceReduceOpI32(Reduction):
    ADD = alu.add, 0
    ADD_SAT = IntraSliceReduceOpI32.ADD_SAT.value
    MAX = IntraSliceReduceOpI32.MAX.value
    MIN = IntraSliceReduceOpI32.MIN.value


class InterSliceReduceOpF32(Reduction):
    ADD = IntraSliceReduceOpF32.ADD.value
    MAX = IntraSliceReduceOpF32.MAX.value
    MIN = IntraSliceReduceOpF32.MIN.value
    MUL = alu.multiply_f, 0x3F800000


class BinaryArgMode(Named):
    """The digits pick the arguments. 0 is the stream, and 1 its operand."""

    MODE00, MODE01, MODE10, MODE11 = (0, 0), (0, 1), (1, 0), (1, 1)


class TernaryArgMode(Named):
    """The digits pick the arguments. 0 is the stream, and 1 and 2 its operands."""

    MODE012, MODE002, MODE102, MODE112 = (0, 1, 2), (0, 0, 2), (1, 0, 2), (1, 1, 2)
    MODE020, MODE021, MODE120 = (0, 2, 0), (0, 2, 1), (1, 2, 0)


# What each method takes, by the stream's type.
FAMILIES: dict[str, dict[DType, type[Named]]] = {
    "logic": {i32: LogicBinaryOpI32, f32: LogicBinaryOpF32},
    "fxp": {i32: FxpBinaryOp},
    "fp_unary": {f32: FpUnaryOp},
    "fp_binary": {f32: FpBinaryOp},
    "fp_ternary": {f32: FpTernaryOp},
    "fp_div": {f32: FpDivBinaryOp},
    "clip": {i32: ClipBinaryOpI32, f32: ClipBinaryOpF32},
    "intra_slice_reduce": {i32: IntraSliceReduceOpI32, f32: IntraSliceReduceOpF32},
    "inter_slice_reduce": {i32: InterSliceReduceOpI32, f32: InterSliceReduceOpF32},
}
