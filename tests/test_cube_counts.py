"""A profile's counts of a cube kernel's accesses, against a unit-by-unit count."""

from collections import Counter

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import upload


@cube.kernel
def scattered(x, order, out, live, size: cube.Constexpr[int]):
    stage = cube.Shared.new_aligned_slice(x.dtype, 1024 * size, 128).with_vector_size(size)
    for at in range(cube.UNIT_POS, 1024, 64):
        stage[at] = x.with_vector_size(size)[at]
    cube.sync_cube()
    if live > cube.UNIT_POS:
        at = order[cube.UNIT_POS]
        one = stage[at]
        other = x.with_vector_size(size)[at]
        out.with_vector_size(size)[cube.UNIT_POS] = one + other


def expected(places, nbytes):
    """The extra turns of shared memory, and the sectors and wasteful requests of global memory."""
    conflicts = sectors = uncoalesced = 0
    for plane in (places[:32], places[32:]):
        spans = [range(at * nbytes, (at + 1) * nbytes) for at in plane]
        touched = len({byte // 32 for span in spans for byte in span})
        sectors += touched
        uncoalesced += touched > -(-len(plane) * nbytes // 32)
        for first in range(0, len(plane), together := 128 // max(4, nbytes)):
            words = {byte // 4 for span in spans[first : first + together] for byte in span}
            conflicts += max(Counter(word % 32 for word in words).values()) - 1
    return conflicts, sectors, uncoalesced


@pytest.mark.parametrize(("dtype", "size"), [("i1", 1), ("f4", 1), ("f4", 2), ("f4", 4)])
@pytest.mark.parametrize("check", [False, True])
def test_conflicts_and_sectors(backend, dtype, size, check):
    ctx, rng = ae.Context(backend=backend, check=check), np.random.default_rng(size)
    values = (np.arange(1024 * size) % 50).astype(dtype)
    x, nbytes = upload(ctx, values, ae.axes(E=len(values))("E")), values.itemsize * size
    orders = [np.arange(64) * step + start for step in (0, 1, 2, 16) for start in (0, 3)]
    for order, live in zip([*orders, *rng.integers(0, 1024, (4, 64))], [64, 64, 41] * 4):
        out = np.zeros(64 * size, dtype)
        with ctx.profile() as p:
            scattered.launch(ctx, 1, 64, x, order.astype("i4"), out, live, size)
        assert (out.reshape(64, -1)[:live] == 2 * values.reshape(1024, -1)[order[:live]]).all()
        *_, shared, from_x, _ = by_line = sorted(p.accesses)
        conflicts, sectors, uncoalesced = expected(order[:live].tolist(), nbytes)
        assert shared[1:] == ("read", "shared", 2, live * nbytes, conflicts, 0, 0)
        assert from_x[1:] == ("read", "global", 2, live * nbytes, 0, uncoalesced, sectors)
        assert [each.nbytes for each in by_line[:2]] == [1024 * nbytes] * 2
        assert p.cycles == 0 and "counts, and no cycles" in str(p)


@cube.kernel
def through_a_box(source: cube.TensorMap, out):
    stage = cube.Shared.new_aligned_slice(ae.f32, 8 * 32, 128)
    full = cube.Barrier.shared(1, cube.UNIT_POS == 0)
    if cube.UNIT_POS == 0:
        full.arrive_and_expect_tx(1, 1024)
        full.tma_load_2d(source, stage, 0, 0)
    full.wait_parity(0)
    out[cube.ABSOLUTE_POS] = stage[cube.UNIT_POS % 8 * 32]


def test_boxes_count_their_bytes_and_launches_add_up(ctx):
    tmap, out = ae.TensorMap.tiled(np.ones((8, 32), "f4"), (8, 32)), np.zeros(96, "f4")
    with ctx.profile() as p:
        for _ in range(2):
            through_a_box.launch(ctx, 3, 32, tmap, out)
    found = {each.action: (each.nbytes, each.bank_conflicts) for each in p.accesses}
    assert found == {"TMA load": (6 * 1024, 0), "read": (6 * 128, 6 * 7), "write": (6 * 128, 0)}
    assert [event.operation for event in p.events] == ["through_a_box"] * 2
