"""Prints a model's answer, and the commands that ask a model for one."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.core.manifest import Manifest
from triton_builder.serving.reports import Report
from triton_builder.serving.repository.publish import Repository

if TYPE_CHECKING:
    from triton_builder.serving.infer import Answer

# By a task's input. A Path is a file.
EXAMPLES: dict[str, str | Path | int] = {
    "text_input": "The quickest way to the harbour is",
    "max_tokens": 40,
    "query": "a question",
    "text": "a sentence",
    "image": Path("your.jpg"),
    "audio": Path("your.wav"),
}
PROGRAM = "triton-builder"
MOST_NUMBERS = 24  # of an output that is printed whole


class AnswerPrinter:
    """A lone text is printed bare, and the pieces of a stream run on."""

    def __init__(self) -> None:
        self._is_line_open = False

    def show(self, answer: "Answer") -> None:
        import numpy as np  # slow to import

        arrays = {name: np.array(values).reshape(answer.shapes[name]) for name, values in answer.outputs.items()}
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


def ways_to_ask(report: Report) -> Iterator[str]:
    """Yields the commands that send a request to a task of the build, or else to its last model."""
    manifests = Repository(report.repository).manifests()
    built = [manifests[model.name] for model in report.models if model.name in manifests]
    for manifest in [one for one in built if one.task][-1:] or built[-1:]:
        folder = (
            os.path.relpath(report.repository) if report.repository.is_relative_to(Path.cwd()) else report.repository
        )
        values = _example(manifest)
        pairs = (
            f"{name}={shlex.quote(f'@{one}' if isinstance(one, Path) else str(one))}" for name, one in values.items()
        )
        yield " ".join(["Try it:", shlex.join([_program(), "infer", str(folder), manifest.name]), *pairs])
        if values:
            yield f"Or, under triton-builder serve: {_curl(manifest.name, values)}"


def _program() -> str:
    """`make` runs it from a virtual environment that is not on the PATH."""
    is_hidden = Path(sys.argv[0]).name == PROGRAM and not shutil.which(PROGRAM)
    return sys.argv[0] if is_hidden else PROGRAM


def _example(manifest: Manifest) -> dict[str, str | Path | int]:
    return {one.name: EXAMPLES[one.name] for one in manifest.contract.inputs if manifest.task and one.name in EXAMPLES}


def _curl(model: str, values: dict[str, str | Path | int]) -> str:
    command = f"curl localhost:8000/v2/models/{model}/generate -H 'Content-Type: application/json' -d"
    body = shlex.quote(
        json.dumps({name: "data:;base64,%s" if isinstance(one, Path) else one for name, one in values.items()})
    )
    if file := next((one for one in values.values() if isinstance(one, Path)), None):
        return f'printf {body} "$(base64 -w0 {file})" | {command} @-'
    return f"{command} {body}"
