"""Copies a source ONNX graph, wrapping it in the contract's tensor names and dtypes."""

import fnmatch
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper

from triton_builder.core.contract import Tensor
from triton_builder.core.errors import InputError, suggest
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.eager.onnx_program import OnnxProgram
from triton_builder.sources.eager.outputs import name_outputs

INNER = "source/"  # a prefix that keeps the graph's names from colliding with the contract's


def copy_graph(request: ExportRequest, path: Path) -> None:
    program = request.call.module
    assert isinstance(program, OnnxProgram)
    model = onnx.load(program.file, format="protobuf")
    if request.model.precision == "fp16":
        with request.exporting():
            model = _in_half_precision(model, request.model.keep_fp32)
    onnx.compose.add_prefix(model, INNER, rename_functions=False, inplace=True)
    graph = model.graph
    before, after = [], []
    for tensor in request.contract.inputs:
        inner = program.inputs[request.call.binding.paths[tensor.name][0]]
        before += _bridge(graph, tensor, tensor.name, INNER + inner.name, inner.type.tensor_type.elem_type, [])
    positions = {name: torch.tensor(index) for index, name in enumerate(program.outputs)}
    chosen = name_outputs(positions, request.model.selected_outputs)
    for tensor in request.contract.outputs:
        inner = list(program.outputs.values())[int(chosen[tensor.name])]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        after += _bridge(graph, tensor, INNER + inner.name, tensor.name, element, [1])
    nodes = [*before, *graph.node, *after]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    onnx.save(model, path, save_as_external_data=True, location="weights")


def _bridge(
    graph: onnx.GraphProto, tensor: Tensor, start: str, end: str, element: int, scalar_shape: list[int]
) -> list[onnx.NodeProto]:
    """Returns the nodes that cast `start` to `end`. They reshape a scalar, which is [1] in Triton and [] inside."""
    if tensor.shape:
        return [helper.make_node("Cast", [start], [end], to=element)]
    cast, shape = f"{end}/cast", f"{end}/shape"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(scalar_shape, np.int64), shape))
    return [helper.make_node("Cast", [start], [cast], to=element), helper.make_node("Reshape", [cast, shape], [end])]


def _in_half_precision(model: onnx.ModelProto, keep_fp32: list[str]) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    names, kept = [node.name for node in model.graph.node], []
    for pattern in keep_fp32:
        if not (found := fnmatch.filter(names, pattern)):
            raise InputError(f"keep_fp32: the graph has no node '{pattern}'; {suggest(pattern, names, limit=8)}")
        kept += found
    half: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
    OnnxModel(half).topological_sort()  # the converter appends its casts at the end
    return half
