"""The task `tag` in the server. transformers' own grouping of tokens is part of a pipeline, which needs torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .activations import softmax
from .folder import load_settings
from .interfaces import Row
from .rows import text_in
from .single_pass import Pass, SinglePass

OUTSIDE = "O"  # the label of tokens that belong to no entity


@dataclass(frozen=True)
class TagSettings:
    labels: list[str]


@dataclass(frozen=True)
class _Token:
    piece: str
    label: str
    score: float
    start: int
    end: int

    def continues(self, before: "_Token") -> bool:
        return not self.label.startswith("B-") and self._kind == before._kind

    @property
    def _kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label


class Tag(SinglePass):
    def load(self, folder: Path) -> None:
        self._settings = load_settings(folder, TagSettings)

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        runs: list[list[_Token]] = []
        for token in self._tokens(text_in(row, "text"), passes[0]):
            if runs and token.continues(runs[-1][-1]):
                runs[-1].append(token)
            else:
                runs.append([token])
        entities = [entity for entity in map(self._entity, runs) if entity["entity_group"] != OUTSIDE]
        return {"entities": json.dumps(entities, ensure_ascii=False)}

    def _tokens(self, text: str, done: Pass) -> list[_Token]:
        tokenizer, scores, tokens = self.reader.tokenizer, softmax(done.outputs[0]), []
        for index in np.flatnonzero(done.features["special_tokens_mask"] == 0):
            token_id = int(done.features["input_ids"][index])
            start, end = done.features["offset_mapping"][index].tolist()
            piece = text[start:end] if token_id == tokenizer.unk_token_id else tokenizer.convert_ids_to_tokens(token_id)
            best = scores[index].argmax()
            tokens.append(_Token(piece, self._settings.labels[best], float(scores[index, best]), start, end))
        return tokens

    def _entity(self, run: Sequence[_Token]) -> dict[str, Any]:
        return {
            "entity_group": run[0].label.split("-", 1)[-1],
            "score": sum(token.score for token in run) / len(run),
            "word": self.reader.tokenizer.convert_tokens_to_string([token.piece for token in run]),
            "start": run[0].start,
            "end": run[-1].end,
        }
