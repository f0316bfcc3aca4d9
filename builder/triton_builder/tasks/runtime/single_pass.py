"""The base of the tasks that run their model once on each row: it reads the rows, pads and merges them, and splits."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .folder import load_settings
from .grouping import groups
from .interfaces import Array, Arrays, Models, Row
from .rows import as_tensors, rows_of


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
        self._max_rows = max_rows
        self._call_cost = rows_per_call_cost * self.model.usual_length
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

    def answer(self, requests: Sequence[Arrays]) -> list[Arrays | Exception]:
        """An error goes to the client whose request caused it, and the others are served."""
        answers: dict[int, Arrays | Exception] = {}
        pieces_by_row: dict[int, list[list[Arrays]]] = {}
        for number, request in enumerate(requests):
            try:
                pieces_by_row[number] = [self.reader.read(row) for row in rows_of(request)]
            except Exception as error:
                answers[number] = error
        results = iter(self._run_all([piece for rows in pieces_by_row.values() for row in rows for piece in row]))
        for number, rows in pieces_by_row.items():
            own = [[next(results) for _ in pieces] for pieces in rows]
            try:
                answers[number] = self._finished(requests[number], own)
            except Exception as error:
                answers[number] = error
        return [answers[number] for number in range(len(requests))]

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

    def _finished(self, request: Arrays, results: Sequence[Sequence[Pass | Exception]]) -> Arrays:
        answers = []
        for row, own in zip(rows_of(request), results, strict=True):
            if errors := [result for result in own if isinstance(result, Exception)]:
                raise errors[0]
            passes = [result for result in own if isinstance(result, Pass)]
            # NaN would pass for an answer: the first label, or nothing found.
            if any(np.isnan(output).any() for done in passes for output in done.outputs):
                raise ArithmeticError(f"the answer of {self.model.name} holds NaN")
            answers.append(self.finish(row, passes))
        return as_tensors(answers, request)

    def _run_all(self, pieces: Sequence[Arrays]) -> list[Pass | Exception]:
        results: dict[int, Pass | Exception] = {}
        waiting = self._batches(pieces)
        while waiting:
            batch = waiting.pop()
            try:
                results.update(zip(batch, self.run([pieces[index] for index in batch]), strict=True))
            except Exception as error:  # the model may refuse one row, which must not fail the others
                results.update(dict.fromkeys(batch, error))
                waiting += [[index] for index in batch if len(batch) > 1]
        return [results[index] for index in range(len(pieces))]

    def _batches(self, pieces: Sequence[Arrays]) -> list[list[int]]:
        """Returns the pieces' indices by batch. Without padding, only pieces of one shape can share one."""
        mergeable: dict[object, list[int]] = {}
        for index, piece in enumerate(pieces):
            shape = None if self.model.padding_side else next(iter(piece.values())).shape
            mergeable.setdefault(shape, []).append(index)
        batches = []
        for indices in mergeable.values():
            lengths = [length_of(pieces[index]) for index in indices]
            for group in groups(lengths, self._max_rows, self._call_cost, self.model.budget):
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
