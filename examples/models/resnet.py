"""Classifies image files with ResNet-18: `python examples/models/resnet.py cat.jpg`. Needs Pillow.

The host only decodes, crops and normalises. Each chip takes its own images.
"""

import argparse
import sys

import numpy as np

import accel_emu as ae
from accel_emu.workloads import Checkpoint, Conv2d, Window, patches

MODEL = "timm/resnet18.a1_in1k"
SIZE, CROP = 224, 0.95
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def load(ctx, files):
    """The layers, with each batch norm folded into the convolution before it."""

    def layer(name, norm, inputs, outputs, size, stride):
        parts = ("weight", "bias", "running_mean", "running_var")
        gain, bias, mean, variance = (files.tensor(f"{norm}.{part}", outputs) for part in parts)
        gain = gain / np.sqrt(variance + 1e-5)
        weights = (
            files.tensor(f"{name}.weight", outputs, inputs, size, size) * gain[:, None, None, None]
        )
        return Conv2d.upload(ctx, weights, bias - mean * gain, stride, size // 2)

    blocks, inputs = [], 64
    for stage, number in np.ndindex(4, 2):
        name, outputs = f"layer{stage + 1}.{number}", 64 << stage
        stride = outputs // inputs
        first = layer(f"{name}.conv1", f"{name}.bn1", inputs, outputs, 3, stride)
        second = layer(f"{name}.conv2", f"{name}.bn2", outputs, outputs, 3, 1)
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        blocks.append((first, second, layer(*names, inputs, outputs, 1, 2) if stride > 1 else None))
        inputs = outputs
    weights, bias = files.tensor("fc.weight", 1000, 512), files.tensor("fc.bias", 1000)
    return (
        layer("conv1", "bn1", 3, 64, 7, 2),
        blocks,
        Conv2d.upload(ctx, weights[..., None, None], bias),
    )


def pooled(ctx, x, window, op, divisor=1):
    """Reduces each window, a row of the result at a time. Its padding is zeros."""
    images, *sizes, _ = x.element.shape
    height, width = window.places(*sizes)
    taps = patches(ctx, x, window)
    m = ae.axes(**dict(taps.element.scope), N=images, H=height, W=width)
    out = ae.HbmTensor.new(ctx, ae.bf16, chip=x.chip, element=m("N, H, W, C"))
    pixels, room = height * width, taps.element.shape[0]
    taps = taps.reshape(element=m("M, Tap, C"))
    for image in range(images):
        own = taps.tile(image * pixels, index="M", length=pixels)
        rows = own.reshape(element=m(f"[H, W] # {room}, Tap, C")).to_dm(
            ctx.tdma, cluster="1", slice="H # 256", element="W, Tap, C"
        )
        (
            ctx.main.begin(rows)
            .fetch(time="W, C / 8, Tap", packet="C % 8")
            .fetch_cast(ae.f32)
            .collect()
            .vector_init()
            .vector_intra_slice_tag(ae.TagMode.ZERO)
            .vector_narrow_split()
            .vector_intra_slice_reduce(op, axis="Tap")
            .vector_fp_div(divisor)
            .vector_widen_concat()
            .vector_final()
            .cast(ae.bf16)
            .commit_trim()
            .commit()
            .to_hbm_view(ctx.tdma, out.view_mut().tile(image, index="N"))
        )
    return out


@ae.device(replay=True)
def forward(ctx, layers, x):
    stem, blocks, head = layers
    x = pooled(ctx, stem(ctx, x, relu=True), Window.of(3, 2, 1), ae.IntraSliceReduceOpF32.MAX)
    for first, second, shortcut in blocks:
        x = second(ctx, first(ctx, x, relu=True), shortcut(ctx, x) if shortcut else x, relu=True)
    _, height, width, _ = x.element.shape
    x = pooled(ctx, x, Window.of((height, width)), ae.IntraSliceReduceOpF32.ADD, height * width)
    return head(ctx, x, dtype=ae.f32)


def classify(ctx, layers, images):
    """The logits of normalised images of shape (N, 3, H, W)."""
    logits = forward(ctx, layers, Conv2d.features(ctx, images))
    return (
        logits.to_host(ctx.pdma, element="P, N, H, W, C").numpy().reshape(-1, 1000)[: len(images)]
    )


def read_image(path):
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise OSError(f"cannot read {path}: {error}") from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    side = min(image.size) * CROP
    left, top = ((each - side) / 2 for each in image.size)
    square = image.convert("RGB").resize(
        (SIZE, SIZE), Image.BICUBIC, (left, top, left + side, top + side)
    )
    return ((np.asarray(square) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def class_names():
    """ImageNet's names, which the configuration of another ResNet lists."""
    return (
        Checkpoint("microsoft/resnet-50")
        .settings("config.json", is_optional=True)
        .get("id2label", {})
    )


def main():
    parser = argparse.ArgumentParser(description="Classify images with ResNet-18 on virtual chips.")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--chips", type=int, default=1)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    options = parser.parse_args()
    ctx, images = ae.Context(options.chips), np.stack([*map(read_image, options.images)])
    logits, names = classify(ctx, load(ctx, Checkpoint(options.model)), images), class_names()
    for path, row in zip(options.images, logits):
        chances = np.exp(row - row.max()) / np.exp(row - row.max()).sum()
        print(path)
        for index in np.argsort(-row)[:5]:
            print(f"  {chances[index]:6.1%}  {index:3}  {names.get(str(index), '')}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ae.EmulatorError) as error:
        sys.exit(f"resnet: {getattr(error, 'message', error)}")
