"""The float ALUs and the intra-slice reducer are half a flit wide."""

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.mapping import Spelling, concatenate
from accel_emu.layout.plan import live_reach
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import settled, stage
from accel_emu.tensor_unit.vector.chain import enter


def _recut(flow: Flow, size: int, time: Spelling | None, packet: Spelling | None) -> Flow:
    whole = concatenate(flow.shape["time"], flow.shape["packet"])
    lanes = settled(flow, "packet", packet, whole.apply("%", size).simplified())
    steps = settled(flow, "time", time, whole.apply("/", size).simplified())
    return flow.but(shape=flow.shaped(time=steps, packet=lanes))


@stage
def vector_narrow_split(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    flow = enter(flow, "narrow", on_pairs=True)
    return _recut(flow, flow.shape["packet"].size // 2, time, packet)


@stage
def vector_widen_concat(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    flow = enter(flow, "widen", on_pairs=True)
    if flow.shape["time"].size % 2:
        raise HardwareRuleError(
            f"vector_widen_concat joins two steps, but time `{flow.shape['time']}` has an odd "
            "number; use vector_widen_pad"
        )
    return _recut(flow, flow.shape["packet"].size * 2, time, packet)


@stage
def vector_narrow_trim(flow: Flow, packet: Spelling | None) -> Flow:
    flow, old = enter(flow, "narrow"), flow.shape["packet"]
    if live_reach(old.digits) > old.size // 2:
        raise HardwareRuleError(
            f"vector_narrow_trim drops the second half of `{old}`, which has live cells; "
            "use vector_narrow_split"
        )
    return flow.repacked(settled(flow, "packet", packet, old.apply("=", old.size // 2)))


@stage
def vector_widen_pad(flow: Flow, packet: Spelling | None) -> Flow:
    flow, old = enter(flow, "widen"), flow.shape["packet"]
    return flow.repacked(settled(flow, "packet", packet, old.apply("#", old.size * 2)))
