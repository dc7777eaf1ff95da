"""The tuned kernels, on shapes that end in partial tiles and blocks."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.backend.cpu import backend as cpu
from accel_emu.backend.cpu import blocked
from accel_emu.backend.cuda import arguments

from helpers import assert_same_bits, download, mostly_slow, upload
from oracle import random_bits


def assert_permutes(ctx, shape, order, dtype, pad=0):
    names = [f"D{index}" for index in range(len(shape))]
    m, values = ae.axes(**dict(zip(names, shape))), random_bits(shape, dtype)
    permuted = ", ".join(names[index] for index in order)
    padded = f"{permuted} # {shape[order[-1]] + pad}"
    moved = upload(ctx, values, m(", ".join(names))).to_hbm(ctx.tdma, element=padded)
    assert_same_bits(download(ctx, moved, permuted), values.transpose(order))


@settings(max_examples=120)
@given(st.data())
def test_specialised_kernels(backend, data):
    sizes = st.sampled_from([2, 3, 4, 5, 8, 16, 17, 32, 36, 64, 70, 128, 257, 600, 1100])
    shape = data.draw(st.lists(sizes, min_size=2, max_size=5))
    dtype = data.draw(st.sampled_from([ae.i4, ae.i4, ae.u8, ae.i16, ae.f32, ae.f64]))
    pad = data.draw(st.sampled_from([0, 0, 2, 6]))
    assume(math.prod(shape) <= 700_000 and (dtype != ae.i4 or math.prod(shape) % 2 == 0))
    order = data.draw(st.permutations(range(len(shape))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "SPECIALISE_FROM", 64)
        patch.setattr(blocked, "STREAM_FROM", 1 << 18)
        assert_permutes(ae.Context(backend=backend), shape, order, dtype, pad)


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((3001, 2903), (1, 0), ae.u8),
        ((3001, 2, 2903), (2, 1, 0), ae.i4),
        ((6, 500, 5999), (1, 0, 2), ae.i4),
        ((1028, 4100), (1, 0), ae.bf16),
        ((41, 3, 150, 122), (0, 2, 3, 1), ae.f32),
        ((90, 70, 3001), (1, 0, 2), ae.u8),
        ((2,) * 12, tuple(reversed(range(12))), ae.i16),
        ((2, 3) * 5 + (2,), (9, 7, 5, 3, 1, 10, 8, 6, 4, 2, 0), ae.u8),
    ],
    ids=str,
)
def test_large_and_deep_moves(ctx, shape, order, dtype):
    assert_permutes(ctx, shape, order, dtype)


@pytest.mark.parametrize("seed", mostly_slow(range(160), 8))
def test_half_bytes_at_any_pitch_and_offset(seed, monkeypatch):
    """Every parity of each side's pitch and start, with rows that are short and long."""
    monkeypatch.setattr(cpu, "SPECIALISE_FROM", 8)
    ctx, rng = ae.Context(backend="cpu"), np.random.default_rng(seed)
    length = [4200, 4201, 6, 131][seed % 4]
    m, values = ae.axes(A=26, B=length + 2), random_bits((26, length + 2), ae.i4, seed)
    pitches, (first, to) = length + 2 + rng.integers(0, 2, 2), rng.integers(0, 3, 2).tolist()
    old, new = (rng.choice([f"A, B # {n}"] * 3 + [f"B # {n + 1 & -2}, A # 27"]) for n in pitches)
    x, y = (upload(ctx, values, m("A, B"), element=str(each)) for each in (old, new))
    source = x.view().tile(first, index="B", length=length)
    source.to_hbm_view(ctx.tdma, y.view_mut().tile(to, index="B", length=length))
    assert_same_bits(download(ctx, x.to_hbm(ctx.tdma, element=str(new)), "A, B"), values)
    values[:, to : to + length] = values[:, first : first + length].copy()
    assert_same_bits(download(ctx, y, "A, B"), values)


@pytest.mark.parametrize("seed", mostly_slow(range(120), 10))
def test_short_rows_with_gaps_between_them(seed, monkeypatch):
    """Several threads write a window, and every cell beside it stays as it was."""
    monkeypatch.setattr(cpu, "SPECIALISE_FROM", 8)
    monkeypatch.setattr(cpu, "_BYTES_PER_THREAD", 64)
    monkeypatch.setattr(blocked, "_BLOCK_BYTES", 1 << 10 + seed % 9)
    ctx, rng = ae.Context(backend="cpu"), np.random.default_rng(seed)
    dtype, length = rng.choice([ae.i4, ae.i4, ae.u8, ae.f32]), int(rng.choice([3, 5, 18, 63, 301]))
    shape = 2 * int(rng.integers(1, 40)), int(rng.integers(2, 70)), length + 2 + length % 2
    m, (first, to) = ae.axes(**dict(zip("ABC", shape))), rng.choice([0, 0, 1, 2], 2).tolist()
    values, expected = (random_bits(shape, dtype, seed + n) for n in (0, 1))
    x = upload(ctx, values, m("A, B, C"), element=", ".join(rng.permutation([*"ABC"])))
    y = upload(
        ctx, expected, m("A, B, C"), element=str(rng.choice(["B, A, C", "C, B, A"], p=[0.8, 0.2]))
    )
    source = x.view().tile(first, index="C", length=length)
    source.to_hbm_view(ctx.tdma, y.view_mut().tile(to, index="C", length=length))
    expected[..., to : to + length] = values[..., first : first + length]
    assert_same_bits(download(ctx, y, "A, B, C"), expected)


def test_kernels_with_64_bit_offsets(ctx, monkeypatch):
    monkeypatch.setattr(arguments, "WIDE_FROM", 0)
    assert_permutes(ctx, (3, 44, 52), (0, 2, 1), ae.u8)
    assert_permutes(ctx, (7, 5, 13), (1, 0, 2), ae.f32)


def test_offsets_past_4_gib(ctx):
    """Only a few pages of the tensor are touched."""
    m, values = ae.axes(A=40, B=2**27), random_bits((40, 48), ae.u8)
    big = ae.HbmTensor.new(ctx, ae.u8, element=m("A, B"))
    window = {"start": 2**27 - 100, "index": "B", "length": 48}
    small = upload(ctx, values, m("A, B = 48"), element="B = 48, A")
    small.to_hbm_view(ctx.tdma, big.view_mut().tile(**window))
    assert_same_bits(download(ctx, big.view().tile(**window), "A, B = 48"), values)

    unchecked = ae.Context(backend=ctx.backend, check=False)
    table = ae.HbmTensor.new(unchecked, ae.u8, element=m("A, B")).view_mut().tile(**window)
    levels = {"cluster": "1", "slice": "A # 64"}
    index = upload(unchecked, np.arange(39, -1, -1, np.int32), m("A"))
    index = index.to_dm(unchecked.tdma, **levels, element="1 # 2")
    rows = upload(unchecked, values, m("A, B = 48")).to_dm(
        unchecked.tdma, **levels, element="B = 48"
    )
    rows.dma_scatter_unscaled(index, table)
    assert_same_bits(download(unchecked, table, "A, B = 48"), values[::-1])
