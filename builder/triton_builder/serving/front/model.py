"""The front model, as Triton runs it."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .signature import BATCH, Arrays, Misfit, Signature, Sizes

NEWEST = -1
SECONDS_TO_LOAD = 120
NOT_READY = re.compile("' is not ready|Server not ready|is not at ready state")


class InnerModelFailed(Exception):
    pass


@dataclass
class _Request:
    place: int  # in Triton's list
    inputs: Arrays
    sizes: Sizes


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        folder = Path(arguments["model_repository"], arguments["model_version"])
        settings = json.loads((folder / "front.json").read_bytes())
        self._signature = Signature(**settings["signature"])
        self._inner: str = settings["inner"]
        self._inner_names: dict[str, str] = settings["inner_names"]
        self._outputs = [tensor["name"] for tensor in config["output"]]
        pinned = config["parameters"]["called_versions"]["string_value"]
        self._version = json.loads(pinned).get(self._inner, NEWEST)
        # Triton loads a deployment's models side by side, so this one may be ready first. Elsewhere it never waits.
        self._loading_until = 0 if self._version == NEWEST else time.monotonic() + SECONDS_TO_LOAD

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        responses: dict[int, Any] = {}
        taken = []
        for place, request in enumerate(requests):
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            try:
                sizes = self._signature.sizes_of(inputs)
            except Misfit as error:
                responses[place] = _refusal(str(error), triton.TritonError.INVALID_ARG)
            else:
                taken.append(_Request(place, self._signature.completed(inputs, sizes), sizes))
        for batch in self._batches(taken):
            responses |= self._responses(batch)
        return [responses[place] for place in range(len(requests))]

    def _batches(self, requests: Sequence[_Request]) -> Iterator[list[_Request]]:
        signature = self._signature
        mergeable: dict[tuple[int, ...], list[_Request]] = {}
        for request in sorted(requests, key=lambda one: [one.sizes[dim] for dim in signature.padded_dims]):
            if signature.can_pad(request.inputs, request.sizes):
                mergeable.setdefault(signature.merge_key(request.inputs), []).append(request)
            else:
                yield [request]
        for shortest, *longer in mergeable.values():
            batch = [shortest]
            for request in longer:
                if not signature.is_worth_merging([one.sizes for one in (*batch, request)]):
                    yield batch
                    batch = []
                batch.append(request)
            yield batch

    def _responses(self, batch: Sequence[_Request]) -> dict[int, Any]:
        try:
            answers = self._merged_answers(batch) if len(batch) > 1 else [self._call(batch[0].inputs)]
        except InnerModelFailed as error:
            if len(batch) == 1:
                code = triton.TritonError.UNAVAILABLE if NOT_READY.search(str(error)) else triton.TritonError.INTERNAL
                return {batch[0].place: _refusal(str(error), code)}
            # The model may refuse one request, which must not fail the others.
            return {place: response for one in batch for place, response in self._responses([one]).items()}
        return {
            request.place: triton.InferenceResponse(_as_tensors(answer))
            for request, answer in zip(batch, answers, strict=True)
        }

    def _merged_answers(self, batch: Sequence[_Request]) -> list[Arrays]:
        sizes = self._signature.merged_sizes([request.sizes for request in batch])
        padded = [self._signature.padded(request.inputs, sizes) for request in batch]
        outputs = self._call({name: np.concatenate([inputs[name] for inputs in padded]) for name in padded[0]})
        answers, start = [], 0
        for request in batch:
            rows = slice(start, start + request.sizes[BATCH])
            answers.append(self._signature.cut({name: array[rows] for name, array in outputs.items()}, request.sizes))
            start = rows.stop
        return answers

    def _call(self, inputs: Arrays) -> Arrays:
        names = self._inner_names
        fields = {
            "model_name": self._inner,
            "model_version": self._version,
            "inputs": _as_tensors({names[name]: array for name, array in inputs.items()}),
            "requested_output_names": [names[name] for name in self._outputs],
            "preferred_memory": triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        }
        while (response := triton.InferenceRequest(**fields).exec()).has_error():
            problem = response.error().message()
            if not NOT_READY.search(problem) or time.monotonic() > self._loading_until:
                raise InnerModelFailed(problem)
            time.sleep(0.05)
        self._loading_until = 0
        return {name: triton.get_output_tensor_by_name(response, names[name]).as_numpy() for name in self._outputs}


def _as_tensors(arrays: Arrays) -> list[Any]:
    return [triton.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def _refusal(problem: str, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(problem, code))
