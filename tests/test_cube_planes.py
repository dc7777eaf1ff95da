"""Plane operations and matrix products."""

import itertools

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube
from accel_emu.cube import cmma

from helpers import assert_same_bits, fails_here

ROWS, COLUMNS = ae.MatrixLayout.ROW_MAJOR, ae.MatrixLayout.COL_MAJOR
A, B, SUM = cmma.MatrixIdent

# Each pair is a kernel's, and then what lane `n` gets from a dict of the active lanes' values.
OPERATIONS = [
    (cube.plane_sum, lambda n, x: sum(x.values())),
    (cube.plane_min, lambda n, x: min(x.values())),
    (cube.plane_max, lambda n, x: max(x.values())),
    (lambda v: cube.plane_prod(1 + (v == 3)), lambda n, x: 2 ** list(x.values()).count(3)),
    (lambda v: cube.plane_all(v < 7), lambda n, x: all(v < 7 for v in x.values())),
    (lambda v: cube.plane_any(v == 7), lambda n, x: 7 in x.values()),
    (lambda v: cube.plane_elect(), lambda n, x: n == min(x)),
    (
        lambda v: cube.plane_ballot(v > 3)[0] >> 25,
        lambda n, x: sum(1 << k for k in x if x[k] > 3) >> 25,
    ),
    (lambda v: cube.plane_shuffle(v, v * 5), lambda n, x: x.get(x[n] * 5 % 32, x[n])),
    (lambda v: cube.plane_shuffle(v, 4), lambda n, x: x.get(4, x[n])),
    (lambda v: cube.plane_shuffle_xor(v, 5), lambda n, x: x.get(n ^ 5, x[n])),
    (lambda v: cube.plane_shuffle_up(v, 2), lambda n, x: x.get(n - 2, x[n])),
    (lambda v: cube.plane_shuffle_down(v, 3), lambda n, x: x.get(n + 3, x[n])),
    (cube.plane_inclusive_sum, lambda n, x: sum(x[k] for k in x if k <= n)),
    (cube.plane_exclusive_sum, lambda n, x: sum(x[k] for k in x if k < n)),
    (
        lambda v: cube.plane_exclusive_prod(1 + (v == 3)),
        lambda n, x: 2 ** sum(x[k] == 3 for k in x if k < n),
    ),
    (lambda v: cube.plane_sum(cube.Vector([v, 1]))[1], lambda n, x: len(x)),
]
IN_KERNEL = tuple(operation for operation, _ in OPERATIONS)


@pytest.mark.parametrize("dtype", [ae.i32, ae.u8, ae.i64])
@pytest.mark.parametrize("units", [64, 75])
def test_plane_operations_take_the_active_units(ctx, dtype, units):
    @cube.kernel
    def kernel(values, passes, out, skips: cube.Constexpr):
        value = values[cube.UNIT_POS]
        for step in range(passes[cube.UNIT_POS] if skips else 3):
            if skips and value == step:
                continue
            for n, operation in enumerate(IN_KERNEL):
                out[(step * cube.CUBE_DIM + cube.UNIT_POS) * len(IN_KERNEL) + n] = operation(value)

    rng = np.random.default_rng(1)
    values, passes = rng.integers(0, 8, units).astype(dtype), rng.integers(0, 4, units, "i4")
    skips, out = units == 75, np.full((3, units, len(OPERATIONS)), -1)
    kernel.launch(ctx, 1, units, values, passes, out, skips)
    for step, unit in itertools.product(range(3), range(units)):
        plane = range(unit // 32 * 32, min(units, unit // 32 * 32 + 32))
        active = {
            u % 32: int(values[u]) for u in plane if not skips or values[u] != step < passes[u]
        }
        expected = [f(unit % 32, active) if unit % 32 in active else -1 for _, f in OPERATIONS]
        assert out[step, unit].tolist() == expected


@pytest.mark.parametrize("dtype", [ae.f32, ae.f64, ae.bf16], ids=str)
def test_float_sums_have_one_order(ctx, dtype):
    @cube.kernel
    def kernel(x, out):
        value = x[cube.UNIT_POS]
        out[cube.UNIT_POS] = cube.plane_broadcast(value, 9)
        if cube.UNIT_POS % 5:
            out[32 + cube.UNIT_POS] = cube.plane_sum(value)

    x, out = np.random.default_rng(0).standard_normal(32).astype(dtype), np.zeros((2, 32), dtype)
    kernel.launch(ctx, 1, 32, x, out)
    total = np.where(np.arange(32) % 5, x, 0).astype("f8" if dtype == ae.f64 else "f4")
    while len(total) > 1:
        total = total[::2] + total[1::2]
    assert_same_bits(out[0], x[[9] * 32])
    assert_same_bits(out[1, 1:5], total.astype(dtype)[[0] * 4])


def test_units_that_have_returned_take_no_part(ctx):
    @cube.function
    def count(unit):
        cube.sync_plane()
        if unit % 4 == 0:
            if unit % 8 == 0:
                return 0
            unit += cube.plane_sum(1)
        return cube.plane_sum(1)

    @cube.kernel
    def kernel(out):
        if cube.UNIT_POS >= 20:
            return
        out[cube.UNIT_POS] = count(cube.UNIT_POS) * 100 + cube.plane_sum(1)

    out = np.zeros(32, np.int32)
    kernel.launch(ctx, 1, 32, out)
    assert out.tolist() == [(20 + 1700 * (n % 8 > 0)) * (n < 20) for n in range(32)]


@cube.kernel
def product(a, b, c, out, shape: cube.Constexpr, layouts: cube.Constexpr):
    m, n, k = shape
    left = cmma.Matrix(A, m, n, k, layouts[0], dtype=a.dtype)
    right = cmma.Matrix.from_slice(B, m, n, k, layouts[1], b, b.stride(0))
    total, result = (cmma.Matrix(SUM, m, n, k, dtype=c.dtype) for _ in range(2))
    cmma.load(left, a, a.stride(0))
    cmma.load_with_layout(total, c, n, ROWS)
    cmma.execute(left, right, total, result)
    cmma.execute(left, right, result, result)
    cmma.store(out, cmma.cast(result, out.dtype), out.stride(0), layouts[2])


@pytest.mark.parametrize(
    ("dtype", "sums", "shape", "layouts"),
    [
        (ae.f16, ae.f32, (16, 16, 16), (ROWS, COLUMNS, ROWS)),
        (ae.f16, ae.f16, (32, 8, 16), (COLUMNS, ROWS, COLUMNS)),
        (ae.bf16, ae.f32, (8, 32, 16), (ROWS, ROWS, ROWS)),
        (ae.bf16, ae.f32, (16, 8, 16), (COLUMNS, COLUMNS, ROWS)),
        (ae.i8, ae.i32, (16, 16, 16), (ROWS, COLUMNS, COLUMNS)),
        (ae.i8, ae.i32, (8, 32, 16), (COLUMNS, ROWS, ROWS)),
    ],
)
def test_matrix_products(ctx, dtype, sums, shape, layouts):
    (m, n, k), rng, most = shape, np.random.default_rng(0), 128 if dtype == ae.i8 else 6
    a, b, c = (rng.integers(-most, most, size) for size in [(m, k), (k, n), (m, n)])

    def laid_out(matrix, layout, dtype):
        turned = matrix if layout is ROWS else matrix.T
        return np.pad(turned, ((0, 0), (0, 8))).astype(dtype, order="C")[:, :-8]

    out = laid_out(0 * c, layouts[2], ae.f32)
    operands = laid_out(a, layouts[0], dtype), laid_out(b, layouts[1], dtype), c.astype(sums)
    product.launch(ctx, 1, 32, *operands, out, shape, layouts)
    np.testing.assert_array_equal(out, laid_out(2 * a @ b + c, layouts[2], ae.f32))


@cube.kernel
def misuse(case: cube.Constexpr[str], x):
    a = cmma.Matrix(A, 16, 16, 16, ROWS, dtype=ae.f16)
    if case == "only 31 units are here":
        if cube.UNIT_POS > 0:
            cmma.load(a, x, 16)  # here
    elif case == "index .* is outside `x`":
        cmma.load(a, x, 17)  # here
    elif case == "tensor cores take one of":
        cmma.Matrix(A, 16, 16, 8, ROWS, dtype=ae.f16)  # here
    elif case == "not f32":
        cmma.Matrix(B, 16, 16, 16, ROWS, dtype=ae.f32)  # here
    elif case == "takes A, B and two accumulators":
        cmma.execute(a, a, a, a)  # here
    elif case == "must call memcpy_async_cooperative":
        barrier = cube.Barrier.local()
        if cube.UNIT_POS == 0:
            barrier.memcpy_async_cooperative(x, cube.Shared.new_slice(ae.f16, 256))  # here
    elif case == "lane 3 is not active" and cube.UNIT_POS > 3:
        x[cube.UNIT_POS] = cube.plane_broadcast(x[cube.UNIT_POS], 3)  # here


@cube.kernel
def dwindle(out, rounds):
    for number in range(rounds):
        if 48 - number <= cube.UNIT_POS:
            return
        cube.sync_cube()
    out[cube.UNIT_POS] = cube.plane_sum(1)


def test_units_return_while_their_plane_waits_at_a_sync(ctx):
    dwindle.launch(ctx, 1, 64, out := np.zeros(64, "i4"), 3)
    assert out.tolist() == [32] * 32 + [14] * 14 + [0] * 18


@pytest.mark.parametrize(
    "case",
    [
        "only 31 units are here", "index .* is outside `x`", "tensor cores take one of", "not f32",
        "takes A, B and two accumulators", "lane 3 is not active",
        "must call memcpy_async_cooperative",
    ],
)  # fmt: skip
def test_misuse(ctx, case):
    with fails_here(ae.EmulatorError, case):
        misuse.launch(ctx, 1, 32, case, np.zeros(256, ae.f16))
