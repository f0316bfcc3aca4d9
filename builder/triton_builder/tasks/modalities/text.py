"""Texts, and pairs of a query and a text."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError
from triton_builder.sources.huggingface import sentence_transformers
from triton_builder.tasks import samples
from triton_builder.tasks.modalities.base import Modality, Row
from triton_builder.tasks.original import Original
from triton_builder.tasks.runtime.interfaces import TOKENIZER

QUERY = "Who lit the lamp?"
UNLIMITED = 10**6  # a tokenizer without a limit gives a huge number


class Text(Modality):
    features = ("input_ids", "attention_mask", "token_type_ids")

    def __init__(self, original: Original) -> None:
        super().__init__(original)
        tokenizer, files = original.tokenizer, original.processors
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"its {type(tokenizer).__name__} does not run on the tokenizers library")
        self._fewest, _, most, self._step = self.lengths
        own = sentence_transformers.most_tokens(files) or tokenizer.model_max_length
        self._most = min(most, max(own - (own - self._fewest) % self._step, self._fewest))
        if self._most < own < UNLIMITED:
            self.notes.append(
                f"It cuts texts at {self._most} tokens, the max of the dim, and the model itself at {own}."
            )
        self._prompts, self._default_prompt = (
            sentence_transformers.prompts(files) if self._kind == "embed" else ({}, "")
        )
        self._lowers = sentence_transformers.lowers_case(files)
        # A classifier on a decoder finds each row's last token by the config's pad token.
        pads = (tokenizer.pad_token_id, getattr(original.model and original.model.config, "pad_token_id", None), 0)
        self.padding_values = {
            "input_ids": next(one for one in pads if one is not None),
            "token_type_ids": tokenizer.pad_token_type_id,
        }
        if self._fewest < self._most:
            self.padding_sides = tuple(dict.fromkeys([tokenizer.padding_side, "right", "left"]))

    def write(self, folder: Path) -> dict[str, Any]:
        tokenizer = self._original.tokenizer
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.enable_truncation(self._most, direction=tokenizer.truncation_side)
        if self._lowers:
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        backend.save(str(folder / TOKENIZER), pretty=False)
        pad_id, pad_type_id = self.padding_values.values()
        return {
            "fewest": self._fewest,
            "step": self._step,
            "padding": {"direction": tokenizer.padding_side, "pad_id": pad_id, "pad_type_id": pad_type_id},
            "prompts": self._prompts,
            "default_prompt": self._default_prompt,
        }

    def samples(self) -> tuple[dict[str, Row], dict[str, Row]]:
        usual, unusual = (
            {
                why: self._row(QUERY, text)
                for why, text in texts.items()
                if self._kind == "rerank" or self._original.tokenizer(text).input_ids
            }
            for texts in (samples.usual_texts(), samples.unusual_texts(self._most))
        )
        unusual |= {
            f"the prompt '{name}'": self._row(QUERY, QUERY) | {"prompt_name": name.encode()} for name in self._prompts
        }
        if self._kind == "rerank":
            long = " ".join(samples.WORDS * self._most)[: 8 * self._most]
            unusual |= {"an empty query": self._row("", QUERY), "a long query": self._row(long, long[: len(long) // 2])}
        return usual, unusual

    def examples(self) -> dict[str, Row]:
        pairs = itertools.pairwise([QUERY, *self._original.task.examples])
        return {f"example {number}": self._row(*pair) for number, pair in enumerate(pairs, 1)}

    def expected(self, row: Row) -> Arrays:
        tokenizer, texts = self._original.tokenizer, [row[key].decode() for key in ("query", "text") if key in row]
        texts[0] = self._prompts.get(row.get("prompt_name", b"").decode() or self._default_prompt, "") + texts[0]
        batches = [[text.lower() if self._lowers else text] for text in texts]
        options = {"truncation": True, "return_token_type_ids": True, "return_attention_mask": True}
        count = len((made := tokenizer(*batches, max_length=self._most, **options)).input_ids[0])
        if (length := next(one for one in itertools.count(self._fewest, self._step) if one >= count)) > count:
            made = tokenizer(*batches, max_length=length, padding="max_length", **options)
        features = {name: np.array(made[name], np.int64) for name in self.features}
        kinds = getattr(self._original.model and self._original.model.config, "type_vocab_size", 0)
        if kinds > 1 and features["token_type_ids"].any() and "token_type_ids" not in self.wiring:
            raise InputError(
                f"{self._original.task.model} needs the input token_type_ids to tell the query from the text"
            )
        return features

    def _row(self, query: str, text: str) -> Row:
        return ({"query": query.encode()} if self._kind == "rerank" else {}) | {"text": text.encode()}
