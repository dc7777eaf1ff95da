"""The Commit engine writes each live cell of a stream to its slice's DM, once."""

from functools import lru_cache

from accel_emu.errors import HardwareRuleError
from accel_emu.layout import regions
from accel_emu.layout.digits import padding_kinds
from accel_emu.layout.dtypes import BITS, DType
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Spelling
from accel_emu.layout.plan import Plan, live_boxes
from accel_emu.machine import rules
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Memory, Shape, plan_between, read_beside, shape_of
from accel_emu.tensor_unit.collect import stored
from accel_emu.tensor_unit.flow import agreed, check_same_slices, check_width
from accel_emu.tensor_unit.sequencer import check_loops


@lru_cache(maxsize=4096)
def trimmed(geometry: Geometry, stream: Shape, dtype: DType, packet: Spelling | None) -> Shape:
    """Keeps the start of each flit: by default, the fewest words that hold its live cells."""
    spec, old = geometry.spec, stream["packet"]
    (stated,) = read_beside(stream, packet)
    if stated:
        widths = range(spec.write_bytes, spec.flit_bytes + 1, spec.write_bytes)
        check_width("commit_trim", stated, dtype, list(widths))
    live = 1 + max(box.last(0) for box in live_boxes(old.digits))
    size = stated.size if stated else live + -live % (spec.write_bytes * 8 // BITS[dtype])
    mapping = agreed("commit_trim", "packet", stated, old.apply("=", size))
    return shape_of(Memory.STREAM, stream.levels | {"packet": mapping}, stream.pitch)


@lru_cache(maxsize=4096)
def committed(stream: Shape, element: Spelling | None) -> Shape:
    return stored(stream, Memory.DM, element)


@lru_cache(maxsize=4096)
def plan_commit(geometry: Geometry, stream: Shape, destination: Shape, dtype: DType) -> Plan:
    check_same_slices(stream, destination, "commit", "the destination")
    plan = plan_between(stream, destination, "commit")
    rules.check_no_broadcast(stream, destination, "commit")
    if Padding.ZERO in padding_kinds(destination["element"].digits):
        raise HardwareRuleError(
            f"commit would leave the `#{{0}}` padding of `{destination['element']}` unwritten, "
            "so it would not hold zeros; use `#`"
        )
    rules.check_bursts(geometry, plan, destination, dtype, "commit")
    _check_packet_ends(plan, stream, destination)
    # The sequencer walks the trimmed packets, which lie closer together than the stream's flits.
    walked = shape_of(Memory.STREAM, stream.levels)
    check_loops(geometry, plan_between(walked, destination, "commit"), 1, walked, "commit")
    return plan


def _check_packet_ends(plan: Plan, stream: Shape, destination: Shape) -> None:
    """A packet is written whole, so the padding at its end needs padding to land on."""
    packet, element = stream["packet"], destination.stored["element"]
    first_packet = regions.partition(plan.nests, 1, regions.interval(0, stream.pitch))[0]
    for nests in (first_packet, plan.nests):
        nest = max(nests, key=lambda each: each.last(1))
        end = nest.last(0) % element.size + 1
        excess = packet.size - 1 - nest.last(1) % stream.pitch
        if not rules.is_overwritable(element, end, end + excess):
            raise HardwareRuleError(
                f"commit writes all {packet.size} cells of packet `{packet}`, and the {excess} of "
                f"padding at its end would overwrite other data; trim the packet further, or pad "
                f"element `{destination['element']}` to match"
            )
