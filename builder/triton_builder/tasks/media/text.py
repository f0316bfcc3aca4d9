"""Texts, and pairs of a query and a text."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from triton_builder.core.cases import Arrays
from triton_builder.sources.huggingface.layouts import UNLIMITED
from triton_builder.tasks import samples
from triton_builder.tasks.folder import require_fast, save_tokenizer
from triton_builder.tasks.media.base import SHORTER, Medium, Samples
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.read_text import TextSettings, padded_to_dim

QUERY = "Who lit the lamp?"
CHARACTERS_PER_TOKEN = 8  # more than any usual tokenizer takes


class Text(Medium):
    name = "text"
    features = ("input_ids", "attention_mask", "token_type_ids", "prompt_length")

    def __init__(self, reference: LibraryReference, tokenizer: Any = None, **settings: Any) -> None:
        """`tokenizer` is the one that the library calls, and `settings` say how."""
        super().__init__(reference)
        self.tokenizer = tokenizer or reference.files.tokenizer
        require_fast(self.tokenizer)
        self._is_pair = "query" in reference.project.inputs_of_task(reference.name)
        self.example = {"query": "a question", "text": "a sentence"} if self._is_pair else {"text": "a sentence"}
        # A classifier on a decoder finds each row's last token by the config's pad token.
        config = reference.model and reference.model.config
        pads = (self.tokenizer.pad_token_id, getattr(config, "pad_token_id", None), 0)
        padding = {
            "input_ids": next(token for token in pads if token is not None),
            "attention_mask": 0,
            "token_type_ids": self.tokenizer.pad_token_type_id,
        }
        tokens = self.sizes_of(-1)
        self.padding_values = padding
        self.settings = TextSettings(
            tokens.min, tokens.max, tokens.step, padding | {"special_tokens_mask": 1}, **settings
        )
        if tokens.min < tokens.max:
            self.padding_sides = tuple(dict.fromkeys([self.tokenizer.padding_side, "right", "left"]))
        self._apply_limit(tokens.max)

    def write(self, folder: Path) -> None:
        save_tokenizer(self.tokenizer, folder)
        save_settings(folder, self.settings)

    def usual_samples(self) -> Samples:
        return {why: self._row(QUERY, text) for why, text in samples.usual_texts().items()}

    def unusual_samples(self) -> Samples:
        longest = self.settings.max_tokens
        rows = {why: self._row(QUERY, text) for why, text in samples.unusual_texts(longest).items()}
        for name, prompt in self.settings.prompts.items():
            if prompt or self.settings.default_prompt_name:
                rows[f"the prompt '{name}'"] = self._row(QUERY, QUERY) | {"prompt_name": name.encode()}
        if self._is_pair:
            long = " ".join(samples.WORDS * longest)[: CHARACTERS_PER_TOKEN * longest]
            rows |= {"an empty query": self._row("", QUERY), "a long query": self._row(long, long[: len(long) // 2])}
        return rows

    def examples(self) -> Samples:
        pairs = itertools.pairwise([QUERY, *self._reference.task.examples])
        return {f"example {number}": self._row(*pair) for number, pair in enumerate(pairs, 1)}

    def shortened(self, row: Row) -> Row | None:
        texts = {name: row[name].decode() for name in ("query", "text") if name in row}
        if not any(texts.values()):
            return None
        return row | {name: text[: int(len(text) * SHORTER)].encode() for name, text in texts.items()}

    def for_library(self, row: Row) -> Any:
        return (row["query"].decode(), row["text"].decode()) if self._is_pair else row["text"].decode()

    def pipeline_parts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer}

    def completed(self, features: Arrays) -> Arrays:
        ids = features["input_ids"]
        whole = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)} | features
        by_token = {name: array for name, array in whole.items() if array.shape == ids.shape}
        return whole | padded_to_dim(by_token, self.settings, self.tokenizer.padding_side)

    def _apply_limit(self, longest: int) -> None:
        """Makes the library and the task alike cut texts to the dim, if the spec asks for that."""
        options, tokenizer = self.settings.options, self.tokenizer
        own = options.get("max_length") or tokenizer.model_max_length
        if self._reference.task.truncate:
            options.update(truncation=options.get("truncation") or True, max_length=min(own, longest))
            tokenizer.model_max_length = min(own, longest)
        elif longest < own < UNLIMITED:
            self.notes.append(
                f"The model takes {own} tokens, and a text of more than {longest} gets an error. "
                "Raise that dim, or set truncate: true."
            )

    def _row(self, query: str, text: str) -> Row:
        return ({"query": query.encode()} if self._is_pair else {}) | {"text": text.encode()}
