"""Casts and additions, bit for bit. The oracle picks the nearest value from a table of them all."""

import numpy as np
import pytest

import accel_emu as ae

from helpers import assert_same_bits, download, upload
from oracle import bits, random_bits

TINY = np.finfo(np.float32).tiny


def floats(*patterns):
    return np.array(patterns, np.uint32).view(np.float32)


def through(ctx, values, stages):
    """Runs a pass over the values, which are repeated to fill 64 slices."""
    padded = np.resize(values, -(-values.size // 4096) * 4096)
    m = ae.axes(S=64, E=padded.size // 64)
    dm = upload(ctx, padded, m("S, E")).to_dm(ctx.tdma, cluster="1", slice="S", element="E")
    stream = stages(ctx.main.begin(dm).fetch(time="E / 16", packet="E % 16"))
    return download(ctx, stream.commit_trim().commit(), "S, E").reshape(-1)[: values.size]


def every(dtype):
    count = 16 if dtype == ae.i4 else 256**dtype.itemsize
    return np.arange(count, dtype=f"u{dtype.itemsize}").view(dtype)


def flushed(values):
    with np.errstate(invalid="ignore"):
        values = np.where(abs(values) < TINY, np.copysign(np.float32(0), values), values)
    return np.where(np.isnan(values), floats(0x7FC00000), values)


@pytest.mark.parametrize("dtype", [ae.bf16, ae.f8e4m3, ae.f8e5m2, ae.i4, ae.i8, ae.i16], ids=str)
def test_widening_every_value(ctx, dtype):
    wide = ae.i32 if dtype in (ae.i4, ae.i8, ae.i16) else ae.f32
    values = every(dtype)
    expected = values.astype(wide)
    if wide == ae.f32:
        sign = bits(expected) & 0x80000000 if dtype == ae.f8e5m2 else 0
        expected = (bits(flushed(expected)) | sign).view(wide)
    assert_same_bits(through(ctx, values, lambda s: s.fetch_cast(wide).collect()), expected)


@pytest.mark.parametrize(
    ("dtype", "top", "beyond", "nan"),
    [
        (ae.bf16, 0x7F80, 2.0**128, 0x7FC0),
        (ae.f8e4m3, 0x7E, 448, 0x7F),
        (ae.f8e5m2, 0x7C, 65536, 0x7E),
    ],
    ids=str,
)
def test_narrowing_floats_at_and_beside_every_tie(ctx, dtype, top, beyond, nan):
    table = np.append(every(dtype)[:top].astype(np.float64), beyond)
    ties = ((table[:-1] + table[1:]) / 2).astype(np.float32)
    near = np.concatenate(
        [(bits(ties) + step).view("f4") for step in (0, 1)] + [np.nextafter(ties, 0)]
    )
    special = floats(0, 1, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF)
    values = np.concatenate([near, special, -near, -special, random_bits(5000, ae.f32)])

    size = np.nan_to_num(abs(flushed(values)).astype(np.float64), posinf=1e300).clip(max=beyond)
    above = np.searchsorted(table, size).clip(1, top)
    below_gap, above_gap = size - table[above - 1], table[above] - size
    tie_goes_up = True if dtype == ae.f8e5m2 else above % 2 == 0
    code = above - 1 + ((above_gap < below_gap) | (above_gap == below_gap) & tie_goes_up)
    if dtype == ae.f8e5m2:
        code = np.where(size < 2.0**-14, code.clip(max=3), code)
    code = np.where(np.isnan(values), nan, code | np.signbit(values) << 8 * dtype.itemsize - 1)

    result = through(ctx, values, lambda stream: stream.collect().cast(dtype))
    np.testing.assert_array_equal(bits(result), code)


@pytest.mark.parametrize(("dtype", "width"), [(ae.i8, 8), (ae.i16, 16)], ids=str)
def test_narrowing_integers_wraps(ctx, dtype, width):
    values = random_bits(4096, ae.i32)
    result = through(ctx, values, lambda stream: stream.collect().cast(dtype))
    np.testing.assert_array_equal(bits(result), values % 2**width)


def test_narrowing_to_i4_pads_each_flit_to_a_word(ctx):
    values = random_bits(4096, ae.i32)
    result = through(ctx, values, lambda stream: stream.collect().cast(ae.i4))
    np.testing.assert_array_equal(result.astype(np.int32), (values % 16 + 8) % 16 - 8)


@pytest.mark.parametrize("addend", [1.0, float(-TINY), 1e-40, -np.inf])
def test_float_addition_has_no_subnormals_and_one_nan(ctx, addend):
    values = np.concatenate(
        [floats(1, 0x800001, 0x7F800000, 0xFFC00001), random_bits(4000, ae.f32)]
    )

    def add(stream):
        stream = stream.collect().vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)
        return stream.vector_clip(ae.ClipBinaryOpF32.ADD, addend).vector_final()

    with np.errstate(all="ignore"):
        expected = flushed(flushed(values) + flushed(np.float32([addend])))
    assert_same_bits(through(ctx, values, add), expected)
