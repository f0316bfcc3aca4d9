"""Reads a Python model's code, and runs it only on request."""

import ast
import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from triton_builder.core.cases import Arrays
from triton_builder.formats.python import backend_utils
from triton_builder.formats.python.execution import responses_to
from triton_builder.linting.findings import NotExamined, Problem, Result
from triton_builder.linting.settings import as_backend_sees
from triton_builder.linting.trials import Trials
from triton_builder.serving.hand_written.folder import CONFIG, ModelFolder

CLASS = "TritonPythonModel"


def results(folder: ModelFolder, file: Path, *, may_run: bool, run_python: bool) -> Iterator[Result]:
    found = list(_of_code(folder, file))
    yield from found
    if folder.config.sequence_batching.state:
        problem = "the Python back end silently hands over the initial state at every step, and drops the one returned"
        yield Problem(
            "state", problem, "Keep the state in the model, by correlation_id().", ("sequence_batching", "state")
        )
    if folder.config.batch_input:
        problem = "Triton silently passes no batch_input to a Python model"
        yield Problem("batch", problem, "Compute it in execute, from the requests' shapes.", ("batch_input",))
    if found or not may_run:
        return
    if run_python:
        yield from _running(folder, file)
    else:
        yield NotExamined("how it runs; --run-python runs its code")


def _of_code(folder: ModelFolder, file: Path) -> Iterator[Result]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        problem = f"it is not Python {sys.version_info.major}.{sys.version_info.minor}: {getattr(error, 'msg', error)}"
        yield Problem("syntax", problem, "Correct it.", file=file, line=getattr(error, "lineno", None))
        return
    if CLASS.encode() not in file.read_bytes() and b"import *" not in file.read_bytes():
        yield Problem("signature", f"it has no class {CLASS}", "Give the model's class that name.", file=file)
    for kind in [
        node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == CLASS and not node.bases
    ]:
        methods = {node.name for node in kind.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        if "execute" not in methods:
            yield Problem("signature", f"{CLASS} has no method execute", "Add it.", file=file, line=kind.lineno)
        if not folder.text and "auto_complete_config" not in methods:
            problem = f"it has no {CONFIG}, and its code no auto_complete_config"
            yield Problem("missing", problem, "Write the config.", file=folder.path)


def _running(folder: ModelFolder, file: Path) -> Iterator[Result]:
    from triton_builder.sources.eager.user_code import import_file  # it imports torch

    def refuse_call(name: str, inputs: Arrays, decoupled: bool) -> list[Arrays]:
        raise RuntimeError(f"it calls {name}")

    with contextlib.ExitStack() as stack:
        # From a copy, since it may write beside its files.
        copy = shutil.copytree(folder.path, Path(stack.enter_context(tempfile.TemporaryDirectory()), folder.name))
        code = copy / file.relative_to(folder.path)
        stack.enter_context(mock.patch.dict(sys.modules, triton_python_backend_utils=backend_utils))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        backend_utils.hosts.append(backend_utils.Host(code.parent, refuse_call, takes_sequences=False))
        stack.callback(backend_utils.hosts.pop)
        try:
            instance = getattr(import_file(code), CLASS)()
            if hasattr(instance, "initialize"):
                instance.initialize(_arguments(folder, code))
        except Exception as error:  # it may need what only the server has
            yield NotExamined(f"how it runs, since it does not start here: {type(error).__name__}: {str(error)[:200]}")
            return
        yield from Trials(folder.name, folder.config, lambda inputs: _run(instance, folder, inputs)).results()


def _arguments(folder: ModelFolder, code: Path) -> dict[str, str]:
    return {
        "model_config": json.dumps(as_backend_sees(folder.config)),
        "model_instance_kind": "CPU",
        "model_instance_name": f"{folder.name}_0_0",
        "model_instance_device_id": "0",
        "model_repository": str(code.parents[1]),
        "model_version": code.parent.name,
        "model_name": folder.name,
    }


def _run(instance: Any, folder: ModelFolder, inputs: Arrays) -> Arrays:
    request = backend_utils.InferenceRequest(
        model_name=folder.name,
        requested_output_names=[tensor.name for tensor in folder.config.output],
        inputs=[backend_utils.Tensor(name, array) for name, array in inputs.items()],
    )
    responses = responses_to(instance, request, decoupled=folder.config.model_transaction_policy.decoupled)
    for error in filter(None, (response.error() for response in responses)):
        raise RuntimeError(error.message())
    return {tensor.name(): tensor.as_numpy() for first in responses[:1] for tensor in first.output_tensors()}
