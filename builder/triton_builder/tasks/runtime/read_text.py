"""Tokenizes a text, or a query with a text."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from .interfaces import TOKENIZER, Arrays, BadRequest, Settings
from .utf8 import as_text


class Reader:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._tokenizer, self._settings = Tokenizer.from_file(str(folder / TOKENIZER)), settings

    def read(self, row: Mapping[str, bytes]) -> list[Arrays]:
        settings, prompts = self._settings, self._settings["prompts"]
        name = as_text("prompt_name", row.get("prompt_name", b"")) or settings["default_prompt"]
        if name and name not in prompts:
            raise BadRequest(
                f"prompt_name {name!r:.40} is not among this model's: {', '.join(prompts) or 'it has none'}"
            )
        text = as_text("text", row["text"])
        first, second = (as_text("query", row["query"]), text) if "query" in row else (text, None)
        encoding = self._tokenizer.encode(prompts.get(name, "") + first, second)
        if not len(encoding):
            raise BadRequest("text has no tokens")
        fewest, step = settings["fewest"], settings["step"]
        encoding.pad(max(len(encoding) + (fewest - len(encoding)) % step, fewest), **settings["padding"])
        features = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        return [{key: np.array(values, np.int64) for key, values in features.items()}]
