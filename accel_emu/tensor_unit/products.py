"""Computes a contraction: in the chip's order, as a fold of its own order, or as matrices."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from accel_emu.errors import Site, user_site
from accel_emu.ir import alu, formulas
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import F32, U32
from accel_emu.ir.numerics import SIGN, one_nan
from accel_emu.layout.dtypes import f32, i32
from accel_emu.machine import holes
from accel_emu.machine.storage import Ref, Storage
from accel_emu.tensor_unit import evaluation
from accel_emu.tensor_unit.flow import Flow, Inputs, Part
from accel_emu.tensor_unit.matrices import Matrices
from accel_emu.tensor_unit.sums import ACCUMULATORS, Sums, dependencies, widened

_LANE_BITS = 4  # of a position in the packet: a skinny product keeps 16 running sums


def _times(x: Value, y: Value) -> Value:
    return (x.bitcast(F32) * y.bitcast(F32)).bitcast(U32)


def _plus(x: Value, y: Value) -> Value:
    return (x.bitcast(F32) + y.bitcast(F32)).bitcast(U32)


@lru_cache(maxsize=1024)
def _as_fold(first: Flow, second: Flow, sums: Sums, is_exact: bool) -> Flow:
    """The chip sums a pairwise tree in each packet, and then along time. The reverse is faster."""
    dtype, product, depth = ACCUMULATORS[first.dtype], sums.product, sums.tree.bit_length() - 1
    floats = (alu.multiply_f, alu.add_f, SIGN) if is_exact else (_times, _plus, SIGN)
    times, plus, neutral = floats if dtype == f32 else (alu.multiply, alu.add, 0)
    flow, other = widened(first, dtype).beside(widened(second, dtype))
    along_time, kept = depth if is_exact else -1, product["packet"].apply("/", sums.tree)
    levels = (bit if is_exact or bit < _LANE_BITS else along_time for bit in range(depth))
    parts = [Part(1 << bit, 2, level) for bit, level in enumerate(levels)]
    parts.append(Part(sums.tree, product["lane"].size * kept.size))
    for digit, is_summed in reversed(sums.time):
        period = parts[-1].period * parts[-1].size
        parts.append(Part(period, digit.size, along_time if is_summed else None))
    parts.append(Part(product.stride("slice"), 1))
    flow, orders = flow.folded(flow.shaped(time=sums.result["time"], packet=kept), parts[::-1])
    value = formulas.apply(times, flow.value, other)
    for order in orders:
        value = formulas.fold(plus, neutral, value, order)
    value = formulas.apply(one_nan, value) if is_exact else value
    return flow.but(value=value).repacked(sums.result["packet"])


@dataclass(frozen=True, eq=False)
class Product:
    """Both operands in the shape of their product, which is never built, and the sums so far."""

    left: Flow
    right: Flow
    sums: Sums

    def summing(self, **changes: Any) -> "Product":
        return replace(self, sums=replace(self.sums, **changes))

    def _storage(self, inputs: Inputs, site: Site) -> Storage:
        machine, sides = inputs.engine.machine, (self.left, self.right)
        is_exact = machine.exact and ACCUMULATORS[self.left.dtype] == f32
        if not is_exact:
            matrices = Matrices(*sides, self.sums, inputs)
            _, m, n, *_ = matrices.shape
            if min(m, n) > machine.backend.skinny_rows:
                return matrices.multiplied()
            sides = sides if m > n else (self.right, self.left)  # a fold follows its first source
        return evaluation.compute(_as_fold(*sides, self.sums, is_exact), inputs, site).storage

    def compute(self, inputs: Inputs) -> Ref:
        result = self._storage(inputs, site := user_site())
        # Zero times an arbitrary float may be a NaN.
        is_masked = self.left.is_masked and (self.right.is_masked or result.dtype == i32)
        if result.machine.check and (padded := dependencies(self.sums, is_masked)[1]):
            cause = f"the contraction at {site}, which summed padding (pad with real zeros instead)"
            result.write_holes((), holes.holes_in(padded, holes.Origin(cause, site)), 0)
        return Ref(result, self.sums.result)
