"""Real models and the collectives. The models are downloaded."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import accel_emu as ae
from accel_emu.workloads import Checkpoint, Llama, all_reduce, conv2d

import references
from measure import ON_GPU, verdict
from references import RESNET, SMOL

pytestmark = pytest.mark.skipif(ON_GPU, reason="the peers run on the CPU")
IDS = np.random.default_rng(0).integers(0, 40000, 512).tolist()


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    with module.inference_mode():
        yield module


@pytest.fixture(scope="module")
def models(torch):
    ours = {chips: Llama(ae.Context(chips), SMOL, 600) for chips in (1, 4)}
    return references.language_model(SMOL, torch.float32), ours


def feeding(model, position, ids):
    def feed():
        model.position = position
        return model.feed(ids)

    feed()
    return feed


@pytest.mark.parametrize("position", [32, 500])
def test_decode(compare, torch, models, position):
    peer, ours = models
    cache = peer(torch.tensor([IDS[:position]])).past_key_values

    def step():
        peer(torch.tensor([[1]]), past_key_values=cache)
        cache.crop(-1)

    one, four = (feeding(ours[chips], position, [1]) for chips in (1, 4))
    case = f"a token after {position}"
    compare("SmolLM2-135M", f"{case}, 1 chip", one, {"transformers": step}, target=2)
    compare("SmolLM2-135M", f"{case}, 4 chips", four, {"1 chip": one}, target=0.67)


@pytest.mark.parametrize(("chips", "count"), [(1, 512), (4, 512), (1, 100), (1, 10)])
def test_prefill(compare, torch, models, chips, count):
    peer, ours = models
    compare(
        "SmolLM2-135M",
        f"prefill of {count}, {chips} chip{'s' * (chips > 1)}",
        feeding(ours[chips], 0, IDS[:count]),
        {"transformers": lambda: peer(torch.tensor([IDS[:count]]), logits_to_keep=1)},
        target=0.33 if count == 512 else None,
    )


@pytest.mark.parametrize(("chips", "count"), [(1, 1), (1, 8), (4, 8)])
def test_resnet(compare, torch, chips, count):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/models/resnet.py"))
    ctx, peer = ae.Context(chips), references.resnet()
    layers = example["load"](ctx, Checkpoint(RESNET))
    images = np.random.default_rng(0).standard_normal((count, 3, 224, 224), "f4")
    compare(
        "ResNet-18",
        f"{count} x 224 x 224, on {chips}",
        lambda: example["classify"](ctx, layers, images),
        {"PyTorch": lambda: peer(torch.from_numpy(images))},
        target=0.33,
    )


@pytest.mark.parametrize(("shape", "outputs"), [((8, 96, 41, 37), 160), ((1, 3, 640, 480), 32)])
def test_conv2d(compare, torch, shape, outputs):
    rng, ctx = np.random.default_rng(0), ae.Context()
    x, w = (rng.standard_normal(each, "f4") for each in (shape, (outputs, shape[1], 3, 3)))
    compare(
        "conv2d, 3 x 3, from host to host",
        f"{shape} to {outputs} channels",
        lambda: conv2d(ctx, x, w, padding=1),
        {"PyTorch": lambda: torch.conv2d(torch.from_numpy(x), torch.from_numpy(w), padding=1)},
    )


def numpy_ring(values, out, received):
    """Reduce-scatter and then all-gather, with buffers that are already there."""
    chips = len(values)
    parts, totals = (each.reshape(chips, chips, -1) for each in (values, out))
    for step, chip in np.ndindex(chips - 1, chips):
        part = (chip - step - 2) % chips
        received[...] = (totals if step else parts)[chip - 1, part]
        np.add(received, parts[chip, part], out=totals[chip, part])
    for step, chip in np.ndindex(chips - 1, chips):
        part = (chip - step - 1) % chips
        totals[chip, part] = totals[chip - 1, part]


@pytest.mark.parametrize(("chips", "size"), [(4, 1 << 23), (4, 1 << 25), (3, 3_000_001 * 3)])
def test_all_reduce(compare, chips, size):
    ctx, m = ae.Context(chips), ae.axes(P=chips, E=size)
    values = np.random.default_rng(0).standard_normal((chips, size), "f4")
    x = ae.HostTensor(values, m("P, E")).to_hbm(ctx.pdma, chip="P", element="E")
    out, received = np.empty_like(values), np.empty(size // chips, "f4")
    numpy_ring(values, out, received)
    np.testing.assert_allclose(all_reduce(ctx, x).array, out, atol=1e-5)
    compare(
        "all_reduce in HBM, f32",
        f"{values.nbytes / 2**20:.0f} MiB over {chips} chips",
        lambda: all_reduce(ctx, x),
        {"NumPy": lambda: numpy_ring(values, out, received)},
        target=2 if chips == 4 else None,
    )


PEAK = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("accel_emu", run_name="__main__")
"""


def peak(*arguments):
    status = subprocess.check_output([sys.executable, "-c", PEAK, *arguments], text=True)
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads host memory from /proc")
@pytest.mark.parametrize(("chips", "words"), [(1, 5), (4, 5), (1, 500), (4, 500)])
def test_peak_memory(report, chips, words):
    weights = Checkpoint(SMOL).file("model.safetensors").stat().st_size / 2**20
    cache = 30 * 2 * 3 * 64 * 2 * (words + 64) / 2**20
    idle = peak("--help")
    used = peak("generate", SMOL, "--prompt", " one" * words, "--chips", str(chips))
    ratio = (used - idle - cache) / weights
    report.notes.append(
        f"generate on {chips} after {words} tokens peaks at {used:.0f} MiB: the interpreter's "
        f"{idle:.0f}, the cache and {ratio:.2f}x the weights; target 2x {verdict(ratio < 2)}"
    )
