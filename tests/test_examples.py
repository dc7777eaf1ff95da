import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_example_passes_its_own_check(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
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
