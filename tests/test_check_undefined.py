"""Values that nothing wrote: in shared memory, in local arrays and in HBM."""

import linecache

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube
from accel_emu.cube import cmma

from helpers import download, fails_here, filled

ROWS = ae.MatrixLayout.ROW_MAJOR


@cube.kernel
def uses(case: cube.Constexpr[str], out, written):
    stage, other = (cube.Shared.new_aligned_slice(ae.f32, 32, 128) for _ in range(2))
    unit = cube.UNIT_POS
    if unit < written:
        stage[unit] = unit
    value = stage[unit]  # the read
    if case == "an output":
        other[unit] = cube.sin(value) % 3 + 1
        cube.sync_cube()
        out[unit] = other[31 - unit]  # here
    elif case == "an address":
        out[unit] = stage[int(value) // 32 + unit]  # here
    elif case == "a branch":
        if value > 3:  # here
            out[unit] = 1
    elif case == "a branch, in a loop":
        for _ in range(int(value) & 1):  # here
            out[unit] = 1
    elif case == "an output, by another lane":
        total = cube.plane_sum(value) + cube.plane_shuffle_xor(value, 1)
        if unit == 0:
            cube.atomic(out, 0).fetch_add(total)  # here
    elif case == "an output, through an array":
        own = cube.Array(ae.f32, 2)
        own[0], own[1] = value, 0
        out[unit] = own[written & 1]  # here
    elif case == "an assert, a divisor or a checked argument":
        out[unit] = cube.select(unit < written, 100 // (int(value) | 1 << unit % 8), 0)  # here
    elif case == "harmless":
        other[unit] = cube.exp(value) * cube.sin(value) % 2
        is_inside = unit < written
        out[unit] = cube.select(is_inside & (value > 2), other[unit], 0) + (
            value if is_inside else 1
        )
        out[unit] += cube.plane_shuffle(value, 0)


@pytest.mark.parametrize(
    "case",
    [
        "an output", "an address", "a branch", "a branch, in a loop", "an output, by another lane",
        "an output, through an array", "an assert, a divisor or a checked argument",
    ],
)  # fmt: skip
def test_where_fresh_shared_memory_may_not_go(case):
    ctx, out = ae.Context(backend="cpu"), np.zeros(32, "f4")
    uses.launch(ctx, 1, 32, case, out, 32)
    uses.launch(ctx, 1, 32, "harmless", out, 20)
    with fails_here(ae.UndefinedValueError, f"reaches ({case.split(',')[0]}|{case})\n") as caught:
        uses.launch(ctx, 1, 32, case, out, 20)
    assert linecache.getline(*caught.value.origin).endswith("# the read\n")
    assert caught.value.buffer == "`stage`"


def test_each_cube_starts_with_nothing(ctx):
    @cube.kernel
    def kernel(out):
        stage = cube.Shared.new_slice(ae.u8, 1)
        if cube.CUBE_POS == 0:
            stage[0] = 1
        out[cube.CUBE_POS] = stage[0]  # here

    with fails_here(ae.UndefinedValueError, r"cube \(1, 0, 0\)"):
        kernel.launch(ctx, 2, 1, np.zeros(2))


@cube.kernel
def recycled(case: cube.Constexpr[str], source, out, writes):
    unit, copied = cube.UNIT_POS, cube.Barrier.shared(64, cube.UNIT_POS == 0)
    old = cube.Shared.new_slice(ae.f32, 64)
    copied.memcpy_async_cooperative(source, old)
    copied.arrive_and_wait()
    out[unit] = old[63 - unit]
    if case == "freed after a sync":
        cube.sync_cube()
    old.free()
    if case != "freed after a sync":
        cube.sync_cube()
    for lap in range(3):
        new, other = cube.Shared.new_slice(ae.f32, 64), cube.Shared.new_slice(ae.f32, 64)
        chosen = other if case == "one of two" and unit < 8 else new
        if writes or (case == "an earlier pass" and lap == 0):
            chosen[unit] = source[unit]
        cube.sync_cube()
        if case == "copied out":
            copied.memcpy_async_cooperative(new, out)  # here
            copied.arrive_and_wait()
        else:
            out[unit] = other[unit] if case == "one of two" and unit < 8 else new[unit]  # here
        cube.sync_cube()
        new.free()
        other.free()


@pytest.mark.parametrize(
    "case",
    ["freed after a sync", "freed before a sync", "an earlier pass", "one of two", "copied out"],
)
def test_memory_that_was_freed_starts_with_nothing(case):
    ctx, source, out = ae.Context(backend="cpu"), np.arange(64, dtype="f4"), np.zeros(64, "f4")
    recycled.launch(ctx, 1, 64, case, source, out, True)
    assert (out == source).all()
    with fails_here(ae.UndefinedValueError, "reaches an output"):
        recycled.launch(ctx, 1, 64, case, source, out, False)


def test_memory_that_is_never_freed_does_not_inherit_values():
    @cube.kernel
    def kernel(out, writes):
        old = cube.Shared.new_slice(ae.f32, 64)
        old[cube.UNIT_POS] = 1.5
        old.free()
        new = cube.Shared.new_slice(ae.i32, 64)
        if writes:
            new[cube.UNIT_POS] = 1
        out[cube.UNIT_POS] = new[cube.UNIT_POS]  # here

    kernel.launch(ctx := ae.Context(backend="cpu"), 1, 64, np.zeros(64), True)
    with fails_here(ae.UndefinedValueError, "a part of `new`"):
        kernel.launch(ctx, 1, 64, np.zeros(64), False)


def test_a_kernel_with_packed_shared_memory_may_copy_its_stages_out():
    @cube.kernel
    def kernel(out):
        cube.Shared.new_slice(ae.i4, 8)[0] = 1
        stage, copied = cube.Shared.new_slice(ae.f32, 1), cube.Barrier.local()
        stage[0] = 2
        copied.memcpy_async(stage, out)
        copied.arrive_and_wait()

    kernel.launch(ae.Context(backend="cpu"), 1, 1, out := np.zeros(1, "f4"))
    assert out[0] == 2


def test_a_store_of_a_stage_that_is_partly_written():
    @cube.kernel
    def kernel(target, written):
        stage = cube.Shared.new_aligned_slice(ae.f32, 32, 128)
        for i in range(written):
            stage[i] = i
        cube.sync_async_proxy_shared()
        cube.tma_store_1d(stage, target, 0)  # here
        cube.tma_group_commit()
        cube.tma_group_wait_read(0)

    ctx, target = ae.Context(backend="cpu"), ae.TensorMap.tiled(np.zeros(20, "f4"), [32])
    kernel.launch(ctx, 1, 1, target, 20)
    with fails_here(ae.UndefinedValueError, "through this TMA store(?s:.*)of `stage`"):
        kernel.launch(ctx, 1, 1, target, 19)


@cube.kernel
def product(out, rows, depth, kept, fills):
    left, result = cube.Shared.new_slice(ae.f16, 256), cube.Shared.new_slice(ae.f32, 256)
    for i in range(cube.UNIT_POS, 16 * rows, 32):
        if i % 16 < depth:
            left[i] = 1
    cube.sync_plane()
    a = cmma.Matrix.from_slice(cmma.MatrixIdent.A, 16, 16, 16, ROWS, left, 16)
    b = cmma.Matrix.from_value(cmma.MatrixIdent.B, 16, 16, 16, ROWS, 2)
    c = cmma.Matrix(cmma.MatrixIdent.ACCUMULATOR, 16, 16, 16)
    if fills:
        cmma.fill(c, 0)
    cmma.execute(a, b, c, c)
    cmma.store(result, c, 16, ROWS)
    cube.sync_plane()
    for i in range(cube.UNIT_POS, 16 * kept, 32):
        out[i] = result[i]  # here


def test_a_product_spoils_only_the_rows_that_had_garbage():
    ctx, out = ae.Context(backend="cpu"), np.zeros((16, 16), "f4")
    product.launch(ctx, 1, 32, out, 5, 16, 5, True)
    assert (out[:5] == 32).all()
    for arguments in [(5, 16, 6, True), (16, 15, 1, True), (16, 16, 1, False)]:
        with fails_here(ae.UndefinedValueError, "reaches an output"):
            product.launch(ctx, 1, 32, out, *arguments)


@cube.kernel
def doubled(source, target, count):
    if count + cube.CHIP_POS > cube.UNIT_POS:
        target[cube.UNIT_POS] = source[cube.UNIT_POS] * 2  # here


def defined(ctx, tensor):
    return tensor.to_host(ctx.pdma, element="C, A", allow_undefined=True).defined


@pytest.mark.parametrize("dtype", [ae.u8, ae.f32], ids=str)
def test_hbm_cells_that_no_unit_wrote_stay_undefined(dtype):
    ctx, m = ae.Context(2, backend="cpu"), ae.axes(C=2, A=30)
    _, source = filled(ctx, m("C, A"), dtype, chip="C", element="A")
    first, second = (ae.HbmTensor.new(ctx, dtype, chip=m("C"), element=m("A")) for _ in range(2))
    doubled.launch(ctx, 1, 30, source, first, 20)
    assert defined(ctx, first).sum(axis=1).tolist() == [20, 21]
    with pytest.raises(ae.UndefinedValueError, match="A=20"):
        download(ctx, first, "C, A")

    # They may be computed with, and spoil what depends on them.
    doubled.launch(ctx, 1, 30, first, second, 25)
    doubled.launch(ctx, 1, 30, first, source, 25)
    assert defined(ctx, second).sum(axis=1).tolist() == [20, 21]
    assert defined(ctx, source).sum(axis=1).tolist() == [25, 25]
    with fails_here(ae.UndefinedValueError, "in chip 0, .* unit 20, an undefined value") as caught:
        doubled.launch(ctx, 1, 30, first, np.zeros(30), 25)
    assert "HbmTensor.new" in linecache.getline(*caught.value.origin)
    doubled.launch(ctx, 1, 30, np.ones(30, dtype), first, 30)
    assert (download(ctx, first, "C, A") == 2).all()


def test_undefined_cells_go_through_the_tma():
    @cube.kernel
    def kernel(source, target):
        stage, full = cube.Shared.new_aligned_slice(ae.i32, 32, 128), cube.Barrier.local()
        full.tma_load_1d(source, stage, 4)
        full.wait(full.arrive_and_expect_tx(1, 128))
        cube.tma_store_1d(stage, target, 0)
        cube.tma_group_commit()
        cube.tma_group_wait_read(0)

    ctx, m = ae.Context(2, backend="cpu"), ae.axes(C=2, A=36)
    first, second = (ae.HbmTensor.new(ctx, ae.i32, chip=m("C"), element=m("A")) for _ in range(2))
    doubled.launch(ctx, 1, 36, np.ones(36, "i4"), first, 10)
    kernel.launch(ctx, 1, 1, *(ae.TensorMap.tiled(each, [32]) for each in (first, second)))
    assert defined(ctx, second).sum(axis=1).tolist() == [6, 7]


def test_padding_holds_no_value():
    ctx, m = ae.Context(backend="cpu"), ae.axes(R=2, A=14)
    _, padded = filled(ctx, m("R, A"), element="R, A # 16")
    doubled.launch(ctx, 1, 30, padded, np.zeros(30), 14)
    with fails_here(ae.UndefinedValueError, "unit 14, (?s:.*)padding of the HBM tensor"):
        doubled.launch(ctx, 1, 30, padded, np.zeros(30), 15)


def test_an_atomic_sum_needs_its_zero():
    @cube.kernel
    def count(total):
        cube.atomic(total, cube.UNIT_POS).fetch_add(1)

    ctx, m = ae.Context(2, backend="cpu"), ae.axes(C=2, A=30)
    fresh = ae.HbmTensor.new(ctx, ae.i32, chip=m("C"), element=m("A"))
    count.launch(ctx, 2, 30, fresh)
    assert not defined(ctx, fresh).any()


def test_with_checks_off_or_on_a_device_outputs_count_as_defined(backend):
    ctx, m = ae.Context(2, backend=backend, check=backend.name == "cuda"), ae.axes(C=2, A=30)
    out = ae.HbmTensor.new(ctx, ae.f32, chip=m("C"), element=m("A"))
    doubled.launch(ctx, 1, 30, np.ones(30, "f4"), out, 5)
    assert defined(ctx, out).all()
