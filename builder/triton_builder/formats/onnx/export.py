"""Exports a module to an ONNX graph with the contract's signature."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from triton_builder.core.contract import Contract, Tensor
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Artifact
from triton_builder.formats.base import TRACING, Route
from triton_builder.formats.onnx.copy import copy_graph
from triton_builder.formats.onnx.guards import CONDITIONS, WithConditions, enforce
from triton_builder.formats.onnx.quantization import quantize
from triton_builder.formats.onnx.runner import graph_file
from triton_builder.formats.onnx.shape_arithmetic import simplify_shapes
from triton_builder.formats.request import ExportRequest
from triton_builder.formats.rewrites import OnnxRewrites
from triton_builder.sources.checkpoints.onnx_file import opset_of
from triton_builder.sources.eager.call import has_compiled_parts
from triton_builder.sources.eager.onnx_noise import fix_noise
from triton_builder.spec.schema import STEP
from triton_builder.system.processes import trim_heap
from triton_builder.verification.traces.observation import Tables

LAST_TRACING_OPSET = 20
FIRST_DYNAMO_OPSET = 18
LARGEST_SINGLE_FILE = 2**30  # protobuf stops at 2 GiB, and checking in half precision makes a graph larger

Exporter = Callable[[ExportRequest, Path], None]
Bounds = Callable[[onnx.ModelProto, Contract, Tables | None], None]  # makes a graph turn away what is outside them


def routes(request: ExportRequest, bounds: Bounds) -> dict[str, Route]:
    """Returns the routes that apply. Tracing comes first, since it is several times faster."""

    def by(exporter: Exporter) -> Callable[[ExportRequest, Path], Artifact]:
        return functools.partial(_write_graph, exporter, bounds)

    if request.from_onnx:
        return {"copy": Route(by(copy_graph))}
    opset = request.model.opset
    available = [
        ("trace", Route(by(_export_by_tracing), TRACING, can_guard=True), opset <= LAST_TRACING_OPSET),
        ("script", Route(by(_export_scripted)), opset <= LAST_TRACING_OPSET and request.can_script),
        ("dynamo", Route(by(_export_with_dynamo), ["size condition"]), opset >= FIRST_DYNAMO_OPSET),
    ]
    return {name: route for name, route, applies in available if applies}


def _write_graph(exporter: Exporter, bounds: Bounds, request: ExportRequest, folder: Path) -> Artifact:
    exported = Path(tempfile.mkdtemp(dir=request.target.scratch))
    trim_heap()
    exporter(request, exported / "model.onnx")
    trim_heap()
    size = sum(file.stat().st_size for file in exported.iterdir())
    model = onnx.load(exported / "model.onnx")
    shutil.rmtree(exported)
    opset = opset_of(model)
    if opset > request.target.release.onnx_opset:
        limit = f"Triton {request.target.release.tag} loads opsets up to {request.target.release.onnx_opset}"
        raise CheckError(f"the graph has opset {opset}, and {limit}", "Set 'triton' to a later release.")
    if opset != request.model.opset and not request.from_onnx:
        raise CheckError(f"the exporter wrote opset {opset}, not {request.model.opset}", f"Set opset: {opset}.")
    model.ir_version = min(model.ir_version, request.target.release.onnx_ir)
    _declare(model.graph, request.contract)
    if request.model.method == STEP:  # shape arithmetic is a noticeable share of a step's time
        simplify_shapes(model)
    bounds(model, request.contract, request.tables)
    if request.model.precision == "int8":
        quantize(model, request)
    save_graph(model, folder, external_data=request.model.external_data or size > LARGEST_SINGLE_FILE)
    return Artifact(
        platform="onnxruntime_onnx", tools={"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
    )


def copy_with_fixed_noise(request: ExportRequest, exported: Path) -> Path:
    """Returns a folder with a copy of the exported graph that draws the reference's noise."""
    folder, model = Path(tempfile.mkdtemp(dir=request.target.scratch)), onnx.load(graph_file(exported))
    fix_noise(model)
    save_graph(model, folder, external_data=(exported / "model.onnx").is_dir())
    return folder


def save_graph(model: onnx.ModelProto, folder: Path, *, external_data: bool) -> None:
    if external_data:
        (folder / "model.onnx").mkdir()
        # Not convert_model_to_external_data: that looks for the data file in the working folder.
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) >= 1024:
                onnx.external_data_helper.set_external_data(tensor, "model.onnx.data")
    onnx.save(model, graph_file(folder))


def _export_by_tracing(request: ExportRequest, path: Path) -> None:
    # Such a graph is tied to ONNX Runtime anyway. Any other keeps to standard operators, for other runtimes.
    module = request.module(functools.partial(OnnxRewrites, fuses_attention=request.model.precision == "int8"))
    if not request.guards:
        with request.exporting():
            _trace(request, module, path)
        return
    with request.exporting():
        _trace(request, guarded := WithConditions(module, request.guards), path, CONDITIONS)
    model = onnx.load(path, load_external_data=False)
    enforce(model, guarded.messages)
    onnx.save(model, path)


def _export_scripted(request: ExportRequest, path: Path) -> None:
    with request.exporting():
        _trace(request, request.scripted(), path)


def _trace(request: ExportRequest, module: torch.nn.Module, path: Path, *more_outputs: str) -> None:
    if has_compiled_parts(module):
        module = torch.jit.trace(module, request.example_tensors(), check_trace=False)
    torch.onnx.export(
        module,
        request.example_tensors(),
        str(path),
        dynamo=False,
        opset_version=request.model.opset,
        input_names=[tensor.name for tensor in request.contract.inputs],
        output_names=[*(tensor.name for tensor in request.contract.outputs), *more_outputs],
        dynamic_axes={tensor.name: tensor.dynamic_axes for tensor in request.contract.tensors},
    )


def _export_with_dynamo(request: ExportRequest, path: Path) -> None:
    shapes = tuple(dict.fromkeys(tensor.dynamic_axes, torch.export.Dim.AUTO) for tensor in request.contract.inputs)
    with request.exporting():
        torch.onnx.export(
            request.module(OnnxRewrites),
            request.example_tensors(),
            str(path),
            dynamo=True,
            verbose=False,
            opset_version=request.model.opset,
            input_names=[tensor.name for tensor in request.contract.inputs],
            output_names=[tensor.name for tensor in request.contract.outputs],
            dynamic_shapes=(shapes,),
        )


def _declare(graph: onnx.GraphProto, contract: Contract) -> None:
    """Give the graph the contract's signature. Exporters drop unused inputs and leave fixed sizes symbolic."""
    if strangers := {value.name for value in graph.input} - {tensor.name for tensor in contract.inputs}:
        raise CheckError(f"the exporter renamed an input to '{min(strangers)}'")
    # Shapes noted on inner values may hold the example's sizes, or names that the signature no longer has.
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(map(_value_info, contract.inputs))
    graph.output.extend(map(_value_info, contract.outputs))


def _value_info(tensor: Tensor) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(tensor.name, element, tensor.served_shape)
