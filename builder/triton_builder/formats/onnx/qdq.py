"""Writes a calibrated graph, with QuantizeLinear and DequantizeLinear nodes before each product with weights.

For TensorRT they follow its rules: signed values, a zero point of 0, constant scales, weights by output channel, and
biases as floats. For ONNX Runtime, activations are unsigned, and weights and embedding tables are stored in 8 bits.
"""

import collections
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.errors import InputError
from triton_builder.formats.onnx import LEAST_OPSET
from triton_builder.formats.onnx.calibration import CPU_INT8, FP8, INT8, Scaling, observe, scaling_for
from triton_builder.formats.onnx.export import save_graph
from triton_builder.formats.onnx.nodes import Nodes, attribute, drop_unused_weights, set_nodes
from triton_builder.formats.onnx.runner import graph_file
from triton_builder.formats.onnx.weights import PRODUCTS, gather_from_8_bits, nodes_of, quantizable
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.checkpoints.onnx_file import opset_of

FIRST_WITH_HALF_SCALES = 19  # opset


class Quantizer:
    def __init__(
        self, request: ExportRequest, exported: Path, batches: Sequence[Arrays], *, for_tensorrt: bool
    ) -> None:
        precision, self._exported, self._for_tensorrt = request.model.precision, exported, for_tensorrt
        self._grid = FP8 if precision == "fp8" else INT8 if for_tensorrt else CPU_INT8
        # TensorRT-RTX has fp8 for matrix products only.
        self._operators = [*PRODUCTS, *(["Conv"] if precision == "int8" else []), *([] if for_tensorrt else ["Gather"])]
        model = onnx.load(graph_file(exported))
        weights, consumers = quantizable(model.graph, self._operators), collections.defaultdict(list)
        for node in [node for node in model.graph.node if node.name in weights and node.op_type != "Gather"]:
            consumers[node.input[0], node.op_type == "Conv"].append(
                _by_input_channel(node, numpy_helper.to_array(weights[node.name]))
            )
        if not consumers:
            raise InputError(f"{precision} would change nothing: the model has no linear layer", "Set precision: fp32.")
        with request.exporting():
            seen = observe(graph_file(exported), {name: 1 if is_conv else -1 for name, is_conv in consumers}, batches)
        if unbounded := [name for name, one in seen.items() if not np.isfinite([one.low, one.high]).all()]:
            raise InputError(f"calibration: the data makes '{unbounded[0]}' NaN or infinite")
        self._scalings = {
            (name, is_conv): scaling_for(seen[name], np.concatenate(each, 1), self._grid, is_convolution=is_conv)
            for (name, is_conv), each in consumers.items()
            if name in seen and len(seen[name].low) == len(each[0])
        }

    def write(self, request: ExportRequest, folder: Path) -> None:
        model = onnx.load(graph_file(self._exported))
        least = FIRST_WITH_HALF_SCALES if request.half_remainder else LEAST_OPSET[request.model.precision]
        if opset_of(model) < least:
            with request.exporting():
                model = onnx.version_converter.convert_version(model, least)
            model.ir_version = max(
                model.ir_version, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            )
        weights, graph = quantizable(model.graph, self._operators), _Graph(model.graph)
        lookups = Nodes("tables", opset_of(model))
        kept = nodes_of(request.model.kept, request.call.module, weights, strict=not request.is_searched)
        for node in list(model.graph.node):
            weight = numpy_helper.to_array(weights[node.name]) if node.name in weights.keys() - kept else None
            if weight is not None and node.op_type == "Gather":
                gather_from_8_bits(model.graph, lookups, node, weight)
                graph.nodes += lookups.take()
                continue
            if weight is not None and (scaling := self._scalings.get((node.input[0], node.op_type == "Conv"))):
                node.input[0], node.input[1] = (
                    self._activation(graph, node, scaling),
                    self._weight(graph, node, weight, scaling),
                )
            graph.nodes.append(node)
        graph.finish()
        if request.half_remainder:
            with request.exporting():
                model = _in_fp16(model, but_for=kept)
        save_graph(model, folder, external_data=(self._exported / "model.onnx").is_dir())

    def _activation(self, graph: "_Graph", node: onnx.NodeProto, scaling: Scaling) -> str:
        """The products that share an input, as query, key and value do, share its nodes."""
        stem = f"{(source := node.input[0])}/{node.op_type == 'Conv':d}"
        if f"{stem}/dequantized" not in graph.made:
            if scaling.smoothing is not None:
                source = graph.add(
                    "Mul", [source, graph.constant(f"{stem}/smoothing", 1 / scaling.smoothing)], f"{stem}/smoothed"
                )
            grid = [
                graph.constant(f"{stem}/scale", np.float32(scaling.scale)),
                graph.constant(f"{stem}/zero", np.array(scaling.zero, self._grid.dtype)),
            ]
            graph.add(
                "DequantizeLinear",
                [graph.add("QuantizeLinear", [source, *grid], f"{stem}/quantized"), *grid],
                f"{stem}/dequantized",
            )
        return f"{stem}/dequantized"

    def _weight(self, graph: "_Graph", node: onnx.NodeProto, weight: Array, scaling: Scaling) -> str:
        axis, stem = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1, f"{node.output[0]}/weight"
        if scaling.smoothing is not None:
            weight = weight * np.expand_dims(scaling.smoothing, axis)
        scales, dtype = self._grid.weight_scales(weight, axis), self._grid.dtype if self._for_tensorrt else np.int8
        grid = [
            graph.constant(f"{stem}/scale", scales.ravel()),
            graph.constant(f"{stem}/zero", np.zeros(scales.size, dtype)),
        ]
        if self._for_tensorrt:
            steps = graph.add("QuantizeLinear", [graph.constant(stem, weight), *grid], f"{stem}/quantized", axis=axis)
        else:
            steps = graph.constant(stem, self._grid.rounded(weight / scales).astype(dtype))
        return graph.add("DequantizeLinear", [steps, *grid], f"{stem}/dequantized", axis=axis)


class _Graph:
    """Collects a graph's new nodes and constants."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.made: set[str] = set()

    def add(self, operator: str, inputs: Sequence[str], output: str, **attributes: int) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [output], output, None, None, None, **attributes))
        self.made.add(output)
        return output

    def constant(self, name: str, value: Array | np.generic) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def finish(self) -> None:
        set_nodes(self._graph, self.nodes)
        drop_unused_weights(self._graph)


def _in_fp16(model: onnx.ModelProto, but_for: Collection[str]) -> onnx.ModelProto:
    """TensorRT keeps the types as they are written, and fuses attention only in half precision."""
    from onnxruntime.transformers.onnx_model import OnnxModel  # slow to import

    limits = np.finfo(np.float16)
    converted = OnnxModel(model)
    converted.convert_float_to_float16(
        use_symbolic_shape_infer=False,
        keep_io_types=True,
        node_block_list=list(but_for),
        min_positive_val=float(limits.smallest_subnormal),
        max_finite_val=float(limits.max),
    )
    converted.topological_sort(is_deterministic=True)
    half: onnx.ModelProto = converted.model
    return half


def _by_input_channel(node: onnx.NodeProto, weight: Array) -> Array:
    """Returns a weight as [input channels, any]. Each group of a convolution has input channels of its own."""
    if node.op_type != "Conv":
        return weight.T if attribute(node, "transB", 0) else weight
    groups = weight.reshape(attribute(node, "group", 1), -1, weight.shape[1], weight[0, 0].size)
    return groups.transpose(0, 2, 1, 3).reshape(len(groups) * weight.shape[1], -1)
