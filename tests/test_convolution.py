import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.workloads import Conv2d, Window, conv2d

from helpers import refused, small_integers

RESNET = Path(__file__).parents[1] / "examples" / "models" / "resnet.py"


def windows(images, size, stride, padding, dilation):
    """[N, C, P, Q, R, S], by NumPy's own sliding windows."""
    (a, b), (c, d), (e, f) = (np.broadcast_to(each, 2) for each in (stride, padding, dilation))
    padded = np.pad(images, [(0, 0), (0, 0), (c, c), (d, d)])
    reach = (size[0] - 1) * e + 1, (size[1] - 1) * f + 1
    return np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))[:, :, ::a, ::b, ::e, ::f]


def directly(images, weights, bias=0, stride=1, padding=0, dilation=1):
    taps = windows(images.astype("f8"), weights.shape[2:], stride, padding, dilation)
    return np.einsum("ncpqrs,ocrs->nopq", taps, weights, optimize=True) + np.reshape(
        bias, (-1, 1, 1)
    )


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=40)
@given(
    st.integers(1, 3),
    st.integers(1, 5),
    pairs(1, 20),
    pairs(1, 21),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 2),
)
def test_any_convolution(chips, count, channels, sizes, taps, stride, padding, dilation):
    assume(all(s + 2 * p > (t - 1) * d for s, p, t, d in zip(sizes, padding, taps, dilation)))
    x, w = (
        small_integers((count, channels[0], *sizes), "f4"),
        small_integers((*channels[::-1], *taps), "f4", 1),
    )
    given = x, w, small_integers(channels[1], "f4"), stride, padding, dilation
    np.testing.assert_array_equal(
        conv2d(ae.Context(chips, backend="cpu"), *given), directly(*given)
    )


@pytest.mark.parametrize(("channels", "outputs", "size"), [(3, 5, 9), (520, 1030, 3)])
def test_layers_with_a_residual_and_a_relu(ctx, channels, outputs, size):
    x, w = (
        small_integers((5, channels, size, size), "f4"),
        small_integers((outputs, channels, 3, 3), "f4", 1),
    )
    residual, bias = small_integers((5, outputs, size, size), "f4"), small_integers(outputs, "f4")
    features = (Conv2d.features(ctx, each) for each in (x, residual))
    result = Conv2d.upload(ctx, w, bias, padding=1)(ctx, *features, relu=True, dtype=ae.f32)
    ours = result.peek("P", "N", "C", "H", "W").reshape(8, -1, size, size)[:5, :outputs]
    np.testing.assert_array_equal(ours, np.maximum(directly(x, w, bias, padding=1) + residual, 0))


def test_an_image_that_takes_several_blocks():
    ctx = ae.Context(backend="cpu", spec=ae.ChipSpec(dm_bytes=1 << 13, slice_counts=[64]))
    x, w = small_integers((1, 9, 70, 71), "f4"), small_integers((20, 9, 2, 3), "f4", 1)
    np.testing.assert_array_equal(conv2d(ctx, x, w), directly(x, w))


def test_a_window_that_outgrows_a_slice():
    ctx = ae.Context(backend="cpu", spec=ae.ChipSpec(dm_bytes=1 << 13, slice_counts=[64]))
    x, w = small_integers((1, 72, 5, 6), "f4"), small_integers((3, 72, 3, 3), "f4", 1)
    np.testing.assert_array_equal(conv2d(ctx, x, w), directly(x, w))
    with refused(ae.HardwareRuleError, r"convolution's stride \(9, 9\)"):
        conv2d(ctx, x, w, stride=9)


def test_the_examples_pooling(ctx):
    x, pooled = abs(small_integers((5, 16, 9, 7), "f4")), runpy.run_path(str(RESNET))["pooled"]
    result = pooled(ctx, Conv2d.features(ctx, x), Window.of(3, 2, 1), ae.IntraSliceReduceOpF32.MAX)
    ours = result.peek("P", "N", "C", "H", "W").reshape(8, 16, 5, 4)[:5].astype("f4")
    np.testing.assert_array_equal(ours, windows(x, (3, 3), 2, 1, 1).max(axis=(4, 5)))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"not \(1, 3, 5, 5\) and \(2, 4, 3, 3\)", {"weights": np.ones((2, 4, 3, 3))}),
        ("as many biases", {"bias": np.ones(3)}),
        ("stride is one or two integers of at least 1", {"stride": 0}),
        ("padding is one or two integers", {"padding": "same"}),
        (r"reaches over \[7, 7\] pixels", {"dilation": 3}),
        ("not real numbers", {"images": np.ones((1, 3, 5, 5), complex)}),
    ],
)
def test_refusals(ctx, message, changes):
    with refused(ae.ArgumentError, message):
        conv2d(ctx, **{"images": np.ones((1, 3, 5, 5)), "weights": np.ones((2, 3, 3, 3))} | changes)
