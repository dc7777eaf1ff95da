"""The Transpose engine exchanges a few steps of Time with the start of the packet."""

from collections.abc import Iterator

from accel_emu.errors import HardwareRuleError, MappingError
from accel_emu.layout.dtypes import BITS, NAMES
from accel_emu.layout.mapping import Mapping, Spelling, concatenate
from accel_emu.layout.plan import live_reach
from accel_emu.machine.shape import read_beside
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import check_width, flit_cells, stage


def _times(outer: Mapping, across: Mapping, columns: Mapping) -> Iterator[Mapping]:
    """Each column becomes a step. Those that are padding may be dropped, and by default are."""
    whole = concatenate(across, columns)
    for size in range(live_reach(columns.digits), columns.size + 1):
        yield concatenate(outer, across, columns.apply("=", size))
    for size in range(live_reach(whole.digits), whole.size):
        yield concatenate(outer, whole.apply("=", size))


@stage
def transpose(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    spec, stream, dtype = flow.geometry.spec, flow.shape, flow.dtype
    most_rows = spec.write_bytes * 8 // BITS[dtype]
    width, flit, steps = max(8, most_rows), flit_cells(flow.geometry, dtype), stream["time"]
    if live_reach(stream["packet"].digits) > width:
        raise HardwareRuleError(
            f"transpose reads the first {width} cells of each flit of {NAMES[dtype]}, but packet "
            f"`{stream['packet']}` has live cells after them; fetch {width} at a time"
        )
    stated_time, stated_packet = read_beside(stream, time, packet)
    if not stated_packet:
        raise MappingError("transpose needs its `packet=` mapping: the part of time that moves")
    check_width("transpose", stated_packet, dtype, [spec.flit_bytes])
    if live_reach(stated_packet.digits) > most_rows:
        raise HardwareRuleError(
            f"transpose takes at most {most_rows} rows of {NAMES[dtype]}, but packet "
            f"`{stated_packet}` has {live_reach(stated_packet.digits)}; leave the rest in time"
        )
    columns, times = stream["packet"].apply("=", width), dict[Mapping, int]()
    for flits in (1 << power for power in range((spec.transpose_columns // width).bit_length())):
        for count in (n for n in range(1, most_rows + 1) if steps.size % (n * flits) == 0):
            rows = steps.apply("/", flits).apply("%", count)
            if rows.apply("#", flit).equivalent(stated_packet):
                for each in _times(
                    steps.apply("/", flits * count), steps.apply("%", flits), columns
                ):
                    times.setdefault(each, flits * width)
    if not times:
        raise MappingError(
            f"transpose takes its rows from the innermost part of time `{steps}`, with at most "
            f"{spec.transpose_columns} columns inside them; packet `{stated_packet}` is not that"
        )
    right = next(iter(times)).simplified()
    if not (widths := [n for each, n in times.items() if each.equivalent(stated_time or right)]):
        raise MappingError(f'transpose gives time="{right}", not "{stated_time}"', expected=right)
    shape = flow.shaped(time=stated_time or right, packet=stated_packet)
    return flow.restated(shape, "transpose").but(width=widths[0])
