"""The settings of a model, of which every one that would change its results is checked."""

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

import accel_emu as ae

_FAMILIES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
_ONLY = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "auto_map": None,
}


def _refuse(setting: str, value: Any, supported: str) -> NoReturn:
    raise ae.ArgumentError(
        f"the model's {setting} is {value!r}, which is not supported; {supported}"
    )


def _number(settings: dict[str, Any], name: str, default: Any = None, kind: Any = int) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < math.inf:
        _refuse(name, value, "it must be a positive number")
    return value


def _frequencies(settings: dict[str, Any], head: int) -> NDArray[np.float64]:
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict) or given.get("partial_rotary_factor", 1) != 1:
        _refuse("rope_scaling", given, "every dimension of a head must rotate")
    rope = {"rope_theta": settings.get("rope_theta")} | given
    plain = _number(rope, "rope_theta", 10000, float) ** (-np.arange(0, head, 2) / head)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3"):
        _refuse("rope_type", kind, "default, linear and llama3 are")
    scaled = plain / (1 if kind == "default" else _number(rope, "factor", None, float))
    if kind == "llama3":
        low, high = (_number(rope, f"{end}_freq_factor", None, float) for end in ("low", "high"))
        turns = plain * _number(rope, "original_max_position_embeddings") / (2 * math.pi)
        scaled += (plain - scaled) * np.interp(turns, [low, high], [0, 1])
    return np.asarray(scaled)


class Config(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    heads: int
    kv_heads: int
    head: int  # its size
    epsilon: float
    frequencies: NDArray[np.float64]
    context_length: int  # or the sliding window, if that is shorter
    is_tied: bool

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Config":
        """From the contents of `config.json`."""
        family, names = settings.get("model_type"), settings.get("architectures")
        if not isinstance(family, str) or family not in _FAMILIES:
            _refuse("model_type", family, f"{' and '.join(_FAMILIES)} are")
        if names and names != [_FAMILIES[family]]:
            _refuse("architectures", names, f"{_FAMILIES[family]} is")
        for name, value in _ONLY.items():
            if settings.get(name) not in (None, value):
                _refuse(name, settings[name], f"only {value!r} is")
        hidden, heads = _number(settings, "hidden_size"), _number(settings, "num_attention_heads")
        is_mistral = family == "mistral"
        kv_default = 8 if is_mistral and "num_key_value_heads" not in settings else heads
        kv_heads = _number(settings, "num_key_value_heads", kv_default)
        if heads % kv_heads:
            _refuse("num_key_value_heads", kv_heads, f"it must divide the {heads} attention heads")
        if (head := _number(settings, "head_dim", hidden // heads)) % 2:
            _refuse("head_dim", head, "it must be even")
        length = _number(settings, "max_position_embeddings", 131072 if is_mistral else 2048)
        if is_mistral and settings.get("sliding_window", 4096):
            length = min(length, _number(settings, "sliding_window", 4096))  # so it never slides
        return cls(
            _number(settings, "num_hidden_layers"),
            hidden,
            _number(settings, "intermediate_size"),
            _number(settings, "vocab_size"),
            heads,
            kv_heads,
            head,
            float(_number(settings, "rms_norm_eps", 1e-6, float)),
            _frequencies(settings, head),
            length,
            bool(settings.get("tie_word_embeddings")),
        )
