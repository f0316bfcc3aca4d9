"""The base of the decoding tasks, each of which turns a request's rows into scripts for the engine."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .engine import Script
from .interfaces import SETTINGS, Array, Arrays, Reply
from .sampling import Watch
from .text import Vocabulary


class Task:
    def __init__(self, folder: Path, watch: Watch | None = None) -> None:
        self.settings = json.loads((folder / SETTINGS).read_bytes())
        self._vocabulary, self._watch = Vocabulary(folder, self.settings["text"]), watch

    def scripts(self, inputs: Arrays, reply: Reply) -> list[Script]:
        """Returns a script for each row of a request. Raises BadRequest before any of them has run."""
        raise NotImplementedError


class Answer:
    """Collects the outputs of a request's rows, and sends them once all are in."""

    def __init__(self, rows: int, reply: Reply) -> None:
        self._count, self._reply = rows, reply
        self._rows: dict[int, dict[str, Any]] = {}

    def put(self, row: int, outputs: dict[str, Any]) -> None:
        self._rows[row] = outputs
        if len(self._rows) == self._count:
            self._reply.send(as_tensors([self._rows[row] for row in range(self._count)]), final=True)


def as_tensors(rows: Sequence[dict[str, Any]]) -> dict[str, Array]:
    """Returns each output as [rows, 1]: texts as bytes, and counts as int32."""
    return {
        name: np.array([[row[name].encode()] for row in rows], object)
        if isinstance(first, str)
        else np.array([[row[name]] for row in rows], np.int32)
        for name, first in rows[0].items()
    }
