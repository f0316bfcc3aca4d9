"""The back ends' shared base: it concatenates a batch's requests, runs the model once and splits the outputs."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from triton_builder.serving.backends.mismatch import Mismatch
from triton_builder.serving.backends.state import States, unsound_state, with_state_as_tensors

Arrays = dict[str, npt.NDArray[Any]]
Config = dict[str, Any]


class Refusal(Exception):
    """The native back end would not load this model, or not answer this request."""


def refuse(found: Iterable[Mismatch]) -> None:
    if first := next(iter(found), None):
        raise Refusal(first.problem)


class Backend:
    default_filename: str

    def load(self, path: Path, config: Config) -> None:
        raise NotImplementedError

    def run(self, inputs: Arrays) -> Arrays:
        """The inputs may be the server's own memory, which is read-only."""
        raise NotImplementedError

    def initialize(self, arguments: dict[str, str]) -> None:
        sys.unraisablehook = _ignore_spent_capsules
        config = json.loads(arguments["model_config"])
        self._name = config.get("name")
        self._batches = config["max_batch_size"] > 0
        path = Path(arguments["model_repository"], arguments["model_version"])
        path /= config.get("default_model_filename") or self.default_filename
        if not path.exists():
            raise Refusal(f"unable to find '{path}'")
        refuse(unsound_state(config))
        self._states = States[npt.NDArray[Any]](config)
        self.load(path, with_state_as_tensors(config))

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        import triton_python_backend_utils as triton  # exists only inside the stub

        # DLPack both ways: under NumPy 2 the stub's own conversions return empty tensors, with no error.
        try:
            feeds = [{tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()} for request in requests]
            feeds = [feed | self._states.recall(request) for feed, request in zip(feeds, requests, strict=True)]
            answers = map(self._states.remember, requests, list(self.answer(feeds)))
            return [
                triton.InferenceResponse([_as_output(triton, name, array) for name, array in outputs.items()])
                for outputs in answers
            ]
        except Exception as error:  # the client gets the model's error message, as from a native back end
            triton.Logger.log_warn(f"request failed: {self._name}: {' '.join(str(error).split())[:1000]}")
            return [triton.InferenceResponse(error=triton.TritonError(str(error))) for _ in requests]

    def answer(self, feeds: Sequence[Arrays]) -> Iterator[Arrays]:
        if not self._batches:
            yield from map(self.run, feeds)
            return
        merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]} if feeds[1:] else feeds[0]
        outputs = self.run(merged)
        end = 0
        for feed in feeds:
            start, end = end, end + len(next(iter(feed.values())))
            # Like the native back ends, this notices too few rows, and not too many.
            if short := [name for name, array in outputs.items() if len(array) < end]:
                raise Refusal(f"output '{short[0]}' has fewer rows than the batch")
            yield {name: array[start:end] for name, array in outputs.items()}


def _as_output(triton: Any, name: str, array: npt.NDArray[Any]) -> Any:
    if array.size == 0:  # the stub refuses the strides that NumPy gives an empty array in DLPack
        return triton.Tensor(name, np.empty(array.shape, array.dtype))
    return triton.Tensor.from_dlpack(name, np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


def _ignore_spent_capsules(unraisable: Any) -> None:
    """Silences the error that NumPy reports on every response because the stub renames used DLPack capsules."""
    if "PyCapsule_GetPointer" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


def parameter(config: Config, name: str) -> str | None:
    value: str | None = config.get("parameters", {}).get(name, {}).get("string_value")
    return value


def data_type_of(dtype: str) -> str:
    """Triton's name for a NumPy or torch dtype."""
    return "TYPE_" + dtype.removeprefix("torch.").upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
