"""The checker's races, each beside its corrected twin. `# here` is the later access."""

import contextlib
import linecache
import sys
import types

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube
from accel_emu.check import findings
from accel_emu.cube import cmma

from helpers import fails_here, resident_pages


def line_of(access):
    return linecache.getline(*access.site).rstrip()


@cube.function
def with_clocks(is_on):
    """A kernel that has any other order than `sync_cube`'s gets the checker's other shadow."""
    if is_on:
        cube.sync_plane()


BOTH_SHADOWS = pytest.mark.parametrize("clocks", [False, True])


@cube.kernel
def exchange(x, distance, first: cube.Constexpr, second: cube.Constexpr, clocks: cube.Constexpr):
    with_clocks(clocks)
    tile, unit = cube.Shared.new_slice(x.dtype, 256), cube.UNIT_POS
    for _ in range(2):
        tile[unit] = x[cube.ABSOLUTE_POS]  # the write
        first()
        x[cube.ABSOLUTE_POS] = tile[unit ^ distance]  # the read
        second()


def nothing():
    pass


@BOTH_SHADOWS
@pytest.mark.parametrize("distance", [1, 128])
@pytest.mark.parametrize("syncs", [(nothing, cube.sync_cube), (cube.sync_cube, nothing)])
def test_c9_and_its_kind(ctx, syncs, distance, clocks):
    x = np.arange(512, dtype="f4")
    exchange.launch(ctx, 2, 256, x, distance, cube.sync_cube, cube.sync_cube, clocks)
    exchange.launch(ae.Context(backend="cpu"), 2, 256, x, 0, *syncs, clocks)
    with pytest.raises(ae.EmulatorError) as caught:
        exchange.launch(ae.Context(backend="cpu"), 2, 256, x, distance, *syncs, clocks)
    error = caught.value
    assert type(error) is ae.RaceError
    assert {line_of(error.earlier)[-5:], line_of(error.later)[-5:]} == {"write", " read"}
    assert (error.buffer, error.cube, len(error.bytes)) == ("`tile`", (0, 0, 0), 4)
    writer, reader = sorted([error.earlier, error.later], key=lambda each: not each.writes)
    assert (error.bytes.start // 4, reader.unit ^ distance) == (writer.unit, writer.unit)
    assert ("sync_plane" in error.fix, error.fix in str(error)) == (distance == 1, True)
    assert str(error.earlier.site) in str(error)


def test_a_race_that_decides_an_address_is_a_race():
    @cube.kernel
    def kernel(out):
        places = cube.Shared.new_slice(ae.i32, 64)
        places[cube.UNIT_POS] = cube.UNIT_POS  # here
        out[places[63 - cube.UNIT_POS] - 10**6] = 1

    with fails_here(ae.RaceError, "sync_cube"):
        kernel.launch(ae.Context(backend="cpu"), 1, 64, np.zeros(64))


def test_a_read_that_races_is_not_also_undefined():
    @cube.kernel
    def kernel(x):
        tile = cube.Shared.new_slice(ae.f32, 65)
        tile[cube.UNIT_POS] = 1
        x[cube.UNIT_POS] = tile[63 - cube.UNIT_POS]
        x[64] = tile[64]

    with findings.collecting() as found:
        kernel.launch(ae.Context(), 1, 64, np.zeros(65))
    undefined = [each for each in found.values() if each.hazard == "undefined"]
    assert [line_of(each.later)[-8:] for each in undefined] == ["tile[64]"]
    assert [each.buffer for each in found.values() if each.hazard == "race"] == ["`x`", "`tile`"]


def test_sync_plane_orders_only_a_plane(ctx):
    x = np.arange(256, dtype="i2")
    exchange.launch(ctx, 1, 256, x, 31, cube.sync_plane, cube.sync_plane, False)
    with pytest.raises(ae.RaceError):
        exchange.launch(ctx, 1, 256, x.astype("f8"), 32, cube.sync_plane, cube.sync_plane, False)


@cube.kernel
def globally(case: cube.Constexpr[str], x, y, clocks: cube.Constexpr):
    with_clocks(clocks)
    i = cube.ABSOLUTE_POS
    if case == "all write one":
        x[0] = 1  # here
    elif case == "cubes write the same":
        x[cube.UNIT_POS] = 1  # here
    elif case == "a later cube reads":
        x[i] = 1
        cube.sync_cube()
        y[i] = x[cube.UNIT_POS]  # here
    elif case == "a later cube writes":
        y[i] = x[127]
        cube.sync_cube()
        x[i] = 1  # here
    elif case == "one of many readers writes":
        y[i] = x[cube.CUBE_POS]
        if cube.UNIT_POS == 63:
            x[cube.CUBE_POS] = 1  # here
    elif case == "a vector overlaps":
        x.with_vector_size(2)[i] = 1
        if i == 5:
            y[0] = x[9]  # here
    elif case == "a plain read of a sum":
        cube.atomic(x, 0).fetch_add(1)
        y[i] = x[0]  # here
    elif case == "zeroing without a sync":
        if i == 0:
            x[0] = 0
        cube.atomic(x, 0).fetch_add(1)  # here
    elif case == "clean":
        cube.atomic(x, 255).fetch_max(i)
        x[i] += x[200] + x[128 + i % 2]
        x[i] *= 2
        cube.sync_cube()
        y[i] = x[i ^ 33]


@BOTH_SHADOWS
@pytest.mark.parametrize(
    "case",
    [
        "all write one", "cubes write the same", "a later cube reads", "a later cube writes",
        "one of many readers writes", "a vector overlaps", "a plain read of a sum",
        "zeroing without a sync",
    ],
)  # fmt: skip
def test_races_on_global_memory(case, clocks):
    ctx, (x, y) = ae.Context(backend="cpu"), np.zeros((2, 256), "i4")
    globally.launch(ctx, 2, 64, "clean", x, y, clocks)
    with fails_here(ae.RaceError, "of `x`") as caught:
        globally.launch(ctx, 2, 64, case, x, y, clocks)
    assert ("cube" in case) <= (caught.value.earlier.cube != caught.value.later.cube)
    globally.launch(ae.Context(backend="cpu", check=False), 2, 64, case, x, y, clocks)


@BOTH_SHADOWS
def test_races_are_found_by_address_and_by_byte(clocks):
    @cube.kernel
    def kernel(words, octets, at, clocks: cube.Constexpr):
        with_clocks(clocks)
        if cube.UNIT_POS < 4:
            words[cube.UNIT_POS] = 1
        else:
            octets[at + cube.UNIT_POS] = 2  # here

    ctx, memory = ae.Context(backend="cpu"), np.zeros(64, "u1")
    kernel.launch(ctx, 1, 9, memory.view("i4"), memory[3:], 9, clocks)
    with fails_here(ae.RaceError, r"element 12 of `octets` \(bytes 12 to 12\)"):
        kernel.launch(ctx, 1, 9, memory.view("i4"), memory[3:], 8, clocks)


@cube.kernel
def handed_over(x, count, syncs_plane: cube.Constexpr, silent):
    """Four planes read a value, and a fifth overwrites it once each has said that it is done."""
    value, unit = cube.Shared.new_slice(ae.f32, 1), cube.UNIT_POS
    if unit == 0:
        value[0] = 1
    done = cube.Barrier.shared(count, unit == 0)
    if unit < 128:
        for _ in range(30):
            x[unit] += value[0]
            with_clocks(syncs_plane)
        if cube.plane_elect() and silent != cube.PLANE_POS:
            done.arrive()
    elif unit == 128:
        done.wait_parity(0)
        value[0] = 2  # here


def test_a_write_must_follow_every_reader():
    ctx, x = ae.Context(backend="cpu"), np.zeros(128, "f4")
    handed_over.launch(ctx, 1, 160, x, 4, True, -1)
    for silent in range(4):
        with pytest.raises(ae.RaceError) as caught:
            handed_over.launch(ctx, 1, 160, x, 3, True, silent)
        assert caught.value.earlier.unit // 32 == silent
    with fails_here(ae.RaceError, r"only for itself; put sync_plane\(\)") as caught:
        handed_over.launch(ctx, 1, 160, x, 4, False, -1)
    assert caught.value.earlier.unit % 32


@cube.kernel
def fragments(case: cube.Constexpr[str], sync: cube.Constexpr, out):
    """Unit `u` takes the elements that the CPU happens to deal to lane `u`."""
    tile, unit, rows = cube.Shared.new_slice(ae.f16, 256), cube.UNIT_POS, ae.MatrixLayout.ROW_MAJOR
    a = cmma.Matrix(cmma.MatrixIdent.A, 16, 16, 16, rows, ae.f16)
    c = cmma.Matrix.from_value(cmma.MatrixIdent.ACCUMULATOR, 16, 16, 16, rows, 2, ae.f16)
    for i in range(unit, 256, 32):
        tile[i] = 1
    cube.sync_cube()
    for number, step in cube.unroll(enumerate(case.split())):
        if number:
            sync()
        if step == "load":
            cmma.load(a, tile, 16)
        elif step == "reload":
            cmma.load(c, tile, 16)
        elif step == "store":
            cmma.store(tile, c, 16, rows)
        else:
            for i in range(unit, 256, 32):
                if step == "write":
                    tile[i] = 3
                else:
                    out[i] = tile[i]


@pytest.mark.parametrize(
    "case", ["write load", "load write", "store read", "read store", "write store", "store load"]
)
def test_any_unit_may_move_an_element_of_a_fragment(case):
    ctx, out = ae.Context(backend="cpu"), np.zeros(256, "f4")
    fragments.launch(ctx, 1, 32, case, cube.sync_plane, out)
    with pytest.raises(ae.RaceError, match=r"cmma\.(?s:.*)put sync_plane"):
        fragments.launch(ctx, 1, 32, case, nothing, out)


def test_fragments_of_one_role_are_dealt_out_alike():
    ctx, out, case = ae.Context(backend="cpu"), np.zeros(256, "f4"), "store store reload store"
    fragments.launch(ctx, 1, 32, case, nothing, out)
    with pytest.raises(ae.RaceError):
        fragments.launch(ctx, 2, 64, case, nothing, out)


def test_every_unit_must_wait_before_a_fragment_is_loaded():
    @cube.kernel
    def kernel(absent):
        tile, unit = cube.Shared.new_slice(ae.f16, 256), cube.UNIT_POS
        written = cube.Barrier.shared(1, unit == 0)
        if unit == 0:
            for i in range(256):
                tile[i] = 1
            written.arrive()
        elif unit != absent:
            written.wait_parity(0)
        a = cmma.Matrix(cmma.MatrixIdent.A, 16, 16, 16, ae.MatrixLayout.ROW_MAJOR)
        cmma.load(a, tile, 16)  # here

    kernel.launch(ctx := ae.Context(backend="cpu"), 1, 32, 0)
    with fails_here(ae.RaceError, "this cmma.load .* element 0 "):
        kernel.launch(ctx, 1, 32, 7)


@cube.kernel
def last_cube_sums(parts, counter, out, syncs: cube.Constexpr):
    is_last = cube.Shared.new_slice(ae.i32, 1)
    parts[cube.ABSOLUTE_POS] = cube.ABSOLUTE_POS
    if syncs != "not before":
        cube.sync_cube()
    if cube.UNIT_POS == 0:
        is_last[0] = cube.atomic(counter, 0).fetch_add(1) == cube.CUBE_COUNT - 1
    cube.sync_cube()
    if is_last[0] or syncs == "not last":
        for i in range(cube.UNIT_POS, parts.len(), cube.CUBE_DIM):
            cube.atomic(out, 0).fetch_add(parts[i])


def test_atomics_order_cubes(ctx):
    def launch(syncs):
        parts, counter, out = (np.zeros(n, "i4") for n in (640, 1, 1))
        last_cube_sums.launch(ctx, 10, 64, parts, counter, out, syncs)
        return out[0]

    assert launch("right") == sum(range(640))
    for mistake in ("not before", "not last"):
        with pytest.raises(ae.RaceError, match=r"of `parts`(?s:.*)before the release and after"):
            launch(mistake)


def test_a_flag_orders_units_only_if_it_is_atomic():
    @cube.kernel
    def kernel(out, late: cube.Constexpr):
        words = cube.Shared.new_slice(ae.i32, 2)
        if cube.UNIT_POS == 0:
            words[0] = words[1] = 0
        cube.sync_cube()
        if cube.UNIT_POS == 40:
            for step in cube.unroll([late, not late]):
                if step:
                    cube.atomic(words, 0).store(1)
                else:
                    words[1] = 42
        else:
            while cube.atomic(words, 0).load() == 0:
                pass
            out[cube.UNIT_POS] = words[1]  # here

    ctx, out = ae.Context(backend="cpu"), np.zeros(64, "i4")
    kernel.launch(ctx, 1, 64, out, False)
    assert out[0] == 42
    with fails_here(ae.RaceError, "by unit 40"):
        kernel.launch(ctx, 1, 64, out, True)


def test_another_flag_gives_no_order():
    @cube.kernel
    def kernel(flags, data, which, reader):
        if cube.ABSOLUTE_POS == 0:
            data[0] = 1
            cube.atomic(flags, 0).store(1)
        if reader == cube.ABSOLUTE_POS:
            while cube.atomic(flags, which).load() == 0:
                pass
            data[1] = data[0]  # here

    ctx, data = ae.Context(backend="cpu"), np.zeros(2, "i4")
    for reader in (32, 64):
        kernel.launch(ctx, 2, 64, np.zeros(1, "i4"), data, 0, reader)
        for which in (1 << n for n in range(15)):
            with fails_here(ae.RaceError, "of `data`"):
                kernel.launch(ctx, 2, 64, np.arange(which + 1, dtype="i4"), data, which, reader)


def test_flags_give_order_however_many_there_are():
    @cube.kernel
    def kernel(flags, data):
        here, partner = cube.ABSOLUTE_POS, cube.ABSOLUTE_POS ^ 128
        data[here] = here
        cube.atomic(flags, here).store(1)
        while cube.atomic(flags, partner).load() == 0:
            pass
        data[512 + here] = data[partner]

    kernel.launch(ae.Context(backend="cpu"), 2, 256, np.zeros(512, "i4"), data := np.zeros(1024))
    assert (data[512:] == np.arange(512) ^ 128).all()


def test_freed_memory_needs_a_sync_before_its_next_use(ctx):
    @cube.kernel
    def kernel(out, syncs: cube.Constexpr):
        old = cube.Shared.new_slice(ae.f64, 64)
        old[cube.UNIT_POS] = 1
        out[cube.UNIT_POS] = old[cube.UNIT_POS]
        old.free()
        if syncs:
            cube.sync_cube()
        new = cube.Shared.new_slice(ae.u8, 64)
        new[cube.UNIT_POS] = 2  # here

    kernel.launch(ctx, 1, 64, np.zeros(64), True)
    with fails_here(ae.RaceError, "of `new`"):
        kernel.launch(ctx, 1, 64, np.zeros(64), False)


@pytest.mark.parametrize("limit", [5, 32, 50])
def test_a_sync_in_divergent_code(limit):
    @cube.kernel
    def kernel(limit, laps):
        if limit > cube.UNIT_POS:
            cube.sync_cube()  # here
        for _ in range(cube.UNIT_POS, laps, 64):
            cube.sync_cube()  # here

    ctx = ae.Context(backend="cpu")
    kernel.launch(ctx, 2, 64, 64, 128)
    for arguments in [(limit, 0), (64, 64 + limit)]:
        with fails_here(ae.BarrierError, "went round it") as caught:
            kernel.launch(ctx, 2, 64, *arguments)
        assert caught.value.later.unit < limit <= caught.value.earlier.unit


def test_only_the_first_launch_on_a_device_is_checked(backend, capsys):
    @cube.kernel
    def kernel(x, step):
        x[cube.UNIT_POS * step] += 1
        if cube.UNIT_POS == 0:
            print("once")

    ctx, x = ae.Context(backend=backend), np.zeros(32, "i4")
    for _ in range(2):
        with pytest.raises(ae.RaceError):
            kernel.launch(ctx, 1, 32, x, 0)
    x[:] = 0
    kernel.launch(ctx, 1, 32, x, 1)
    assert (x.tolist(), capsys.readouterr().out) == ([1] * 32, "once\n")
    if backend.name == "cuda":
        kernel.launch(ctx, 1, 32, x, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_shadow_memory_does_not_grow_with_time():
    @cube.kernel
    def kernel(x, laps):
        table = cube.Shared.new_slice(ae.i32, 64)
        table[cube.UNIT_POS] = 1
        total, turn = 0, cube.Barrier.shared(64, cube.UNIT_POS == 0)
        for lap in range(laps):
            total += table[(cube.UNIT_POS + lap) % 64] + x[64 + lap % 64]
            turn.arrive_and_wait()
        if cube.UNIT_POS == 0:
            print()  # the test looks at the memory while the kernel still runs
        x[cube.UNIT_POS] = total

    pages, ctx, x = [], ae.Context(backend="cpu"), np.zeros(128, "i4")
    with contextlib.redirect_stdout(
        types.SimpleNamespace(write=lambda _: pages.append(resident_pages()))
    ):
        for laps in (2, 2000, 40_000):
            kernel.launch(ctx, 1, 64, x, laps)
    assert x[0] == 40_000 and pages[2] - pages[1] < 256
