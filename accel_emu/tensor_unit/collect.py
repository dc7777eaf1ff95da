"""The Collect engine cuts packets into flits, and can store them in a register file."""

from functools import lru_cache

from accel_emu.errors import HardwareRuleError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import BITS, NAMES, DType
from accel_emu.layout.mapping import Spelling, concatenate, read
from accel_emu.layout.plan import Plan
from accel_emu.machine import rules
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Memory, Shape, plan_between, read_beside, shape_of
from accel_emu.tensor_unit.flow import agreed, check_width, flit_cells


@lru_cache(maxsize=4096)
def collected(
    geometry: Geometry, stream: Shape, dtype: DType, time: Spelling | None, packet: Spelling | None
) -> Shape:
    spec, old, flit = geometry.spec, stream["packet"], flit_cells(geometry, dtype)
    if excess := old.size % max(1, spec.write_bytes * 8 // BITS[dtype]):
        padded = old.apply("#", old.size - excess + spec.write_bytes * 8 // BITS[dtype])
        raise HardwareRuleError(
            f"collect takes packets of whole {spec.write_bytes}-byte words, but `{old}` of "
            f'{NAMES[dtype]} has {old.size * BITS[dtype] / 8:g} bytes; fetch packet="{padded}"'
        )
    stated_time, stated_packet = read_beside(stream, time, packet)
    if stated_packet:
        check_width("collect", stated_packet, dtype, [spec.flit_bytes])
    padded = old.apply("#", old.size + -old.size % flit)
    steps = concatenate(stream["time"], padded.apply("/", flit))
    levels = {
        "packet": agreed("collect", "packet", stated_packet, padded.apply("%", flit)),
        "time": agreed("collect", "time", stated_time, steps),
    }
    return shape_of(Memory.STREAM, stream.levels | levels)


@lru_cache(maxsize=4096)
def in_trf(
    geometry: Geometry, stream: Shape, lane: Spelling | None, element: Spelling | None
) -> tuple[Shape, Plan]:
    """The outermost part of Time becomes the lanes."""
    stated_lane, stated_element = read_beside(stream, lane, element)
    lanes, time = stated_lane or read("1"), stream["time"]
    counts = [1 << power for power in range(geometry.spec.lanes.bit_length())]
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
    return shape, plan_between(stream, shape, "to_trf")


def stored(stream: Shape, memory: Memory, element: Spelling | None) -> Shape:
    """The shape that a stream is stored in: by default, Time and then Packet."""
    mapping = read_beside(stream, element)[0] or concatenate(stream["time"], stream["packet"])
    return shape_of(memory, stream.levels | {"element": mapping})


@lru_cache(maxsize=4096)
def in_vrf(stream: Shape, dtype: DType, element: Spelling | None) -> tuple[Shape, Plan]:
    if dtype not in (dtypes.i32, dtypes.f32):
        raise HardwareRuleError(
            f"the VRF holds i32 or f32, not {NAMES[dtype]}; widen it with fetch_cast"
        )
    shape = stored(stream, Memory.VRF, element)
    plan = plan_between(stream, shape, "to_vrf")
    rules.check_no_broadcast(stream, shape, "to_vrf")
    return shape, plan
