"""A sum in three steps: within each plane, within each cube, and then across the grid."""

import numpy as np

import accel_emu as ae
from accel_emu import cube


@cube.kernel
def sum_into(values: cube.Tensor, total: cube.Tensor):
    of_cube = cube.Shared.new(total.dtype)
    if cube.UNIT_POS == 0:
        of_cube[0] = 0
    cube.sync_cube()

    of_unit = cube.cast(0, total.dtype)
    for i in range(cube.ABSOLUTE_POS, values.len(), cube.CUBE_COUNT * cube.CUBE_DIM):
        of_unit += values[i]
    of_plane = cube.plane_sum(of_unit)
    if cube.plane_elect():
        cube.atomic(of_cube, 0).fetch_add(of_plane)
    cube.sync_cube()

    if cube.UNIT_POS == 0:
        cube.atomic(total, 0).fetch_add(of_cube[0])


def reduce_sum(ctx, values):
    total = np.zeros(1, np.int64)
    sum_into.launch(ctx, 16, 256, values, total)
    return total[0]


if __name__ == "__main__":
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 1_000_003, np.int32)
    assert reduce_sum(ae.Context(), values) == values.sum(dtype=np.int64)
    print("The sum equals NumPy's.")
