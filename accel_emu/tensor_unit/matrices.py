"""Computes a contraction as one batched matrix product.

Each loop over chips, clusters, slices, time, lanes and packets is classed by which operands move
along it, and joins that product's batch, M, N or K. So a replica costs nothing. Chips join the
batch, so that the library sums each one's products alike, however many a process holds.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend.base import Backend, Buffer, Gemm
from accel_emu.errors import user_site
from accel_emu.ir import alu, formulas
from accel_emu.ir.formulas import FIRST, Source
from accel_emu.ir.numerics import CASTS
from accel_emu.ir.program import Program
from accel_emu.layout import placement as placements
from accel_emu.layout.dtypes import BITS, DType, f32, i32
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.placement import Mode, Placement, address
from accel_emu.layout.plan import Plan, flat
from accel_emu.machine import holes
from accel_emu.machine.dependence import carried_holes
from accel_emu.machine.ranks import shares
from accel_emu.machine.storage import Storage, addressed
from accel_emu.tensor_unit import evaluation
from accel_emu.tensor_unit.flow import Flow, Inputs
from accel_emu.tensor_unit.sums import (
    ACCUMULATORS,
    PRODUCT,
    RESULT,
    Sums,
    dependencies,
    strided_digits,
    widened,
)

_LEFT, _RIGHT, _CHIP = 2, 3, 4


class _Folding(NamedTuple):
    sizes: tuple[int, int, int, int]  # batch, M, N and K
    left: Placement  # where each position lies in the [batch, M, K] matrix, and so on
    right: Placement
    result: Placement


@lru_cache(maxsize=1024)
def _fold(sums: Sums, left: Placement, right: Placement) -> _Folding | None:
    """None if the two operands' buffers cut an axis in ways that have no common refinement."""
    chip, digits = sums.product.stride("chip"), strided_digits(sums)
    loops = (Loop(d.live, (out, at, at, at, at // chip)) for d, out, at in digits if d.live > 1)
    nests = right.resolve(left.resolve([Nest((0,) * 5, tuple(loops))], _LEFT), _RIGHT)
    if len(nests) > 1:
        return None
    # In the order of the operands' addresses, packing them reads memory in runs.
    by_left = sorted(nests[0].loops, key=lambda loop: -loop.strides[_LEFT])
    by_right = sorted(nests[0].loops, key=lambda loop: -loop.strides[_RIGHT])

    def moving(loops: list[Loop], on_left: bool, on_right: bool) -> list[Loop]:
        kept = (loop for loop in loops if loop.strides[RESULT] and not loop.strides[_CHIP])
        return [
            loop for loop in kept if [*map(bool, loop.strides[_LEFT:_CHIP])] == [on_left, on_right]
        ]

    def matrix(column: int, order: list[Loop]) -> Placement:
        stride, strides = 1, {}
        for loop in reversed(order):
            strides[loop], stride = stride, stride * loop.extent
        return placements.placement(
            Mode(loop.strides[column], loop.extent, strides.get(loop, 0))
            for loop in by_left
            if loop.strides[column]
        )

    chips = [x for x in by_left if x.strides[_CHIP] and any(x.strides[_LEFT:_CHIP])]
    chips.sort(key=lambda loop: -loop.strides[_CHIP])
    batch, m = chips + moving(by_left, True, True), moving(by_left, True, False)
    n, k = moving(by_right, False, True), [loop for loop in by_left if not loop.strides[RESULT]]
    b_size, m_size, n_size, k_size = (
        math.prod(x.extent for x in each) for each in (batch, m, n, k)
    )
    return _Folding(
        (b_size, m_size, n_size, k_size),
        matrix(PRODUCT, batch + m + k),
        matrix(PRODUCT, batch + n + k),
        matrix(RESULT, batch + m + n),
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
def _batches(sums: Sums, folding: _Folding, held: range | None) -> range:
    """Those that have some positions of the result."""
    if held is None:
        return range(folding.sizes[0])
    nests = address(shares.within(sums.result.identity, 0, held), 0, folding.result)[0].nests
    ends = [x // math.prod(folding.sizes[1:3]) for n in nests for x in (n.offsets[0], n.last(0))]
    return range(min(ends, default=0), max(ends, default=-1) + 1)


def _allocate(backend: Backend, shape: Gemm, cells: int, dtype: DType) -> Buffer:
    """For a matrix of so many cells in each batch."""
    first, stop = shape.first_batch, shape.first_batch + shape.batch
    return backend.allocate_part(*shares.extent(range(first * cells, stop * cells), dtype))


def _integer_gemm(backend: Backend, shape: Gemm, run: int, left: Buffer, right: Buffer) -> Buffer:
    """Sums runs of K that are short enough to be exact in f32, and adds them as integers."""
    cells = shape.m * shape.n
    partial, totals = _allocate(backend, shape, cells, f32), list[Buffer]()
    for first in range(0, shape.k, run):
        backend.gemm(
            shape._replace(first=first, stop=min(shape.k, first + run)), partial, left, right
        )
        value = formulas.apply(CASTS[f32, i32], FIRST)
        buffers = [_allocate(backend, shape, cells, i32), partial, *totals]
        total = formulas.apply(alu.add, value, Source(1)) if totals else value
        operands = [(buffer, shape.first_batch * cells) for buffer in buffers]
        program = Program((32,) * len(buffers), total)
        backend.map(flat(shape.batch * cells, len(buffers)), program, operands)
        totals = buffers[:1]
    return totals[0]


class Matrices:
    """Two flows in the shape of their product, as they lie in memory now."""

    def __init__(self, left: Flow, right: Flow, sums: Sums, inputs: Inputs) -> None:
        self._left, self._sums, self._inputs = left, sums, inputs
        dtype = inputs.engine.machine.backend.gemm_dtype
        self._jobs = [evaluation.job_of(widened(each, dtype)) for each in (left, right)]
        self._sources = [job.sources(inputs) for job in self._jobs]
        self._reads = [*map(addressed, [job.plan for job in self._jobs], self._sources)]
        self._folding = _folding(sums, *(plan for plan, _ in self._reads))
        machine, (_, m, n, k) = inputs.engine.machine, self._folding.sizes
        self._held = machine.held(sums.product, inputs.first_chip)
        held = machine.held(sums.result, inputs.first_chip)
        batches = _batches(sums, self._folding, held)
        self.shape = Gemm(len(batches), m, n, k, 0, k, batches.start)

    def _packed(self, side: int, matrix: Placement) -> Buffer:
        backend, scalars = self._inputs.engine.machine.backend, self._inputs.scalars
        buffer = _allocate(
            backend, self.shape, self.shape[1 + side] * self.shape.k, backend.gemm_dtype
        )
        if self._left.is_masked:
            backend.zero(buffer)
        bits = (BITS[backend.gemm_dtype], *(BITS[x.storage.dtype] for x in self._sources[side]))
        program, (plan, operands) = (
            Program(bits, self._jobs[side].formula, len(scalars)),
            self._reads[side],
        )
        plan = shares.within(plan, 0, self._held)
        backend.map(address(plan, 0, matrix)[0], program, [(buffer, 0), *operands], scalars)
        return buffer

    def multiplied(self) -> Storage:
        machine, sums, left = self._inputs.engine.machine, self._sums, self._left
        backend, dtype, folding = machine.backend, ACCUMULATORS[left.dtype], self._folding
        packed = self._packed(0, folding.left), self._packed(1, folding.right)
        if not self.shape.batch:
            buffer = backend.allocate(0)
        elif dtype == i32:
            run = 2**24 >> 2 * (BITS[left.dtype] - 1) + left.is_offset
            buffer = _integer_gemm(backend, self.shape, run, *packed)
        else:
            buffer = _allocate(backend, self.shape, self.shape.m * self.shape.n, f32)
            backend.gemm(self.shape, buffer, *packed)
        result = Storage(machine, dtype, sums.result, user_site(), buffer, folding.result)
        result.first_chip = self._inputs.first_chip
        found: holes.Holes = ()
        for job, sources in zip(self._jobs, self._sources, strict=True):
            own = shares.within(job.plan, 0, self._held)
            found += carried_holes(own, sources, job.formula, self._inputs.scalars)
        if found:
            result.holes = holes.read(found, dependencies(sums, False)[0], 1, 0)
        return result
