"""The Contraction engine's four stages: their rules, and what each sums."""

import enum
import itertools
from functools import lru_cache
from typing import NamedTuple

from accel_emu.errors import ArgumentError, CapacityError, HardwareRuleError, MappingError
from accel_emu.layout.digits import Digit, Digits, merge, normalize, size_of
from accel_emu.layout.dtypes import NAMES, DType
from accel_emu.layout.expression import Axis, terms_of
from accel_emu.layout.mapping import Mapping, Spelling, concatenate
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Memory, Shape, read_beside, shape_of
from accel_emu.machine.storage import Ref
from accel_emu.tensor_unit import products
from accel_emu.tensor_unit.flow import (
    Flow,
    agreed,
    borrow,
    check_same_slices,
    check_width,
    flit_cells,
)
from accel_emu.tensor_unit.products import Sums


class LaneMode(enum.Enum):
    INTERLEAVED = enum.auto()  # the lanes become the packet
    SEQUENTIAL = enum.auto()  # the lanes follow each other in time


class Contraction(NamedTuple):
    """Both operands in the shape of their product, which is never built, and the sums so far."""

    left: Flow
    right: Flow
    sums: Sums

    def computed(self) -> Flow:
        result = products.multiply(self.left, self.right, self.sums)
        return Flow((result,), result.storage.dtype, self.left.leases + self.right.leases)


def _time_digits(time: Mapping) -> Digits:
    return tuple(digit for term in terms_of(time.expression) for digit in normalize(term))


@lru_cache(maxsize=4096)
def _outer(
    geometry: Geometry,
    stream: Shape,
    trf: Shape,
    dtype: DType,
    time: Spelling | None,
    packet: Spelling | None,
) -> Sums:
    stage, flit = "contract_outer", geometry.spec.flit_bytes
    check_same_slices(stream, trf, stage, "the TRF tensor")
    out_time, out_packet = read_beside(stream, time, packet, *trf.spellings)[:2]
    if not out_time or not out_packet:
        raise MappingError(f"{stage} needs its `time=` and `packet=` mappings")
    check_width(stage, out_packet, dtype, [flit, 2 * flit])
    pack, steps = out_packet.size // flit_cells(geometry, dtype), stream["time"]
    if steps.size % pack:
        raise HardwareRuleError(
            f"{stage} makes a {2 * flit}-byte packet of two time steps, but time `{steps}` has "
            f'an odd number; use packet="{stream["packet"]}"'
        )
    agreed(stage, "packet", out_packet, concatenate(steps.apply("%", pack), stream["packet"]))
    kept = steps.apply("/", pack)
    repeats, excess = divmod(out_time.size, kept.size)
    if excess or not out_time.apply("/", repeats).equivalent(kept):
        raise MappingError(
            f"{stage} takes a time that starts with `{kept.with_digits(kept.digits)}`, with any "
            f"repeats of the packet after it, not `{out_time}`"
        )
    levels = {"time": out_time, "lane": trf["lane"], "packet": out_packet}
    shape = shape_of(Memory.PRODUCT, stream.levels | levels)
    unsummed = tuple((digit, False) for digit in _time_digits(out_time))
    return Sums(shape, shape, unsummed, tree=1)


def outer(flow: Flow, trf: Ref, time: Spelling | None, packet: Spelling | None) -> Contraction:
    stage, weights = "contract_outer", trf.storage
    flow.machine.check_owns(weights.machine, f"the TRF tensor of {stage}")
    if flow.dtype != weights.dtype or flow.dtype not in products.ACCUMULATORS:
        raise HardwareRuleError(
            f"{stage} multiplies two tensors of one of "
            f"{', '.join(NAMES[dtype] for dtype in products.ACCUMULATORS)}, not "
            f"{NAMES[flow.dtype]} by {NAMES[weights.dtype]}"
        )
    sums = _outer(flow.machine.geometry, flow.shape, trf.shape, flow.dtype, time, packet)
    left = flow._replace(sources=(borrow(flow.sources[0], sums.product, stage),))
    right = Flow((borrow(trf, sums.product, stage),), flow.dtype, (weights.lease,))
    return Contraction(left, right, sums)


def _unpadded(digits: Digits) -> Digits:
    return merge((digits[0]._replace(pads=()), *digits[1:])) if digits else ()


@lru_cache(maxsize=4096)
def sum_packet(geometry: Geometry, sums: Sums, packet: Spelling | None) -> Sums:
    """Sums the shallowest tree that leaves the stated packet; padding beyond it is dropped."""
    old, columns = sums.product["packet"], geometry.spec.accumulator_columns
    (stated,) = read_beside(sums.product, packet)
    if not stated:
        raise MappingError('contract_packet needs its `packet=` mapping; "1" sums all of it')
    if stated.size > columns or stated.size & stated.size - 1:
        raise HardwareRuleError(
            f"contract_packet leaves a power of two of at most {columns} cells, "
            f"but `{stated}` has {stated.size}"
        )
    trees = [1 << depth for depth in range(old.size.bit_length())]
    for tree in trees:
        if _unpadded(old.apply("/", tree).digits) == _unpadded(stated.digits):
            result = shape_of(Memory.PRODUCT, sums.result.levels | {"packet": stated})
            return Sums(sums.product, result, sums.time, tree)
    options = (old.with_digits(old.apply("/", n).digits) for n in trees if old.size <= n * columns)
    raise MappingError(
        f"contract_packet sums the innermost power of two of `{old}`, which leaves one of "
        f"{', '.join(f'`{option}`' for option in options)}, not `{stated}`"
    )


def _cut_like(digit: Digit, others: Digits) -> Digits:
    """A digit, cut wherever one of the others starts or ends inside it."""
    for other in others:
        for edge in (other.step, other.extent) if other.base == digit.base else ():
            inside = digit.step < edge < digit.extent and edge % digit.step == 0
            if inside and digit.size % (n := edge // digit.step) == 0:
                return _cut_like(digit.stride(n), others) + _cut_like(digit.truncate(n), others)
    return (digit,)


@lru_cache(maxsize=4096)
def sum_time(sums: Sums, time: Spelling | None) -> Sums:
    """Sums the terms of Time that the stated mapping leaves out."""
    (stated,) = read_beside(sums.product, time)
    if not stated:
        raise MappingError('contract_time needs its `time=` mapping; "1" sums all of it')
    kept = _time_digits(stated)
    pieces = [piece for digit, _ in sums.time for piece in _cut_like(digit, kept)]

    def options(piece: Digit) -> tuple[bool, ...]:
        if not isinstance(piece.base, Axis):
            return (True, False)
        return (not any(d.base == piece.base and d.step <= piece.step < d.extent for d in kept),)

    for summed in itertools.islice(itertools.product(*map(options, pieces)), 4096):
        marked = tuple(zip(pieces, summed, strict=True))
        if merge(piece for piece, is_summed in marked if not is_summed) == stated.digits:
            result = shape_of(Memory.PRODUCT, sums.result.levels | {"time": stated})
            return Sums(sums.product, result, marked, sums.tree)
    raise MappingError(
        f"contract_time keeps terms of time `{sums.product['time']}` in their order and with "
        f"their padding, which `{stated}` does not"
    )


@lru_cache(maxsize=4096)
def _folded(
    geometry: Geometry, sums: Sums, mode: LaneMode, time: Spelling | None, packet: Spelling | None
) -> Shape:
    spec, stage, old = geometry.spec, "contract_lane", sums.result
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
        "packet": agreed(stage, "packet", stated_packet, flit),
        "time": agreed(stage, "time", stated_time, steps),
    }
    # Every kept term inside a summed one needs its own running sums.
    inside = itertools.dropwhile(lambda marked: not marked[1], sums.time)
    open_sums = tuple(digit for digit, is_summed in inside if not is_summed)
    if (needed := size_of(open_sums) * cells) > spec.accumulator_cells:
        raise CapacityError(
            f"{stage} needs {needed:,} accumulator cells, {cells} for each step of "
            f"`{lane.with_digits(open_sums)}`, but there are {spec.accumulator_cells:,}; "
            "move the summed terms of time further in",
            needed=needed,
            capacity=spec.accumulator_cells,
        )
    return shape_of(Memory.STREAM, old.levels | levels)


def fold_lanes(
    state: Contraction, mode: LaneMode, time: Spelling | None, packet: Spelling | None
) -> Flow:
    if not isinstance(mode, LaneMode):
        raise ArgumentError(f"contract_lane takes an ae.LaneMode, not {mode!r}")
    shape = _folded(state.left.machine.geometry, state.sums, mode, time, packet)
    return state.computed().restated(shape, "contract_lane")
