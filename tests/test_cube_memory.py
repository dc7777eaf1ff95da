"""Tensors, slices, shared memory and atomics, and the arguments that a launch takes."""

import sys

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube
from accel_emu.backend.cuda.backend import CudaBackend

from helpers import ALL_DTYPES, assert_same_bits, download, fails_here, filled, host, refused
from oracle import random_bits
from twin import Twin


@cube.kernel
def copy(source, target):
    if source.len() > cube.ABSOLUTE_POS:
        target[cube.ABSOLUTE_POS] = source[cube.ABSOLUTE_POS]


@cube.kernel
def copy_by_strides(source, target):
    for n in range(source.len()):
        at, rest = 0, n
        for dim in cube.unroll(source.rank() - 1, -1, -1):
            rest, along = divmod(rest, source.shape(dim))
            at += along * source.stride(dim)
        target[n] = source[at]


def test_what_a_tensor_knows(ctx):
    @cube.kernel
    def kernel(x, out):
        lines = x.with_vector_size(4)
        facts = x.rank(), x.len(), x.buffer_len(), lines.len(), lines.buffer_len(), len(x)
        for n, fact in enumerate((*facts, lines.vector_size(), x.shape(-1))):
            out[n] = fact
        for dim in range(x.rank()):
            out[8 + dim], out[11 + dim] = x.shape(dim), x.stride(dim)
            out[14 + dim] = x.coordinate(16 + 2 * 32 + 5, dim)

    out = np.zeros(17, np.int32)
    kernel.launch(ctx, 1, 1, np.zeros((3, 2, 16), "f4")[:, :, :8], out)
    assert out.tolist() == [3, 48, 88, 12, 22, 48, 4, 8, 3, 2, 8, 32, 16, 1, 2, 1, 5]


def test_slices(ctx):
    @cube.kernel
    def kernel(x, out, n):
        part = x[2:n].downcast(ae.f32)
        out[0], out[1], out[2] = part[0], part.len(), part[1:][1]
        out[3] = part.is_empty() + 10 * part[n - 2 :].is_empty()
        total = 0
        for value in part.as_slice():
            total += value
        out[4] = total
        out.as_mut_slice()[5:8].copy_from_slice(x[:3])
        pairs = out[8:].with_vector_size_mut(2)
        pairs[1] = x.with_vector_size(2)[2:][0] + pairs.len()
        out[8] = x[:3].as_vectorized()[2][0]
        out[9] = (x[:4] if n > 4 else x[4:])[1]

    out = np.zeros(13, "f4")
    kernel.launch(ctx, 1, 1, np.arange(10, 18, dtype="f4"), out, 6)
    assert out.tolist() == [12, 4, 14, 10, 54, 10, 11, 12, 12, 11, 16, 17, 0]


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_through_every_memory(ctx, dtype):
    @cube.kernel
    def reverse(source, target):
        i, stage = cube.UNIT_POS, cube.Shared.new_slice(source.dtype, 66)
        own = cube.Array(source.dtype, 1, vector_size=2)
        own[0] = source.with_vector_size(2)[i]
        stage[65 - 2 * i], stage[64 - 2 * i] = own[0]
        cube.sync_cube()
        target.with_vector_size(2)[i] = stage.with_vector_size(2)[i]
        if i == 0:
            target[66:] = source[66:]

    m = ae.axes(C=4, A=70)
    values, hbm = filled(ctx, m("C, A"), dtype, chip="C", element="A")
    out = ae.HbmTensor.new(ctx, dtype, chip=hbm.chip, element=hbm.element)
    reverse.launch(ctx, 1, 33, hbm, out)
    expected = np.concatenate([values[:, 65::-1], values[:, 66:]], axis=1)
    assert_same_bits(download(ctx, out, "C, A"), expected)
    plain = np.zeros(70, dtype)
    reverse.launch(ctx, 1, 33, values[1].copy(), plain)
    assert_same_bits(plain, expected[1])


@pytest.mark.parametrize("dtype", [ae.u8, ae.i16, ae.f32, ae.u64], ids=str)
@pytest.mark.parametrize("dim", [(32, 2), (16, 4), (8, 7), (3, 11)])
def test_patterns_of_access(ctx, dtype, dim):
    patterns = (
        lambda x, y, n: y * n + x,
        lambda x, y, n: x * n + y,
        lambda x, y, n: 2 * x + 70 * y + 1,
        lambda x, y, n: 1100 - 3 * x - 100 * y,
        lambda x, y, n: (y * 64 + x) ^ (y & 3) << 3,
        lambda x, y, n: (x + 32 * y) * 37 % 1009,
        lambda x, y, n: y * n,
        lambda x, y, n: x // 4 + n,
    )

    @cube.kernel
    def kernel(source, read, written, n):
        x, y = cube.UNIT_POS_X, cube.UNIT_POS_Y
        for number, pattern in enumerate(patterns):
            at = number * cube.CUBE_DIM + cube.UNIT_POS
            read[2 * at] = source[pattern(x, y, n)]
            if (x + y) % 3:
                read[2 * at + 1] = source[pattern(x, y, n)]
                if number < 6:
                    written[number * 1400 + pattern(x, y, n)] = source[at]

    source, units = random_bits(1400, dtype), dim[0] * dim[1]
    read, written = np.zeros((8, units, 2), dtype), np.zeros((6, 1400), dtype)
    kernel.launch(ctx, 1, dim, source, read, written, 41)
    y, x = np.divmod(np.arange(units), dim[0])
    is_on, expected = (x + y) % 3 > 0, np.zeros_like(written)
    for number, pattern in enumerate(patterns):
        at = pattern(x, y, 41)
        assert_same_bits(read[number, :, 0], source[at])
        assert_same_bits(read[number, is_on, 1], source[at[is_on]])
        if number < 6:
            expected[number, at[is_on]] = source[number * units :][:units][is_on]
    assert_same_bits(written, expected)


def test_shared_memory_has_addresses_and_can_be_freed(ctx):
    @cube.kernel
    def kernel(out):
        first = cube.Shared.new_slice(ae.u8, 3)
        second = cube.Shared.new_aligned_slice(ae.f32, 50_000, 256)
        third = cube.Shared.new_slice(ae.f64, 2, vector_size=2)
        out[0], out[1], out[2] = first.as_ptr(), second[1:].as_ptr(), third.as_ptr()
        second.inner_mut()[49_999] = 5
        out[3] = second.inner_ref()[49_999]
        second.free()
        again = cube.Shared.new_slice(ae.i32, 50_000)
        out[4] = again.as_mut_ptr()
        now, then = again[:1], again[1:2]
        now[0] = 1
        for _ in range(4):
            then[0] = now[0] * 3
            now, then = then, now
        out[5] = now[0]

    out = np.zeros(6, np.int32)
    kernel.launch(ctx, 1, 1, out)
    assert out.tolist() == [0, 260, 16, 5, 48, 81]


ATOMIC_TYPES = [ae.i32, ae.u32, ae.i64, ae.u64, ae.f32, ae.f64, ae.f16, ae.bf16]


@cube.function
def every_atomic(cell, olds, is_integer):
    cell.store(12)
    olds[0] = cell.load()
    olds[1] = cell.swap(10)
    olds[2] = cell.fetch_add(5)
    olds[3] = cell.fetch_sub(6)
    olds[4] = cell.fetch_max(20)
    olds[5] = cell.fetch_min(14)
    olds[6] = cell.compare_exchange_weak(1, 2)
    olds[7] = cell.compare_exchange_weak(14, 0b1100)
    if is_integer:
        olds[8] = cell.fetch_and(0b0110)
        olds[9] = cell.fetch_or(0b0101)
        olds[10] = cell.fetch_xor(0b0011)
    olds[11] = cell.load()


@pytest.mark.parametrize("dtype", ATOMIC_TYPES, ids=str)
def test_the_eleven_atomics(ctx, dtype):
    @cube.kernel
    def kernel(cells, olds):
        stage = cube.Shared.new_slice(cells.dtype, 4)
        is_integer = cells.dtype.kind in "iu"
        every_atomic(cube.atomic(cells, 1), olds, is_integer)
        every_atomic(cube.atomic(stage, 3), olds[12:], is_integer)
        cube.atomic(cells.with_vector_size(2), 1).fetch_add(cube.Vector([3, 4]))

    cells, olds = np.ones(4, dtype), np.zeros((2, 12), dtype)
    kernel.launch(ctx, 1, 1, cells, olds)
    last = [12, 4, 5, 6] if dtype.kind in "iu" else [0, 0, 0, 12]
    assert olds.tolist() == [[12, 12, 10, 15, 9, 20, 14, 14, *last]] * 2
    assert cells.tolist() == [1, last[-1], 4, 5]


@pytest.mark.parametrize("dtype", [ae.i32, ae.u64, ae.f32, ae.f16], ids=str)
def test_atomics_under_contention(ctx, dtype):
    @cube.kernel
    def kernel(values, totals, tickets):
        value = values[cube.ABSOLUTE_POS]
        tickets[cube.ABSOLUTE_POS] = cube.atomic(totals, 0).fetch_add(1)
        cube.atomic(totals, 1).fetch_max(value)
        cube.atomic(totals, 2).fetch_min(value)

    values = np.random.default_rng(0).integers(-999, 999, 2000).astype(dtype)
    totals, tickets = np.array([0, 1, 500], dtype), np.zeros(2000, np.int32)
    kernel.launch(ctx, 20, 100, values, totals, tickets)
    assert totals.tolist() == [2000, values.max(), values.min()]
    assert sorted(tickets) == list(range(2000))


BASE = np.arange(120, dtype=np.int32).reshape(4, 5, 6)
AWKWARD = {
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::2, :, 1::3],
    "reversed": lambda x: x[::-1, :, ::-1],
    "offset": lambda x: x.reshape(-1)[3:],
    "big-endian": lambda x: x.astype(">i4"),
    "unaligned": lambda x: np.frombuffer(bytearray(b"\0" + x.tobytes()), "i4", offset=1),
    "scalar": lambda x: x[1, 1, 1, ...],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_arrays_as_users_have_them(ctx, kind):
    source, target = AWKWARD[kind](BASE), AWKWARD[kind](np.zeros_like(BASE))
    copy.launch(ctx, 1, 128, source, target)
    np.testing.assert_array_equal(target, source)
    flat = np.zeros(source.size, np.int32)
    copy_by_strides.launch(ctx, 1, 1, source, flat)
    np.testing.assert_array_equal(flat, source.ravel())


def test_lists_broadcasts_and_other_libraries(ctx):
    out = np.zeros(6, np.int64)
    copy.launch(ctx, [1], np.int64(8), [1, 2, 3, 4, 5, 6], target=out)
    assert out.tolist() == [1, 2, 3, 4, 5, 6]
    copy.launch(ctx, 1, 8, np.broadcast_to(np.arange(3), (2, 3)), out)
    assert out.tolist() == [0, 1, 2, 0, 1, 2]
    copy.launch(ctx, 0, 8, np.ones(6), out)
    assert out[0] == 0
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(6, dtype=torch.bfloat16)
    copy.launch(ctx, 1, 8, out, tensor)
    assert tensor.tolist() == out.tolist()


def test_strided_arguments_that_alias(ctx):
    @cube.kernel
    def kernel(one, other):
        one[0] = 1
        other[1] = other[0] + 1

    x = np.zeros((4, 2), "f4")
    kernel.launch(ctx, 1, 1, x[:, 0], x[:, 0])
    assert x[:, 0].tolist() == [1, 2, 0, 0]
    kernel.launch(ctx, 1, 1, x[2:, 0], x[:, 1])
    assert x.tolist() == [[1, 0], [2, 1], [1, 0], [0, 0]]
    with refused(ae.ArgumentError, "`one` shares memory with `other`"):
        kernel.launch(ctx, 1, 1, x[:, 0], x)


class Separate(Twin):
    """A device that cannot reach the host's arrays."""

    def holds(self, array):
        return False


def test_arrays_from_the_other_side_keep_their_aliases_and_gaps():
    @cube.kernel
    def kernel(early, late, tmap, boxed):
        early[2] = 70
        late[late.stride(0)] = late[0] + 1
        stage = cube.Shared.new_aligned_slice(ae.i32, 8, 128)
        full = cube.Barrier.local()
        full.tma_load_1d(tmap, stage, 4)
        full.wait(full.arrive_and_expect_tx(1, 32))
        boxed.copy_from_slice(stage)

    ctx, whole, boxed = (
        ae.Context(backend=CudaBackend(Separate(), "")),
        np.arange(24, dtype="i4"),
        np.zeros(8, "i4"),
    )
    kernel.launch(ctx, 1, 1, whole[1:4], whole[3:8:2], ae.TensorMap.tiled(whole[8:], [8]), boxed)
    assert whole[:8].tolist() == [0, 1, 2, 70, 4, 71, 6, 7]
    assert boxed.tolist() == list(range(12, 20))


def test_arrays_of_the_back_ends_own_library_on_either_side(ctx, device_array):
    for context in (ctx, ae.Context(backend="cpu")):
        source, target = device_array(BASE), device_array(np.zeros((6, 5, 4), "i4"))
        copy.launch(context, 1, 128, source, target.T)
        np.testing.assert_array_equal(host(target), BASE.T)


def test_each_chip_runs_on_its_own_shard(ctx):
    @cube.kernel
    def kernel(window, out, seen):
        row, column = cube.UNIT_POS_Y, cube.UNIT_POS_X
        out[cube.UNIT_POS] = window[row * window.stride(0) + column] + cube.CHIP_POS
        if cube.UNIT_POS == 0:
            seen[cube.CHIP_POS] += 1

    m, seen = ae.axes(C=4, R=3, K=10, L=4), np.zeros(4, np.int32)
    values, hbm = filled(ctx, m("C, R, K"), chip="C", element="R, K")
    out = ae.HbmTensor.new(ctx, ae.i32, chip=m("C"), element=m("R, L"))
    window = hbm.view().tile(5, index="K", length=4)
    kernel.launch(ctx, 1, (4, 3), window, out, seen)
    expected = values[:, :, 5:9] + np.arange(4, dtype="i4")[:, None, None]
    assert_same_bits(download(ctx, out, "C, R, L"), expected)
    assert (seen.tolist(), ctx.trace[-2].operation) == ([1, 1, 1, 1], "kernel")

    kernel.launch(
        ctx,
        1,
        (4, 3),
        *(x.chip_tile(2, index="C", length=1) for x in (window, out.view_mut())),
        seen,
    )
    assert seen.tolist() == [1, 1, 2, 1]
    with refused(ae.ArgumentError, "would index the gaps", ctx):
        copy.launch(ctx, 1, 12, window, out)


def test_a_write_does_not_reach_a_tensor_that_shares_its_bytes(ctx):
    m = ae.axes(C=4, S=64, E=8)
    values, hbm = filled(ctx, m("C, S, E"), chip="C", element="S, E")
    loaded = hbm.to_dm(ctx.tdma, cluster="1", slice="S", element="E")
    copy.launch(ctx, 4, 128, np.zeros(512, "i4"), hbm)
    assert not download(ctx, hbm, "C, S, E").any()
    assert_same_bits(download(ctx, loaded, "C, S, E"), values)


def test_bad_launches(ctx):
    m, x = ae.axes(C=4, A=64, E=8), np.zeros(8, "i4")
    _, on_all = filled(ctx, m("C, A"), chip="C", element="A")
    _, on_one = filled(ctx, m("A, E"))
    in_dm = on_one.to_dm(ctx.tdma, cluster="1", slice="A", element="E")
    for error, text, arguments in [
        (ae.CapacityError, "1,025 along x", (1, 1025, x, x)),
        (ae.CapacityError, "2,048 units", (1, (64, 32), x, x)),
        (ae.CapacityError, "65,536 along y", ((1, 2**16), 1, x, x)),
        (ae.ArgumentError, "1 to 3 integers", (1, 0, x, x)),
        (ae.ArgumentError, "1 to 3 integers", (1.5, 1, x, x)),
        (ae.ArgumentError, "missing a required argument: 'target'", (1, 1, x)),
        (ae.ArgumentError, "`source`, a dict, cannot be passed", (1, 1, {}, x)),
        (ae.ArgumentError, "is in DM", (1, 1, in_dm, x)),
        (ae.ReadOnlyError, "`target`, which the kernel writes", (1, 1, x, [0] * 8)),
        (ae.ReadOnlyError, "view_mut", (1, 1, x, on_all.view())),
        (
            ae.HardwareRuleError,
            r"chips \[0\] and `target` on \[0, 1, 2, 3\]",
            (1, 1, on_one, on_all),
        ),
    ]:
        with refused(error, text, ctx):
            copy.launch(ctx, *arguments)
    with refused(ae.ForeignTensorError, "another context"):
        copy.launch(ae.Context(4, backend=ctx.backend), 1, 1, on_all, on_all)
    with refused(ae.ArgumentError, "takes a Context first"):
        copy.launch(1, 1, x, x)


@pytest.mark.skipif(sys.platform != "linux", reason="untouched pages must cost nothing")
def test_indices_past_31_bits():
    @cube.kernel
    def kernel(x, out):
        at = x.len() - 1 - cube.ABSOLUTE_POS
        x[at] = cube.UNIT_POS + 1
        out[cube.UNIT_POS] = at

    x, out = np.zeros(2**32 + 5, np.uint8), np.zeros(32, np.int64)
    kernel.launch(ae.Context(backend="cpu", check=False), 1, 32, x, out)
    assert x[-32:].tolist() == list(range(32, 0, -1))
    assert out.tolist() == [2**32 + 4 - n for n in range(32)]


@cube.kernel
def faulty(case: cube.Constexpr[str], x, n):
    i = cube.ABSOLUTE_POS
    if case == "global":
        x[i + (i == 70) * 30] = 1  # here
    elif case == "negative":
        x[i] = x[i - (i == 70) * 71]  # here
    elif case == "wrapping":
        x[ae.i64(i == 70) * 2**32 + i] = 1  # here
    elif case == "shared":
        stage = cube.Shared.new_slice(ae.f32, 48)
        stage[cube.UNIT_POS + (i == 70) * 26] = 1  # here
    elif case == "local":
        own = cube.Array.new(ae.f32, 4)
        own[(i == 70) * n] = 1  # here
    elif case == "slice":
        x[i : i + (i == 70) * 30].is_empty()  # here
    elif case == "within a slice":
        x[i : i + 1][(i == 70) * 1] = 1  # here
    elif case == "vector":
        x[i] = cube.Vector([1, 2])[(i == 70) * n]  # here
    elif case == "atomic":
        cube.atomic(x, (i == 70) * 96).fetch_add(1)  # here
    elif case == "misaligned":
        x[(i == 70) * 1 :].with_vector_size(4)  # here
    elif case == "huge array":
        cube.Array.new(ae.f64, 10**9)  # here
    elif case == "too much shared memory":
        kept = cube.Shared.new_slice(ae.u8, 200 << 10)  # noqa: F841
        cube.Shared.new_slice(ae.f32, 7 << 10)  # here
    elif case == "read-only":
        x.as_slice()[0] = 1  # here


@pytest.mark.parametrize(
    ("case", "index", "length"),
    [
        ("global", 100, 96), ("negative", -1, 96), ("wrapping", 2**32 + 70, 96), ("shared", 48, 48),
        ("local", 4, 4), ("slice", 100, 96), ("within a slice", 1, 1), ("vector", 4, 2),
        ("atomic", 96, 96),
    ],
)  # fmt: skip
def test_an_index_out_of_range(backend, case, index, length):
    ctx, x = ae.Context(backend=backend, check=False), np.zeros(96, "f4")
    with fails_here(
        ae.OutOfBoundsError, rf"cube \(0, 1, 0\), unit 22, .*{index}.* length is {length}"
    ) as caught:
        faulty.launch(ctx, (1, 2), 48, case, x, 4)
    error = caught.value
    assert (error.cube, error.unit, error.index, error.length) == ((0, 1, 0), 22, index, length)
    copy.launch(ctx, 1, 96, np.ones(96, "f4"), x)
    assert x.all()


@pytest.mark.parametrize(
    ("case", "error", "text"),
    [
        ("misaligned", ae.HardwareRuleError, "multiple of 16 bytes, but .* starts 4 bytes past"),
        ("huge array", ae.CapacityError, "8,000,000,000 bytes, but it has 524,288"),
        ("too much shared memory", ae.CapacityError, "233,472 bytes .*`kept` has 204,800"),
        ("read-only", ae.ReadOnlyError, "as_mut_slice"),
    ],
)
def test_limits_and_rules(ctx, case, error, text):
    with fails_here(error, text):
        faulty.launch(ctx, 2, 48, case, np.zeros(96, "f4"), 4)


def test_a_failed_launch_leaves_its_outputs_undefined(ctx):
    _, hbm = filled(ctx, ae.axes(A=96)("A"), ae.f32)
    with pytest.raises(ae.OutOfBoundsError, match="chip 0, cube"):
        faulty.launch(ctx, 2, 48, "global", hbm, 0)
    with pytest.raises(ae.UndefinedValueError, match="the launch that failed"):
        download(ctx, hbm, "A")
