"""The Collect engine cuts packets into flits."""

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.dtypes import BITS, NAMES
from accel_emu.layout.mapping import Spelling, concatenate
from accel_emu.machine.shape import read_beside
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import agreed, check_width, flit_cells, stage


@stage
def collect(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    spec, stream, dtype = flow.geometry.spec, flow.shape, flow.dtype
    old, flit = stream["packet"], flit_cells(flow.geometry, dtype)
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
    shape = flow.shaped(
        packet=agreed("collect", "packet", stated_packet, padded.apply("%", flit)),
        time=agreed("collect", "time", stated_time, steps),
    )
    return flow.moved(shape, [(padded.size, old.size), (1, 1)])
