"""Conversions: the Fetch Adapter mostly widens, and the Cast engine narrows."""

from functools import lru_cache

from accel_emu.errors import HardwareRuleError
from accel_emu.layout.dtypes import NAMES, DType, bf16, f8e4m3, f8e5m2, f32, i4, i8, i16, i32
from accel_emu.layout.mapping import Spelling
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Memory, Shape, read_beside, shape_of
from accel_emu.tensor_unit.flow import Flow, agreed, flit_cells

_TARGETS: dict[str, dict[DType, tuple[DType, ...]]] = {
    "fetch_cast": {
        **dict.fromkeys((i4, i8, i16), (i32,)),
        **dict.fromkeys((f8e4m3, f8e5m2, bf16), (f32,)),
        f32: (bf16,),
    },
    "cast": {i32: (i4, i8, i16), f32: (f8e4m3, f8e5m2, bf16)},
}


def convert(flow: Flow, dtype: DType, stage: str) -> Flow:
    targets = _TARGETS[stage].get(flow.dtype, ())
    if dtype != flow.dtype and dtype not in targets:
        options = " or ".join(NAMES[target] for target in targets) or "no other type"
        raise HardwareRuleError(
            f"{stage} turns {NAMES[flow.dtype]} into {options}, not into {NAMES[dtype]}"
        )
    return flow.converted(dtype)


@lru_cache(maxsize=4096)
def _repadded(geometry: Geometry, stream: Shape, dtype: DType, packet: Spelling | None) -> Shape:
    flit = stream["packet"].apply("#", flit_cells(geometry, dtype))
    mapping = agreed("cast", "packet", read_beside(stream, packet)[0], flit)
    return shape_of(Memory.STREAM, stream.levels | {"packet": mapping}, stream.pitch)


def cast(flow: Flow, dtype: DType, packet: Spelling | None) -> Flow:
    converted = convert(flow, dtype, "cast")
    return converted.relabelled(_repadded(flow.machine.geometry, flow.shape, dtype, packet))
