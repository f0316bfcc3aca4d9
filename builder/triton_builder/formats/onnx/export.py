"""ONNX, for Triton's ONNX Runtime back end and as the way into TensorRT."""

import dataclasses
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
from triton_builder.formats.base import Artifact, Job, Route
from triton_builder.formats.onnx.copy import copy_graph
from triton_builder.formats.onnx.quantization import quantize
from triton_builder.formats.onnx.runner import OnnxRunner, choose_providers
from triton_builder.formats.onnx.writer import save_in_pieces
from triton_builder.sources.eager.call import has_compiled_parts
from triton_builder.system.processes import give_back_memory

LAST_TRACING_OPSET = 20
FIRST_DYNAMO_OPSET = 18
LARGEST_SINGLE_FILE = 2**30  # protobuf stops at 2 GiB, and checking in half precision makes a graph larger

Exporter = Callable[[Job, Path], None]


def routes(job: Job) -> dict[str, Route]:
    choose_providers(job.model.precision, job.gpu)
    return {name: functools.partial(checked_graph, exporter=exporter) for name, exporter in exporters(job).items()}


def exporters(job: Job) -> dict[str, Exporter]:
    """Tracing comes first: it is several times faster."""
    if job.from_onnx:
        return {"copy": copy_graph}
    opset = job.model.opset
    available: list[tuple[str, Exporter, bool]] = [
        ("trace", _export_by_tracing, opset <= LAST_TRACING_OPSET),
        ("script", _export_scripted, opset <= LAST_TRACING_OPSET and job.can_script),
        ("dynamo", _export_with_dynamo, opset >= FIRST_DYNAMO_OPSET),
    ]
    return {name: exporter for name, exporter, applies in available if applies}


def checked_graph(job: Job, exporter: Exporter) -> Artifact:
    write_graph(job, exporter, job.folder)
    give_back_memory()
    runner = OnnxRunner(graph_file(job.folder), job.contract, job.model.precision, job.gpu)
    checks = job.check([runner])
    runner.require_declared_shapes()
    return Artifact(
        "onnxruntime_onnx", checks, tools={"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
    )


def graph_file(folder: Path) -> Path:
    """With external data, Triton wants `model.onnx` to be a folder."""
    path = folder / "model.onnx"
    return path / "model.onnx" if path.is_dir() else path


def write_graph(job: Job, exporter: Exporter, folder: Path) -> None:
    exported = Path(tempfile.mkdtemp(dir=job.scratch))
    give_back_memory()
    exporter(job, exported / "model.onnx")
    give_back_memory()
    if job.model.precision == "int8":
        quantize(exported / "model.onnx", job.call.module, job.model.keep_fp32)
    size = sum(file.stat().st_size for file in exported.iterdir())
    model = onnx.load(exported / "model.onnx")
    shutil.rmtree(exported)
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset > job.release.onnx_opset:
        limit = f"Triton {job.release.tag} loads opsets up to {job.release.onnx_opset}"
        raise CheckError(f"the graph has opset {opset}, and {limit}", "Set 'triton' to a later release.")
    if opset != job.model.opset and not job.from_onnx:
        raise CheckError(f"the exporter wrote opset {opset}, not {job.model.opset}", f"Set opset: {opset}.")
    model.ir_version = min(model.ir_version, job.release.onnx_ir)
    _declare(model.graph, job.contract)
    if job.model.external_data or size > LARGEST_SINGLE_FILE:
        (folder / "model.onnx").mkdir()
        # Not convert_model_to_external_data: that looks for the data file in the working folder.
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) >= 1024:
                onnx.external_data_helper.set_external_data(tensor, "model.onnx.data")
        onnx.save(model, graph_file(folder))
    else:
        save_in_pieces(model, graph_file(folder))


def _export_by_tracing(job: Job, path: Path) -> None:
    module = job.module
    if has_compiled_parts(module):
        module = torch.jit.trace(module, job.fresh_example(), check_trace=False)
    torch.onnx.export(
        module,
        job.fresh_example(),
        str(path),
        dynamo=False,
        opset_version=job.model.opset,
        input_names=[tensor.name for tensor in job.contract.inputs],
        output_names=[tensor.name for tensor in job.contract.outputs],
        dynamic_axes={tensor.name: tensor.dynamic_axes for tensor in job.contract.tensors},
    )


def _export_scripted(job: Job, path: Path) -> None:
    _export_by_tracing(dataclasses.replace(job, module=job.scripted()), path)


def _export_with_dynamo(job: Job, path: Path) -> None:
    shapes = tuple(dict.fromkeys(tensor.dynamic_axes, torch.export.Dim.AUTO) for tensor in job.contract.inputs)
    torch.onnx.export(
        job.module,
        job.fresh_example(),
        str(path),
        dynamo=True,
        verbose=False,
        opset_version=job.model.opset,
        input_names=[tensor.name for tensor in job.contract.inputs],
        output_names=[tensor.name for tensor in job.contract.outputs],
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
