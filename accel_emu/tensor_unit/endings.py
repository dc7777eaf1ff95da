"""Where a pass ends: in a register file, or through the Commit engine in DM."""

from typing import NamedTuple

from accel_emu.errors import HardwareRuleError, MappingError
from accel_emu.layout import dtypes, regions
from accel_emu.layout.dtypes import NAMES, byte_size
from accel_emu.layout.mapping import Spelling, concatenate, read
from accel_emu.layout.plan import Plan, follow
from accel_emu.layout.regions import Box
from accel_emu.machine import rules, transfers
from accel_emu.machine.shape import Memory, Shape, pair_numbers, plan_between, read_beside, shape_of
from accel_emu.tensor_unit import commit as commit_engine
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import agreed, stage


class Ending(NamedTuple):
    flow: Flow  # in the destination's shape
    plan: Plan  # from the stream to there
    route: str
    nbytes: int  # that it writes, over all chips
    room: int  # that a new tensor takes in each slice
    only: tuple[Box, ...] | None = None  # the positions written, unless all that are live
    zeros: Plan | None = None  # of the padding that is written as zeros


def _ending(flow: Flow, shape: Shape, plan: Plan, is_new: bool = True) -> Ending:
    room = rules.footprint(flow.geometry, shape, flow.dtype) if is_new else 0
    route = transfers.route(Memory.DM, shape.memory)
    return Ending(flow.through(plan, shape), plan, route, byte_size(flow.dtype, plan.cells), room)


def _stored(stream: Shape, memory: Memory, element: Spelling | None) -> Shape:
    """The shape that a stream is stored in: by default, Time and then Packet."""
    mapping = read_beside(stream, element)[0] or concatenate(stream["time"], stream["packet"])
    return shape_of(memory, stream.levels | {"element": mapping})


@stage
def to_trf(flow: Flow, lane: Spelling | None, element: Spelling | None) -> Ending:
    """The outermost part of Time becomes the lanes."""
    stream = flow.shape
    stated_lane, stated_element = read_beside(stream, lane, element)
    lanes, time = stated_lane or read("1"), stream["time"]
    counts = [1 << power for power in range(flow.geometry.spec.lanes.bit_length())]
    if lanes.size not in counts or time.size % lanes.size:
        raise HardwareRuleError(
            f"to_trf spreads the outermost part of time `{time}` ({time.size}) over "
            f"{rules.choices(counts)} lanes, but lane `{lanes}` has size {lanes.size}"
        )
    steps = time.size // lanes.size
    inner = concatenate(time.apply("%", steps), stream["packet"])
    levels = {
        "lane": agreed("to_trf", "lane", lanes, time.apply("/", steps)),
        "element": agreed("to_trf", "element", stated_element, inner),
    }
    shape = shape_of(Memory.TRF, stream.levels | levels)
    return _ending(flow, shape, stream.identity)


@stage
def to_vrf(flow: Flow, element: Spelling | None) -> Ending:
    if flow.dtype not in (dtypes.i32, dtypes.f32):
        raise HardwareRuleError(
            f"the VRF holds i32 or f32, not {NAMES[flow.dtype]}; widen it with fetch_cast"
        )
    shape = _stored(flow.shape, Memory.VRF, element)
    plan = plan_between(flow.shape, shape, "to_vrf")
    rules.check_no_broadcast(flow.shape, shape, "to_vrf")
    # The file takes whole flits, whatever padding the element leaves out.
    flits = rules.footprint(flow.geometry, _stored(flow.shape, Memory.VRF, None), flow.dtype)
    ending = _ending(flow, shape, plan)
    return ending._replace(room=max(ending.room, flits))


@stage
def commit(flow: Flow, element: Spelling | None) -> Ending:
    return _in_dm(flow, _stored(flow.shape, Memory.DM, element), is_new=True)


@stage
def commit_view(flow: Flow, destination: Shape) -> Ending:
    return _in_dm(flow, destination, is_new=False)


def _in_dm(flow: Flow, destination: Shape, is_new: bool) -> Ending:
    geometry, stream, dtype = flow.geometry, flow.shape, flow.dtype
    if flow.valid_count is not None and flow.valid_count < stream["packet"].size:
        return _packed(flow, destination, flow.valid_count, is_new)
    if not flow.is_masked or destination.with_zeros_live is destination:
        plan = commit_engine.plan_commit(geometry, stream, destination, dtype)
        return _ending(flow, destination, plan, is_new)
    filled = destination.with_zeros_live
    commit_engine.plan_commit(geometry, stream.with_zeros_live, filled, dtype)
    zeros = Plan(tuple(regions.subtract(filled.live, destination.live)))
    plan = plan_between(stream, destination, flow.stage)
    return _ending(flow, destination, plan, is_new)._replace(zeros=zeros)


def _packed(flow: Flow, destination: Shape, count: int, is_new: bool) -> Ending:
    """The destination may have room for whole packets, or for just their valid cells."""
    geometry, dtype = flow.geometry, flow.dtype
    cut = flow.repacked(flow.shape["packet"].apply("=", count)).but(valid_count=None)
    try:
        commit_engine.plan_commit(geometry, flow.shape, destination, dtype)
    except MappingError:
        return _in_dm(cut, destination, is_new)
    nests = follow(*pair_numbers(cut.shape, destination))
    plan = Plan(tuple(nest.select(1, 0) for nest in nests))
    rules.check_bursts(geometry, plan, destination, dtype, flow.stage)
    written = tuple(regions.boxes(plan.nests, 0))
    return _ending(cut, destination, plan, is_new)._replace(only=written)
