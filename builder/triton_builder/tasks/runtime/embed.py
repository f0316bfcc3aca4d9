"""The task `embed` in the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .folder import load_settings
from .interfaces import Array, BadRequest, Row
from .single_pass import Pass, SinglePass

# By sentence-transformers' names. Each takes the vectors of a text's tokens.
POOLINGS = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}


@dataclass(frozen=True)
class EmbedSettings:
    dimensions: int | None = None  # where vectors are cut, unless a request says otherwise
    pooling: str | None = None  # for a model that gives a vector for each token
    normalize: bool = False  # after that pooling


class Embed(SinglePass):
    def load(self, folder: Path) -> None:
        self._settings = load_settings(folder, EmbedSettings)

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        (only,) = passes
        mask = only.features.get("attention_mask")
        vector = self._pooled(only.outputs[0], mask).reshape(-1)
        dimensions = row.get("dimensions")
        if dimensions is not None and not 1 <= dimensions <= len(vector):
            raise BadRequest(f"dimensions must be from 1 to {len(vector)}, not {dimensions}")
        answer: Row = {"embedding": vector[: dimensions or self._settings.dimensions].copy()}  # not a view of the batch
        if mask is not None:
            answer["num_input_tokens"] = int(mask.sum())
        return answer

    def _pooled(self, output: Array, mask: Array | None) -> Array:
        if self._settings.pooling is None:
            return output
        vector = POOLINGS[self._settings.pooling](output if mask is None else output[mask == 1])
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-12) if self._settings.normalize else vector)
