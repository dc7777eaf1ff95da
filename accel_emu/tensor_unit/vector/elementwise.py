"""The intra-slice chain: tags, the ALUs, conversions, and the stash."""

from functools import lru_cache
from typing import TypeAlias

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.ir import alu, formulas
from accel_emu.ir.formulas import ONE, ZERO, Constant, Formula, Scalar
from accel_emu.ir.numerics import Function, one_nan
from accel_emu.layout.dtypes import NAMES, DType, f32, i32
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Spelling
from accel_emu.machine.shape import Shape
from accel_emu.tensor_unit import groups
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import check_turn, named_axis, seen_from, settled, stage
from accel_emu.tensor_unit.vector.chain import (
    Chain,
    Stashed,
    chain_of,
    changed,
    check_operation,
    check_type,
    each_group,
    enter,
    flushed,
)
from accel_emu.tensor_unit.vector.operations import BinaryArgMode, Operation, TernaryArgMode
from accel_emu.tensor_unit.vector.tags import TagGuard

# The number of a scalar; the number, shape and type of a VRF tensor; or `Stash`.
Operand: TypeAlias = int | tuple[int, Shape, DType] | object
Slots: TypeAlias = tuple[tuple[TagGuard, tuple[Operand, ...]], ...]  # none leaves a group as it is

_COMPARISONS = {"Equal": alu.EQUAL, "Less": alu.LESS, "Greater": alu.GREATER}
_STASHING = ("tag", "logic", "fxp", "narrow", "fp", "fp_div", "clip")


@stage
def vector_init(flow: Flow) -> Flow:
    if flow.dtype not in (i32, f32):
        raise HardwareRuleError(
            f"the Vector engine takes i32 or f32, not {NAMES[flow.dtype]}; widen it with fetch_cast"
        )
    return flow.but(chain=Chain(flow.shape), is_masked=False)


@stage
def vector_final(flow: Flow) -> Flow:
    return enter(flow, "final").but(chain=None)


@stage
def vector_intra_slice_tag(
    flow: Flow, tests: tuple[tuple[str, int | None], ...], axis: Spelling | None
) -> Flow:
    """Each test has the number of the scalar that it compares with."""

    def bit(test: str, scalar: int | None) -> Formula:
        if scalar is None:
            return ONE if test == "True" else ZERO
        kind = "u" if test.endswith("Unsigned") else NAMES[flow.dtype][0]
        function = _COMPARISONS[test.removesuffix("Unsigned")][kind]
        sides = flow.value, Scalar(scalar)
        return formulas.apply(function, *(map(flushed, sides) if kind == "f" else sides))

    flow, tag = enter(flow, "tag"), [bit(*each) for each in tests]
    toggle = None if axis is None else named_axis(flow.shape, axis, "TagMode.AxisToggle")
    if toggle:
        flow, tag[-1] = groups.with_parity(flow, toggle)
    return changed(flow, tag=tuple(tag), has_tag=True, toggle_axis=toggle, counted=flow.shape)


@stage
def vector_intra_slice_unzip(
    flow: Flow, axis: Spelling | None, tile_time: Spelling | None, split_time: Spelling | None
) -> Flow:
    if chain_of(flow).step != "init":
        raise HardwareRuleError("vector_intra_slice_unzip must come right after vector_init")
    pair, time = named_axis(flow.shape, axis, flow.stage), flow.shape["time"]
    first, second = (groups.one_group(enter(flow, "tag"), pair, group) for group in (0, 1))
    if pair.size != 2 or not first or not second:
        raise HardwareRuleError(
            f"{flow.stage} splits along an axis of size 2 in time `{time}`, which {pair} is not"
        )
    tiled = tuple(
        d.truncate(1).pad(d.size, Padding.TOP) if d.base == pair.expression else d
        for d in time.digits
    )
    settled(flow, "tile_time", tile_time, time.with_digits(tiled))
    both, value = first.beside(second)
    shape = both.shaped(time=settled(flow, "split_time", split_time, both.shape["time"]))
    return changed(both.but(shape=shape), second=value, pair_axis=pair, has_tag=True)


def _read_stash(flow: Flow) -> tuple[Flow, Formula]:
    stash, lanes = chain_of(flow).stash, flow.shape["packet"].size
    if not isinstance(stash, Stashed):
        raise HardwareRuleError(
            f"{flow.stage} reads the stash, which {stash or 'no vector_stash has written'}; "
            "a VRF tensor can be read many times"
        )
    if (stash.dtype, stash.lanes) != (flow.dtype, lanes):
        raise HardwareRuleError(
            f"{flow.stage} takes {lanes} lanes of {NAMES[flow.dtype]}, but the stash holds "
            f"{stash.lanes} of {NAMES[stash.dtype]}; stash where the stream has that width and type"
        )
    return changed(flow, stash=f"{flow.stage} has read already"), stash.value


def _read(flow: Flow, operand: Operand) -> tuple[Flow, Formula]:
    if isinstance(operand, int):
        return flow, Scalar(operand)
    if not isinstance(operand, tuple):
        return _read_stash(flow)
    number, shape, dtype = operand
    if dtype != flow.dtype:
        raise HardwareRuleError(
            f"{flow.stage} has a stream of {NAMES[flow.dtype]} but an operand of {NAMES[dtype]}"
        )
    shape = seen_from(flow.shape, shape, flow.stage)
    return flow.beside(flow.reading(number, shape, dtype).restated(flow.shape, flow.stage))


def _claim(flow: Flow, op: Operation) -> Flow:
    units = chain_of(flow).units
    if user := dict(units).get(op.unit):
        others = [other for other in type(op) if other.function is op.function]
        free = " or ".join(str(other) for other in others if other.unit not in dict(units))
        raise HardwareRuleError(
            f"{flow.stage} needs the ALU {op.unit} for {op}, but {user} has used it in this pass; "
            + f"use {free}, or " * bool(free)
            + "do this in another pass",
            alu=op.unit,
        )
    return changed(flow, units=(*units, (op.unit, op)))


def _result(op: Operation, picks: tuple[int, ...], values: list[Formula]) -> Formula:
    arguments = [values[pick] for pick in picks]
    if op.function not in alu.FLUSHING:
        return formulas.apply(op.function, *arguments)
    return formulas.apply(one_nan, formulas.apply(op.function, *map(flushed, arguments)))


def _branched(
    flow: Flow, value: Formula, group: int, op: Operation, picks: tuple[int, ...], slots: Slots
) -> tuple[Flow, Formula]:
    tag = (*chain_of(flow).tag[:-1], ONE) if group else chain_of(flow).tag
    taken: Formula = ZERO
    chosen: list[Formula] = []
    for guard, operands in reversed(slots):
        passes, values = guard.holds(tag), []
        for operand in operands:
            flow, read = _read(flow, operand)
            values.append(read)
        pairs = zip(values, chosen or values, strict=True)
        chosen = [formulas.choose(passes, *pair) for pair in pairs]
        taken = formulas.either(passes, taken)
    result = _result(op, picks, [value, *chosen]) if slots else value
    return flow, formulas.choose(taken, result, value)


def _begin(
    flow: Flow, name: str, family: str, op: Operation, mode: object
) -> tuple[Flow, tuple[int, ...]]:
    """The flow at the operation's step, and which values are its arguments."""
    check_turn(flow, name)
    step = "fp" if family in ("fp_unary", "fp_binary", "fp_ternary") else family
    flow = enter(flow.but(stage=name), step, on_pairs=True)
    check_operation(flow, family, op)
    if family == "fp_unary":
        return flow, (0,)
    kind = TernaryArgMode if family == "fp_ternary" else BinaryArgMode
    if not isinstance(mode, kind):
        raise ArgumentError(f"{name} takes an ae.{kind.__name__}, not {mode!r}")
    return flow, mode.value


@lru_cache(maxsize=4096)
def operate(flow: Flow, name: str, family: str, op: Operation, mode: object, *sides: Slots) -> Flow:
    """`sides` has the operands of the stream, or of each group of a pair."""
    flow, picks = _begin(flow, name, family, op, mode)
    second = chain_of(flow).second
    if len(sides) != (2 if second else 1):
        wanted = "one argument for each group of a pair" if second else "one operand"
        raise ArgumentError(f"{name} takes {wanted} here, not {len(sides)}")
    if not second and not sides[0]:
        raise ArgumentError(f"{name} needs an operand; only one group of a pair may be skipped")
    flow = _claim(flow, op) if any(sides) else flow
    flow, value = _branched(flow, flow.value, 0, op, picks, sides[0])
    if second:
        flow, second = _branched(flow, second, 1, op, picks, sides[1])
    return changed(flow.but(value=value), second=second)


@lru_cache(maxsize=4096)
def zip_groups(flow: Flow, name: str, family: str, op: Operation, mode: object) -> Flow:
    flow, picks = _begin(flow, name, family, op, mode)
    if not (second := chain_of(flow).second):
        raise HardwareRuleError(f"{name} merges the two groups that vector_intra_slice_unzip makes")
    merged = _claim(flow, op).but(value=_result(op, picks, [flow.value, second]))
    return changed(merged, second=None)


@stage
def vector_stash(flow: Flow) -> Flow:
    chain = chain_of(flow)
    if chain.pair_axis:
        raise HardwareRuleError("vector_stash cannot be used after vector_intra_slice_unzip")
    if chain.stash:
        raise HardwareRuleError("vector_stash has been used in this pass, which has one stash")
    if chain.step not in _STASHING:
        raise HardwareRuleError(
            f"vector_stash cannot follow the Vector engine's {chain.step} stage: "
            f"it follows one of {', '.join(_STASHING)}"
        )
    return changed(flow, stash=Stashed(flow.value, flow.dtype, flow.shape["packet"].size))


@stage
def vector_reinterpret(flow: Flow, dtype: DType) -> Flow:
    if dtype not in (i32, f32):
        raise HardwareRuleError(f"vector_reinterpret gives i32 or f32, not {NAMES[dtype]}")
    return flow.but(dtype=dtype)


def _convert(flow: Flow, step: str, function: Function, int_width: int, old: DType) -> Flow:
    flow = enter(flow, step, on_pairs=True)
    check_type(flow, old)
    if not 0 <= int_width < 32:
        raise HardwareRuleError(f"{flow.stage} takes an int_width of 0 to 31, not {int_width}")
    flow = each_group(flow, lambda value: formulas.apply(function, value, Constant(int_width)))
    return flow.but(dtype=f32 if old == i32 else i32)


@stage
def vector_fxp_to_fp(flow: Flow, int_width: int) -> Flow:
    return _convert(flow, "fxp_to_fp", alu.fixed_to_float, int_width, i32)


@stage
def vector_fp_to_fxp(flow: Flow, int_width: int) -> Flow:
    return _convert(flow, "fp_to_fxp", alu.float_to_fixed, int_width, f32)
