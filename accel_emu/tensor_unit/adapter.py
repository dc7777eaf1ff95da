"""The Fetch Adapter masks, decodes and widens the cells that Fetch reads."""

import enum

from accel_emu.errors import HardwareRuleError, MappingError
from accel_emu.ir import alu
from accel_emu.ir.formulas import Scalar
from accel_emu.layout.dtypes import NAMES, DType, bf16, f4e2m1, f8e4m3, f8e5m2, f32, i4, i8, i32
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Spelling
from accel_emu.machine.shape import read_beside
from accel_emu.tensor_unit.cast import check_conversion
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import stage

_TABLES = {f4e2m1: (f8e4m3, f8e5m2), f8e4m3: (bf16,), f8e5m2: (bf16,)}


class Offset(enum.Enum):
    """The types that hold a value less its zero point. Each travels as the type it is made from."""

    i5 = i4
    i9 = i8

    def __str__(self) -> str:
        return self.name


i5, i9 = Offset.i5, Offset.i9


@stage
def fetch_mask(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    levels = {}
    for level, stated in zip(
        ("time", "packet"), read_beside(flow.shape, time, packet), strict=True
    ):
        expected = flow.shape[level].repadded(Padding.TOP, Padding.ZERO)
        if stated and not stated.repadded(Padding.TOP, Padding.ZERO).equivalent(expected):
            raise MappingError(
                f'fetch_mask gives {level}="{expected}", not "{stated}"', expected=expected
            )
        levels[level] = stated or expected
    return flow.but(shape=flow.shaped(**levels), is_masked=True)


@stage
def fetch_table_lookup(flow: Flow, dtype: DType) -> Flow:
    check_conversion(flow, dtype, _TABLES.get(flow.dtype, ()))
    return flow.converted(f32, dtype)


@stage
def fetch_zero_point_sub(flow: Flow, zero_point: int, dtype: object) -> Flow:
    """`zero_point` is the number of its scalar."""
    if flow.dtype not in (i4, i8) or dtype not in (None, Offset(flow.dtype)):
        raise HardwareRuleError(
            f"fetch_zero_point_sub turns i4 into i5 and i8 into i9, not {NAMES[flow.dtype]}"
            + f" into {dtype}" * (dtype is not None)
        )
    offset = flow.converted(i32).applied(alu.subtract, Scalar(zero_point))
    return offset.but(dtype=flow.dtype, is_offset=True, is_masked=False)
