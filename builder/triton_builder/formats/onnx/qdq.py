"""Writes a calibrated graph, with QuantizeLinear and DequantizeLinear nodes before each product with weights.

For TensorRT they follow its rules: signed values, a zero point of 0, constant scales, weights by output channel, and
biases in fp32. For ONNX Runtime, activations are unsigned, and weights and embedding tables are stored in 8 bits.
"""

import collections
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.errors import InputError
from triton_builder.formats.onnx import LEAST_OPSET
from triton_builder.formats.onnx.calibration import CPU_INT8, FP8, INT8, Scaling, observe, scaling_for
from triton_builder.formats.onnx.export import save_graph
from triton_builder.formats.onnx.runner import graph_file
from triton_builder.formats.onnx.weights import PRODUCTS, nodes_of, weights_by_node
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.checkpoints.onnx_file import opset_of

SMALLEST_TABLE = 2**20  # elements


class Quantizer:
    def __init__(
        self, request: ExportRequest, exported: Path, batches: Sequence[Arrays], *, for_tensorrt: bool
    ) -> None:
        precision, self._exported, self._for_tensorrt = request.model.precision, exported, for_tensorrt
        self._grid = FP8 if precision == "fp8" else INT8 if for_tensorrt else CPU_INT8
        # TensorRT-RTX has fp8 for matrix products only.
        self._operators = [*PRODUCTS, *(["Conv"] if precision == "int8" else []), *([] if for_tensorrt else ["Gather"])]
        model = onnx.load(graph_file(exported))
        weights, consumers = self._weights(model.graph), collections.defaultdict(list)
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
        model, least = onnx.load(graph_file(self._exported)), LEAST_OPSET[request.model.precision]
        if opset_of(model) < least:
            with request.exporting():
                model = onnx.version_converter.convert_version(model, least)
            model.ir_version = max(
                model.ir_version, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            )
        weights, graph = self._weights(model.graph), _Graph(model.graph)
        kept = nodes_of(request.model.kept, request.call.module, weights, strict=not request.is_searched)
        for node in list(model.graph.node):
            weight = numpy_helper.to_array(weights[node.name]) if node.name in weights.keys() - kept else None
            if weight is not None and node.op_type == "Gather":
                _gather_from_8_bits(graph, node, weight)
                continue
            if weight is not None and (scaling := self._scalings.get((node.input[0], node.op_type == "Conv"))):
                node.input[0], node.input[1] = (
                    self._activation(graph, node, scaling),
                    self._weight(graph, node, weight, scaling),
                )
            graph.nodes.append(node)
        graph.finish()
        save_graph(model, folder, external_data=(self._exported / "model.onnx").is_dir())

    def _weights(self, graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
        weights = weights_by_node(graph, self._operators)

        def fits(node: onnx.NodeProto, weight: onnx.TensorProto) -> bool:
            if node.op_type == "Gather":
                return (
                    len(weight.dims) == 2 and not _attribute(node, "axis") and math.prod(weight.dims) >= SMALLEST_TABLE
                )
            return node.op_type == "Conv" or (len(weight.dims) == 2 and not _attribute(node, "transA"))

        floats = {name: weight for name, weight in weights.items() if weight.data_type == onnx.TensorProto.FLOAT}
        return {
            node.name: floats[node.name] for node in graph.node if node.name in floats and fits(node, floats[node.name])
        }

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
        axis, stem = 0 if node.op_type == "Conv" or _attribute(node, "transB") else 1, f"{node.output[0]}/weight"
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
        """Puts the nodes in place, and drops the weights that no longer have a use."""
        used = {value.name for value in self._graph.output} | _inputs_of(self.nodes)
        nodes = [node for node in self.nodes if node.op_type != "Identity" or node.output[0] in used]
        used = {value.name for value in self._graph.output} | _inputs_of(nodes)
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del self._graph.node[:]
        self._graph.node.extend(copies)
        for index in reversed([index for index, one in enumerate(self._graph.initializer) if one.name not in used]):
            del self._graph.initializer[index]


def _inputs_of(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    branches = (attribute.g.node for node in nodes for attribute in node.attribute if attribute.HasField("g"))
    return {name for node in nodes for name in node.input}.union(*(_inputs_of(list(one)) for one in branches))


def _gather_from_8_bits(graph: _Graph, node: onnx.NodeProto, table: Array) -> None:
    """Only the rows that are looked up are converted back."""
    (_, ids), (stem,), scales = node.input, node.output, INT8.weight_scales(table, 0)
    steps = graph.constant(f"{stem}/table", INT8.rounded(table / scales).astype(np.int8))
    rows = graph.add(
        "Cast", [graph.add("Gather", [steps, ids], f"{stem}/steps")], f"{stem}/rows", to=onnx.TensorProto.FLOAT
    )
    graph.add(
        "Mul", [rows, graph.add("Gather", [graph.constant(f"{stem}/scales", scales), ids], f"{stem}/scale")], stem
    )


def _by_input_channel(node: onnx.NodeProto, weight: Array) -> Array:
    """Returns a weight as [input channels, any]. Each group of a convolution has input channels of its own."""
    if node.op_type != "Conv":
        return weight.T if _attribute(node, "transB") else weight
    groups = weight.reshape(_attribute(node, "group") or 1, -1, weight.shape[1], weight[0, 0].size)
    return groups.transpose(0, 2, 1, 3).reshape(len(groups) * weight.shape[1], -1)


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), 0)
