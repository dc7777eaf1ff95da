"""A kernel on every chip of an HBM tensor, between two shuffles.

Each chip hands its rows to the chip before it, which subtracts each row's maximum and scales it by
its own number. Then the rows go back.
"""

import numpy as np

import accel_emu as ae
from accel_emu import cube


@cube.kernel
def centre_rows(rows: cube.Tensor, out: cube.Tensor):
    """A plane takes a row."""
    start, width = cube.CUBE_POS * rows.stride(0), rows.shape(1)
    greatest = -np.inf
    for column in range(cube.UNIT_POS, width, cube.PLANE_DIM):
        greatest = max(greatest, rows[start + column])
    greatest = cube.plane_max(greatest)
    for column in range(cube.UNIT_POS, width, cube.PLANE_DIM):
        out[start + column] = (rows[start + column] - greatest) * (cube.CHIP_POS + 1)


def centre_on_neighbour(ctx, values):
    chips, count, width = values.shape
    m = ae.axes(Chip=chips, Row=count, Column=width)
    host = ae.HostTensor(values, m("Chip, Row, Column"))
    hbm = host.to_hbm(ctx.pdma, chip="Chip", element="Row, Column")

    theirs = ctx.tdma.hbm_chip_shuffle(hbm, [(chip + 1) % chips for chip in range(chips)])
    out = ae.HbmTensor.new(ctx, ae.f32, chip=hbm.chip, element=hbm.element)
    centre_rows.launch(ctx, count, cube.PLANE_DIM, theirs, out)
    back = ctx.tdma.hbm_chip_shuffle(out, [(chip - 1) % chips for chip in range(chips)])
    return back.to_host(ctx.pdma, element="Chip, Row, Column").numpy()


def centre_directly(values):
    scales = np.roll(np.arange(1, len(values) + 1, dtype="f4"), 1)
    return (values - values.max(axis=2, keepdims=True)) * scales[:, None, None]


if __name__ == "__main__":
    values = np.random.default_rng(0).standard_normal((4, 24, 100), np.float32)
    ours = centre_on_neighbour(ae.Context(chips=4), values)
    np.testing.assert_array_equal(ours, centre_directly(values))
    print("The rows equal NumPy's.")
