"""Compares a config with its ONNX file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError
from triton_builder.core.releases import Release
from triton_builder.linting.findings import NotExamined, Problem, Result
from triton_builder.linting.settings import as_backend_sees, as_problem
from triton_builder.linting.trials import Trials
from triton_builder.serving.backends.onnx import mismatches
from triton_builder.serving.backends.state import with_state_as_tensors
from triton_builder.serving.hand_written.folder import ModelFolder, data_type
from triton_builder.sources.checkpoints.onnx_file import load_graph

FIRST_RELEASE_WITH_BF16 = "26.03"


def results(folder: ModelFolder, file: Path, release: Release, *, may_run: bool) -> Iterator[Result]:
    file = file / "model.onnx" if file.is_dir() else file
    if not file.is_file():
        yield Problem("missing", "this file is missing", "The graph in such a folder must have this name.", file=file)
        return
    try:
        graph = load_graph(file)
    except InputError as error:
        yield Problem("file", error.message, "Copy it again. If it is in Git LFS, pull it.", file=file)
        return
    yield from _too_new(folder, file, graph, release)
    if lacking := list(_external_data(file, graph)):
        yield from lacking
        return
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no common base
        # A server may have a GPU's kernels, or a library of operators.
        if "NOT_IMPLEMENTED" in str(error) or "is not a registered function/op" in str(error):
            yield NotExamined(f"its graph, which does not load on this CPU: {str(error)[-200:]}")
        else:
            yield Problem("file", f"ONNX Runtime cannot load it: {str(error)[-300:]}", "Export it again.", file=file)
        return
    if not (folder.config.input and folder.config.output):
        yield NotExamined("its tensors, which Triton fills in from the graph")
        return
    config = with_state_as_tensors(as_backend_sees(folder.config))
    for entry in config["batch_input"]:  # Triton computes these for a ragged batch
        config["input"] += [{"name": name, "allow_ragged_batch": True} | entry for name in entry["target_name"]]
    found = [as_problem("graph", mismatch) for mismatch in mismatches(config, session)]
    found += _scalars_in_batches(folder, session)
    yield from found
    if may_run and not found:
        yield from Trials(folder.name, folder.config, lambda inputs: _run(session, folder, inputs)).results()


def _run(session: onnxruntime.InferenceSession, folder: ModelFolder, inputs: Arrays) -> Arrays:
    scalars = {value.name for value in session.get_inputs() if not value.shape}
    feed = {name: np.asarray(array.flat[0]) if name in scalars else array for name, array in inputs.items()}
    names = [tensor.name for tensor in folder.config.output]
    return dict(zip(names, map(np.atleast_1d, session.run(names, feed)), strict=True))


def _too_new(folder: ModelFolder, file: Path, graph: onnx.ModelProto, release: Release) -> Iterator[Problem]:
    opset = max((entry.version for entry in graph.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    for what, own, highest in (("IR version", graph.ir_version, release.onnx_ir), ("opset", opset, release.onnx_opset)):
        if own > highest:
            problem = f"its {what} is {own}, and Triton {release.tag} loads up to {highest}"
            yield Problem(
                "release", problem, "Export it with a lower one, or name your release with --triton.", file=file
            )
    for tensor in (*folder.config.input, *folder.config.output):
        if data_type(tensor) == "TYPE_BF16" and release.tag < FIRST_RELEASE_WITH_BF16:
            problem = f"'{tensor.name}' is TYPE_BF16, which needs Triton {FIRST_RELEASE_WITH_BF16}"
            yield Problem("release", problem, "Cast it inside the graph.", (tensor.name,))


def _external_data(file: Path, graph: onnx.ModelProto) -> Iterator[Problem]:
    entries = (entry for weight in graph.graph.initializer for entry in weight.external_data)
    for location in sorted({entry.value for entry in entries if entry.key == "location"}):
        if (file.parent / location).is_symlink():
            problem = f"its weights in {location} are a symbolic link, which ONNX Runtime refuses"
            yield Problem("file", problem, "Copy the file, or make a hard link.", file=file)
        elif not (file.parent / location).is_file():
            yield Problem("missing", f"its weights are in {location}, which is missing", "Copy it too.", file=file)


def _scalars_in_batches(folder: ModelFolder, session: onnxruntime.InferenceSession) -> Iterator[Problem]:
    listed = {tensor.name for tensor in folder.config.input}
    for value in session.get_inputs() if folder.config.max_batch_size > 1 else ():
        if not value.shape and value.name in listed:
            problem = f"'{value.name}' is a scalar, so every row of a batch silently gets the first row's value"
            yield Problem("mixing", problem, "Give it a batch axis, or set max_batch_size to 0.", ("input", value.name))
