"""Cuts a checkpoint over the chips, pads it with zeros, and puts it in HBM.

Axes, for one chip: `H` hidden; `C` KV heads; `J` the queries of a KV head, then its key and its
value; `D` a head, which is `Half, Dh`; `I` intermediate; `V` vocabulary; `S` the cache's positions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import accel_emu as ae
from accel_emu.workloads.checkpoints import Checkpoint
from accel_emu.workloads.llama.config import Config


def _rounded(size: int, multiple: int) -> int:
    return size + -size % multiple


class Sizes:
    """A chip's share of a model. It is hashed by identity, as an argument of a replay."""

    def __init__(self, config: Config, chips: int, positions: int) -> None:
        self.hidden, self.epsilon, self.head = config.hidden, config.epsilon, config.head
        self.group, self.words = config.heads // config.kv_heads, -(-config.vocabulary // chips)
        kv, head = -(-config.kv_heads // chips), _rounded(config.head, 32)
        self.axes = {
            "P": chips, "H": _rounded(config.hidden, 32), "C": kv, "G": self.group,
            "J": self.group + 2, "D": head, "Half": 2, "Out": 2, "Dh": head // 2,
            "QKV": kv * (self.group + 2) * head, "Heads": kv * self.group,
            "A": kv * self.group * head, "I": _rounded(-(-config.intermediate // chips), 32),
            "V": _rounded(self.words + 2, 8), "S": positions,
        }  # fmt: skip
        self.axes["Up"] = 2 * self.axes["I"]

    def hbm_bytes(self, config: Config) -> int:
        n = self.axes
        layer = n["H"] * (n["QKV"] + n["A"] + 3 * n["I"] + 4) + 2 * n["C"] * n["D"] * n["S"]
        return 2 * (config.layers * layer + (2 - config.is_tied) * n["V"] * n["H"])


class Layer(NamedTuple):
    attention_norm: ae.HbmTensor
    qkv: ae.HbmTensor
    attention_out: ae.HbmTensor
    mlp_norm: ae.HbmTensor
    gate_and_up: ae.HbmTensor
    down: ae.HbmTensor
    keys: ae.HbmTensor
    values: ae.HbmTensor


class Weights:
    def __init__(
        self, ctx: ae.Context, files: Checkpoint, config: Config, sizes: Sizes,
        progress: Callable[[int, int], None],
    ) -> None:  # fmt: skip
        self._ctx, self._files, self._config, self._sizes = ctx, files, config, sizes
        self._m = ae.axes(**sizes.axes)
        progress(0, config.layers + 1)
        self.embedding = self._vocabulary("model.embed_tokens")
        is_tied = config.is_tied and not (ctx.backend.has_values and self._has_own_head())
        self.unembedding = self.embedding if is_tied else self._vocabulary("lm_head")
        self.norm = self._norm("model.norm")
        self.rotations = self._upload(self._rotations, "S, Half, Out, Dh", dtype=ae.f32)
        self.positions = self._upload(lambda: np.arange(sizes.axes["S"]), "S", dtype=ae.i32)
        self.first_words = self._upload(
            lambda: np.arange(ctx.chips) * sizes.words - 1, "P", "1", ae.i32
        )
        self.layers: list[Layer] = []
        for number in range(config.layers):
            progress(number + 1, config.layers + 1)
            self.layers.append(self._layer(f"model.layers.{number}"))
        progress(config.layers + 1, config.layers + 1)

    def _has_own_head(self) -> bool:
        """Whatever the settings say, transformers uses one that differs from the embedding."""
        names, shape = (
            ("lm_head", "model.embed_tokens"),
            (self._config.vocabulary, self._config.hidden),
        )
        tables = (self._files.tensor(f"{name}.weight", *shape) for name in names)
        return self._files.has("lm_head.weight") and not all(map(np.array_equal, *tables))

    def _upload(
        self, values: Callable[[], NDArray[Any]], host: str, element: str | None = None,
        dtype: Any = ae.bf16,
    ) -> ae.HbmTensor:  # fmt: skip
        """A back end with no values reads no weights."""
        ctx, stored = self._ctx, self._m(element or host.removeprefix("P, "))
        if not ctx.backend.has_values:
            return ae.HbmTensor.new(ctx, dtype, chip="P", element=stored)
        tensor = ae.HostTensor(values().astype(dtype, copy=False), self._m(host))
        return tensor.to_hbm(ctx.pdma, chip="P", element=stored)

    def _padded(self, array: NDArray[Any], *shape: int, dtype: Any = ae.bf16) -> NDArray[Any]:
        if array.shape == shape and array.dtype == dtype:
            return array
        padded = np.zeros(shape, dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def _norm(self, name: str) -> ae.HbmTensor:
        def scales() -> NDArray[Any]:
            given = self._files.tensor(f"{name}.weight", self._config.hidden)
            return self._padded(given, self._sizes.axes["H"], dtype=ae.f32)

        return self._upload(scales, "H", dtype=ae.f32)

    def _vocabulary(self, name: str) -> ae.HbmTensor:
        return self._upload(partial(self._shards, name), "P, V, H")

    def _shards(self, name: str) -> NDArray[Any]:
        """A chip's words lie between rows of zeros, which stand for the other chips' words."""
        config, n, words = self._config, self._sizes.axes, self._sizes.words
        table = self._files.tensor(f"{name}.weight", config.vocabulary, config.hidden)
        shards = np.zeros((n["P"], n["V"], n["H"]), ae.bf16)
        for chip, shard in enumerate(shards):
            own = table[chip * words : (chip + 1) * words]
            shard[1 : 1 + len(own), : config.hidden] = own
        return shards

    def _rotations(self) -> NDArray[Any]:
        """For each position, what each half of a head adds to each half of the result."""
        n = self._sizes.axes
        angles = np.outer(np.arange(n["S"]), self._config.frequencies)
        cos, sin = np.cos(angles), np.sin(angles)
        table = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1, 3)
        return self._padded(table, n["S"], 2, 2, n["Dh"], dtype=ae.f32)

    def _layer(self, prefix: str) -> Layer:
        config, n, group = self._config, self._sizes.axes, self._sizes.group
        chips, hidden, wide = n["P"], config.hidden, config.intermediate

        def read(name: str, *shape: int) -> NDArray[Any]:
            return np.asarray(self._files.tensor(f"{prefix}.{name}_proj.weight", *shape))

        def by_heads(name: str, count: int) -> NDArray[Any]:
            rows = config.kv_heads * count * config.head
            weights = read(name, hidden, rows).T if name.endswith("o") else read(name, rows, hidden)
            halves = weights.reshape(config.kv_heads, count, 2, config.head // 2, hidden)
            return self._padded(halves, chips * n["C"], count, 2, n["Dh"], n["H"])

        def by_columns(weights: NDArray[Any]) -> NDArray[Any]:
            return self._padded(weights, chips * n["I"], n["H"]).reshape(chips, n["I"], n["H"])

        def qkv() -> NDArray[Any]:
            parts = [by_heads(f"self_attn.{name}", group if name == "q" else 1) for name in "qkv"]
            return np.concatenate(parts, axis=1).reshape(chips, n["QKV"], n["H"])

        def out() -> NDArray[Any]:
            return by_heads("self_attn.o", group).reshape(chips, n["A"], n["H"])

        def up() -> NDArray[Any]:
            parts = [by_columns(read(f"mlp.{name}", wide, hidden)) for name in ("gate", "up")]
            return np.concatenate(parts, axis=1)

        empty = partial(np.zeros, chips * n["C"] * n["S"] * n["D"], ae.bf16)
        return Layer(
            self._norm(f"{prefix}.input_layernorm"),
            self._upload(qkv, "P, QKV, H"),
            self._upload(out, "P, A, H", "H, A"),
            self._norm(f"{prefix}.post_attention_layernorm"),
            self._upload(up, "P, Up, H"),
            self._upload(lambda: by_columns(read("mlp.down", hidden, wide).T), "P, I, H", "H, I"),
            self._upload(empty, "P, C, S, D"),
            self._upload(empty, "P, C, D, S"),
        )
