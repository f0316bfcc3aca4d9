"""Prints a model's answer, and the commands that ask a model for one."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.core.manifest import Manifest
from triton_builder.serving.api.with_triton import API_PORT
from triton_builder.serving.reports import BuildReport
from triton_builder.serving.repository.publish import Repository

if TYPE_CHECKING:
    from triton_builder.serving.infer import Answer

PROGRAM = "triton-builder"
MOST_NUMBERS = 24  # of an output that is printed whole


class AnswerPrinter:
    """A lone text is printed bare, and the pieces of a stream run on."""

    def __init__(self) -> None:
        self._is_line_open = False

    def show(self, answer: "Answer") -> None:
        import numpy as np  # slow to import

        shown = {name: values for name, values in answer.outputs.items() if name not in answer.asides}
        arrays = {name: np.array(values).reshape(answer.shapes[name]) for name, values in shown.items()}
        if [(array.size, array.dtype.kind) for array in arrays.values()] == [(1, "U")]:
            print(next(iter(arrays.values())).item(), end="", flush=True)
            self._is_line_open = True
            return
        self.finish()
        for name, array in arrays.items():
            start = f"{name} {list(array.shape)}: "
            print(
                start
                + np.array2string(
                    array, precision=4, suppress_small=True, threshold=MOST_NUMBERS, separator=", ", prefix=start
                ),
                flush=True,
            )

    def finish(self) -> None:
        if self._is_line_open:
            print(flush=True)
        self._is_line_open = False


def ways_to_ask(report: BuildReport) -> Iterator[str]:
    """Yields the commands that send a request to a task of the build, or else to its last model."""
    manifests = Repository(report.repository).manifests()
    built = [manifests[model.name] for model in report.models if model.name in manifests]
    for manifest in [one for one in built if one.task][-1:] or built[-1:]:
        folder = (
            os.path.relpath(report.repository) if report.repository.is_relative_to(Path.cwd()) else report.repository
        )
        values = manifest.example
        pairs = (f"{name}={shlex.quote(str(value))}" for name, value in values.items())
        yield " ".join(["Try it:", shlex.join([_program(), "infer", str(folder), manifest.name]), *pairs])
        if values:
            yield f"Or, under triton-builder serve: {_curl(manifest)}"


def _program() -> str:
    """`make` runs it from a virtual environment that is not on the PATH."""
    is_hidden = Path(sys.argv[0]).name == PROGRAM and not shutil.which(PROGRAM)
    return sys.argv[0] if is_hidden else PROGRAM


def _curl(task: Manifest) -> str:
    """Returns the task's example as a request to the API."""
    address, values = f"localhost:{API_PORT}", task.example
    if file := values.get("image") or values.get("audio"):
        return f"curl {address}/models/{task.name} --data-binary {file}"
    named = {"model": task.name}
    body: Mapping[str, object]
    if "messages" in values:
        route, body = "v1/chat/completions", named | values | {"messages": json.loads(str(values["messages"]))}
    elif "text_input" in values:
        route, body = "v1/completions", named | {"prompt": values["text_input"], "max_tokens": values["max_tokens"]}
    elif "query" in values:
        route, body = "v1/rerank", named | {"query": values["query"], "documents": [values["text"]]}
    elif task.task == "embed":
        route, body = "v1/embeddings", named | {"input": values["text"]}
    else:
        route, body = f"models/{task.name}", {"inputs": values["text"]}
    return f"curl {address}/{route} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
