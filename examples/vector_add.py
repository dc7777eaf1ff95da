"""The first kernel: each unit adds one vector of four, and the last few add what is left."""

import numpy as np

import accel_emu as ae
from accel_emu import cube


@cube.kernel
def add(left: cube.Tensor, right: cube.Tensor, out: cube.Tensor):
    x, y, total = left.with_vector_size(4), right.with_vector_size(4), out.with_vector_size(4)
    i = cube.ABSOLUTE_POS
    if i < total.len():
        total[i] = x[i] + y[i]
    if i < out.len() % 4:
        rest = total.len() * 4 + i
        out[rest] = left[rest] + right[rest]


def vector_add(ctx, left, right):
    out = np.empty_like(left)
    add.launch(ctx, out.size // (4 * 256) + 1, 256, left, right, out)
    return out


if __name__ == "__main__":
    left, right = (np.random.default_rng(seed).random(1_000_003, np.float32) for seed in (0, 1))
    np.testing.assert_array_equal(vector_add(ae.Context(), left, right), left + right)
    print("The sums equal NumPy's.")
