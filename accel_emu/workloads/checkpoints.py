"""A model's files, in a folder or on the Hugging Face hub."""

import difflib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import accel_emu as ae

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """Files are downloaded as they are asked for."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name, self._is_folder = str(model), os.path.isdir(model)
        self._paths: dict[str, Path] = {}
        if not self._is_folder and (self.name.startswith((".", "/", "~")) or os.path.exists(model)):
            raise ae.ArgumentError(f"{model} is not a folder")

    def file(self, name: str) -> Path:
        if name not in self._paths:
            self._paths[name] = self._fetch(name)
        return self._paths[name]

    def _fetch(self, name: str) -> Path:
        if self._is_folder:
            if not (path := Path(self.name, name)).is_file():
                raise ae.ArgumentError(f"{self.name} has no {name}")
            return path
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name))
        except errors.LocalEntryNotFoundError:
            cause = "the hub cannot be reached or does not have it, and it is not in the cache"
        except errors.GatedRepoError:
            cause = "it is gated; accept its terms on the hub, and log in"
        except errors.RepositoryNotFoundError:
            cause = "there is no such folder, and the hub has no such public model"
        except Exception as error:  # the HTTP library's own errors have no stable base
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ae.ArgumentError(f"cannot get {name} of {self.name}: {cause}")

    def optional(self, name: str) -> Path | None:
        try:
            return self.file(name)
        except ae.ArgumentError:
            return None

    def settings(self, name: str, is_optional: bool = False) -> dict[str, Any]:
        path = self.optional(name) if is_optional else self.file(name)
        try:
            settings = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise ae.ArgumentError(f"cannot read {path}: {error}") from None
        if not isinstance(settings, dict):
            raise ae.ArgumentError(f"{path} holds no JSON object")
        return settings

    @cached_property
    def _shards(self) -> dict[str, str] | None:
        """A single file wins over an index, as it does in transformers."""
        shards: dict[str, str] | None = self.settings(_INDEX, is_optional=True).get("weight_map")
        return None if shards is None or self.optional(_WEIGHTS) else shards

    def has(self, tensor: str) -> bool:
        if self._shards is not None:
            return tensor in self._shards
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path := self.file(_WEIGHTS), "numpy") as file:
                return tensor in set(file.keys())
        except SafetensorError as error:
            raise ae.ArgumentError(f"cannot read {path}: {error}") from None

    def holding(self, tensor: str) -> Path:
        """The safetensors file that should hold a tensor."""
        if self._shards is not None and tensor not in self._shards:
            nearest = ", ".join(difflib.get_close_matches(tensor, self._shards, cutoff=0))
            raise ae.ArgumentError(
                f"{self.name} has no tensor {tensor!r}; nearest of {len(self._shards)}: {nearest}"
            )
        name = _WEIGHTS if self._shards is None else self._shards[tensor]
        return self.file(name)

    def tensor(self, name: str, *shape: int) -> Any:
        """A memory map of a tensor of floats, which must have this shape."""
        m = ae.axes(**{f"D{index}": size for index, size in enumerate(shape)})
        try:
            tensor = ae.HostTensor.from_safetensors(self.holding(name), name, m(", ".join(m.sizes)))
        except ae.MappingError as error:
            raise ae.ArgumentError(
                f"{name} of {self.name} has the wrong shape: {error.message}"
            ) from None
        if tensor.dtype not in (ae.bf16, ae.f16, ae.f32):
            raise ae.ArgumentError(
                f"{name} holds {tensor.dtype}; only bf16, f16 and f32 are supported"
            )
        return tensor.numpy()
