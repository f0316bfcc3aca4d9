"""Tokenizes a text, or a query with a text, as sentence-transformers or a pipeline would."""

import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .folder import load_settings, load_tokenizer
from .interfaces import Array, Arrays, BadRequest, OutsideDims, Row
from .long_texts import shortened
from .request import Usage
from .rows import text_in


@dataclass(frozen=True)
class TextSettings:
    min_tokens: int  # the min, max and step of the model's length dim
    max_tokens: int
    step: int
    padding_values: dict[str, int]
    options: dict[str, Any] = field(default_factory=dict)  # for the tokenizer, such as `truncation`
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str = ""
    prompt_lengths: dict[str, int] = field(default_factory=dict)  # the tokens that pooling may leave out, by name
    chat_format: str = ""  # "flat" or "structured" if texts go through the chat template
    chat_options: dict[str, Any] = field(default_factory=dict)
    restores_suffix: bool = True  # whether a chat that was cut still ends as its template does


class Reader:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = load_tokenizer(folder)
        self._settings = load_settings(folder, TextSettings)
        self._template_suffix = functools.cache(self._find_template_suffix)

    def read(self, row: Row, usage: Usage) -> Iterator[Arrays]:
        settings = self._settings
        prompt_name = self._prompt_name(row)
        prompt = settings.prompts.get(prompt_name, "")
        whole = [text_in(row, name) for name in ("query", "text") if name in row]
        texts = shortened(whole, self.tokenizer, settings.max_tokens)
        encoding = self._encode_chat(prompt, texts) if settings.chat_format else self._encode(prompt, texts)
        features = {name: np.array(values[0], np.int64) for name, values in encoding.items()}
        count = len(features["input_ids"])
        if not count:
            raise OutsideDims("text has no tokens")
        if count > settings.max_tokens:
            found = count if texts == whole else f"at least {count}"
            raise OutsideDims(
                f"text has {found} tokens, and this model takes at most {settings.max_tokens}; "
                "shorten it, or build the task with truncate: true"
            )
        # A tokenizer leaves these out where the model's own default is meant.
        features.setdefault("attention_mask", np.ones(count, np.int64))
        features.setdefault("token_type_ids", np.zeros(count, np.int64))
        padded = padded_to_dim(features, settings, self.tokenizer.padding_side)
        usage.input_tokens += int(features["attention_mask"].sum())
        yield padded | {"prompt_length": np.array([settings.prompt_lengths.get(prompt_name, 0)])}

    def _prompt_name(self, row: Row) -> str:
        prompts = self._settings.prompts
        name = text_in(row, "prompt_name") or self._settings.default_prompt_name
        if name and name not in prompts:
            known = ", ".join(prompts) or "it has none"
            raise BadRequest(f"prompt_name {name!r:.40} is not among this model's: {known}")
        return name

    def _encode(self, prompt: str, texts: list[str]) -> Any:
        batches = [[prompt + texts[0]], *([text] for text in texts[1:])]
        return self.tokenizer(*batches, **self._settings.options)

    def _encode_chat(self, prompt: str, texts: list[str]) -> Any:
        options = self._settings.options
        encoding = self.tokenizer([self._rendered(prompt, texts)], **{"add_special_tokens": False} | options)
        (ids,) = encoding["input_ids"]
        limit = options.get("max_length") or self.tokenizer.model_max_length
        is_padded = 0 in encoding.get("attention_mask", [[]])[0]
        if self._settings.restores_suffix and len(ids) >= limit and not is_padded:
            suffix = self._template_suffix(prompt, len(texts))[-len(ids) :]
            ids[len(ids) - len(suffix) :] = suffix
        return encoding

    def _rendered(self, prompt: str, texts: list[str]) -> str:
        roles = ["query", "document"] if len(texts) == 2 else ["user"]
        turns = list(zip(roles, texts, strict=True))
        if prompt:
            turns.insert(0, ("system", prompt))
        is_flat = self._settings.chat_format == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]} for role, text in turns
        ]
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **self._settings.chat_options))

    def _find_template_suffix(self, prompt: str, count: int) -> list[int]:
        """Returns the tokens after the last text, which are those that two chats of other texts both end with."""
        chats = [self._rendered(prompt, [filler] * count) for filler in ("a", "5 6 7")]
        backwards = [self.tokenizer(chat, add_special_tokens=False).input_ids[::-1] for chat in chats]
        return list(os.path.commonprefix(backwards))[::-1]  # noqa: RUF071 - of tokens, not of paths


def padded_to_dim(features: Arrays, settings: TextSettings, side: str) -> dict[str, Array]:
    """Pads each token's features to the next length that the model takes."""
    count = len(features["input_ids"])
    steps = math.ceil(max(count - settings.min_tokens, 0) / settings.step)
    gap = settings.min_tokens + steps * settings.step - count
    if not gap:
        return dict(features)
    padded = {}
    for name, values in features.items():
        filler = np.full([gap, *values.shape[1:]], settings.padding_values.get(name, 0), values.dtype)
        padded[name] = np.concatenate([filler, values] if side == "left" else [values, filler])
    return padded
