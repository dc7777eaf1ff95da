"""Units and cubes that wait for each other; deadlocks; and Ctrl-C."""

import linecache
import signal
import sys
import threading

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import fails_here, resident_pages


@pytest.fixture
def unchecked(backend, monkeypatch):
    monkeypatch.setenv("ACCEL_EMU_DEADLOCK_SECONDS", "0.5")
    return ae.Context(backend=backend, check=False)


@cube.kernel
def pipeline(out, producer, produced, consumed):
    """One unit produces for all the others, some of them in its own plane."""
    slots = cube.Shared.new_slice(ae.i32, 2)
    full, empty = (cube.Shared.new_slice(cube.Barrier, 2) for _ in range(2))
    if cube.UNIT_POS < 2:
        full[cube.UNIT_POS].init_manual(1)
        empty[cube.UNIT_POS].init_manual(cube.CUBE_DIM - 1)
    cube.sync_cube()
    total = ae.i64(cube.UNIT_POS)
    if producer == cube.UNIT_POS:
        for step in range(produced):
            empty[step % 2].wait_parity(step // 2 % 2 ^ 1)  # the producer
            slots[step % 2] = step * step
            full[step % 2].arrive()
    else:
        for step in range(consumed):
            full[step % 2].wait_parity(step // 2 % 2)  # here
            total += slots[step % 2] * cube.plane_sum(1)
            empty[step % 2].arrive()
    out[cube.UNIT_POS] = total * 10_000 + cube.plane_sum(cube.UNIT_POS)


@pytest.mark.parametrize("producer", [0, 45])
def test_units_of_one_plane_wait_for_each_other_and_meet_again(ctx, producer):
    out = np.zeros(64, np.int64)
    pipeline.launch(ctx, 1, 64, out, producer, 7, 7)
    for unit, found in enumerate(out.tolist()):
        gathered = 0 if unit == producer else 91 * (32 - (unit // 32 == producer // 32))
        assert divmod(found, 10_000) == (unit + gathered, [496, 1520][unit // 32])


def test_c10_trip_counts_that_differ(unchecked):
    out = np.zeros(64, np.int64)
    pipeline.launch(unchecked, 1, 64, out, 63, 5, 3)
    with pytest.raises(
        ae.DeadlockError, match=r"unit 63 waits .* parity 1 of `empty\[1\]`"
    ) as caught:
        pipeline.launch(unchecked, 1, 64, out, 63, 6, 3)
    (waiter,) = caught.value.waiters
    assert (waiter.pending, "# the producer" in linecache.getline(*waiter.site)) == (63, True)
    with fails_here(
        ae.DeadlockError, r"units 0-62 wait .* `full\[1\]`, which has 1 arrival pending"
    ):
        pipeline.launch(unchecked, 1, 64, out, 63, 3, 4)


def test_two_sides_that_wait_for_each_other(unchecked):
    @cube.kernel
    def kernel():
        one, other = (
            cube.Barrier.shared(1, cube.UNIT_POS == 0),
            cube.Barrier.shared(3, cube.UNIT_POS == 0),
        )
        if cube.UNIT_POS < 3:
            one.wait_parity(0)  # here
            other.arrive()
        elif cube.UNIT_POS == 40:
            other.wait_parity(0)
            one.arrive()

    with fails_here(
        ae.DeadlockError, r"(?s)units 0-2 wait .*1 arrival .*unit 40 waits .*3 arrivals"
    ):
        kernel.launch(unchecked, 3, 64)


@cube.kernel
def load(source, arrives, expected, laps):
    stage = cube.Shared.new_aligned_slice(ae.f32, 8192, 128)
    full = cube.Barrier.shared(1, cube.UNIT_POS == 0)
    for lap in range(laps):
        if cube.UNIT_POS == 0:
            full.expect_tx(expected if lap == laps - 1 else 32768)
            full.tma_load_2d(source, stage, 0, 0)
            if arrives:
                full.arrive()
        full.wait_parity(lap & 1)  # here
        cube.sync_cube()


def test_c3_and_c4(unchecked):
    source = ae.TensorMap.tiled(np.zeros((128, 64), "f4"), (128, 64))
    load.launch(unchecked, 1, 64, source, True, 32768, 3)
    with fails_here(
        ae.DeadlockError, "units 0-63 .* `full`, which has 1 arrival pending and no bytes"
    ):
        load.launch(unchecked, 1, 64, source, False, 32768, 1)
    for laps in (1, 4):
        with fails_here(
            ae.DeadlockError, "0 arrivals pending and expects 65,536 .* 32,768"
        ) as caught:
            load.launch(unchecked, 1, 64, source, True, 65536, laps)
        assert caught.value.waiters[0][-2:] == (65536, 32768)


def test_sync_cube_does_not_wait_for_units_that_returned(ctx):
    @cube.kernel
    def kernel(x, n):
        stage = cube.Shared.new_slice(ae.i32, 128)
        if n <= cube.UNIT_POS:
            return
        stage[cube.UNIT_POS] = x[cube.UNIT_POS]
        cube.sync_cube()
        x[cube.UNIT_POS] = stage[n - 1 - cube.UNIT_POS]

    x = np.arange(70, dtype="i4")
    kernel.launch(ctx, 1, 128, x, 70)
    assert x.tolist() == list(range(69, -1, -1))


def test_units_at_two_different_sync_cubes():
    @cube.kernel
    def kernel():
        if cube.UNIT_POS < 7:
            cube.sync_cube()  # here
        else:
            cube.sync_cube()

    with fails_here(ae.DeadlockError, "(?s)units 0-6 wait .*units 7-63 wait .* the same sync_cube"):
        kernel.launch(ae.Context(backend="cpu", check=False), 1, 64)


@pytest.mark.parametrize("in_shared", [True, False])
def test_a_lock(ctx, in_shared):
    @cube.kernel
    def kernel(words, in_shared: cube.Constexpr):
        own = cube.Shared.new_slice(ae.i32, 2)
        if cube.UNIT_POS < 2:
            own[cube.UNIT_POS] = 0
        cube.sync_cube()
        memory = own if in_shared else words
        while cube.atomic(memory, 0).compare_exchange_weak(0, 1) != 0:
            pass
        memory[1] += cube.UNIT_POS
        cube.atomic(memory, 0).store(0)
        cube.sync_cube()
        if in_shared and cube.UNIT_POS == 0:
            cube.atomic(words, 1).fetch_add(own[1])

    words = np.zeros(2, "i4")
    kernel.launch(ctx, 3, 40, words, in_shared)
    assert words.tolist() == [0, 3 * 780]


@cube.kernel
def meet(counter, out, counts_tries: cube.Constexpr):
    """A barrier across the grid."""
    seen = 0
    if cube.UNIT_POS == 3:
        cube.atomic(counter, 0).fetch_add(1)
        tries = 0
        while (seen := cube.atomic(counter, 0).load()) < cube.CUBE_COUNT:  # here
            tries += 1
            if counts_tries:
                cube.atomic(counter, 1).fetch_add(1)
    out[cube.ABSOLUTE_POS] = cube.plane_max(seen)


@pytest.mark.parametrize("counts_tries", [False, True])
def test_cubes_that_are_resident_together_may_wait_for_each_other(ctx, counts_tries):
    out = np.zeros((20, 32), "i4")
    meet.launch(ctx, 20, 32, np.zeros(2, "i4"), out, counts_tries)
    assert (out == 20).all()


def test_a_cube_that_spins_on_one_that_cannot_start(unchecked):
    with fails_here(ae.DeadlockError, "unit 3 waits .* for an atomic to change") as caught:
        meet.launch(unchecked, 5000, 32, np.zeros(2, "i4"), np.zeros(5000 * 32, "i4"), False)
    assert unchecked.backend.name != "cpu" or "holds only 4,224" in caught.value.message


def test_a_spin_that_nothing_will_end(unchecked):
    @cube.kernel
    def kernel(flag):
        value = cube.atomic(flag, 0).load()
        while value == 0:  # here
            value = cube.atomic(flag, 0).fetch_or(0)

    with fails_here(ae.DeadlockError, "units 0-32 wait .* for an atomic to change"):
        kernel.launch(unchecked, 2, 33, np.zeros(1, "i4"))


def test_slow_work_over_atomics_is_no_deadlock(unchecked):
    @cube.kernel
    def kernel(x, out):
        i = total = 0
        while i < x.len():
            total += cube.atomic(x, i).load()
            i += 1
        out[0] = total

    out = np.zeros(1, "i4")
    kernel.launch(unchecked, 1, 1, np.ones(20_000, "i4"), out)
    assert out[0] == 20_000


@cube.kernel
def endless(kind: cube.Constexpr[str], x):
    if kind == "while":
        while x[0] == 0:
            pass
    elif kind == "sync":
        while True:
            cube.sync_cube()
    elif kind == "one cube":
        while cube.CUBE_POS == 1:
            pass
    elif kind == "nested":
        total = x[0]
        for _ in range(200):
            for _ in range(200):
                for _ in range(200):
                    for _ in range(200):
                        for _ in range(200):
                            total = total * total + 1
        x[1 + cube.ABSOLUTE_POS] = total
    else:
        x[1 + cube.ABSOLUTE_POS] = 1


@pytest.mark.parametrize("kind", ["while", "sync", "one cube", "nested"])
def test_ctrl_c_stops_an_endless_loop(unchecked, kind):
    x = np.zeros(129, "i4")
    endless.launch(unchecked, 0, 64, kind, x)  # compiles it
    main = threading.main_thread().ident
    (timer := threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGINT])).start()
    with pytest.raises(KeyboardInterrupt):
        endless.launch(unchecked, 2, 64, kind, x)
    timer.join()
    endless.launch(unchecked, 2, 64, "ends", x)
    assert x[1:].all()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_grid():
    @cube.kernel
    def kernel(total):
        stage = cube.Shared.new_slice(ae.i32, 50_000)
        stage[cube.UNIT_POS] = 1
        cube.sync_cube()
        if cube.UNIT_POS == 0:
            cube.atomic(total, 0).fetch_add(stage[1])

    ctx, total = ae.Context(backend="cpu", check=False), np.zeros(1, "i4")
    kernel.launch(ctx, 0, 64, total)
    before = resident_pages()
    kernel.launch(ctx, 1_000_000, 64, total)
    assert total[0] == 1_000_000 and resident_pages() - before < 2048
