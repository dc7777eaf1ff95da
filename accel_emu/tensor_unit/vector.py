"""The Vector engine's additions, with which a kernel sums partial products."""

import enum
from functools import lru_cache
from typing import Any

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.ir import numerics
from accel_emu.layout.dtypes import NAMES, DType, f32, i32, scalar_bits
from accel_emu.layout.mapping import Spelling, concatenate
from accel_emu.machine.shape import Memory, Shape, read_beside, shape_of
from accel_emu.machine.tensor import OnDevice, operand
from accel_emu.tensor_unit.flow import Flow, agreed, check_same_slices


class TagMode(enum.Enum):
    ZERO = enum.auto()


class FxpBinaryOp(enum.Enum):
    ADD_FXP = enum.auto()


class FpBinaryOp(enum.Enum):
    ADD_F = enum.auto()


class ClipBinaryOpI32(enum.Enum):
    ADD_FXP = enum.auto()


class ClipBinaryOpF32(enum.Enum):
    ADD = enum.auto()


_OPERATIONS: dict[enum.Enum, tuple[str, DType, numerics.Function]] = {
    FxpBinaryOp.ADD_FXP: ("vector_fxp", i32, numerics.add_i32),
    FpBinaryOp.ADD_F: ("vector_fp_binary", f32, numerics.add_f32),
    ClipBinaryOpI32.ADD_FXP: ("vector_clip", i32, numerics.add_i32),
    ClipBinaryOpF32.ADD: ("vector_clip", f32, numerics.add_f32),
}


def init(flow: Flow) -> Flow:
    if flow.dtype not in (i32, f32):
        raise HardwareRuleError(
            f"the Vector engine takes i32 or f32, not {NAMES[flow.dtype]}; widen it with fetch_cast"
        )
    return flow


def tag(flow: Flow, mode: TagMode) -> Flow:
    if not isinstance(mode, TagMode):
        raise ArgumentError(f"vector_intra_slice_tag takes an ae.TagMode, not {mode!r}")
    return flow


def binary(flow: Flow, stage: str, op: enum.Enum, other: Any) -> Flow:
    """`other` is a constant or a VRF tensor, which is broadcast along the axes that it lacks."""
    offered = [each for each, row in _OPERATIONS.items() if row[:2] == (stage, flow.dtype)]
    if op not in offered:
        raise HardwareRuleError(
            f"{stage} on {NAMES[flow.dtype]} takes "
            f"{' or '.join(map(str, offered)) or 'no operation'}, not {op}"
        )
    function = _OPERATIONS[op][2]
    if not isinstance(other, OnDevice):
        return flow.combined(function, scalar_bits(other, flow.dtype), stage)
    vrf = operand(other, Memory.VRF, f"the operand of {stage}")
    flow.machine.check_owns(vrf.storage.machine, f"the operand of {stage}")
    if other.dtype != flow.dtype:
        raise HardwareRuleError(
            f"{stage} has a stream of {NAMES[flow.dtype]} but an operand of {NAMES[other.dtype]}"
        )
    check_same_slices(flow.shape, vrf.shape, stage, "the VRF tensor")
    return flow.combined(function, vrf, stage)


@lru_cache(maxsize=4096)
def _recut(
    stream: Shape, stage: str, size: int, time: Spelling | None, packet: Spelling | None
) -> Shape:
    whole = concatenate(stream["time"], stream["packet"])
    stated_time, stated_packet = read_beside(stream, time, packet)
    levels = {
        "packet": agreed(stage, "packet", stated_packet, whole.apply("%", size)),
        "time": agreed(stage, "time", stated_time, whole.apply("/", size)),
    }
    return shape_of(Memory.STREAM, stream.levels | levels)


def narrow_split(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    """The float ALUs are half a flit wide, so each flit takes two steps."""
    size = flow.shape["packet"].size // 2
    return flow.relabelled(_recut(flow.shape, "vector_narrow_split", size, time, packet))


def widen_concat(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    size = flow.shape["packet"].size * 2
    return flow.relabelled(_recut(flow.shape, "vector_widen_concat", size, time, packet))
