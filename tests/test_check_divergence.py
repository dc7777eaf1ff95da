"""Syncs that some units go round, and those that they only return before."""

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import fails_here

SYNCS = pytest.mark.parametrize("sync", [cube.sync_cube, cube.sync_plane], ids=["cube", "plane"])


@cube.kernel
def skipping(case: cube.Constexpr[str], sync: cube.Constexpr, out, limit):
    unit = cube.UNIT_POS
    if case == "the end":
        if unit < limit:
            sync()  # here
    elif case == "a last return":
        if unit < limit:
            sync()  # here
        return
    elif case == "a later return":
        if unit < limit:
            sync()  # here
        out[cube.ABSOLUTE_POS] = 1
        if unit >= 5:
            return
        out[cube.ABSOLUTE_POS] = 2
    elif case == "a return in the next pass":
        for lap in range(3):
            if lap == 1 and unit >= 5:
                return
            if unit < limit:
                sync()  # here
    elif case == "a break":
        for lap in range(3):
            if lap == 2 and unit >= limit:
                break
            sync()  # here
        return
    elif case == "another pass":
        for lap in range(2):
            if (unit >= limit) == lap:
                sync()  # here
    elif case == "another pass of the outer loop":
        for outer in range(2):
            for lap in range(2):
                if (unit >= limit) == outer and lap == 1:
                    sync()  # here


@SYNCS
@pytest.mark.parametrize(
    "case",
    [
        "the end", "a last return", "a later return", "a return in the next pass", "a break",
        "another pass", "another pass of the outer loop",
    ],
)  # fmt: skip
def test_a_sync_that_some_units_go_round(case, sync):
    ctx, out = ae.Context(backend="cpu"), np.zeros(144)
    skipping.launch(ctx, 2, 72, case, sync, out, 72)
    for limit in (5, 37, 70):
        with fails_here(ae.BarrierError, f"{sync.__name__}, but .* went round it") as caught:
            skipping.launch(ctx, 1, 72, case, sync, out, limit)
        assert caught.value.later.unit < limit <= caught.value.earlier.unit


@pytest.mark.parametrize("case", ["a last return", "a break", "another pass"])
def test_whole_planes_may_go_round_only_a_sync_plane(case):
    ctx, out = ae.Context(backend="cpu"), np.zeros(64)
    skipping.launch(ctx, 2, 64, case, cube.sync_plane, out, 32)
    with fails_here(ae.BarrierError, "went round it"):
        skipping.launch(ctx, 2, 64, case, cube.sync_cube, out, 32)


@cube.kernel
def returning(case: cube.Constexpr[str], sync: cube.Constexpr, out, limit):
    unit, stays = cube.UNIT_POS, limit + cube.CUBE_POS > cube.UNIT_POS
    if case == "before":
        if not stays:
            return
        if unit < 100:
            sync()
    elif case == "in the other branch":
        if stays:
            sync()
        else:
            return
    elif case == "in a pass of its own":
        for lap in range(6):
            if out[cube.ABSOLUTE_POS] + lap % 2 == 1:
                sync()
            if not stays and lap == unit % 6:
                return
    elif case == "after loops of different lengths":
        for outer in range(2):
            for _ in range(2 if outer else unit):
                if outer and stays:
                    sync()
                elif outer:
                    return
    out[cube.ABSOLUTE_POS] = 1


@SYNCS
@pytest.mark.parametrize(
    "case",
    ["before", "in the other branch", "in a pass of its own", "after loops of different lengths"],
)
def test_units_may_return_instead(case, sync):
    for limit in (5, 32, 70):
        returning.launch(ae.Context(backend="cpu"), 2, 72, case, sync, out := np.zeros(144), limit)
        assert out.sum() == 2 * limit + 1


def test_the_way_out_of_a_loop_is_one_place():
    @cube.kernel
    def kernel(out):
        for _ in range(cube.UNIT_POS):
            if cube.UNIT_POS == 40:
                return
        else:
            cube.sync_cube()
        out[cube.UNIT_POS] = 1

    kernel.launch(ae.Context(backend="cpu"), 1, 64, out := np.zeros(64))
    assert out.sum() == 63
