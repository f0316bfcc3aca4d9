"""What a task needs from its surroundings: a server provides it, and so do the checks."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy.typing as npt

Array = npt.NDArray[Any]
Arrays = Mapping[str, Array]
Row = dict[str, Any]  # one row of a request or of its answer, by the tensor's name
DeviceTensor = Any  # it stays where a model has put it, perhaps on a GPU; only its `shape` may be read


class BadRequest(Exception):
    """The client's request is wrong. It fails alone."""


class OutsideDims(BadRequest):
    """A text or a file is sound, but the model was not built for its size."""


class Unavailable(Exception):
    """The request is sound, and may succeed if it is sent again."""


class Models(Protocol):
    def call(self, model: str, inputs: Mapping[str, Array | DeviceTensor], outputs: Sequence[str]) -> list[Array]:
        """Runs a model, and returns its outputs as arrays."""

    def hold(self, model: str, inputs: Mapping[str, Array | DeviceTensor], output: str) -> DeviceTensor:
        """Runs a model, and leaves its output on the GPU, if there is one."""


class Reply(Protocol):
    """The way back to the client of one request."""

    def send(self, outputs: Arrays, *, final: bool) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def is_wanted(self) -> bool:
        """False once the client has left."""
