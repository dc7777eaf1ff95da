"""Control flow, helpers and the rest of the language. Python itself is the oracle."""

import dataclasses
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import fails_here


@cube.function
def collatz(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@cube.function
def jumps(n):
    total = 0
    for i in range(n % 7, 20, 3):
        if i == 8:
            continue
        for j in range(i, -1, -2):
            if (i + j + n) % 11 == 0:
                break
            if total > 150:
                return -total
            total += j
        else:
            total += 1
    return total


@cube.function
def unrolled(n):
    found = -1
    for k in (2, 3, 5, 7):
        if n % k:
            continue
        if n == k:
            break
        found = k * 10 + found
    else:
        found += 1000
    return found


@cube.function
def short_circuits(n):
    return (n and 100 // n) + (n % 3 or 7) + (2 < n <= 9) + (not n % 5) + (n in (4, 40))


class Pair(NamedTuple):
    low: int
    high: int


@cube.function
def ordered(x, y=5, *, flip=False):
    if (x < y) != flip:
        return Pair(x, y)
    return Pair(y, x)


@cube.function
def tuples_and_lists(n):
    a, b = 0, 1
    for _ in range(n % 9):
        a, b = b, a + b
    sums = [0] * 3
    for i in range(n % 5):
        sums[i % 3] += a + i
    sums.append(ordered(n % 10).high - ordered(b, y=n, flip=True).low)
    first, *rest = [x * 2 for x in sums]
    return first + sum(rest) + (3, 1, 4, 1, 5)[n % 5]


@cube.function
def power(x, n):
    return 1 if n == 0 else x * power(x, n - 1)


@cube.function
def closures(n):
    def scaled(x, by=3):
        return x * by + n

    twice = lambda f, x: f(f(x))  # noqa: E731
    while (n := n - 7) > 0:
        pass
    return twice(scaled, 2) + power(n, 3) + math.floor(n / 2) + int(math.sqrt(n * n))


@dataclasses.dataclass
class Ring:
    slot: int
    phase: int

    @cube.function
    def advanced(self, size):
        wraps = self.slot + 1 == size
        return Ring(0 if wraps else self.slot + 1, self.phase ^ wraps)

    @cube.function
    def advance(self, size):
        self.slot += 1
        if self.slot == size:
            self.slot, self.phase = 0, self.phase ^ 1


@cube.function
def methods_and_the_rest(n):
    ring, total = Ring(0, 0), 0
    for i in reversed(range(n % 5, n, 3)):
        ring.advance(4)
        total = operator.add(total, i) * 2 % 1000 + np.maximum(i, 20)
    for last in range(4):
        total += (n % 3, last) == (1, 2)
    return total + last + 10_000 * dataclasses.replace(ring, slot=ring.slot * 2 + ring.phase).slot


@cube.function
def records(n):
    ring = Ring(0, 0)
    for _ in range(n):
        ring = ring.advanced(3)
    while True:
        ring.slot += 4
        if ring.slot > n:
            return ring.slot * 2 + ring.phase


@cube.function
def steps_of_any_sign(n):
    total = 0
    for i in range(n % 5, n % 13 - 4, n % 4 * 2 - 3):
        total = total * 3 + i
    for i in range(2**31 - 1 - n, 2**31 - 1, 40):
        total += i % 7
    return total


@cube.kernel
def call(function, out):
    if out.len() <= cube.ABSOLUTE_POS:
        return
    out[cube.ABSOLUTE_POS] = function(cube.ABSOLUTE_POS)


@pytest.mark.parametrize(
    "function",
    [
        collatz,
        jumps,
        unrolled,
        short_circuits,
        tuples_and_lists,
        closures,
        records,
        methods_and_the_rest,
        steps_of_any_sign,
    ],
    ids=lambda function: function.__name__,
)
def test_a_helper_gives_what_python_gives(ctx, function):
    out = np.zeros(101, np.int32)
    call.launch(ctx, 3, 40, function, out)
    assert out.tolist() == [function(n) for n in range(101)]


@pytest.mark.parametrize("dim", [(5, 3, 2), (16, 4, 2), (64, 2, 1), (8, 8, 3), (96, 1, 2)])
def test_positions_and_sizes(ctx, dim):
    @cube.kernel
    def kernel(out):
        row = out[cube.ABSOLUTE_POS * 22 :]
        values = (
            *(cube.UNIT_POS_X, cube.UNIT_POS_Y, cube.UNIT_POS_Z, cube.UNIT_POS),
            *(cube.CUBE_POS_X, cube.CUBE_POS_Y, cube.CUBE_POS_Z, cube.CUBE_POS),
            *(cube.ABSOLUTE_POS_X, cube.ABSOLUTE_POS_Y, cube.ABSOLUTE_POS_Z),
            *(cube.CUBE_DIM_X, cube.CUBE_DIM_Y, cube.CUBE_DIM_Z, cube.CUBE_DIM),
            *(cube.CUBE_COUNT_X, cube.CUBE_COUNT_Y, cube.CUBE_COUNT_Z, cube.CUBE_COUNT),
            *(cube.PLANE_POS, cube.UNIT_POS_PLANE, cube.PLANE_DIM + cube.CHIP_POS),
        )
        for n, value in enumerate(values):
            row[n] = value

    counts = 2, 3, 2
    out = np.zeros((*np.multiply(counts, dim)[::-1], 22), np.int32)
    kernel.launch(ctx, counts, dim, out)
    for z, y, x in np.ndindex(out.shape[:3]):
        at, within = np.divmod((x, y, z), dim)
        unit, number = (
            np.ravel_multi_index(*each, order="F") for each in [(within, dim), (at, counts)]
        )
        sizes = *dim, math.prod(dim), *counts, 12
        assert out[z, y, x].tolist() == [
            *within,
            unit,
            *at,
            number,
            x,
            y,
            z,
            *sizes,
            *divmod(unit, 32),
            32,
        ]


def test_local_arrays(ctx):
    @cube.kernel
    def sort_rows(rows, width: cube.Constexpr[int]):
        mine = rows[cube.UNIT_POS * width : (cube.UNIT_POS + 1) * width]
        own = cube.Array.new(rows.dtype, width)
        own.copy_from_slice(mine)
        cube.sync_cube()
        for i in range(1, own.len()):
            value, j = own[i], i
            while j > 0 and own[j - 1] > value:
                own[j] = own[j - 1]
                j -= 1
            own[j] = value
        mine[:] = own

    rows = np.random.default_rng(0).integers(-99, 99, (70, 9), np.int16)
    expected = np.sort(rows)
    sort_rows.launch(ctx, 1, 70, rows, 9)
    np.testing.assert_array_equal(rows, expected)


def test_print(ctx, capsys):
    @cube.kernel
    def kernel(x):
        if cube.UNIT_POS % 40 == 1:
            value = x[cube.CUBE_POS]
            print("%d {unit}\\", cube.UNIT_POS - 2, value, value > 1, sep="|", end=" ")
            print(f"{value / 3:.2f} of {cube.CUBE_DIM:#x}", cube.Vector([value, 0.1]), (value, "x"))

    kernel.launch(ctx, 2, 32, np.array([1, 2.5], ae.bf16))
    assert capsys.readouterr().out.splitlines() == [
        "%d {unit}\\|-1|1.0|False 0.33 of 0x20 [1.0, 0.100097656] (1.0, x)",
        "%d {unit}\\|-1|2.5|True 0.83 of 0x20 [2.5, 0.100097656] (2.5, x)",
    ]


def test_assert(ctx):
    @cube.kernel
    def kernel(x):
        value = x[cube.UNIT_POS]
        assert value < 2, f"{value} is too large"  # here

    with fails_here(ae.KernelAssertionError, r"unit 1, 2\.5 is too large"):
        kernel.launch(ctx, 1, 2, np.array([1, 2.5]))


def test_dtypes_as_annotations(ctx):
    @cube.kernel
    def kernel(halves, out, word: "ae.u32", times):
        total: ae.f32 = 0
        for n, value in enumerate(halves):
            total += value * (n >= 0)
        out[0], out[1] = total, word - 1 >> 28
        out[2] = ae.u8(200) // times  # here

    out = np.zeros(3)
    kernel.launch(ctx, 1, 1, np.ones(5000, ae.f16), out, 0, 7)
    assert out.tolist() == [5000, 15, 28]
    with fails_here(ae.ArgumentError, "the scalar 256 does not fit u8"):
        kernel.launch(ctx, 1, 1, np.ones(1, ae.f16), out, 0, 256)


def test_the_language_works_only_in_a_kernel():
    for misuse in (cube.sync_cube, lambda: cube.UNIT_POS + 1, lambda: call(collatz, None)):
        with pytest.raises(ae.KernelError):
            misuse()


def test_the_generated_code_names_the_users_lines():
    arguments = 1, 32, collatz, np.zeros(4, np.int32)
    line = collatz.python.__code__.co_firstlineno + 4
    assert f'#line {line} "{__file__}"' in call.cuda_source(*arguments)
    assert f"{__file__}:{line}" in call.llvm_ir(ae.Context(backend="cpu"), *arguments)
