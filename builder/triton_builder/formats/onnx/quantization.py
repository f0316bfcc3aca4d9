"""Dynamic int8 quantization for ONNX Runtime on a CPU. Activations are quantized per row at run time."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from triton_builder.core.errors import InputError
from triton_builder.formats.onnx.weights import PRODUCTS, nodes_of, weights_by_node
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.checkpoints.onnx_file import opset_of

LARGEST, ZERO = 127, 128  # activations are uint8


def quantize(request: ExportRequest, exported: Path) -> None:
    """Replaces the graph at `exported` with one whose matrix products are in int8."""
    from onnxruntime.quantization import QuantType, quantize_dynamic  # slow to import

    model = onnx.load(exported)
    weights = weights_by_node(model.graph, PRODUCTS)
    if not weights:
        raise InputError("int8 would change nothing: the model has no linear layer", "Set precision: fp32.")
    kept = sorted(nodes_of(request.model.kept, request.call.module, weights, strict=not request.is_searched))
    del model.graph.value_info[:]  # older quantizers transpose a weight and keep its noted shape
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
