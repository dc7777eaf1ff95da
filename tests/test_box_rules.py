"""What the driver or the TMA would refuse."""

import copy
import pickle

import numpy as np
import pytest

import accel_emu as ae

from helpers import host, refused

B32, B128 = ae.SwizzleMode.B32, ae.SwizzleMode.B128
BY_16, BY_32 = ae.TensorMapInterleave.B16, ae.TensorMapInterleave.B32


def zeros(*shape, dtype="f2"):
    return np.zeros(shape, dtype)


def strided(shape, strides):
    return np.lib.stride_tricks.as_strided(zeros(64), shape, strides)


def tiled(source=None, tile_size=(8, 8), **options):
    return ae.TensorMap.tiled(zeros(16, 64) if source is None else source, tile_size, **options)


def im2col(rank=4, lower=0, upper=0, channels=8, pixels=8, **options):
    corners = [lower] * (rank - 2), [upper] * (rank - 2)
    return ae.TensorMap.im2col(zeros(*[4] * (rank - 1), 128), *corners, channels, pixels, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiled(zeros(*[8] * 6), [8] * 6), "rank is 6, but .* 1 to 5"),
        (lambda: tiled(interleave=BY_16), "rank is 2, but .* 3 to 5"),
        (lambda: im2col(rank=2), "rank is 2, but .* 3 to 5"),
        (lambda: tiled(zeros(0, 8)), r"shape\[0\] is 0"),
        (lambda: tiled(strided((2**32 + 1, 8), (0, 2))), "4294967296 would do"),
        (lambda: tiled(strided((2, 8), (2**40, 2))), "stride of dimension 0 is 1099511627776"),
        (lambda: tiled(zeros(16, 64)[::-1]), "stride of dimension 0 is -128"),
        (lambda: tiled(zeros(16, 64).T), "stride of dimension 1 is 128"),
        (lambda: tiled(zeros(4, 511)), "is 1022, but .* multiple of 16; pad the rows to 512"),
        (lambda: tiled(zeros(16, 64)[:, 3:]), "modulo 16 is 6, .* 3 elements earlier"),
        (lambda: tiled(zeros(2, 2, 24), (1, 1, 1), interleave=BY_32, swizzle=B32), "of 32"),
        (lambda: tiled(zeros(2, 2, 32), (1, 1, 1), interleave=BY_32), "use SwizzleMode.B32"),
        (lambda: tiled(tile_size=(257, 8)), r"tile_size\[0\] is 257, but .* 1 to 256; 256 would"),
        (lambda: tiled(tile_size=(0, 8)), "1 would do"),
        (lambda: tiled(tile_size=(8, 0)), "; 8 would do"),
        (lambda: tiled(tile_size=(8, 300), swizzle=B128), "64 would fit"),
        (lambda: tiled(np.frombuffer(bytes(66), "f2", offset=2), [8]), "modulo 16 is 2"),
        (lambda: tiled(tile_size=(8,)), "give 2"),
        (
            lambda: tiled(tile_size=(8, 12)),
            "24 bytes must be a positive multiple of 16; 16 would do",
        ),
        (lambda: tiled(tile_size=(8, 24), swizzle=B32), "32-byte span .* 16 would fit"),
        (lambda: tiled(zeros(1, 1, 1, 1, 8), [256] * 5), "1 GiB"),
        (lambda: tiled(elem_stride=(9, 1)), r"elem_stride\[0\] is 9, but .* 1 to 8"),
        (lambda: tiled(elem_stride=(1, 2)), "cannot be strided; use 1"),
        (lambda: tiled(zeros(8, 8, dtype="i4"), nan_fill=True), "not i32"),
        (lambda: tiled(tf32=True), "only f32"),
        (lambda: im2col(channels=128, swizzle=B128), "256 bytes exceed .* 64 would fit"),
        (lambda: im2col(channels=264), "1 to 256"),
        (lambda: im2col(pixels=1025), "1 to 1024"),
        (lambda: im2col(rank=3, lower=-32769), "-32768 to 32767"),
        (lambda: im2col(rank=4, upper=128), "-128 to 127"),
        (lambda: im2col(rank=5, lower=-17), "-16 to 15"),
        (lambda: im2col(lower=2, upper=-2), "would be empty; -1 is the least"),
    ],
)
def test_descriptor_limits(make, message):
    with refused(ae.HardwareRuleError, message) as caught:
        make()
    assert caught.value.message.startswith(f"{caught.value.field} is {caught.value.value}")


def test_the_limits_themselves_are_allowed():
    assert tiled(tile_size=(256, 256), elem_stride=(8, 1)).staged_size == 32 * 256
    assert tiled(strided((2**32, 8), (0, 2))).load([[2**31 - 1, 0]]).shape == (1, 64)
    columns = im2col(rank=5, lower=-16, upper=15, channels=256, pixels=1024)
    assert columns.load([[0, -16, 18, 0, 0]], [[31, 0, 31]]).shape == (1, 256 * 1024)


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [
        (ae.HardwareRuleError, lambda: tiled().load([[0, 130]]), "multiple of 16 bytes; 128 would"),
        (ae.HardwareRuleError, lambda: im2col().load([[0, 0, 0, -4]]), "multiple of 16 bytes"),
        (ae.HardwareRuleError, lambda: im2col().load([[0, 4, 0, 0]]), "must be 0 to 3"),
        (ae.HardwareRuleError, lambda: im2col().load([[0] * 4], [[256, 0]]), "0 to 255"),
        (ae.HardwareRuleError, lambda: im2col(lower=-1).store([[0] * 4], zeros(1, 64)), "inside"),
        (ae.ArgumentError, lambda: tiled().load([0, 0]), r"shape \[box, 2\], not \[2\]"),
        (ae.ArgumentError, lambda: tiled().load([[0, 0, 0]]), r"shape \[box, 2\]"),
        (ae.ArgumentError, lambda: tiled().load([[0.0, 0]]), "must be integers"),
        (ae.ArgumentError, lambda: tiled().load([[0, 0]], [[0]]), "only an im2col map"),
        (ae.ArgumentError, lambda: tiled().load([[0, 0]], out=zeros(1, 63)), "out must be"),
        (ae.ArgumentError, lambda: tiled(zeros(8, 32, dtype=ae.i4)), "whole bytes"),
        (ae.ArgumentError, lambda: tiled(zeros(8, 8, dtype=">f2")), "byte order"),
        (ae.OutOfBoundsError, lambda: tiled().load([[2**31, 0]]), "32 bits"),
        (ae.OutOfBoundsError, lambda: tiled().load([[-(2**70), 0]]), "32 bits"),
        (ae.ReadOnlyError, lambda: tiled(strided((4, 16), (16, 2))).store([], []), "share memory"),
    ],
)
def test_bad_copies(error, call, message):
    with refused(error, message):
        call()


def test_a_refused_store_writes_nothing(device_array):
    whole = device_array(zeros(8, 512, dtype="i1"))
    tmap, ones = tiled(whole[:, :466], (8, 64)), np.ones((2, 512), "i1")
    cases = [
        (ae.HardwareRuleError, [0, 448], ones, None, "bytes 466 to 479"),
        (ae.HardwareRuleError, [-1, 0], ones, None, "negative coordinate"),
        (ae.HardwareRuleError, [0, 64], ones, "add", "not for i8"),
        (ae.ArgumentError, [0, 64], ones, "mul", "one of add, min"),
        (ae.ArgumentError, [0, 64], ones[:1], None, "must have shape"),
        (ae.ArgumentError, [0, 64], ones.astype("u1"), None, "must hold i8"),
    ]
    for error, second, boxes, reduce, message in cases:
        with refused(error, message):
            tmap.store([[0, 0], second], boxes, reduce=reduce)
    assert not host(whole).any()
    tmap.store([[4, 400], [0, 480]], ones)  # other overhangs are clipped
    assert host(whole)[4:, 400:464].all() and host(whole).sum() == 4 * 64


def test_the_stride_of_a_dimension_of_size_one_is_free():
    row = np.arange(8, dtype="f4").reshape(8, 1).T
    assert tiled(row, (1, 8)).load([[0, 0]]).tolist() == row.tolist()


def test_a_misaligned_pytorch_view_is_refused():
    torch = pytest.importorskip("torch")
    with refused(ae.HardwareRuleError, "modulo 16 is 4"):
        tiled(torch.zeros(16, 32)[:, 1:])


def test_lists_are_stored_exactly_or_not_at_all():
    tensor = zeros(2, dtype="u8")
    tiled(tensor, [2]).store([[0]], [[2**63 + 1, 1]])
    with refused(ae.ArgumentError, "u64"):
        tiled(tensor, [2]).store([[0]], [[-1, 1]])
    assert tensor.tolist() == [2**63 + 1, 1]


def test_a_map_cannot_be_parted_from_its_memory():
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(ae.ArgumentError, match="point into memory"):
            duplicate(tiled())
