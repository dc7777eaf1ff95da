"""Convolutions: im2col box loads make a matrix of patches, and the filters multiply it.

Features lie in HBM as bf16, with the element `N, H, W, C`. Each chip has its own images, and the
channels are padded with zeros to a multiple of 8.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import accel_emu as ae
from accel_emu.workloads.linear_layers import linear
from accel_emu.workloads.matrix_product import check_real
from accel_emu.workloads.passes import Term, block, chain, committed, pair, values

_CHANNELS, _MOST_CHANNELS, _MOST_PIXELS = 8, 256, 1024  # in a box
_MOST_OUTPUTS = 1024  # in a pass, whose biases lie in the VRF
_PATCH_BYTES = 1 << 26  # that `conv2d` makes at a time
Pair = int | tuple[int, int]


def _pair(value: Any, name: str, least: int) -> tuple[int, int]:
    try:
        height, width = map(operator.index, np.broadcast_to(value, 2))
    except (TypeError, ValueError):
        height = width = least - 1
    if min(height, width) < least:
        raise ae.ArgumentError(f"{name} is one or two integers of at least {least}, not {value!r}")
    return height, width


@dataclass(frozen=True)
class Window:
    """Each field has a number for the height and one for the width."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @classmethod
    def of(cls, size: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> "Window":
        given = {
            "the filter's size": size,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
        }
        return cls(*(_pair(value, name, int(name != "padding")) for name, value in given.items()))

    @property
    def reach(self) -> NDArray[Any]:
        return np.asarray((np.array(self.size) - 1) * self.dilation + 1)

    def places(self, height: int, width: int) -> tuple[int, int]:
        """The height and the width of the result."""
        room = np.array([height, width]) + 2 * np.array(self.padding) - self.reach
        if room.min() < 0:
            raise ae.ArgumentError(
                f"the filter reaches over {self.reach.tolist()} pixels, more than the padded "
                f"{height} by {width} image has"
            )
        rows, columns = (room // self.stride + 1).tolist()
        return rows, columns


def patches(ctx: ae.Context, x: ae.HbmTensor, window: Window) -> ae.HbmTensorView:
    """For each pixel `M` of the result, all that its window holds: the element `M, Tap, C`."""
    (images, *sizes, channels), slices = x.element.shape, max(ctx.spec.slice_counts)
    grid, taps = (images, *window.places(*sizes)), math.prod(window.size)
    count, some = math.prod(grid), math.gcd(channels, _MOST_CHANNELS)
    # Eight pixels are the fewest whose stages follow each other with no gap.
    most = min(_MOST_PIXELS, ctx.spec.dm_bytes // (2 * taps * channels))
    pixels = 8 * max(1, min(most // 8, -(-count // (8 * slices))))
    blocks = -(-count // (pixels * slices))
    live = -(-count // (pixels * blocks))
    m = ae.axes(**dict(x.chip.scope) | {
        "Block": blocks, "Slice": live, "Pixel": pixels, "M": blocks * live * pixels,
        "Tap": taps, "C": channels, "Box": taps * channels // some, "Cell": some,
    })  # fmt: skip
    try:
        tmap = ae.TensorMap.im2col(
            x,
            lower_corner=(-np.array(window.padding)).tolist(),
            upper_corner=(window.padding - window.reach + 1).tolist(),
            channels_per_pixel=some,
            pixels_per_column=pixels,
            elem_stride=(1, *window.stride, 1),
        )
    except ae.HardwareRuleError as error:
        raise ae.HardwareRuleError(
            f"an im2col load cannot make this convolution's stride {window.stride}, padding "
            f"{window.padding} and reach {(*window.reach.tolist(),)}: {error.message}"
        ) from None
    *tap, first_channel = np.indices((*window.size, channels // some)).reshape(3, -1)
    offsets = np.stack(tap, axis=-1) * window.dilation
    out = ae.HbmTensor.new(ctx, x.dtype, chip=x.chip, element=m("Block, Slice, Pixel, Box, Cell"))
    boxes = Term("Box", len(offsets))
    for number in range(blocks):
        firsts = np.minimum((number * live + np.arange(slices)) * pixels, count - 1)
        image, *place = np.unravel_index(firsts[:, None], grid)
        corner = (
            at * step - pad
            for at, step, pad in zip(place, window.stride, window.padding, strict=True)
        )
        coords = np.stack(np.broadcast_arrays(image, *corner, first_channel * some), axis=-1)
        where = {"chip": x.chip, "cluster": m("1"), "slice": m(f"Slice # {slices}")}
        for first, part in boxes.blocks(ctx.spec.dm_bytes // (2 * pixels * some)):
            staged = ae.DmTensor.new(ctx, x.dtype, **where, element=m(f"{part}, Pixel, Cell"))
            own = slice(first, first + part.size)
            ctx.tdma.tma_load(
                tmap, staged.view_mut(), coords[None, :, own], offsets[None, None, own]
            )
            target = out.view_mut().tile(number, index="Block")
            staged.to_hbm_view(ctx.tdma, block(target, boxes, first, part))
    return out.view().reshape(element="M, Tap, C").tile(0, index="M", length=count)


def _channels_last(array: Any, name: str, leading: int) -> NDArray[Any]:
    """As bf16, with zeros up to multiples of `leading` in the first axis and of 8 channels."""
    array = ae.as_numpy(array)
    check_real(name, array)
    if array.ndim != 4 or not array.size:
        raise ae.ArgumentError(
            f"{name} must have four axes and some cells, not the shape {array.shape}"
        )
    count, channels, *sizes = array.shape
    padded = np.zeros((count + -count % leading, *sizes, channels + -channels % _CHANNELS), ae.bf16)
    with np.errstate(all="ignore"):
        padded[:count, ..., :channels] = array.transpose(0, 2, 3, 1)
    return padded


class Conv2d(NamedTuple):
    """A layer whose filters are on every chip."""

    filters: ae.HbmTensor
    bias: ae.HbmTensor
    window: Window

    @classmethod
    def upload(
        cls,
        ctx: ae.Context,
        weights: Any,
        bias: Any = None,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
    ) -> "Conv2d":
        """The arguments are those of `conv2d`."""
        filters, outputs = _channels_last(weights, "weights", _CHANNELS), len(weights)
        window, biases = (
            Window.of(filters.shape[1:3], stride, padding, dilation),
            np.zeros(len(filters), ae.f32),
        )
        if bias is not None:
            check_real("bias", bias := ae.as_numpy(bias))
            if bias.shape != (outputs,):
                raise ae.ArgumentError(f"{outputs} filters take as many biases, not {bias.shape}")
            biases[:outputs] = bias
        m = ae.axes(P=ctx.chips, O=len(filters), K=filters[0].size)
        tensors = (
            ae.HostTensor(array.ravel(), m(text)).to_hbm(ctx.pdma, chip="P", element=text)
            for array, text in [(filters, "O, K"), (biases, "O")]
        )
        return cls(next(tensors), next(tensors), window)

    @staticmethod
    def features(ctx: ae.Context, images: Any) -> ae.HbmTensor:
        """Uploads images of shape (N, C, H, W), a run of them to each chip."""
        padded = _channels_last(images, "images", ctx.chips)
        shaped = padded.reshape(ctx.chips, -1, *padded.shape[1:])
        m = ae.axes(**dict(zip("PNHWC", shaped.shape, strict=True)))
        tensor = ae.HostTensor(shaped, m("P, N, H, W, C"))
        return tensor.to_hbm(ctx.pdma, chip=ae.axes(P=ctx.chips)("P"), element="N, H, W, C")

    def __call__(
        self, ctx: ae.Context, x: ae.HbmTensor, residual: ae.HbmTensor | None = None,
        relu: bool = False, dtype: Any = ae.bf16,
    ) -> ae.HbmTensor:  # fmt: skip
        """The features after the filters and the bias, then a residual and a ReLU if asked for."""
        (images, *sizes, channels), (outputs, depth) = x.element.shape, self.filters.element.shape
        if channels * math.prod(self.window.size) != depth:
            raise ae.ArgumentError(
                f"the filters do not have the {channels} channels of these features"
            )
        matrix, places = patches(ctx, x, self.window), self.window.places(*sizes)
        rows = Term("M", matrix.element.shape[0]).first(images * math.prod(places))
        m = ae.axes(M=matrix.element.shape[0], K=depth, O=outputs)
        flat = matrix.reshape(element=m(f"{rows} # {m.sizes['M']}, K"))
        sums = linear(ctx, flat, self.filters, rows, Term("O", outputs), Term("K", depth))
        out = self._finished(ctx, sums, rows, residual, relu, dtype)
        return out.reshape(
            element=ae.axes(N=images, H=places[0], W=places[1], C=outputs)("N, H, W, C")
        )

    def _finished(
        self, ctx: ae.Context, sums: ae.HbmTensor, rows: Term, residual: Any, relu: bool, dtype: Any
    ) -> ae.HbmTensor:
        slices, outputs = max(ctx.spec.slice_counts), Term("O", sums.element.shape[-1])
        out = ae.HbmTensor.new(ctx, dtype, chip=sums.chip, element=sums.element)
        addends = [
            sums.view(),
            *([residual.view().reshape(element=sums.element)] if residual else []),
        ]
        most = ctx.spec.dm_bytes // (16 * min(outputs.size, _MOST_OUTPUTS))
        for top, some_rows in rows.blocks(slices * most):
            outer, inner = some_rows.split(-(-some_rows.size // slices))
            where = {
                "cluster": "1",
                "slice": ae.axes(**dict(sums.element.scope))(f"{outer} # {slices}"),
            }
            for left, some in outputs.blocks(_MOST_OUTPUTS):
                element = f"{inner}, {some}"
                views = (
                    block(block(v, rows, top, some_rows), outputs, left, some)
                    for v in (out.view_mut(), *addends)
                )
                target, *loaded = (
                    next(views),
                    *(v.to_dm(ctx.tdma, **where, element=element) for v in views),
                )
                bias = block(self.bias.view(), outputs, left, some).to_dm(
                    ctx.tdma, **where, element=some.text
                )
                stream = _biased(ctx, loaded, values(ctx.sub, bias).to_vrf())
                stream = stream.vector_clip(ae.ClipBinaryOpF32.MAX, 0.0) if relu else stream
                committed(stream, dtype, element).to_hbm_view(ctx.tdma, target)
        return out


def _biased(ctx: ae.Context, addends: list[ae.DmTensor], bias: ae.VrfTensor) -> ae.Stream:
    if len(addends) == 1:
        return chain(ctx.main, addends[0]).vector_clip(ae.ClipBinaryOpF32.ADD, bias)
    sums, residual = addends
    both = pair(
        ctx.main, sums, values(ctx.main, residual).commit_trim().commit(element=sums.element)
    )
    both = both.vector_narrow_split().vector_fp_binary(ae.FpBinaryOp.ADD_F, bias, ())
    return both.vector_widen_concat().vector_clip_zip(ae.ClipBinaryOpF32.ADD)


def conv2d(
    ctx: ae.Context,
    images: Any,
    weights: Any,
    bias: Any = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> NDArray[np.float32]:
    """As PyTorch's: images (N, C, H, W) and weights (O, C, R, S) give f32 (N, O, P, Q).

    Both are rounded to bf16. The chips share the images.
    """
    if not isinstance(ctx, ae.Context):
        raise ae.ArgumentError(f"conv2d takes an ae.Context first, not a {type(ctx).__name__}")
    images, weights = ae.as_numpy(images), ae.as_numpy(weights)
    if (
        images.ndim != 4
        or weights.ndim != 4
        or images.shape[1] != weights.shape[1]
        or not images.size
    ):
        raise ae.ArgumentError(
            "conv2d takes images of shape (N, C, H, W) and weights of shape (O, C, R, S), "
            f"not {images.shape} and {weights.shape}"
        )
    layer = Conv2d.upload(ctx, weights, bias, stride, padding, dilation)
    places = layer.window.places(*images.shape[2:])
    each = 2 * math.prod(places) * layer.filters.element.shape[1]
    result = np.empty((len(images), len(weights), *places), np.float32)
    for start in range(
        0, len(images), step := ctx.chips * max(1, _PATCH_BYTES // (each * ctx.chips))
    ):
        some = result[start : start + step]
        out = layer(ctx, Conv2d.features(ctx, images[start : start + step]), dtype=ae.f32)
        padded = out.to_host(ctx.pdma, element="P, N, H, W, C").numpy()
        some[...] = padded.reshape(-1, *padded.shape[2:])[
            : len(some), ..., : len(weights)
        ].transpose(0, 3, 1, 2)
    return result
