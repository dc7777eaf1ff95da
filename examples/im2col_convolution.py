"""A convolution as a Hopper kernel does it: an im2col load and a matrix product for each tap."""

import numpy as np

import accel_emu as ae

PIXELS = 128  # in a column
SWIZZLE = ae.SwizzleMode.B128


def convolve(images, filters, stride=1, padding=0, dilation=1):
    """`images` is [N, H, W, C] and `filters` is [R, S, C, K]. The result is [N, P, Q, K] in f32."""
    batch, *sizes, channels = images.shape
    *taps, _, outputs = filters.shape
    # The bounding box holds every place of the filter's first tap.
    upper = [padding - (count - 1) * dilation for count in taps]
    places = [(size - 1 + end + padding) // stride + 1 for size, end in zip(sizes, upper)]
    depth = 128 // images.itemsize  # the channels that fill the swizzle's span
    tmap = ae.TensorMap.im2col(
        images,
        lower_corner=(-padding, -padding),
        upper_corner=upper,
        channels_per_pixel=depth,
        pixels_per_column=PIXELS,
        elem_stride=(1, stride, stride, 1),
        swizzle=SWIZZLE,
    )
    config = ae.StageMemoryConfig(PIXELS, depth, swizzle=SWIZZLE)

    total = batch * places[0] * places[1]
    n, p, q = np.unravel_index(np.arange(0, total, PIXELS), (batch, *places))
    result = np.zeros((total, outputs), np.float32)
    for c in range(0, channels, depth):
        coords = np.stack([n, p * stride - padding, q * stride - padding, np.full_like(n, c)], 1)
        for r, s in np.ndindex(*taps):
            stages = tmap.load(coords, offsets=[[r * dilation, s * dilation]])
            pixels = ae.StridedTile.new_contiguous(stages, 0, config).read(PIXELS, depth)
            weights = filters[r, s, c : c + depth].astype(np.float32)
            result += pixels.reshape(-1, depth)[:total, : len(weights)].astype(np.float32) @ weights
    return result.reshape(batch, *places, outputs)


def convolve_directly(images, filters, stride=1, padding=0, dilation=1):
    padded = np.pad(images.astype(np.float32), [(0, 0), *[(padding, padding)] * 2, (0, 0)])
    reach = [(count - 1) * dilation + 1 for count in filters.shape[:2]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("npqcrs,rsck->npqk", windows, filters.astype(np.float32), optimize=True)


if __name__ == "__main__":
    # Small integers keep every sum exact, in any order.
    rng = np.random.default_rng(0)
    images = rng.integers(-4, 5, (2, 28, 30, 72)).astype(ae.bf16)
    filters = rng.integers(-4, 5, (3, 3, 72, 16)).astype(ae.bf16)
    options = {"stride": 2, "padding": 3, "dilation": 2}
    result = convolve(images, filters, **options)
    assert np.array_equal(result, convolve_directly(images, filters, **options))
    print(f"a 3 x 3 convolution with {options} gives {result.shape}, equal to the direct one")
