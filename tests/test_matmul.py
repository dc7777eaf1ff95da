import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.workloads import matmul

from conftest import twin_backend
from helpers import refused

CRAMPED = ae.ChipSpec(dm_bytes=4096, trf_bytes=1024, vrf_bytes=256, slice_counts=(4,))


def assert_product(ctx, a, b, rounded=None):
    result = matmul(ctx, a, b)
    a, b = (np.asarray(x).astype(rounded or x.dtype).astype(np.float64) for x in (a, b))
    assert result.shape == (len(a), b.shape[1]) and result.flags.c_contiguous
    bound = 0 if result.dtype == ae.i32 else a.shape[1] * 2.0**-23 * (abs(a) @ abs(b))
    assert (abs(result - a @ b) <= bound).all()
    return result


def operands(m, n, k, dtype):
    rng, top = np.random.default_rng(m + n + k), 8 if dtype == ae.i4 else 128
    if dtype in (ae.i4, ae.i8):
        return [rng.integers(-top, top, shape, np.int8).astype(dtype) for shape in ((m, k), (k, n))]
    return [rng.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n))]


@settings(max_examples=40)
@given(
    st.tuples(*[st.sampled_from([1, 2, 7, 8, 31, 64, 101, 257])] * 3),
    st.integers(1, 8),
    st.sampled_from([ae.bf16, ae.f8e4m3, ae.f8e5m2, ae.i8, ae.i4]),
    st.sampled_from([ae.RNGD, CRAMPED]),
)
def test_any_sizes_on_any_chips(backend, sizes, chips, dtype, spec):
    result = assert_product(ae.Context(chips, backend=backend, spec=spec), *operands(*sizes, dtype))
    assert result.dtype == (ae.i32 if dtype in (ae.i8, ae.i4) else ae.f32)


@pytest.mark.parametrize("dtype", [ae.bf16, ae.i8], ids=str)
def test_k_that_does_not_fit_is_summed_by_the_vector_engine(ctx, dtype):
    assert_product(ctx, *operands(13, 41, 20011, dtype))
    assert sum(event.operation == "to_trf" for event in ctx.trace) > ctx.chips


def test_a_large_product_keeps_the_multipliers_busy():
    ctx, a = ae.Context(backend="timing"), np.broadcast_to(ae.bf16.type(1), (4096, 4096))
    profile = ae.workloads.profile_matmul(ctx, a, a)
    assert profile.share_of_peak * profile.cycles == pytest.approx(4096**3 / (512 * 8 * 32))
    assert profile.share_of_peak > 0.75


def test_blocks_travel_round_the_ring(ctx):
    assert_product(ctx, *operands(700, 600, 500, ae.bf16))
    assert sum(event.operation == "hbm_chip_shuffle" for event in ctx.trace) == 3


def test_a_gpu_without_bf16_multiplies_in_f32():
    ctx = ae.Context(2, backend=twin_backend(75))
    assert_product(ctx, *operands(9, 70, 1100, ae.bf16))
    assert_product(ctx, *operands(9, 70, 1100, ae.i8))


@pytest.mark.parametrize(
    ("left", "right", "used"),
    [
        ("f8", "f2", ae.bf16),
        (">f4", ae.bf16, ae.bf16),
        (ae.f8e4m3, ae.f8e5m2, ae.bf16),
        (ae.f4e2m1, ae.i4, ae.bf16),
        ("i8", "f4", ae.bf16),
        ("i8", ">i2", ae.i8),
        (ae.i4, "?", ae.i8),
    ],
    ids=str,
)
def test_other_types_are_converted(ctx, left, right, used):
    a, b = (x.clip(-5, 5).astype(t) for x, t in zip(operands(9, 40, 33, ae.f32), (left, right)))
    assert ae.workloads.operand_dtype(a, b) == used
    result = matmul(ctx, a, b[::-1][::-1])
    a, b = (x.astype("f4").astype(used).astype("f8") for x in (a, b))
    np.testing.assert_allclose(result, a @ b, atol=1e-4)


def test_nan_and_infinity_stay_in_their_own_rows(ctx):
    a, b = np.ones((5, 3), "f4"), np.ones((3, 40), "f4")
    a[1, 2], a[3, 0] = np.nan, np.inf
    np.testing.assert_array_equal(matmul(ctx, a, b), [[x] * 40 for x in (3, np.nan, 3, np.inf, 3)])


def test_lists_and_empty_matrices(ctx):
    assert matmul(ctx, [[1, 2]], [[3], [4]]).tolist() == [[11]]
    assert matmul(ctx, np.ones((2, 0)), np.ones((0, 3))).tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (np.ones((2, 4)), r"not \(2, 4\) and \(3, 2\)"),
        (np.ones(3), "takes matrices"),
        (np.ones((2, 3), complex), "not real numbers"),
        (np.full((2, 3), "1"), "not real numbers"),
        (np.full((2, 3), 128), "from 128 to 128"),
    ],
)
def test_bad_operands(ctx, a, message):
    with refused(ae.ArgumentError, message, ctx):
        matmul(ctx, a, np.ones((3, 2), int))
