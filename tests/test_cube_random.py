"""Seeded random kernels, against the IR's interpreter and against NumPy's own scalars."""

import os
import random
import runpy

import numpy as np
import pytest

from accel_emu.cube import grids

from helpers import assert_same_bits, mostly_slow
from ir_interpreter import interpret
from oracle import random_bits

SEEDS = mostly_slow(range(int(os.environ.get("ACCEL_EMU_TEST_SEEDS", 30))), 2)
HEAD = "import numpy as np\nimport accel_emu as ae\nfrom accel_emu import cube\n"
DIMS = [(32, 1), (64, 1), (16, 4), (8, 8), (40, 1), (5, 7), (1, 1)]


class Writer:
    """With `is_plain`, the code is valid on NumPy's i32 scalars too."""

    def __init__(self, seed, is_plain):
        self.rng, self.is_plain, self.lines = random.Random(seed), is_plain, []
        self.types = ["int32"] * 5
        if not is_plain:
            self.types[1:] = self.rng.choices(
                ["int32", "uint32", "int64", "uint8", "int16", "float32", "float16"], k=4
            )

    def number(self, depth, names):
        rng = self.rng
        if depth <= 0 or rng.random() < 0.15:
            constant = rng.choice([0, 1, 2, 3, 7, 8, 16, 32, 100, -1, -5, 2**30, -(2**31)])
            return rng.choice([*names, *names, f"np.int32({constant})"])
        x, y = self.number(depth - 1, names), self.number(depth - 2, names)
        forms = [f"({x} {symbol} {y})" for symbol in "++-*&|^"]
        forms += [
            f"({x} {symbol} {rng.choice([1, 2, 3, 4, 8, 16, 31])})"
            for symbol in ("//", "%", "<<", ">>", "*", "&")
        ]
        forms += [f"({x} {symbol} ({y} | 1))" for symbol in ("//", "%")]
        forms += [
            f"({x} >> ({y} & 63))",
            f"min({x}, {y})",
            f"max({x}, {y})",
            f"abs({x})",
            f"(~{x})",
        ]
        forms += [
            f"({x} if {self.test(depth - 1, names)} else {y})",
            f"data[{x} & 255]",
            f"data[{x} % 7 + x]",
        ]
        if not self.is_plain:
            value = f"v{rng.randrange(5)}"
            forms += [f"np.int32({value} {symbol} {x})" for symbol in "+*"]
            forms += [
                f"np.int32(cube.plane_{name}({value}))"
                for name in ("min", "max", "exclusive_sum")[: 2 + (depth > 2)]
            ]
            forms += [
                f"cube.plane_sum({x})",
                f"cube.plane_shuffle_xor({x}, 3)",
                f"cube.plane_shuffle({x}, {y})",
            ]
            forms += [
                f"own[{x} & 3]",
                f"stage[{x} % cube.CUBE_DIM]",
                f"np.int32(cube.plane_ballot({x} > 3)[0])",
            ]
        return rng.choice(forms)

    def test(self, depth, names):
        symbol = self.rng.choice(["<", "<=", "==", "!=", ">"])
        first = f"{self.number(depth, names)} {symbol} {self.number(depth - 1, names)}"
        if depth > 0 and self.rng.random() < 0.3:
            return f"({first} {self.rng.choice(['and', 'or'])} {self.test(depth - 1, names)})"
        return first

    def block(self, level, names, in_loop):
        rng, pad = self.rng, "    " * level
        for _ in range(rng.randint(1, 3 if level > 1 else 6)):
            kind = rng.choice(
                ["set"] * 3 + ["if", "if", "for", "while"] * (level < 4) + ["jump", "memory"]
            )
            number, counter = self.number(3, names), f"i{level}"
            if kind == "if":
                self.lines.append(f"{pad}if {self.test(2, names)}:")
                self.block(level + 1, names, in_loop)
                if rng.random() < 0.5:
                    self.lines.append(f"{pad}else:")
                    self.block(level + 1, names, in_loop)
            elif kind == "for":
                ends = rng.choice(
                    ["3", f"{number} & 3", f"x % 5, {number} % 9, 3", f"{number} % 4, -2, -2"]
                )
                self.lines += [
                    f"{pad}for {counter} in range({ends}):",
                    f"{pad}    {counter} = np.int32({counter})",
                ]
                self.block(level + 1, [*names, counter], True)
            elif kind == "while":
                self.lines += [
                    f"{pad}{counter} = {number} & 3",
                    f"{pad}while {counter} > 0:",
                    f"{pad}    {counter} -= 1",
                ]
                self.block(level + 1, [*names, counter], True)
            elif kind == "jump" and level > 1:
                jump = rng.choice(["break", "continue"] * in_loop + [f"return {number}"])
                self.lines += [f"{pad}if {self.test(1, names)}:", f"{pad}    {jump}"]
            elif kind == "memory" and not self.is_plain:
                place = self.number(1, names)
                self.lines.append(
                    pad
                    + rng.choice(
                        [
                            f"own[{place} & 3] = {number}",
                            f"cube.atomic(sums, {place} & 7).fetch_add({number})",
                        ]
                    )
                )
            else:
                n = rng.randrange(5)
                self.lines.append(f"{pad}v{n} = np.{self.types[n]}({number})")

    def text(self):
        self.lines = ["@cube.function", "def work(x, y, c, data, own, stage, sums):"]
        self.lines += [
            f"    v{n} = np.{name}({self.rng.choice('xyc')} + {n})"
            for n, name in enumerate(self.types)
        ]
        self.block(1, ["x", "y", "c", *(f"np.int32(v{n})" for n in range(5))], False)
        self.lines.append(
            f"    return {' + '.join(f'np.int32(v{n}) * {2 * n + 1}' for n in range(5))}"
        )
        return "\n".join([HEAD, *self.lines, KERNEL])


KERNEL = """
@cube.kernel
def kernel(data, out, sums):
    own, stage = cube.Array(ae.i32, 4), cube.Shared.new_slice(ae.i32, cube.CUBE_DIM)
    own.copy_from_slice(data[cube.UNIT_POS :][:4])
    result = cube.UNIT_POS
    for lap in range(2):
        stage[cube.UNIT_POS] = result
        cube.sync_cube()
        result = work(cube.UNIT_POS_X, cube.UNIT_POS_Y, cube.CUBE_POS + lap, data, own, stage, sums)
        cube.sync_cube()
    out[cube.CUBE_POS * cube.CUBE_DIM + cube.UNIT_POS] = result
"""


def run(ctx, tmp_path, seed, is_plain):
    (path := tmp_path / "random_kernel.py").write_text(Writer(seed, is_plain).text())
    names, dim = runpy.run_path(str(path)), DIMS[seed % len(DIMS)]
    data = random_bits(256, np.dtype("i4"), seed) >> np.arange(256, dtype="i4") % 31
    arrays = data, np.zeros(3 * dim[0] * dim[1], "i4"), np.zeros(8, "i4")
    names["kernel"].launch(ctx, 3, dim, *arrays)
    return names, dim, arrays


@pytest.mark.parametrize("seed", SEEDS)
def test_the_back_ends_agree_with_the_interpreter(ctx, tmp_path, seed):
    names, dim, (data, *results) = run(ctx, tmp_path, seed, is_plain=False)
    expected = [np.zeros_like(each) for each in results]
    trace, _ = names["kernel"]._trace(None, grids.shape(3, dim), [data, *expected])
    interpret(trace.kernel, (3, 1, 1), [data, *expected])
    for result, each in zip(results, expected):
        assert_same_bits(result, each)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_tracer_agrees_with_numpy(ctx, tmp_path, seed):
    names, dim, (data, out, _) = run(ctx, tmp_path, seed, is_plain=True)
    with np.errstate(all="ignore"):
        expected = [
            names["work"](*np.int32([x, y, c + 1]), data, None, None, None)
            for c, y, x in np.ndindex(3, *dim[::-1])
        ]
    assert out.tolist() == expected
