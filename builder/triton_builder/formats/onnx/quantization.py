"""Dynamic int8 quantization for ONNX Runtime on a CPU. Activations are quantized per row at run time."""

import fnmatch
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from triton_builder.core.errors import InputError, suggest
from triton_builder.formats.onnx.copy import INNER
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.checkpoints.onnx_file import opset_of
from triton_builder.sources.eager.precision import sub_modules

PRODUCTS = ("Gemm", "MatMul")
LARGEST, ZERO = 127, 128  # activations are uint8


def quantize(request: ExportRequest, exported: Path) -> None:
    """Replaces the graph at `exported` with one whose matrix products are in int8."""
    from onnxruntime.quantization import QuantType, quantize_dynamic  # slow to import

    model = onnx.load(exported)
    weights = _weights_by_node(model.graph)
    if not weights:
        raise InputError("int8 would change nothing: the model has no linear layer", "Set precision: fp32.")
    kept = [node for pattern in request.model.keep_fp32 for node in _nodes_of(pattern, request.call.module, weights)]
    for file in exported.parent.iterdir():
        file.unlink()
    with request.exporting():
        quantize_dynamic(
            model,
            exported,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # otherwise CPUs without VNNI saturate, and their results differ
            weight_type=QuantType.QInt8,
            nodes_to_exclude=[*kept, *(f"{node}_MatMul" for node in kept)],  # it first turns each Gemm into a MatMul
            use_external_data_format=True,
        )
    model = onnx.load(exported, load_external_data=False)
    _scale_by_row(model.graph, opset_of(model))
    onnx.save(model, exported)


def _weights_by_node(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The constant operand of each matrix product. Nodes without a name get one."""
    constants, weights = {tensor.name: tensor for tensor in graph.initializer}, {}
    for index, node in enumerate(graph.node):
        if node.op_type == "Identity" and node.input[0] in constants:  # the exporter stores equal weights once
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type in PRODUCTS and node.input[1] in constants:
            node.input[1] = constants[node.input[1]].name
            node.name = node.name or f"{node.op_type}_{index}"
            weights[node.name] = constants[node.input[1]]
    return weights


def _nodes_of(pattern: str, module: torch.nn.Module, weights: dict[str, onnx.TensorProto]) -> list[str]:
    """Returns the nodes of the matching sub-modules.

    They are found by weight, since exporters name nodes differently.
    """
    layers = sub_modules(module)
    named = [layers[name] for name in fnmatch.filter(layers, pattern)]
    rows = {hash(row.tobytes()) for layer in named for matrix in _matrices(layer) for row in matrix}
    found = []
    for node, weight in weights.items():
        matrix = numpy_helper.to_array(weight)
        is_theirs = rows and any(all(hash(row.tobytes()) in rows for row in form) for form in (matrix, matrix.T))
        spellings = [node.removeprefix(INNER), ".".join(node.strip("/").split("/")[1:-1])]
        if is_theirs or fnmatch.filter(spellings, pattern) or fnmatch.filter(spellings, f"{pattern}.*"):
            found.append(node)
    if named and not found:
        raise InputError(f"keep_fp32: '{pattern}' has no effect, since int8 changes only linear layers", "Remove it.")
    if not found:
        kind, names = ("sub-module", layers) if layers else ("node", [node.removeprefix(INNER) for node in weights])
        raise InputError(f"keep_fp32: there is no {kind} '{pattern}'; {suggest(pattern, names, limit=8)}")
    return found


def _matrices(layer: torch.nn.Module) -> Iterator[np.ndarray]:
    computed = [getattr(part, "weight", None) for part in layer.modules()]  # covers weight_norm
    for tensor in (*layer.parameters(), *layer.buffers(), *computed):
        if isinstance(tensor, torch.Tensor) and tensor.dim() == 2:
            yield tensor.detach().cpu().numpy()


def _scale_by_row(graph: onnx.GraphProto, opset: int) -> None:
    """Scales activations per row. With ONNX Runtime's one scale per batch, requests would affect each other."""
    constants = {
        "least": np.float32(1e-30),
        "largest": np.float32(LARGEST),
        "one": np.float32(1),
        "zero": np.uint8(ZERO),
        "last_axis": np.array([-1], np.int64),
    }
    nodes = []
    row_scales: dict[str, str] = {}  # by tensor: the scales that it has yet to be multiplied with
    for node in graph.node:
        pending = row_scales.get(node.input[0]) if node.input else None
        if node.op_type == "DynamicQuantizeLinear":
            row_scales[node.output[0]] = f"{node.output[0]}/row_scales"
            nodes += _quantized_rows(node, row_scales[node.output[0]], opset)
        elif pending and node.op_type == "Mul":  # the last of MatMulInteger, Cast and Mul
            result, node.output[0] = node.output[0], f"{node.output[0]}/unscaled"
            nodes += [node, helper.make_node("Mul", [node.output[0], pending], [result])]
        else:
            row_scales |= {node.output[0]: pending} if pending else {}
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), f"int8/{name}")
        for name, value in constants.items()
        if f"int8/{name}" in used
    )
    del graph.node[:]
    graph.node.extend(nodes)


def _quantized_rows(node: onnx.NodeProto, row_scales: str, opset: int) -> list[onnx.NodeProto]:
    """Returns the nodes that replace a DynamicQuantizeLinear. Its scale stays scalar, as the fused kernels require."""
    (values,), (rounded, scale, zero) = node.input, node.output
    size, peak, bounded, scaled = (f"{rounded}/{step}" for step in ("size", "peak", "bounded", "scaled"))
    return [
        helper.make_node("Abs", [values], [size]),
        helper.make_node("ReduceMax", [size, "int8/last_axis"], [peak])
        if opset >= 18
        else helper.make_node("ReduceMax", [size], [peak], axes=[-1]),
        helper.make_node("Max", [peak, "int8/least"], [bounded]),
        helper.make_node("Div", [bounded, "int8/largest"], [row_scales]),
        helper.make_node("Div", [values, row_scales], [scaled]),
        helper.make_node("QuantizeLinear", [scaled, "int8/one", "int8/zero"], [rounded]),
        helper.make_node("Identity", ["int8/one"], [scale]),
        helper.make_node("Identity", ["int8/zero"], [zero]),
    ]
