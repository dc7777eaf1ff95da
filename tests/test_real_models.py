"""Each model must be as close to PyTorch's f32 run as PyTorch's own bf16 run is."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import accel_emu as ae
from accel_emu.workloads import Checkpoint, Llama
from accel_emu.workloads.llama.text import Text

import llama_oracle
import references
from references import RESNET, SMOL

pytestmark = pytest.mark.network
ROOT = Path(__file__).parents[1]
QUESTION = "Why is the sky blue, and why are sunsets red?"


def in_both_types(run):
    import torch

    with torch.inference_mode():
        return [run(torch, dtype).float().numpy() for dtype in (torch.float32, torch.bfloat16)]


def assert_as_close(ours, exact, rough):
    error = abs(rough - exact).max()
    assert abs(ours - exact).max() <= error
    assert np.linalg.norm(ours - exact) <= np.linalg.norm(rough - exact)
    second, first = np.sort(exact)[:, -2:].T
    is_clear = first - second > error
    assert is_clear.any()
    assert (ours.argmax(axis=1) == exact.argmax(axis=1))[is_clear].all()


def language_logits(name, ids):
    return in_both_types(
        lambda torch, dtype: references.language_model(name, dtype)(torch.tensor([ids])).logits[0]
    )


@pytest.fixture(scope="module")
def passage():
    ids = Text(Checkpoint(SMOL)).encode((ROOT / "docs" / "checker.md").read_text())[:340]
    return ids, *language_logits(SMOL, ids)


@pytest.mark.parametrize("chips", [1, 2, 4])
def test_smollm2(passage, chips):
    ids, exact, rough = passage
    model, ours, ends = (
        Llama(ae.Context(chips), SMOL, len(ids)),
        [],
        [*range(1, 21), 300, *range(301, 341)],
    )
    for end in ends:
        ours.append(model.feed(ids[model.position : end]))
    assert_as_close(np.stack(ours), *(each[np.array(ends) - 1] for each in (exact, rough)))


def test_the_command_chats_as_transformers_does():
    import transformers

    command = [
        "generate",
        SMOL,
        "--prompt",
        QUESTION,
        "--chat",
        "--chips",
        "4",
        "--json",
        "--max-new-tokens",
        "24",
    ]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "accel_emu", *command]))
    tokenizer, (prompt, new, text, _) = (
        transformers.AutoTokenizer.from_pretrained(SMOL),
        result.values(),
    )
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    )
    assert (prompt, text) == (chat["input_ids"], tokenizer.decode(new, skip_special_tokens=True))
    exact, rough = (each[len(prompt) - 1 : -1] for each in language_logits(SMOL, prompt + new))
    assert (exact.max(axis=1) - exact[range(len(new)), new] <= abs(rough - exact).max()).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ],
    ids=["mistral", "llama3"],
)
def test_the_familys_other_settings(tmp_path, changes):
    llama_oracle.save(tmp_path, **changes)
    ids, model = list(range(100, 200)), Llama(ae.Context(), tmp_path)
    assert_as_close(np.stack([model.feed([each]) for each in ids]), *language_logits(tmp_path, ids))


@pytest.mark.parametrize("chips", [1, 2, 4])
def test_resnet(tmp_path, chips):
    from PIL import Image

    example, y, x = runpy.run_path(str(ROOT / "examples/models/resnet.py")), *np.indices((300, 400))
    patterns = [
        (x // 25 + y // 25) % 2,
        np.sin(np.hypot(x - 200, y - 150) / 4) > 0,
        (x % 20 < 3) | (y % 60 < 3),
    ]
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for pattern, path in zip(patterns, paths):
        Image.fromarray((pattern[..., None] * [250, 200, 90]).astype("u1")).save(path)
    images, ctx = np.stack([*map(example["read_image"], paths)]), ae.Context(chips)
    layers = example["load"](ctx, Checkpoint(RESNET))
    example["classify"](ctx, layers, -images)
    ours = example["classify"](ctx, layers, images)
    assert_as_close(
        ours,
        *in_both_types(
            lambda torch, dtype: references.resnet().to(dtype)(torch.tensor(images).to(dtype))
        ),
    )
    if chips == 1:
        lines = subprocess.check_output([sys.executable, example["__file__"], paths[0]], text=True)
        assert int(lines.splitlines()[1].split()[1]) == ours[0].argmax()
