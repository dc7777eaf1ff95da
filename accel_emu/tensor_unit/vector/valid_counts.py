"""The placements of a ragged axis whose padding the Valid Count Generator can tell apart."""

from itertools import pairwise

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.mapping import Mapping
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.vector.chain import chain_of


def _problem(flow: Flow, axis: Mapping) -> str | None:
    slices, time, packet = (
        [digit for digit in flow.shape[level].digits if digit.base == axis.expression]
        for level in ("slice", "time", "packet")
    )
    if not (limit := next((d.limit for d in (*slices, *time, *packet) if d.limit), None)):
        return None
    if any(outer.step < inner.step for outer, inner in pairwise(slices)):
        return "its parts in Slice must run from the greatest stride to the least"
    flit = [digit for digit in chain_of(flow).flit.digits if digit.base is not None]
    is_in_flit = any(digit.base == axis.expression for digit in flit)
    if is_in_flit and (len(flit) > 1 or flit[0].step > 1):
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
    if problem := _problem(flow, axis):
        raise HardwareRuleError(
            f"{flow.stage} cannot skip the padding of {axis} in ({flow.shape}): {problem}"
        )
