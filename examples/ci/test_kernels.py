"""A test of your own kernel. The `emu` fixture is a fresh context, with every check on."""

import numpy as np

from accel_emu import cube


@cube.kernel
def reverse(x):
    value = x[cube.CUBE_DIM - 1 - cube.UNIT_POS]
    cube.sync_cube()
    x[cube.UNIT_POS] = value


def test_reverse(emu):
    x = np.arange(128, dtype=np.int32)
    reverse.launch(emu, 1, 128, x)
    assert x.tolist() == [*range(127, -1, -1)]
