"""The Contraction engine's four stages: their rules, and what each sums."""

import enum

from accel_emu.errors import ArgumentError, CapacityError, HardwareRuleError, MappingError
from accel_emu.layout.digits import size_of
from accel_emu.layout.dtypes import NAMES, DType
from accel_emu.layout.mapping import Spelling, concatenate
from accel_emu.machine.shape import Memory, Shape, read_beside, shape_of
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.products import Product
from accel_emu.tensor_unit.rules import (
    agreed,
    check_same_slices,
    check_width,
    flit_cells,
    kept_inside,
    left_out,
    stage,
    term_digits,
    unpadded,
)
from accel_emu.tensor_unit.sums import ACCUMULATORS, Sums


class LaneMode(enum.Enum):
    INTERLEAVED = enum.auto()  # the lanes become the packet
    SEQUENTIAL = enum.auto()  # the lanes follow each other in time

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is a hot cache key


def _summed(flow: Flow, product: Product) -> Flow:
    return flow.reading(product, product.sums.result, ACCUMULATORS[product.left.dtype])


def _product(flow: Flow) -> Product:
    (product,) = flow.columns
    assert isinstance(product, Product)
    return product


def _outer(flow: Flow, trf: Shape, time: Spelling | None, packet: Spelling | None) -> Shape:
    name, stream, flit = flow.stage, flow.shape, flow.geometry.spec.flit_bytes
    check_same_slices(stream, trf, name, "the TRF tensor")
    out_time, out_packet = read_beside(stream, time, packet, *trf.spellings)[:2]
    if not out_time or not out_packet:
        raise MappingError(f"{name} needs its `time=` and `packet=` mappings")
    check_width(name, out_packet, flow.dtype, [flit, 2 * flit])
    pack, steps = out_packet.size // flit_cells(flow.geometry, flow.dtype), stream["time"]
    if steps.size % pack:
        raise HardwareRuleError(
            f"{name} makes a {2 * flit}-byte packet of two time steps, but time `{steps}` has "
            f'an odd number; use packet="{stream["packet"]}"'
        )
    agreed(name, "packet", out_packet, concatenate(steps.apply("%", pack), stream["packet"]))
    kept = steps.apply("/", pack)
    repeats, excess = divmod(out_time.size, kept.size)
    if excess or not out_time.apply("/", repeats).equivalent(kept):
        raise MappingError(
            f"{name} takes a time that starts with `{kept.simplified()}`, with any "
            f"repeats of the packet after it, not `{out_time}`"
        )
    levels = {"time": out_time, "lane": trf["lane"], "packet": out_packet}
    return shape_of(Memory.PRODUCT, stream.levels | levels)


@stage
def contract_outer(
    flow: Flow, trf: tuple[int, Shape, DType, bool], time: Spelling | None, packet: Spelling | None
) -> Flow:
    """`trf` is the number of that tensor, its shape and type, and whether it is masked."""
    number, layout, dtype, is_masked = trf
    if flow.dtype != dtype or dtype not in ACCUMULATORS:
        raise HardwareRuleError(
            f"contract_outer multiplies two tensors of one of "
            f"{', '.join(NAMES[each] for each in ACCUMULATORS)}, not "
            f"{NAMES[flow.dtype]} by {NAMES[dtype]}"
        )
    shape = _outer(flow, layout, time, packet)
    weights = flow.reading(number, layout, dtype).but(is_masked=is_masked)
    left, right = (each.restated(shape, flow.stage) for each in (flow, weights))
    unsummed = tuple((digit, False) for digit in term_digits(shape["time"]))
    return _summed(flow, Product(left, right, Sums(shape, shape, unsummed, tree=1)))


@stage
def contract_packet(flow: Flow, packet: Spelling | None) -> Flow:
    """Sums the shallowest tree that leaves the stated packet; padding beyond it is dropped."""
    old, columns = flow.shape["packet"], flow.geometry.spec.accumulator_columns
    (stated,) = read_beside(flow.shape, packet)
    if not stated:
        raise MappingError('contract_packet needs its `packet=` mapping; "1" sums all of it')
    if stated.size > columns or stated.size & stated.size - 1:
        raise HardwareRuleError(
            f"contract_packet leaves a power of two of at most {columns} cells, "
            f"but `{stated}` has {stated.size}"
        )
    trees = [1 << depth for depth in range(old.size.bit_length())]
    for tree in trees:
        if unpadded(old.apply("/", tree).digits) == unpadded(stated.digits):
            product = _product(flow).summing(result=flow.shaped(packet=stated), tree=tree)
            return _summed(flow, product)
    options = (old.apply("/", n).simplified() for n in trees if old.size <= n * columns)
    raise MappingError(
        f"contract_packet sums the innermost power of two of `{old}`, which leaves one of "
        f"{', '.join(f'`{option}`' for option in options)}, not `{stated}`"
    )


@stage
def contract_time(flow: Flow, time: Spelling | None) -> Flow:
    """Sums the terms of Time that the stated mapping leaves out."""
    old, (stated,) = flow.shape["time"], read_beside(flow.shape, time)
    if not stated:
        raise MappingError('contract_time needs its `time=` mapping; "1" sums all of it')
    if (marked := left_out(term_digits(old), stated)) is None:
        raise MappingError(
            f"contract_time keeps terms of time `{old}` in their order and with "
            f"their padding, which `{stated}` does not"
        )
    return _summed(flow, _product(flow).summing(result=flow.shaped(time=stated), time=marked))


@stage
def contract_lane(
    flow: Flow, mode: LaneMode, time: Spelling | None, packet: Spelling | None
) -> Flow:
    if not isinstance(mode, LaneMode):
        raise ArgumentError(f"contract_lane takes an ae.LaneMode, not {mode!r}")
    spec, name, old = flow.geometry.spec, flow.stage, flow.shape
    lane, columns, width = old["lane"], old["packet"], spec.flit_bytes // 4
    if mode is LaneMode.INTERLEAVED:
        steps, flit = concatenate(old["time"], columns), lane.apply("#", width)
        cells = width * columns.size
    else:
        padded = columns.apply("#", columns.size + -columns.size % width)
        steps = concatenate(old["time"], lane, padded.apply("/", width))
        flit, cells = padded.apply("%", width), lane.size * spec.accumulator_columns
    stated_time, stated_packet = read_beside(old, time, packet)
    levels = {
        "packet": agreed(name, "packet", stated_packet, flit),
        "time": agreed(name, "time", stated_time, steps),
    }
    open_sums = kept_inside(_product(flow).sums.time)
    if (needed := size_of(open_sums) * cells) > spec.accumulator_cells:
        raise CapacityError(
            f"{name} needs {needed:,} accumulator cells, {cells} for each step of "
            f"`{lane.with_digits(open_sums)}`, but there are {spec.accumulator_cells:,}; "
            "move the summed terms of time further in",
            needed=needed,
            capacity=spec.accumulator_cells,
        )
    return flow.restated(shape_of(Memory.STREAM, old.levels | levels), name)
