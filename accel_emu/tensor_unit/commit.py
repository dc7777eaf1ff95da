"""The Commit Adapter, and the rules by which Commit writes each live cell to its slice's DM."""

from functools import lru_cache

from accel_emu.errors import HardwareRuleError
from accel_emu.ir.numerics import relu_to_bf16
from accel_emu.layout import regions
from accel_emu.layout.dtypes import BITS, DType, bf16, f32
from accel_emu.layout.mapping import Spelling
from accel_emu.layout.plan import Plan, live_reach
from accel_emu.machine import rules
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Shape, plan_between, read_beside
from accel_emu.tensor_unit.cast import check_conversion
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import agreed, check_same_slices, check_width, stage
from accel_emu.tensor_unit.sequencer import check_loops


def _widths(geometry: Geometry, words: int) -> list[int]:
    step = words * geometry.spec.write_bytes
    return list(range(step, geometry.spec.flit_bytes + 1, step))


@stage
def commit_trim(flow: Flow, packet: Spelling | None) -> Flow:
    """Keeps the start of each flit: by default, the fewest words that hold its live cells."""
    old, (stated,) = flow.shape["packet"], read_beside(flow.shape, packet)
    if stated:
        check_width("commit_trim", stated, flow.dtype, _widths(flow.geometry, 1))
    live, word = live_reach(old.digits), flow.geometry.spec.write_bytes * 8 // BITS[flow.dtype]
    size = stated.size if stated else live + -live % word
    return flow.repacked(agreed("commit_trim", "packet", stated, old.apply("=", size)))


def _check_cast(flow: Flow, dtype: DType) -> None:
    check_conversion(flow, dtype, (bf16,) if flow.dtype == f32 else ())
    check_width(flow.stage, flow.shape["packet"], f32, _widths(flow.geometry, 2))


@stage
def commit_cast(flow: Flow, dtype: DType) -> Flow:
    _check_cast(flow, dtype)
    return flow.converted(dtype)


@stage
def commit_cast_relu(flow: Flow, dtype: DType) -> Flow:
    _check_cast(flow, dtype)
    return flow.applied(relu_to_bf16).but(dtype=dtype)


@stage
def commit_valid_count_pack(flow: Flow, count: int) -> Flow:
    packet = flow.shape["packet"]
    if not 1 <= count <= packet.size:
        raise HardwareRuleError(
            f"commit_valid_count_pack keeps 1 to {packet.size} cells of `{packet}`, not {count}"
        )
    return flow.but(valid_count=count)


@lru_cache(maxsize=4096)
def plan_commit(geometry: Geometry, stream: Shape, destination: Shape, dtype: DType) -> Plan:
    check_same_slices(stream, destination, "commit", "the destination")
    plan = plan_between(stream, destination, "commit")
    rules.check_no_broadcast(stream, destination, "commit")
    if destination.with_zeros_live is not destination:
        raise HardwareRuleError(
            f"commit would leave the `#{{0}}` padding of `{destination['element']}` unwritten, "
            "so it would not hold zeros; use `#`, or fetch_mask in a pass with no arithmetic"
        )
    rules.check_bursts(geometry, plan, destination, dtype, "commit")
    _check_packet_ends(plan, stream, destination)
    check_loops(geometry, plan, 1, stream, "commit")
    return plan


def _check_packet_ends(plan: Plan, stream: Shape, destination: Shape) -> None:
    """A packet is written whole, so the padding at its end needs padding to land on."""
    packet = stream["packet"]
    first_packet = regions.partition(plan.nests, 1, regions.interval(0, stream.pitch))[0]
    for nests in (first_packet, plan.nests):
        nest = max(nests, key=lambda each: each.last(1))
        number, last = divmod(nest.last(0), destination.pitch)
        excess = packet.size - 1 - nest.last(1) % stream.pitch
        if not rules.is_overwritable(destination, number, last + 1, last + 1 + excess):
            raise HardwareRuleError(
                f"commit writes all {packet.size} cells of packet `{packet}`, and the {excess} of "
                f"padding at its end would overwrite other data; trim the packet further, or pad "
                f"element `{destination['element']}` to match"
            )
