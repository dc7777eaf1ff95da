"""Tiny random models, from Python and from the command line."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

import accel_emu as ae
from accel_emu.cli.main import app
from accel_emu.workloads import Llama

import llama_oracle
from helpers import refused

IDS = np.random.default_rng(0).integers(0, 259, 300)
ROUNDING = 0.1  # of bf16 activations, where the logits' deviation is 1.5


def check(ctx, folder, feeds, **changes):
    exact = llama_oracle.logits(*llama_oracle.save(folder, **changes), IDS[: sum(feeds)])
    model = Llama(ctx, folder, sum(feeds))
    for count in feeds:
        ours = model.feed(IDS[model.position :][:count])
        np.testing.assert_allclose(ours, exact[model.position - 1], atol=ROUNDING)
    return model


@pytest.mark.parametrize("chips", [1, 2, 3, 4])
def test_prefill_and_decode(tmp_path, chips):
    check(ae.Context(chips, backend="cpu"), tmp_path, [1, 20, 105, 1, 1, 1, 1])


def test_on_each_back_end(tmp_path, backend):
    check(ae.Context(2, backend=backend), tmp_path, [1, 1, 1, 1], num_hidden_layers=1)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": ae.f16, "shards": 3, "tie_word_embeddings": False},
        {"dtype": ae.f32, "head_dim": 40, "num_key_value_heads": 1},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "num_key_value_heads": 6},
        {"intermediate_size": 9000, "num_hidden_layers": 1},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_other_checkpoints(tmp_path, changes):
    check(ae.Context(2, backend="cpu"), tmp_path, [290, 1], **changes)


def test_a_checkpoint_is_read_as_transformers_reads_it(tmp_path):
    config, weights = llama_oracle.save(tmp_path, tie_word_embeddings=False)
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"stale": "gone"}}')
    ours = Llama(ae.Context(), tmp_path, 3).feed(IDS[:3])
    np.testing.assert_allclose(
        ours, llama_oracle.logits(config, weights, IDS[:3])[-1], atol=ROUNDING
    )


def test_the_host_sends_only_tokens_and_gets_only_logits(tmp_path):
    model = check(ctx := ae.Context(backend="cpu"), tmp_path, [1, 1, 1])
    model.position = 2
    ctx.trace.clear()
    model.feed([5])
    assert (ctx.trace.bytes_moved["host -> HBM"], ctx.trace.bytes_moved["HBM -> host"]) == (
        4,
        264 * 4,
    )
    for message, ids in [
        ("pass the length of 3", [1]),
        ("tokens 0 to 258", [259]),
        ("at least one", []),
    ]:
        with refused(ae.ArgumentError, message, ctx):
            model.feed(ids)


def test_a_model_that_is_too_large(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(llama_oracle.CONFIG | {"hidden_size": 3 << 16})
    )
    with refused(ae.CapacityError, "on each of 2 chips, but a chip's HBM holds 48 GiB"):
        Llama(ae.Context(2, backend="cpu"), tmp_path)


def generate(folder, *options):
    return CliRunner().invoke(app, ["generate", str(folder), "--backend", "cpu", *options])


def test_the_command_is_greedy_and_streams_the_same_text(tmp_path):
    model = llama_oracle.save(tmp_path)
    options = "--prompt", "héllo", "--chips", "2", "--max-new-tokens", "12"
    result = json.loads(generate(tmp_path, *options, "--json").stdout)
    assert list(result) == ["prompt_ids", "token_ids", "text", "tokens_per_second"]
    prompt, new, text, rate = result.values()
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert (prompt, len(new), text) == (tokenizer.encode("héllo").ids, 12, tokenizer.decode(new))
    exact = llama_oracle.logits(*model, prompt + new)[len(prompt) - 1 : -1]
    assert (exact.max(axis=1) - exact[range(12), new] < ROUNDING).all() and rate > 0
    assert generate(tmp_path, *options).stdout_bytes.decode() == text + "\n"
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [new[0], 999]}))
    assert json.loads(generate(tmp_path, *options, "--json").stdout)["token_ids"] == new[:1]
    sampled = (
        generate(tmp_path, *options, "--temperature", "9", "--seed", n).stdout for n in "112"
    )
    assert next(sampled) == (second := next(sampled)) and second != next(sampled)


def test_a_chat_prompt_stays_text_in_its_template(tmp_path):
    llama_oracle.save(tmp_path)
    template = (
        "{{ bos_token }}{{ messages[0].content }}{%- generation %}"
        "{% if add_generation_prompt %}{{ pad_token }}{% endif %}{% endgeneration %}"
    )
    settings = {"chat_template": template, "bos_token": {"content": "<user>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<model>"}')
    result = generate(tmp_path, "--prompt", "{{ 1 }}", "--chat", "--json", "--max-new-tokens", "1")
    first, *letters, last = json.loads(result.stdout)["prompt_ids"]
    assert (first, len(letters), last) == (256, 7, 257)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gpt2"}, [], "model_type is 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, [], "architectures is"),
        ({"attention_bias": True}, [], "attention_bias is True"),
        ({"hidden_act": "gelu"}, [], "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, [], "rope_type is 'yarn'"),
        ({"quantization_config": {"bits": 4}}, [], "quantization_config is"),
        ({"num_key_value_heads": 4}, [], "must divide the 6"),
        ({"hidden_size": "72"}, [], "hidden_size is '72'"),
        ({"eos_token_id": [[1]]}, [], "eos_token_id is [[1]]"),
        ({}, ["--prompt", ""], "the prompt is empty"),
        ({}, ["--prompt", "x" * 400], "has 400 tokens, but the model's context length is 400"),
        ({}, ["--chat"], "has no chat template"),
        ({}, [], "has no model.safetensors"),
    ],
)
def test_refusals_come_before_the_weights(tmp_path, changes, options, message):
    llama_oracle.save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "config.json").write_text(json.dumps(llama_oracle.CONFIG | changes))
    result = generate(tmp_path, "--prompt", "x", "--json", *options)
    assert isinstance(result.exception, ae.ArgumentError) and message in result.exception.message
    assert not result.stdout


def test_weights_that_do_not_match_their_configuration(tmp_path):
    config, _ = llama_oracle.save(tmp_path)
    for changes, message in [
        ({"intermediate_size": 96}, "wrong shape"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with refused(ae.ArgumentError, message):
            Llama(ae.Context(backend="cpu"), tmp_path)


def test_a_missing_network_gets_one_line(tmp_path):
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    command = [sys.executable, "-m", "accel_emu", "generate", "some/model", "--prompt", "x"]
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "cannot get config.json of some/model: the hub cannot be reached" in result.stderr
