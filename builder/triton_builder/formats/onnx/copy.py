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
from triton_builder.spec.state import Carried

INNER = "source/"  # a prefix that keeps the graph's names from colliding with the contract's


def copy_graph(request: ExportRequest, path: Path) -> None:
    program = request.call.module
    assert isinstance(program, OnnxProgram)
    model = onnx.load(program.file, format="protobuf")
    if request.model.precision == "fp16":
        with request.exporting():
            model = _in_half_precision(model, request.model.kept)
    onnx.compose.add_prefix(model, INNER, rename_functions=False, inplace=True)
    graph = model.graph
    before, after = [], []
    state = {name: carried for carried in request.call.state for name in (carried.input, carried.served_output)}
    for tensor in request.contract.inputs:
        inner, start = program.inputs[request.call.binding.paths[tensor.name][0]], tensor.name
        if carried := state.get(tensor.name):
            before.append(_from_served(graph, carried, start := f"{tensor.name}/unpadded"))
        before += _bridge(graph, tensor, start, INNER + inner.name, inner.type.tensor_type.elem_type, [])
    positions = {name: torch.tensor(index) for index, name in enumerate(program.outputs)}
    chosen = name_outputs(positions, request.model.selected_outputs)
    for tensor in request.contract.outputs:
        carried = state.get(tensor.name)
        inner = list(program.outputs.values())[int(chosen[carried.output if carried else tensor.name])]
        element, end = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), f"{tensor.name}/unpadded"
        after += _bridge(graph, tensor, INNER + inner.name, end if carried else tensor.name, element, [1])
        after += [_to_served(graph, carried, end)] if carried else []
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
    cast = f"{end}/cast"
    return [helper.make_node("Cast", [start], [cast], to=element), _node(graph, "Reshape", cast, end, scalar_shape)]


def _from_served(graph: onnx.GraphProto, carried: Carried, end: str) -> onnx.NodeProto:
    if count := len(carried.padded):
        return _node(graph, "Slice", carried.input, end, [1] * count, [2**31] * count, list(carried.padded))
    if carried.is_widened:
        return _node(graph, "Reshape", carried.input, end, [-1])
    return _node(graph, "Identity", carried.input, end)


def _to_served(graph: onnx.GraphProto, carried: Carried, start: str) -> onnx.NodeProto:
    if carried.padded:
        pads = [int(axis in carried.padded) for axis in range(2 * len(carried.shape))]
        return _node(graph, "Pad", start, carried.served_output, pads)
    if carried.is_widened:
        return _node(graph, "Reshape", start, carried.served_output, [-1, 1])
    return _node(graph, "Identity", start, carried.served_output)


def _node(graph: onnx.GraphProto, operator: str, start: str, end: str, *constants: list[int]) -> onnx.NodeProto:
    named = {f"{end}/constant{index}": np.array(value, np.int64) for index, value in enumerate(constants)}
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in named.items())
    return helper.make_node(operator, [start, *named], [end])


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
