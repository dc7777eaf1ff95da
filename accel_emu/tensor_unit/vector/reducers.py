"""The reducers within a slice and across slices. Both skip padding."""

from collections.abc import Sequence

from accel_emu.errors import CapacityError, MappingError
from accel_emu.ir import alu, formulas
from accel_emu.ir.formulas import Constant, Formula, Source
from accel_emu.ir.numerics import Function, one_nan
from accel_emu.layout.digits import Digit, Digits, Group, merge, normalize, size_of, split
from accel_emu.layout.expression import Axis, axes_of, terms_of
from accel_emu.layout.mapping import Mapping, Spelling, read
from accel_emu.machine.shape import read_beside
from accel_emu.tensor_unit.flow import Flow, Part
from accel_emu.tensor_unit.rules import (
    Marked,
    agreed,
    kept_inside,
    left_out,
    named_axis,
    stage,
    term_digits,
    unpadded,
)
from accel_emu.tensor_unit.vector.chain import (
    NO_TAG,
    chain_of,
    changed,
    check_operation,
    enter,
    flushed,
)
from accel_emu.tensor_unit.vector.operations import Reduction
from accel_emu.tensor_unit.vector.valid_counts import check_countable


def _folds(function: Function, neutral: int, value: Formula, orders: Sequence[Source]) -> Formula:
    is_float = function in alu.FLUSHING
    value = flushed(value) if is_float else value
    for order in orders:
        value = formulas.fold(function, neutral, value, order)
    return formulas.apply(one_nan, value) if is_float else value


def _opened(digits: Digits) -> Digits:
    """`[A, R] # 32` as `A, R`. The live cells keep their positions."""
    group = digits[0].base if digits else None
    if isinstance(group, Group) and (digits[0].step, digits[0].live) == (1, group.size):
        return (*_opened(group.digits), *digits[1:])
    return digits


def _axes_in(mapping: Mapping, digits: Digits) -> set[Axis]:
    return set(axes_of(mapping.with_digits(digits).expression))


def _reduced_in_time(flow: Flow, axis: Mapping, stated: Mapping | None) -> tuple[Marked, Mapping]:
    time, label = flow.shape["time"], {axis.expression}
    terms = [(set(axes_of(term)) == label, normalize(term)) for term in terms_of(time.expression)]
    terms[0] = terms[0][0], _opened(terms[0][1])
    marked = tuple(
        (digit, is_its or _axes_in(time, (digit,)) == label)
        for is_its, digits in terms
        for digit in digits
    )
    kept = time.with_digits(merge(digit for digit, is_out in marked if not is_out))
    if label & _axes_in(time, kept.digits):
        raise MappingError(
            f"{flow.stage} cannot take {axis} out of time `{time}`; give it terms of its own"
        )
    # Bare numbers and padding may go or stay.
    other = stated and left_out(tuple(digit for digit, _ in marked), stated)
    named = (each for each in other or () if each[0].base is not None)
    if stated and other and all(out == (_axes_in(time, (d,)) == label) for d, out in named):
        return other, stated
    return marked, agreed(flow.stage, "time", stated, kept)


@stage
def vector_intra_slice_reduce(
    flow: Flow, op: Reduction, axis: Spelling | None, time: Spelling | None, packet: Spelling | None
) -> Flow:
    """A tree over the four lanes, and then one running value along time."""
    flow = enter(flow, "intra_slice_reduce")
    check_operation(flow, "intra_slice_reduce", op)
    stream, label = flow.shape, named_axis(flow.shape, axis, flow.stage)
    stated_time, stated_packet = read_beside(stream, time, packet)
    lanes, single = stream["packet"], read(f"1 # {stream['packet'].size}")
    across = _axes_in(lanes, lanes.digits)
    if label.expression in across and len(across) > 1:
        raise MappingError(
            f"{flow.stage} reduces all of a packet or none of it, but `{lanes}` has {label} beside "
            "another axis; move one of them into time"
        )
    is_tree = label.expression in across or (not across and single.equivalent(stated_packet or 1))
    out_packet = agreed(flow.stage, "packet", stated_packet, single if is_tree else lanes)
    marked, out_time = _reduced_in_time(flow, label, stated_time)
    slots = flow.geometry.spec.reducer_slots
    if (needed := size_of(inside := kept_inside(marked))) > slots:
        raise CapacityError(
            f"{flow.stage} needs {needed} accumulators, one for each step of "
            f"`{lanes.with_digits(inside)}`, but there are {slots}; move {label} further in",
            needed=needed,
            capacity=slots,
        )
    check_countable(flow, label)
    depth = lanes.size.bit_length() - 1
    parts = [Part(1 << level, 2, level if is_tree else None) for level in range(depth)]
    for digit, is_out in reversed(marked):
        parts.append(Part(parts[-1].period * parts[-1].size, digit.size, depth if is_out else None))
    parts.append(Part(stream.stride("slice"), 1))
    shape = flow.shaped(time=out_time, packet=read("1") if is_tree else lanes)
    flow, orders = flow.folded(shape, parts[::-1])
    chain = chain_of(flow)
    tag = (b if isinstance(b, Constant) else _folds(alu.last, 0, b, orders) for b in chain.tag)
    flow = flow.but(value=_folds(op.function, op.neutral, flow.value, orders))
    stash = chain.stash and "does not outlast a reduction"
    return changed(flow.repacked(out_packet), tag=tuple(tag), stash=stash, toggle_axis=None)


def _ring(old: Mapping, new: Mapping) -> tuple[int, Digits, Digits, Digits]:
    """How many neighbours are reduced, the digits outside them, and theirs before and after."""
    for ratio in range(1, old.size):
        before, after = split(_opened(old.digits), ratio), split(_opened(new.digits), ratio)
        if before and after and unpadded(merge(before[0])) == unpadded(merge(after[0])):
            return ratio, merge(before[0]), before[1], after[1]
    return old.size, (), old.digits, new.digits


def _overlaps(one: Digit, other: Digit) -> bool:
    is_shared = one.base is not None and one.base == other.base
    return is_shared and one.step < other.extent and other.step < one.extent


@stage
def vector_inter_slice_reduce(
    flow: Flow, op: Reduction, slice: Spelling | None, time: Spelling | None
) -> Flow:
    """One running value, from the first of the reduced slices to the last."""
    flow = enter(flow, "inter_slice_reduce")
    check_operation(flow, "inter_slice_reduce", op)
    stream, old, (slices, steps) = (
        flow.shape,
        flow.shape["slice"],
        read_beside(flow.shape, slice, time),
    )
    if not slices or slices.size != old.size:
        raise MappingError(
            f"{flow.stage} needs a `slice=` mapping of size {old.size}: `{old}`, with its "
            "innermost terms replaced by padding, new axes or terms of time"
        )
    ratio, outer, reduced, replacement = _ring(old, slices)
    if any(_overlaps(one, other) for one in reduced for other in replacement):
        raise MappingError(
            f"{flow.stage} reduces only the innermost terms of slice `{old}`, and keeps the others "
            f"in place, which `{slices}` does not; reorder the slices with switch first"
        )
    if not _axes_in(slices, replacement) & _axes_in(stream["time"], stream["time"].digits):
        agreed(flow.stage, "time", steps, stream["time"])
    elif steps and left_out(term_digits(stream["time"]), steps) is None:
        raise MappingError(
            f"{flow.stage} keeps the terms of time `{stream['time']}` that do not move into "
            f"Slice, in their order, which `{steps}` does not"
        )
    shape, period = flow.shaped(slice=slices, time=steps or stream["time"]), stream.stride("slice")
    parts = [Part(stream.stride("cluster"), 1), Part(ratio * period, size_of(outer))]
    parts += [Part(period, ratio, 0), Part(1, period)]
    flow, orders = flow.folded(flow.shaped(slice=old.with_digits(outer)), parts)
    flow = flow.but(value=_folds(op.function, op.neutral, flow.value, orders))
    flow = changed(flow, tag=NO_TAG, stash=None, toggle_axis=None, has_reduced_slices=True)
    return flow.restated(shape, flow.stage).but(width=ratio)
