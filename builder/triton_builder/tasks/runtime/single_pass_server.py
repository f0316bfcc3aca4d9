"""Runs a single-pass task as a Triton Python model. Triton's dynamic batcher hands it the requests that are waiting."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from .calls import ServedModels, as_triton_error
from .single_pass import SinglePass


class Server:
    kind: type[SinglePass]

    def initialize(self, arguments: Mapping[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        rows, overhead = (int(parameters[key]["string_value"]) for key in ("most_merged_rows", "rows_per_call_cost"))
        folder = Path(arguments["model_repository"], arguments["model_version"])
        self._task = self.kind(folder, ServedModels(None), rows, overhead)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        return [
            triton.InferenceResponse(error=as_triton_error(answer))
            if isinstance(answer, Exception)
            else triton.InferenceResponse([triton.Tensor(name, array) for name, array in answer.items()])
            for answer in self._task.answer(inputs)
        ]
