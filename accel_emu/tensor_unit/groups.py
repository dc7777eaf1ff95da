"""The two groups of a stream: the cells at the even and at the odd coordinates of an axis."""

from accel_emu.errors import MappingError
from accel_emu.ir import formulas
from accel_emu.ir.formulas import Formula
from accel_emu.layout.digits import merge, size_of
from accel_emu.layout.mapping import Mapping
from accel_emu.layout.nest import Uneven, divide
from accel_emu.layout.plan import Plan, follow
from accel_emu.tensor_unit.evaluation import PARITY
from accel_emu.tensor_unit.flow import Flow


def with_parity(flow: Flow, axis: Mapping) -> tuple[Flow, Formula]:
    try:
        nests = divide(follow(flow.shape.digits, axis.digits), 1, 2)
    except Uneven:
        raise MappingError(
            f"{flow.stage} cannot count {axis} in the stream ({flow.shape}); give it its own terms"
        ) from None
    flow, (parity,) = flow.joined(Plan(tuple(nests)), (PARITY,))
    return flow, parity


def one_group(flow: Flow, axis: Mapping, group: int) -> Flow | None:
    """The flits of one group, if the groups take turns in time."""
    time = flow.shape["time"]
    for at, digit in enumerate(time.digits):
        is_even = digit.live % 2 == digit.size % 2 == digit.extent % 2 == 0
        if digit.base == axis.expression and digit.step == 1 and is_even:
            outer, inner = time.digits[:at], time.digits[at + 1 :]
            shape = flow.shaped(time=time.with_digits(merge((*outer, digit.stride(2), *inner))))
            stride = size_of(inner) * shape["packet"].size
            half = flow.moved(shape, [(stride, 2 * stride), (1, 1)], group * stride)
            return half.but(value=formulas.substitute(half.value, half.fixed_columns(PARITY)))
    return None
