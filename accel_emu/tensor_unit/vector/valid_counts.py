"""The placements of a ragged axis whose padding the Valid Count Generator can tell apart."""

from itertools import pairwise

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.mapping import Mapping
from accel_emu.machine.shape import Shape
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.vector.chain import chain_of


def _problem(stream: Shape, axis: Mapping) -> str | None:
    slices, time, packet = (
        [digit for digit in stream[level].digits if digit.base == axis.expression]
        for level in ("slice", "time", "packet")
    )
    if not (limit := next((d.limit for d in (*slices, *time, *packet) if d.limit), None)):
        return None
    if any(outer.step < inner.step for outer, inner in pairwise(slices)):
        return "its parts in Slice must run from the greatest stride to the least"
    beside = [d for d in stream["packet"].digits if d.base not in (None, axis.expression)]
    if packet and (len(packet) > 1 or beside or packet[0].step > 1):
        return f"only `{axis} % n` may lie in the packet"
    if slices and packet and not time and limit % packet[0].live:
        return "every slice takes the same count of a packet's cells; move a part into time"
    above = {digit.step > other.step for digit in slices for other in time}
    if len(above) > 1:
        return "its parts in Slice must all be greater than those in time, or all less"
    top = max(time, key=lambda digit: digit.step, default=None)
    if above == {False} and top and top.size * top.step - limit > slices[0].extent:
        return f"with its least part in Slice, it may have at most {slices[0].extent} of padding"
    return None


def check_countable(flow: Flow, axis: Mapping) -> None:
    stream = chain_of(flow).counted
    if problem := _problem(stream, axis):
        raise HardwareRuleError(
            f"{flow.stage} cannot skip the padding of {axis} in ({stream}): {problem}"
        )
