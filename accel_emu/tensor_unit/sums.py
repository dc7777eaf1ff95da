"""Which of a contraction's products are added together."""

from dataclasses import dataclass
from functools import lru_cache

from accel_emu.ir.numerics import widen_bf16
from accel_emu.layout import regions
from accel_emu.layout.digits import Digit
from accel_emu.layout.dtypes import DType, bf16, f8e4m3, f8e5m2, f32, i4, i8, i32
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan
from accel_emu.layout.regions import Box
from accel_emu.machine.shape import SPATIAL, Shape
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import Marked

ACCUMULATORS = {bf16: f32, f8e4m3: f32, f8e5m2: f32, i8: i32, i4: i32}
RESULT, PRODUCT = range(2)  # the columns of a plan from products to sums


@dataclass(frozen=True, eq=False)
class Sums:
    product: Shape
    result: Shape
    time: Marked
    tree: int  # how many neighbours in a packet are summed


def strided_digits(sums: Sums) -> list[tuple[Digit, int, int]]:
    """The product's digits, each with its stride in the result (0 if summed) and in the product."""
    product, packet = sums.product, sums.product["packet"]
    marked = {level: [(d, False) for d in product[level].digits] for level in (*SPATIAL, "lane")}
    marked["time"] = list(sums.time)
    marked["packet"] = [(digit, False) for digit in packet.apply("/", sums.tree).digits]
    marked["packet"] += [(digit, True) for digit in packet.apply("%", sums.tree).digits]
    found = []
    for level, digits in marked.items():
        in_result, in_product = sums.result.stride(level), product.stride(level)
        for digit, is_summed in reversed(digits):
            found.append((digit, 0 if is_summed else in_result, in_product))
            in_result *= 1 if is_summed else digit.size
            in_product *= digit.size
    return found


@lru_cache(maxsize=1024)
def dependencies(sums: Sums, is_masked: bool) -> tuple[Plan, list[Box]]:
    """A plan from each product to its sum, and the sums that take in padding."""
    loops = (
        Loop(d.live if strides[0] else d.size, tuple(strides))
        for d, *strides in strided_digits(sums)
    )
    padding = [Nest((0, 0), tuple(loops)).merged()]
    plan = Plan(tuple(padding))
    for box in (sums.product.with_zeros_live if is_masked else sums.product).live:
        padding = regions.partition(padding, PRODUCT, box)[1]
    return plan, regions.boxes(padding, RESULT)


@lru_cache(maxsize=1024)
def widened(flow: Flow, dtype: DType) -> Flow:
    """An operand in a type that holds its values exactly."""
    if flow.dtype == bf16:
        return flow.applied(widen_bf16).but(dtype=f32).converted(dtype)
    wide = flow.but(dtype=i32) if flow.is_offset else flow.converted(ACCUMULATORS[flow.dtype])
    return wide if dtype == i32 else wide.converted(f32, dtype)
