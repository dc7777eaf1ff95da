"""Conversions: the Fetch Adapter mostly widens, and the Cast engine narrows."""

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.dtypes import NAMES, DType, bf16, f8e4m3, f8e5m2, f32, i4, i8, i16, i32
from accel_emu.layout.mapping import Spelling
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import flit_cells, settled, stage

_AT_FETCH = {
    **dict.fromkeys((i4, i8, i16), (i32,)),
    **dict.fromkeys((f8e4m3, f8e5m2, bf16), (f32,)),
    f32: (bf16,),
}
_NARROWED = {i32: (i4, i8, i16), f32: (f8e4m3, f8e5m2, bf16)}


def check_conversion(flow: Flow, dtype: DType, targets: tuple[DType, ...]) -> None:
    if dtype not in targets:
        options = " or ".join(NAMES[target] for target in targets) or "no other type"
        raise HardwareRuleError(
            f"{flow.stage} turns {NAMES[flow.dtype]} into {options}, not into {NAMES[dtype]}"
        )


def _converted(flow: Flow, dtype: DType, targets: tuple[DType, ...]) -> Flow:
    if dtype != flow.dtype:
        check_conversion(flow, dtype, targets)
    return flow.converted(dtype)


@stage
def fetch_cast(flow: Flow, dtype: DType) -> Flow:
    return _converted(flow, dtype, _AT_FETCH.get(flow.dtype, ()))


@stage
def cast(flow: Flow, dtype: DType, packet: Spelling | None) -> Flow:
    flow = _converted(flow, dtype, _NARROWED.get(flow.dtype, ()))
    flit = flow.shape["packet"].apply("#", flit_cells(flow.geometry, dtype))
    return flow.repacked(settled(flow, "packet", packet, flit))
