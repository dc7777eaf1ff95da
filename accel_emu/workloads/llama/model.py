"""A model on the chips, with its KV cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import accel_emu as ae
from accel_emu.workloads.checkpoints import Checkpoint
from accel_emu.workloads.llama import kernels
from accel_emu.workloads.llama.config import Config
from accel_emu.workloads.llama.weights import Sizes, Weights

_BLOCKS = (1, 4, 16, 32, 64, 128, 256)  # the numbers of tokens that are fed at once
MOST_TOKENS = 32768  # beyond which a row of scores outgrows a slice


def _visible(positions: int) -> int:
    """Each of these lengths is recorded once, so there are few."""
    return positions + -positions % max(128, 1 << positions.bit_length() >> 3)


def planned(ctx: ae.Context, config: Config, length: int) -> Sizes:
    """A chip's share of a model for so many tokens, if it fits."""
    if not 1 <= length <= min(config.context_length, MOST_TOKENS):
        limit = f"the model's context length is {config.context_length:,}"
        limit += f", and at most {MOST_TOKENS:,} are supported" * (
            config.context_length > MOST_TOKENS
        )
        raise ae.ArgumentError(f"there is no room for {length:,} tokens: {limit}")
    sizes = Sizes(config, ctx.chips, _visible(length + _BLOCKS[-1] - 1))
    if (needed := sizes.hbm_bytes(config)) > ctx.spec.hbm_bytes:
        raise ae.CapacityError(
            f"the model and its cache need {needed / 2**30:.3g} GiB on each of {ctx.chips} chips, "
            f"but a chip's HBM holds {ctx.spec.hbm_bytes / 2**30:.3g} GiB; use more chips",
            needed=needed,
            capacity=ctx.spec.hbm_bytes,
        )
    return sizes


class Llama:
    """A model from a hub name or a folder, with room for `length` tokens.

    `progress(done, total)` is called as it loads.
    """

    def __init__(
        self,
        ctx: ae.Context,
        model: str | os.PathLike[str] | Checkpoint,
        length: int = 1024,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        files = model if isinstance(model, Checkpoint) else Checkpoint(model)
        self.config = Config.of(files.settings("config.json"))
        self.ctx, self.length = ctx, min(length, self.config.context_length)
        self.position = 0  # the tokens in the cache; lower it to forget the later ones
        self._sizes = sizes = planned(ctx, self.config, self.length)
        self._weights = Weights(ctx, files, self.config, sizes, progress)
        self._tokens = cache(lambda count, visible: kernels.Tokens(ctx, sizes, count, visible))

    def feed(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Adds tokens to the cache, and gives the logits of the next."""
        shards = self.run(ids).to_host(self.ctx.pdma, element="P, V").numpy()
        return shards[:, 1 : 1 + self._sizes.words].reshape(-1)[: self.config.vocabulary]

    def run(self, ids: Sequence[int]) -> ae.HbmTensor:
        """As `feed`, but the logits stay on the chips, so it also serves `backend="timing"`."""
        given, weights = self._checked(ids), self._weights
        blocks = [count for count in _BLOCKS if count <= max(self.ctx.spec.slice_counts)]
        for start in range(0, len(given), blocks[-1]):
            some = given[start : start + blocks[-1]]
            count = next(each for each in blocks if each >= len(some))
            tokens = self._tokens(count, _visible(self.position + count))
            padded = ae.HostTensor(np.resize(some, count), tokens.m("T"))
            on_chips = padded.to_hbm(self.ctx.pdma, chip="P", element="T")
            x = kernels.embed(tokens, on_chips, weights.embedding, weights.first_words)
            mask = kernels.causal_mask(tokens, weights.positions, self.position)
            for layer in weights.layers:
                x = kernels.transform(tokens, x, layer, weights.rotations, mask, self.position)
            self.position += len(some)
        return kernels.logits(tokens, x, weights.norm, weights.unembedding, len(some) - 1)

    def _checked(self, ids: Sequence[int]) -> NDArray[Any]:
        given, words = np.asarray(ids), self.config.vocabulary
        if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
            raise ae.ArgumentError("a model is fed a list of at least one token's number")
        if not 0 <= given.min() <= given.max() < words:
            raise ae.ArgumentError(
                f"the model has tokens 0 to {words - 1}, not {given.min()} to {given.max()}"
            )
        if not 0 <= self.position <= self.length - len(given):
            raise ae.ArgumentError(
                f"{len(given):,} tokens after {self.position:,} pass the length of {self.length:,}"
            )
        return given.astype(ae.i32)

    def generate(
        self, ids: Sequence[int], pick: Callable[[NDArray[np.float32]], Any] = np.argmax
    ) -> Iterator[int]:
        """The tokens that follow these, until the cache is full. The default is greedy."""
        while True:
            yield (token := int(pick(self.feed(ids))))
            if self.position == self.length:
                return
            ids = [token]
