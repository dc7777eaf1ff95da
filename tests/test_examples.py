import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import accel_emu as ae

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_example_passes_its_own_check(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "equal" in capsys.readouterr().out


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "path", sorted(EXAMPLES.glob("tensor_unit/*.py")), ids=lambda path: path.name
)
def test_each_pass_example_passes_its_own_check(path, exact, backend, capsys):
    runpy.run_path(str(path))["main"](ae.Context(backend=backend, exact=exact))
    assert "equal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stride", "padding", "dilation"), [(1, 0, 1), (1, 1, 1), (2, 1, 1), (3, 2, 2), (2, 0, 3)]
)
def test_the_convolution(stride, padding, dilation):
    example = runpy.run_path(str(EXAMPLES / "im2col_convolution.py"))
    rng = np.random.default_rng(0)
    operands = [
        rng.integers(-9, 9, shape).astype("f4") for shape in [(3, 11, 14, 36), (3, 3, 36, 5)]
    ]
    ours, direct = (
        example[name](*operands, stride, padding, dilation)
        for name in ("convolve", "convolve_directly")
    )
    np.testing.assert_array_equal(ours, direct, strict=True)


@cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def small_integers(shape, dtype):
    return np.random.default_rng(sum(shape)).integers(-6, 7, shape).astype(dtype)


@pytest.mark.parametrize("size", [1, 1023, 5002])
def test_the_sum_of_two_vectors_and_of_one(ctx, size):
    x = small_integers([size], "i4")
    np.testing.assert_array_equal(example("vector_add")["vector_add"](ctx, x, x[::-1]), x + x[::-1])
    assert example("atomic_reduction")["reduce_sum"](ctx, x) == x.sum()


@pytest.mark.parametrize("shape", [(4, 4), (32, 64), (100, 36)])
def test_the_transpose(ctx, shape):
    x = np.random.default_rng(0).random(shape, "f4")
    np.testing.assert_array_equal(example("swizzled_transpose")["transpose"](ctx, x), x.T)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "stages"),
    [
        (1, 1, 1, ae.f16, 2),
        (64, 64, 320, ae.f16, 2),
        (70, 67, 530, ae.bf16, 3),
        (17, 130, 64, ae.bf16, 1),
    ],
)
def test_the_tma_matmul(ctx, m, n, k, dtype, stages):
    a, b = small_integers((m, k), dtype), small_integers((k, n), dtype)
    ours = example("tma_matmul")["matmul"](ctx, a, b, stages)
    np.testing.assert_array_equal(ours, a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize("options", [(1, 0, 1), (2, 1, 1), (3, 2, 2)])
def test_the_convolution_kernel(ctx, options):
    names = example("im2col_kernel")
    operands = small_integers((2, 9, 12, 24), ae.f16), small_integers((3, 2, 24, 24), ae.f16)
    ours = names["convolve"](ctx, *operands, *options)
    np.testing.assert_array_equal(ours, names["convolve_directly"](*operands, *options))


def test_the_kernel_between_shuffles(ctx):
    names, x = example("kernel_between_shuffles"), small_integers((4, 5, 45), "f4")
    np.testing.assert_array_equal(names["centre_on_neighbour"](ctx, x), names["centre_directly"](x))
