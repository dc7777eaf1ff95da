"""Computes a contraction as one batched matrix product, or else in the chip's order.

Each loop over chips, clusters, slices, time, lanes and packets is classed by which operands move
along it, and joins that product's batch, M, N or K. So a replica costs nothing.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from accel_emu.backend.base import Backend, Buffer, Gemm
from accel_emu.errors import user_site
from accel_emu.ir import alu, formulas
from accel_emu.ir.formulas import FIRST, Source
from accel_emu.ir.numerics import CASTS, SIGN, one_nan
from accel_emu.ir.program import Program
from accel_emu.layout import placement as placements
from accel_emu.layout import regions
from accel_emu.layout.digits import Digit
from accel_emu.layout.dtypes import BITS, DType, bf16, byte_size, f8e4m3, f8e5m2, f32, i4, i8, i32
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.placement import Mode, Placement, address
from accel_emu.layout.plan import Plan, flat
from accel_emu.layout.regions import Box
from accel_emu.machine import holes
from accel_emu.machine.dependence import carried_holes
from accel_emu.machine.shape import SPATIAL, Shape
from accel_emu.machine.storage import Ref, Storage, addressed
from accel_emu.tensor_unit import evaluation
from accel_emu.tensor_unit.flow import Flow, Inputs, Part
from accel_emu.tensor_unit.rules import Marked

ACCUMULATORS = {bf16: f32, f8e4m3: f32, f8e5m2: f32, i8: i32, i4: i32}
_RESULT, _PRODUCT, _LEFT, _RIGHT = range(4)


@dataclass(frozen=True, eq=False)
class Sums:
    """Which of the products are added together."""

    product: Shape
    result: Shape
    time: Marked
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
def _dependencies(sums: Sums, is_masked: bool) -> tuple[Plan, list[Box]]:
    """A plan from each product to its sum, and the sums that take in padding."""
    loops = (
        Loop(d.live if strides[0] else d.size, tuple(strides)) for d, *strides in _digits(sums)
    )
    padding = [Nest((0, 0), tuple(loops)).merged()]
    plan = Plan(tuple(padding))
    for box in (sums.product.with_zeros_live if is_masked else sums.product).live:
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


@lru_cache(maxsize=1024)
def _folding(sums: Sums, *reads: Plan) -> _Folding:
    """The plans give the addresses of each operand's sources."""
    digits = sums.product.digits
    found = [placements.reading(plan.nests, digits) for plan in reads]
    while not (folding := _fold(sums, *found)):
        found = [placements.coarsened(each, digits) for each in found]
    return folding


@lru_cache(maxsize=1024)
def _widened(flow: Flow, dtype: DType) -> Flow:
    """In a float type that holds its values exactly."""
    wide = flow.but(dtype=i32) if flow.is_offset else flow.converted(ACCUMULATORS[flow.dtype])
    return wide.converted(f32, dtype)


def _integer_gemm(backend: Backend, shape: Gemm, run: int, left: Buffer, right: Buffer) -> Buffer:
    """Sums runs of K that are short enough to be exact in f32, and adds them as integers."""
    cells = shape.batch * shape.m * shape.n
    partial, totals = backend.allocate(4 * cells), list[Buffer]()
    for first in range(0, shape.k, run):
        backend.gemm(
            shape._replace(first=first, stop=min(shape.k, first + run)), partial, left, right
        )
        value = formulas.apply(CASTS[f32, i32], FIRST)
        buffers = [backend.allocate(4 * cells), partial, *totals]
        total = formulas.apply(alu.add, value, Source(1)) if totals else value
        program = Program((32,) * len(buffers), total)
        backend.map(flat(cells, len(buffers)), program, [(buffer, 0) for buffer in buffers])
        totals = buffers[:1]
    return totals[0]


@dataclass(frozen=True, eq=False)
class Product:
    """Both operands in the shape of their product, which is never built, and the sums so far."""

    left: Flow
    right: Flow
    sums: Sums

    def summing(self, **changes: Any) -> "Product":
        return replace(self, sums=replace(self.sums, **changes))

    def compute(self, inputs: Inputs) -> Ref:
        machine, site = inputs.engine.machine, user_site()
        is_float = ACCUMULATORS[self.left.dtype] == f32
        if machine.exact and is_float:
            result = evaluation.compute(self._in_order, inputs, site).storage
        else:
            result = self._multiplied(inputs)
        if machine.check:
            # Zero times an arbitrary float may be a NaN.
            is_masked = self.left.is_masked and (self.right.is_masked or not is_float)
            cause = f"the contraction at {site}, which summed padding (pad with real zeros instead)"
            padded = holes.holes_in(
                _dependencies(self.sums, is_masked)[1], holes.Origin(cause, site)
            )
            result.holes = holes.write(result.holes, result.shape.size, (), padded, 0)
        return Ref(result, self.sums.result)

    @cached_property
    def _in_order(self) -> Flow:
        """A pairwise tree within each packet, and then one sum along time."""
        flow, weight = _widened(self.left, f32).beside(_widened(self.right, f32))
        flow, product, tree = (
            flow.applied(alu.multiply_f, weight),
            self.sums.product,
            self.sums.tree,
        )
        depth, kept = tree.bit_length() - 1, product["packet"].apply("/", tree)
        parts = [Part(1 << level, 2, level) for level in range(depth)]
        parts.append(Part(tree, product["lane"].size * kept.size))
        for digit, is_summed in reversed(self.sums.time):
            parts.append(
                Part(parts[-1].period * parts[-1].size, digit.size, depth if is_summed else None)
            )
        parts.append(Part(product.stride("slice"), 1))
        flow, orders = flow.folded(
            flow.shaped(time=self.sums.result["time"], packet=kept), parts[::-1]
        )
        value = flow.value
        for order in orders:
            value = formulas.fold(alu.add_f, SIGN, value, order)
        return flow.but(value=value).applied(one_nan).repacked(self.sums.result["packet"])

    def _multiplied(self, inputs: Inputs) -> Storage:
        machine, scalars = inputs.engine.machine, inputs.scalars
        backend, dtype = machine.backend, ACCUMULATORS[self.left.dtype]
        jobs = [evaluation.job_of(_widened(x, backend.gemm_dtype)) for x in (self.left, self.right)]
        sources = [job.sources(inputs) for job in jobs]
        reads = [addressed(job.plan, each) for job, each in zip(jobs, sources, strict=True)]
        folding = _folding(self.sums, *(plan for plan, _ in reads))
        matrices, undefined = [], list[tuple[Box, holes.Origin]]()
        sides = zip(jobs, sources, reads, (folding.left, folding.right), strict=True)
        for job, tensors, (plan, operands), matrix in sides:
            matrices.append(buffer := backend.allocate(byte_size(backend.gemm_dtype, matrix.cells)))
            if self.left.is_masked:
                backend.zero(buffer)
            bits = (BITS[backend.gemm_dtype], *(BITS[each.storage.dtype] for each in tensors))
            program = Program(bits, job.formula, len(scalars))
            backend.map(address(plan, 0, matrix)[0], program, [(buffer, 0), *operands], scalars)
            undefined += carried_holes(job.plan, tensors, job.formula, scalars)
        shape = Gemm(*folding.sizes, first=0, stop=folding.sizes[3])
        if dtype == i32:
            run = 2**24 >> 2 * (BITS[self.left.dtype] - 1) + self.left.is_offset
            buffer = _integer_gemm(backend, shape, run, *matrices)
        else:
            backend.gemm(shape, buffer := backend.allocate(4 * folding.result.cells), *matrices)
        result = Storage(machine, dtype, self.sums.result, user_site(), buffer, folding.result)
        if undefined:
            result.holes = holes.read(tuple(undefined), _dependencies(self.sums, False)[0], 1, 0)
        return result
