"""The base of the tasks that run their model once on each row: it reads the rows, pads and merges them, and splits."""

import importlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .grouping import groups
from .interfaces import SETTINGS, Array, Arrays, Models, Reader


class UnaryTask:
    def __init__(self, folder: Path, models: Models, most_rows: int, rows_per_call_cost: float) -> None:
        """A call's own cost is given in rows of the usual length. It decides how much padding is worth a call."""
        self.settings = json.loads((folder / SETTINGS).read_bytes())
        self._model, self._models, self._most_rows = self.settings["model"], models, most_rows
        self._call_cost = rows_per_call_cost * self._model["usual_length"]
        # Only this reader's packages are installed.
        reader = importlib.import_module(f".read_{self.settings['modality']}", __package__)
        self.reader: Reader = reader.Reader(folder, self.settings["reader"])

    def finish(self, outputs: Sequence[Array], pieces: Sequence[Arrays]) -> dict[str, Any]:
        """Returns a row's answer from the model's output for each of its pieces: a vector or a text, by name."""
        raise NotImplementedError

    def unpadded(self, output: Array, length: int) -> Array:
        """Returns the part of a padded row's output that it would have had alone."""
        return output

    def answer(self, requests: Sequence[Arrays]) -> list[Arrays | Exception]:
        read = list(map(self._read, requests))
        pieces = [piece for rows in read if not isinstance(rows, Exception) for row in rows for piece in row]
        outputs, answers = iter(self._outputs(pieces)), list[Any]()
        for rows in read:
            if isinstance(rows, Exception):
                answers.append(rows)
                continue
            each = [[next(outputs) for _ in row] for row in rows]
            failure = next((one for own in each for one in own if isinstance(one, Exception)), None)
            answers.append(failure or _as_tensors(list(map(self.finish, each, rows))))
        return answers

    def run(self, pieces: Sequence[Arrays]) -> list[Array]:
        """Runs the model once, on these pieces padded to one length."""
        lengths, model = list(map(length_of, pieces)), self._model
        inputs = {
            name: np.stack([self._padded(piece, feature, max(lengths)) for piece in pieces]).astype(dtype, copy=False)
            for name, (feature, dtype) in model["inputs"].items()
        }
        (output,) = self._models.call(model["name"], inputs, [model["output"]])
        pairs = zip(np.asarray(output, np.float32), lengths, strict=True)
        return [
            np.atleast_1d(own) if length == max(lengths) else self.unpadded(np.atleast_1d(own), length)
            for own, length in pairs
        ]

    def _read(self, request: Arrays) -> list[list[Arrays]] | Exception:
        try:
            columns = [array[:, 0] for array in request.values()]
            return [self.reader.read(dict(zip(request, row, strict=True))) for row in zip(*columns, strict=True)]
        except Exception as error:  # it goes to this client, and the others are served
            return error

    def _outputs(self, pieces: Sequence[Arrays]) -> list[Any]:
        outputs: dict[int, Array | Exception] = {}
        pads = self._model["padding_side"] is not None
        waiting = groups(list(map(length_of, pieces)), self._most_rows, self._call_cost, pads=pads)
        while waiting:
            group = waiting.pop()
            try:
                outputs.update(zip(group, self.run([pieces[index] for index in group]), strict=True))
            except Exception as error:  # the model may refuse one row, which must not fail the others
                outputs.update(dict.fromkeys(group, error))
                waiting += [[index] for index in group if len(group) > 1]
        return [outputs[index] for index in range(len(pieces))]

    def _padded(self, piece: Mapping[str, Array], feature: str, length: int) -> Array:
        if not (gap := length - length_of(piece)):
            return piece[feature]
        filler = np.full(gap, self._model["padding_values"].get(feature, 0), piece[feature].dtype)
        return np.concatenate(
            [filler, piece[feature]] if self._model["padding_side"] == "left" else [piece[feature], filler]
        )


def length_of(piece: Arrays) -> int:
    return int(next(iter(piece.values())).shape[-1])


def _as_tensors(rows: Sequence[dict[str, Any]]) -> dict[str, Array]:
    return {
        name: np.array([[row[name].encode()] for row in rows], object)
        if isinstance(first, str)
        else np.array([row[name] for row in rows], np.float32)
        for name, first in rows[0].items()
    }
