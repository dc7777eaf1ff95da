"""A tiny random model in a folder, and its logits in NumPy's float64."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import accel_emu as ae

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 259,
    "max_position_embeddings": 400,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "eos_token_id": 258,
}


def shapes(config):
    hidden, wide, heads = (
        config[n] for n in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head = config.get("head_dim", hidden // heads)
    yield "model.norm", (hidden,)
    for name in ["model.embed_tokens"] + ["lm_head"] * (not config["tie_word_embeddings"]):
        yield name, (config["vocab_size"], hidden)
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (heads * head, hidden),
        "self_attn.k_proj": (config["num_key_value_heads"] * head, hidden),
        "self_attn.v_proj": (config["num_key_value_heads"] * head, hidden),
        "self_attn.o_proj": (hidden, heads * head),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    for number in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{number}.{name}", shape) for name, shape in layer.items())


def save(folder, dtype=ae.bf16, shards=1, **changes):
    """Gives the configuration and the weights. Its tokens are bytes."""
    config, rng, weights = CONFIG | changes, np.random.default_rng(0), {}
    for name, shape in shapes(config):
        values = rng.standard_normal(shape) / shape[-1] ** 0.5 * 1.5 + (len(shape) == 1)
        weights[f"{name}.weight"] = values.astype(ae.bf16).astype(dtype)
    files = {
        name: f"model{f'-{at % shards}' * (shards > 1)}.safetensors"
        for at, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<user>", "<model>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return config, weights


def logits(config, weights, ids):
    """After each of the tokens."""
    w = {name.removesuffix(".weight"): values.astype("f8") for name, values in weights.items()}
    heads, count = config["num_attention_heads"], len(ids)

    def norm(x, name):
        return x * w[name] / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])

    def turned(x):
        first, second = np.split(x, 2, axis=-1)
        speeds = config["rope_theta"] ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
        speeds /= config.get("rope_scaling", {}).get("factor", 1)
        z = (first + 1j * second) * np.exp(1j * np.outer(range(count), speeds))[:, None]
        return np.concatenate([z.real, z.imag], axis=-1)

    x = w["model.embed_tokens"][ids]
    for at in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        h = norm(x, f"{at}.input_layernorm")
        q = (h @ w[f"{at}.self_attn.q_proj"].T).reshape(count, heads, -1)
        k, v = ((h @ w[f"{at}.self_attn.{n}_proj"].T).reshape(count, -1, q.shape[2]) for n in "kv")
        k, v = (each.repeat(heads // each.shape[1], axis=1) for each in (k, v))
        powers = np.tril(
            np.exp(np.einsum("thd,shd->hts", turned(q), turned(k)) / q.shape[2] ** 0.5)
        )
        mixed = np.einsum("hts,shd->thd", powers / powers.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(count, -1) @ w[f"{at}.self_attn.o_proj"].T
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (h @ w[f"{at}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{at}.mlp.down_proj"].T
    return norm(x, "model.norm") @ w.get("lm_head", w["model.embed_tokens"]).T
