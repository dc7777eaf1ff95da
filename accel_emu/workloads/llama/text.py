"""Text to tokens and back, as a checkpoint's own files say."""

import datetime
import json
import re
from typing import Any, NoReturn

import accel_emu as ae
from accel_emu.workloads.checkpoints import Checkpoint


class Text:
    def __init__(self, files: Checkpoint) -> None:
        from tokenizers import Tokenizer

        self._files, path = files, files.file("tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ae.ArgumentError(f"cannot read {path}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def stop_ids(self) -> set[Any]:
        settings = self._files.settings("generation_config.json", is_optional=True)
        ids = settings.get("eos_token_id", self._files.settings("config.json").get("eos_token_id"))
        ids = ids if isinstance(ids, list) else [ids]
        if not all(isinstance(each, int | None) for each in ids):
            raise ae.ArgumentError(f"the model's eos_token_id is {ids}, and not a list of numbers")
        return set(ids)

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        if not prompt:
            raise ae.ArgumentError("the prompt is empty")
        if prompt != prompt.encode(errors="replace").decode():
            raise ae.ArgumentError("the prompt is not valid UTF-8")
        text = self._as_chat(prompt) if chat else prompt
        if not (ids := list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)):
            raise ae.ArgumentError("the prompt is empty, once the tokenizer has read it")
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def after(self, prompt: list[int], new: list[int]) -> str:
        """The text that tokens add. Decoded alone, some would lose the space before them."""
        before, whole = self.decode(prompt[-8:]), self.decode(prompt[-8:] + new)
        return whole[len(before) :] if whole.startswith(before) else self.decode(new)

    def _as_chat(self, prompt: str) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        settings = self._files.settings("tokenizer_config.json", is_optional=True)
        path = self._files.optional("chat_template.jinja")
        template = path.read_text("utf-8") if path else settings.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        if not isinstance(template, str):
            raise ae.ArgumentError(f"{self._files.name} has no chat template; leave --chat out")

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        special = self._files.settings("special_tokens_map.json", is_optional=True)
        names: dict[str, Any] = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in [*special.items(), *settings.items()]
            if name.endswith("_token") and token
        }
        names |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        names |= {"tools": None, "documents": None, "add_generation_prompt": True}
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **options: json.dumps(x, ensure_ascii=False, **options)
        # These tags only mark the assistant's text for training.
        template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
        try:
            return jinja.from_string(template).render(
                names, messages=[{"role": "user", "content": prompt}]
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise ae.ArgumentError(
                f"the chat template of {self._files.name} fails: {error}"
            ) from None
