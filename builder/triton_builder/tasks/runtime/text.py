"""Turns texts into tokens and back."""

import datetime
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jinja2.sandbox
from tokenizers import Tokenizer

from .interfaces import TOKENIZER, BadRequest, Settings
from .utf8 import CLEANED, cleaned_up


class Vocabulary:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._tokenizer, self._settings = Tokenizer.from_file(str(folder / TOKENIZER)), settings
        # A template is part of a downloaded model, so it runs in the sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        self._template = environment.from_string(text) if (text := settings["chat_template"]) else None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, text: str, system: str) -> list[int]:
        if self._template is None:
            raise BadRequest("this model has no chat template; leave out chat and system_prompt")
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
        variables = {"tools": None, "documents": None, **self._settings["special_tokens"]}
        prompt = self._template.render(messages=messages, add_generation_prompt=True, **variables)
        return list(self._tokenizer.encode(prompt, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return cleaned_up(text) if self._settings["cleans_up"] else text

    def settled(self, text: str, stops: Sequence[str]) -> str:
        """Returns the start of a text that no further token can change or turn into a stop string."""
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character whose other bytes are still to come
        open_ends = [*stops, *(CLEANED if self._settings["cleans_up"] else ())]
        held = (size for end in open_ends for size in range(1, len(end)) if text.endswith(end[:size]))
        return text[: len(text) - max(held, default=0)]


def _refuse(message: str) -> NoReturn:
    raise BadRequest(f"the chat template refuses it: {message}")


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
