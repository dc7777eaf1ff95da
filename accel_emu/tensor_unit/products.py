"""Computes a contraction as one batched matrix product.

Each loop over chips, clusters, slices, time, lanes and packets is classed by which operands move
along it, and joins that product's batch, M, N or K. So a replica costs nothing.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend.base import Backend, Buffer, Gemm
from accel_emu.errors import user_site
from accel_emu.ir.numerics import CASTS, add_i32
from accel_emu.ir.program import Program, Step
from accel_emu.layout import placement as placements
from accel_emu.layout import regions
from accel_emu.layout.digits import Digit
from accel_emu.layout.dtypes import BITS, bf16, f8e4m3, f8e5m2, f32, i4, i8, i32
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.placement import Mode, Placement
from accel_emu.layout.plan import Plan, flat
from accel_emu.layout.regions import Box
from accel_emu.machine.holes import Origin, holes_in
from accel_emu.machine.shape import SPATIAL, Shape
from accel_emu.machine.storage import Ref, Storage
from accel_emu.tensor_unit.flow import Flow

ACCUMULATORS = {bf16: f32, f8e4m3: f32, f8e5m2: f32, i8: i32, i4: i32}
_RESULT, _PRODUCT, _LEFT, _RIGHT = range(4)


@dataclass(frozen=True, eq=False)
class Sums:
    """Which of the products are added together."""

    product: Shape
    result: Shape
    time: tuple[tuple[Digit, bool], ...]  # Time's digits, and whether each is summed
    tree: int  # how many neighbours in a packet are summed


def _digits(sums: Sums) -> list[tuple[Digit, int, int]]:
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
def _dependencies(sums: Sums) -> tuple[Plan, list[Box]]:
    """A plan from each product to its sum, and the sums that take in padding."""
    loops = (
        Loop(d.live if strides[0] else d.size, tuple(strides)) for d, *strides in _digits(sums)
    )
    padding = [Nest((0, 0), tuple(loops)).merged()]
    plan = Plan(tuple(padding))
    for box in sums.product.live:
        padding = regions.partition(padding, _PRODUCT, box)[1]
    return plan, regions.boxes(padding, _RESULT)


class _Folding(NamedTuple):
    sizes: tuple[int, int, int, int]  # batch, M, N and K
    left: Placement  # where each position lies in the [batch, M, K] matrix, and so on
    right: Placement
    result: Placement


@lru_cache(maxsize=1024)
def _fold(sums: Sums, left: Placement, right: Placement) -> _Folding | None:
    """None if the two operands' buffers cut an axis in ways that have no common refinement."""
    loops = (Loop(d.live, (out, at, at, at)) for d, out, at in _digits(sums) if d.live > 1)
    nests = right.resolve(left.resolve([Nest((0,) * 4, tuple(loops))], _LEFT), _RIGHT)
    if len(nests) > 1:
        return None
    # In the order of the operands' addresses, packing them reads memory in runs.
    by_left = sorted(nests[0].loops, key=lambda loop: -loop.strides[_LEFT])
    by_right = sorted(nests[0].loops, key=lambda loop: -loop.strides[_RIGHT])

    def moving(loops: list[Loop], on_left: bool, on_right: bool) -> list[Loop]:
        kept = (loop for loop in loops if loop.strides[_RESULT])
        return [loop for loop in kept if [*map(bool, loop.strides[_LEFT:])] == [on_left, on_right]]

    def matrix(column: int, order: list[Loop]) -> Placement:
        stride, strides = 1, {}
        for loop in reversed(order):
            strides[loop], stride = stride, stride * loop.extent
        return placements.placement(
            Mode(loop.strides[column], loop.extent, strides.get(loop, 0))
            for loop in by_left
            if loop.strides[column]
        )

    batch, m = moving(by_left, True, True), moving(by_left, True, False)
    n, k = moving(by_right, False, True), [loop for loop in by_left if not loop.strides[_RESULT]]
    b_size, m_size, n_size, k_size = (
        math.prod(x.extent for x in each) for each in (batch, m, n, k)
    )
    return _Folding(
        (b_size, m_size, n_size, k_size),
        matrix(_PRODUCT, batch + m + k),
        matrix(_PRODUCT, batch + n + k),
        matrix(_RESULT, batch + m + n),
    )


def _packed(flow: Flow, placement: Placement) -> Buffer:
    """An operand as a matrix in the type that the back end multiplies, which holds it exactly."""
    dtype = flow.machine.backend.gemm_dtype
    flow = flow.converted(ACCUMULATORS[flow.dtype]).converted(f32).converted(dtype)
    return flow.sources[0].storage.copy_to(placement, dtype, flow.work.steps)


def _integer_gemm(backend: Backend, shape: Gemm, bits: int, left: Buffer, right: Buffer) -> Buffer:
    """Sums runs of K that are short enough to be exact in f32, and adds them as integers."""
    run = 2**24 >> 2 * (bits - 1)
    cells = shape.batch * shape.m * shape.n
    plans = [flat(cells, columns) for columns in (2, 3)]
    partial, totals = backend.allocate(4 * cells), list[Buffer]()
    for first in range(0, shape.k, run):
        backend.gemm(
            shape._replace(first=first, stop=min(shape.k, first + run)), partial, left, right
        )
        steps = (Step(CASTS[f32, i32]), *[Step(add_i32, source=1)] * len(totals))
        buffers = [backend.allocate(4 * cells), partial, *totals]
        program = Program((32,) * len(buffers), steps)
        backend.map(plans[len(totals)], program, [(buffer, 0) for buffer in buffers])
        totals = buffers[:1]
    return totals[0]


def multiply(left: Flow, right: Flow, sums: Sums) -> Ref:
    machine, site, dtype = left.machine, user_site(), ACCUMULATORS[left.dtype]
    operands = left.sources[0], right.sources[0]
    while not (folding := _fold(sums, *(each.storage.placement for each in operands))):
        for storage, *_ in operands:
            storage.rearrange(placements.coarsened(storage.placement, sums.product.digits))
    shape = Gemm(*folding.sizes, first=0, stop=folding.sizes[3])
    matrices = _packed(left, folding.left), _packed(right, folding.right)
    if dtype == i32:
        buffer = _integer_gemm(machine.backend, shape, BITS[left.dtype], *matrices)
    else:
        buffer = machine.backend.allocate(4 * folding.result.cells)
        machine.backend.gemm(shape, buffer, *matrices)
    result = Storage(machine, dtype, sums.result, site, buffer, folding.result)
    if machine.check:
        plan, padded = _dependencies(sums)
        cause = f"the contraction at {site}, which summed padding (pad with real zeros instead)"
        result.holes = holes_in(padded, Origin(cause, site))
        result.holes += operands[0].holes(plan) + operands[1].holes(plan)
    return Ref(result, sums.result)
