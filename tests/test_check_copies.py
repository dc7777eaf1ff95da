"""The checker's asynchronous hazards and barrier misuses, and what it must let pass."""

import linecache

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import fails_here

BOX = 128  # bytes


@pytest.fixture
def launch():
    def launch(kernel, case, cubes=1):
        source, target = np.arange(8 * 32, dtype="f4").reshape(8, 32), np.zeros((8, 32), "f4")
        maps = [ae.TensorMap.tiled(each, (1, 32)) for each in (source, target)]
        kernel.launch(ae.Context(backend="cpu"), cubes, 64, case, *maps, source, target)
        return target

    return launch


@cube.function
def stages(count):
    return cube.Shared.new_aligned_slice(ae.f32, count * 32, 128)


@cube.kernel
def c6(is_right: cube.Constexpr, source, _, __, out):
    ring, full = stages(4), cube.Shared.new_slice(cube.Barrier, 4)
    if cube.UNIT_POS < 4:
        full[cube.UNIT_POS].init_manual(1)
    cube.sync_cube()
    if cube.UNIT_POS == 63:
        for stage in range(4):
            full[stage].arrive_and_expect_tx(1, BOX)
            full[stage].tma_load_2d(source, ring[stage * 32 :], stage, 0)  # the copy
    cube.sync_cube()
    for stage in range(4):
        full[stage].wait_parity(0 if is_right else stage & 1)  # the wait
        if cube.UNIT_POS < 32:
            out[stage * 32 + cube.UNIT_POS] = ring[stage * 32 + cube.UNIT_POS]  # here


def test_c6(launch):
    assert launch(c6, True)[3, 0] == 96
    with fails_here(ae.RaceError, "did not wait") as caught:
        launch(c6, False)
    error = caught.value
    assert linecache.getline(*error.earlier.site).endswith("# the copy\n")
    assert linecache.getline(*error.wait).endswith("# the wait\n")
    assert (error.earlier.unit, error.buffer, error.bytes) == (63, "`ring`", range(128, 132))
    assert error.barrier == ("`full[1]`", 0, 0, BOX, BOX)
    assert error.fix == "wait for parity 0 of `full[1]` first"


@cube.kernel
def c7(fences: cube.Constexpr[str], _, target, __, ___):
    stage, unit = stages(1), cube.UNIT_POS
    written = cube.Barrier.shared(32, unit == 0)
    if fences == "too early":
        cube.sync_async_proxy_shared()
    if unit < 32:
        stage[unit] = unit
        if fences in ("writers", "writers, by barrier") or (fences == "some" and unit != 9):
            cube.sync_async_proxy_shared()
        written.arrive()
    if fences == "issuer, before it hears" and unit == 40:
        cube.sync_async_proxy_shared()
    if fences.endswith("by barrier"):
        if unit == 40:
            written.wait_parity(0)
    else:
        cube.sync_cube()
    if fences == "after the sync" and unit < 32:
        cube.sync_async_proxy_shared()
    if unit == 40:
        if fences in ("issuer", "issuer, by barrier") or (fences == "not taken" and stage[0] > 0):
            cube.sync_async_proxy_shared()
        cube.tma_store_2d(stage, target, 0, 0)  # here
        cube.tma_group_commit()
        cube.tma_group_wait_read(0)


@pytest.mark.parametrize(
    "fences", ["writers", "issuer", "writers, by barrier", "issuer, by barrier"]
)
def test_either_side_may_fence(launch, fences):
    assert launch(c7, fences)[0].tolist() == list(range(32))


@pytest.mark.parametrize(
    "fences",
    ["none", "too early", "some", "issuer, before it hears", "after the sync", "not taken"],
)
def test_c7(launch, fences):
    with fails_here(ae.RaceError, "no proxy fence since the write") as caught:
        launch(c7, fences)
    assert fences != "some" or caught.value.earlier.unit == 9


@cube.kernel
def one_unit(case: cube.Constexpr[str], source, target, plain, out):
    """Each hazard's name has a comma, and what comes before it is valid."""
    if cube.UNIT_POS > 0:
        return
    stage, full, other = stages(2), cube.Barrier.local(), cube.Barrier.local()
    name, is_wrong = case.split(",")[0], "," in case
    if name == "own bytes first":
        full.tma_load_2d(source, stage, 1, 0)
        full.wait(full.arrive_and_expect_tx(1, BOX))
        return
    full.arrive_and_expect_tx(1, BOX)
    full.tma_load_2d(source, stage, 1, 0)
    if case == "load, read early":
        out[0] = stage[3]  # here
    elif case == "load, overwritten":
        stage[3] = 0  # here
    elif case == "load, source changed":
        plain[40] = 0  # here
    elif case == "load, overtaken":
        other.arrive_and_expect_tx(1, BOX)
        other.tma_load_2d(source, stage, 2, 0)  # here
    elif case == "load, freed":
        stage.free()  # here
    full.wait_parity(0)
    if name == "C8":
        cube.tma_store_2d(stage, target, 0, 0)
        cube.tma_group_commit()
        cube.tma_group_wait_read(1 if is_wrong else 0)
        full.arrive_and_expect_tx(1, BOX)
        full.tma_load_2d(source, stage, 2, 0)  # here
        full.wait_parity(1)
    elif name == "store":
        cube.tma_store_2d(stage, target, 0, 0)  # here
        if case != "store, uncommitted":
            cube.tma_group_commit()
        if case != "store, never awaited":
            cube.tma_group_wait_read(0)
    elif name == "read back":
        cube.tma_store_2d(stage, target, 0, 0)
        cube.tma_group_commit()
        (cube.tma_group_wait_read if is_wrong else cube.tma_group_wait)(0)
        out[100] = out[5]  # here
    elif name == "two groups":
        for row in range(2):
            cube.tma_store_2d(stage, target, row, 0)
            cube.tma_group_commit()
        cube.tma_group_wait(1)
        out[100] = out[32 * is_wrong]  # here
        cube.tma_group_wait_read(0)
    elif name == "last load":
        full.arrive_and_expect_tx(1, BOX)
        full.tma_load_2d(source, stage, 2, 0)  # here
        full.wait_parity(not is_wrong)
    elif name == "bulk after writes":
        stage[40] = 1
        if not is_wrong:
            cube.sync_async_proxy_shared()
        other.arrive_and_expect_tx(1, 64)
        other.memcpy_async_tx(plain[:16], stage[32:])  # here
        other.wait_parity(0)
    elif name == "memcpy after writes":
        stage[40] = 1
        other.memcpy_async(plain[:16], stage[32:])
        token = other.arrive()
        if is_wrong:
            out[0] = stage[40]  # here
        other.wait(token)
    elif name == "copy_async":
        cube.copy_async(plain, stage[32:], 4)
        if not is_wrong:
            other.commit_copy_async()
        other.arrive_and_wait()
        out[0] = stage[35]  # here
    elif name == "two loads":
        other.arrive_and_expect_tx(1, BOX if is_wrong else 2 * BOX)
        for row in range(2):
            other.tma_load_2d(source, stage[32 * row :], row, 0)  # here
        other.wait_parity(0)
    elif name == "one large load":
        other.tma_load_2d(source, stage, 0, 0)  # here
        other.arrive_and_expect_tx(1, BOX // (1 + is_wrong))
        other.wait_parity(0)
    elif name == "two phases":
        other.arrive()
        if not is_wrong:
            other.wait_parity(0)
        other.arrive()  # here
    elif name == "load" and not is_wrong:
        stage.free()


HAZARDS = {
    "load, read early": "TMA load .* may still be writing",
    "load, overwritten": "this write .* changes element 3 of `stage`",
    "load, source changed": "element 40 of `plain`(?s:.*)may still be reading",
    "load, overtaken": "TMA load .* may still be writing",
    "load, freed": "`stage` is freed while the TMA load",
    "C8, too weak": r"(?s)may still be reading.*is too weak.*that wait tma_group_wait_read\(0\)$",
    "store, uncommitted": "the kernel ends while the TMA store(?s:.*)commit the store",
    "store, never awaited": "the kernel ends while the TMA store(?s:.*)unit 0 cover it",
    "read back, only read": r"(?s)may still be writing.*only for its source.*group_wait\(0\)$",
    "two groups, the newer": "element 32 of `out`",
    "last load, never awaited": "(?s)the kernel ends while the TMA load.*did not wait.*parity 1",
    "bulk after writes, no fence": "no proxy fence",
    "memcpy after writes, read early": "memcpy_async .* may still be writing",
    "copy_async, uncommitted": "call commit_copy_async",
    "two loads, one expected": "more bytes than are expected(?s:.*)expect 256 bytes",
    "one large load, half expected": "64 bytes expected and 128 on their way",
    "two phases, unseen": "needs a wait between its phases",
}


@pytest.mark.parametrize("case", HAZARDS)
def test_each_hazard_and_its_twin(launch, case):
    launch(one_unit, case.split(",")[0])
    with fails_here(ae.RaceError, HAZARDS[case]):
        launch(one_unit, case)


@cube.kernel
def many_units(case: cube.Constexpr[str], source, target, plain, out):
    stage, unit, is_wrong = stages(1), cube.UNIT_POS, "," in case
    if case.startswith("init"):
        full = cube.Barrier.shared_uninit()
        if unit == 0:
            full.init_manual(64)
        if not is_wrong:
            cube.sync_cube()
        full.arrive_and_wait()  # here
    elif case.startswith("count"):
        full = cube.Barrier.shared(32 if is_wrong else 64, unit == 0)
        full.arrive_and_wait()  # here
    elif case.startswith("expect"):
        full = cube.Barrier.shared(64, unit == 0)
        token = full.arrive() if is_wrong else None
        if unit == 0:
            full.expect_tx(BOX)  # here
            full.tma_load_2d(source, stage, 0, 0)
        full.wait(token if is_wrong else full.arrive())
    elif case.startswith("laps"):
        full = cube.Barrier.shared(1, unit == 0)
        full.wait_parity(1)  # here
        if not is_wrong:
            cube.sync_cube()
        if unit == 63:
            full.arrive()
    elif case.startswith("skips"):
        full, reply = cube.Barrier.shared(1, unit == 0), cube.Barrier.shared(1, unit == 0)
        if unit == 0:
            for lap in range(3):
                full.arrive()
                full.wait_parity(lap & 1)
            reply.arrive()
        elif unit == 63:
            if not is_wrong:
                reply.wait_parity(0)
            full.wait_parity(0)  # here
    elif case.startswith("refill after reads"):
        full = cube.Barrier.shared(1, unit == 0)
        for lap in range(3):
            if unit == 0:
                full.expect_tx(BOX)
                full.tma_load_2d(source, stage, lap, 0)  # here
                full.arrive()
            full.wait_parity(lap & 1)
            out[lap * 64 + unit] = stage[unit % 32]
            cube.sync_plane() if is_wrong else cube.sync_cube()
    elif case.startswith("identical copies"):
        own = cube.Barrier.local()
        own.memcpy_async(plain[is_wrong * unit :][:32], stage)  # here
        own.arrive_and_wait()
        out[unit] = stage[unit % 32]
    elif case.startswith("own copies"):
        own = cube.Barrier.local()
        if unit < 32:
            own.memcpy_async(plain[unit : unit + 1], stage[unit:])
            own.arrive_and_wait()
            if not is_wrong:
                cube.sync_plane()
            out[unit] = stage[31 - unit]  # here
    elif case.startswith("ring of stores"):
        ring = stages(3)
        for lap in range(6):
            if unit == 0:
                cube.tma_group_wait_read(3 if case.endswith("weakly") else 2)
            if not case.endswith("unit"):
                cube.sync_cube()
            if unit < 32:
                ring[lap % 3 * 32 + unit] = lap  # here
            cube.sync_async_proxy_shared()
            cube.sync_cube()
            if unit == 0:
                cube.tma_store_2d(ring[lap % 3 * 32 :], target, lap, 0)
                cube.tma_group_commit()
        cube.tma_group_wait_read(0)
    elif case.startswith("freed and reused"):
        full = cube.Barrier.shared(1, unit == 0)
        stage.free()
        again = stages(1)
        if unit == 0:
            full.arrive_and_expect_tx(1, BOX)
            full.tma_load_2d(source, again, 0, 0)
        if unit == 63 or not is_wrong:
            full.wait_parity(0)
        out[unit] = again[0]  # here


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("init, with no sync", "the init at .* may still be writing"),
        ("count, too small", "too many arrivals"),
        ("expect, after the arrival", "the phase may end before this expect_tx"),
        ("laps, with no reply", "may miss its phase"),
        ("skips, phases unheard of", "may pass on an earlier phase"),
        ("refill after reads, of another plane", "may still be"),
        ("identical copies, that differ", "memcpy_async .* may still be writing"),
        ("own copies, read by others", "unit 31 has waited for it; sync after that wait"),
        ("ring of stores, awaited weakly", r"make that wait tma_group_wait_read\(2\)$"),
        ("ring of stores, awaited by one unit", "unit 0 has waited for the store; sync after"),
        ("freed and reused, by one waiter", "of `again`"),
    ],
)
def test_each_misuse_and_its_twin(launch, case, text):
    launch(many_units, case.split(",")[0])
    with pytest.raises(ae.RaceError, match=text) as caught:
        launch(many_units, case)
    sites = caught.value.site, caught.value.other_site
    assert any(linecache.getline(*each).endswith("# here\n") for each in sites)


def test_bytes_may_come_before_they_are_expected(launch):
    launch(one_unit, "own bytes first")


def test_cubes_may_store_identical_bytes_to_one_place(launch):
    @cube.kernel
    def kernel(step, source, target, _, __):
        stage, full = stages(1), cube.Barrier.shared(1, cube.UNIT_POS == 0)
        if cube.UNIT_POS == 0:
            full.arrive_and_expect_tx(1, BOX)
            full.tma_load_2d(source, stage, 1 + cube.CUBE_POS * step, 0)
            full.wait_parity(0)
            cube.tma_store_2d(stage, target, 0, 0)  # here
            cube.tma_group_commit()
            cube.tma_group_wait_read(0)

    assert launch(kernel, 0, cubes=3)[0, 0] == 32
    with fails_here(ae.RaceError, r"of cube \(0, 0, 0\)"):
        launch(kernel, 1, cubes=3)


def test_a_flag_must_follow_the_wait_for_a_stores_target(launch):
    @cube.kernel
    def kernel(wait: cube.Constexpr, _, target, __, out):
        stage = stages(1)
        if cube.ABSOLUTE_POS == 0:
            for i in range(32):
                stage[i] = 1
            cube.sync_async_proxy_shared()
            cube.tma_store_2d(stage, target, 0, 0)
            cube.tma_group_commit()
            wait(0)
            cube.atomic(out, 100).store(1)
        elif cube.ABSOLUTE_POS == 64:
            while cube.atomic(out, 100).load() == 0:
                pass
            out[101] = out[0]  # here

    assert launch(kernel, cube.tma_group_wait, cubes=2).flat[101] == 1
    with fails_here(ae.RaceError, "only once tma_group_wait has covered it"):
        launch(kernel, cube.tma_group_wait_read, cubes=2)
