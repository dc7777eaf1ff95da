"""The Fetch engine reads every live cell of a DM view, in any order and any number of times."""

from functools import lru_cache

from accel_emu.errors import HardwareRuleError
from accel_emu.layout import dtypes
from accel_emu.layout.digits import padding_kinds
from accel_emu.layout.dtypes import NAMES
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Spelling, concatenate
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Memory, Shape, derive, plan_between
from accel_emu.machine.storage import Ref
from accel_emu.tensor_unit.flow import Flow, borrow
from accel_emu.tensor_unit.sequencer import check_loops


def begin(source: Ref) -> Flow:
    dtype = source.storage.dtype
    if dtype not in dtypes.TENSOR_UNIT_TYPES:
        known = ", ".join(name for each, name in NAMES.items() if each in dtypes.TENSOR_UNIT_TYPES)
        raise HardwareRuleError(f"the Tensor Unit takes {known}; {NAMES[dtype]} can only be moved")
    return Flow((source,), dtype, (source.storage.lease,))


@lru_cache(maxsize=4096)
def _fetched(
    geometry: Geometry, source: Shape, time: Spelling | None, packet: Spelling | None
) -> Shape:
    shape = derive(source, Memory.STREAM, None, None, None, time, packet)
    walk = concatenate(shape["time"], shape["packet"])
    if Padding.BOTTOM in padding_kinds(walk.digits):
        raise HardwareRuleError(
            f"fetch would read the `#{{!}}` padding of `{walk}`, which must not be touched; use `#`"
        )
    check_loops(geometry, plan_between(source, shape, "fetch"), 0, shape, "fetch")
    return shape


def fetch(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    shape = _fetched(flow.machine.geometry, flow.shape, time, packet)
    return flow._replace(sources=(borrow(flow.sources[0], shape, "fetch"),))
