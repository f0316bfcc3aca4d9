"""The base of the tasks that run their model once on each row: it pads and merges rows, and splits the outputs."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .folder import load_settings
from .grouping import groups
from .interfaces import Array, Arrays, Models, Row

WORK_PER_CALL_COST = 16


@dataclass(frozen=True)
class ModelSettings:
    name: str
    medium: str  # text, image or audio
    features: dict[str, str]  # what each of its inputs gets
    dtypes: dict[str, str]
    outputs: list[str]
    usual_length: int
    budget: int | None  # the most rows times their length in one call
    padding_values: dict[str, float]  # for each feature that has a value for every position
    padding_side: str | None = None  # None if padding changes its answers


@dataclass(frozen=True)
class Pass:
    """What went into the model for one row, or for one window of its audio, and what came out."""

    features: Arrays
    outputs: list[Array]


class SinglePass:
    def __init__(self, folder: Path, models: Models, max_rows: int, rows_per_call_cost: float) -> None:
        """A call's own cost is given in rows of the usual length. It decides how much padding is worth a call."""
        self.model = load_settings(folder, ModelSettings)
        self._models = models
        self.max_rows = max_rows
        self._call_cost = rows_per_call_cost * self.model.usual_length
        # Once a call's own cost is a small part of it, a larger batch only takes more memory. A CPU gets there early.
        self._budget = self.model.budget and min(self.model.budget, round(WORK_PER_CALL_COST * self._call_cost))
        # Only this reader's packages are installed.
        self.reader: Any = importlib.import_module(f".read_{self.model.medium}", __package__).Reader(folder)
        self.load(folder)

    def load(self, folder: Path) -> None:
        """Loads the task's own settings."""

    def finish(self, row: Row, passes: Sequence[Pass]) -> Row:
        """Returns a row's answer: vectors, counts and texts, by name."""
        raise NotImplementedError

    def unpadded(self, output: Array, length: int) -> Array:
        """Returns the part of a padded row's output that it would have had alone."""
        if output.ndim == 1:
            return output
        return output[-length:] if self.model.padding_side == "left" else output[:length]

    def reduced(self, done: Pass) -> Pass:
        """Returns what `finish` needs of a pass. It is kept until the row's last window has run."""
        return done

    def run(self, pieces: Sequence[Arrays]) -> list[Pass]:
        """Runs the model once, on these pieces padded to one length."""
        model, longest = self.model, max(map(length_of, pieces))
        inputs = {}
        for name, feature in model.features.items():
            stacked = np.stack([self._padded(piece, feature, longest) for piece in pieces])
            inputs[name] = stacked.astype(model.dtypes[name], copy=False)
        outputs = self._models.call(model.name, inputs, model.outputs)
        passes = []
        for index, piece in enumerate(pieces):
            own = [np.atleast_1d(np.asarray(output[index], np.float32)) for output in outputs]
            if length_of(piece) < longest:
                own = [self.unpadded(output, length_of(piece)) for output in own]
            passes.append(Pass(piece, own))
        return passes

    def batches(self, pieces: Sequence[Arrays]) -> list[list[int]]:
        """Returns the pieces' indices by batch. Without padding, only pieces of one shape can share one."""
        mergeable: dict[object, list[int]] = {}
        for index, piece in enumerate(pieces):
            shape = None if self.model.padding_side else next(iter(piece.values())).shape
            mergeable.setdefault(shape, []).append(index)
        batches = []
        for indices in mergeable.values():
            lengths = [length_of(pieces[index]) for index in indices]
            for group in groups(lengths, self.max_rows, self._call_cost, self._budget):
                batches.append([indices[place] for place in group])
        return batches

    def _padded(self, piece: Arrays, feature: str, length: int) -> Array:
        gap, values = length - length_of(piece), piece[feature]
        if not gap or feature not in self.model.padding_values:
            return values
        filler = np.full(gap, self.model.padding_values[feature], values.dtype)
        return np.concatenate([filler, values] if self.model.padding_side == "left" else [values, filler])


def length_of(piece: Arrays) -> int:
    return int(next(iter(piece.values())).shape[-1])
