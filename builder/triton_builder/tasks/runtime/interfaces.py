"""What a task needs from its surroundings: a server provides it, and so do the checks."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy.typing as npt

SETTINGS, TOKENIZER, FILTERS = "task.json", "tokenizer.json", "mel_filters.npy"  # in its version folder

Array = npt.NDArray[Any]
Arrays = Mapping[str, Array]
Settings = Mapping[str, Any]
Held = Any  # a tensor that stays where a model has put it, perhaps on a GPU; only its `shape` may be read


class BadRequest(Exception):
    """The client's request is wrong. It fails alone."""


class Models(Protocol):
    def call(self, model: str, inputs: Mapping[str, Array | Held], outputs: Sequence[str]) -> list[Array]:
        """Runs a model, and returns its outputs as arrays."""

    def hold(self, model: str, inputs: Mapping[str, Array | Held], output: str) -> Held:
        """Runs a model, and leaves its output on the GPU, if there is one."""


class Reader(Protocol):
    def read(self, row: Mapping[str, bytes]) -> list[Arrays]:
        """Returns a row's features, by transformers' names and without a batch axis. Long audio gives several."""


class Reply(Protocol):
    """The way back to the client of one request."""

    def send(self, outputs: Arrays, *, final: bool) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def is_wanted(self) -> bool:
        """False once the request has ended or the client has cancelled it."""
