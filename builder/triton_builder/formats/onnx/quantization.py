"""int8 with no calibration, for ONNX Runtime on a CPU. Each row of a layer's input gets its own scale at run time.

A few large channels would decide that scale, and leave the others almost no steps. So inputs and weights are both
rotated first, in blocks of channels. That leaves their product as it is, and spreads each outlier over its block.
"""

import functools
import math

import numpy as np
import onnx
from onnx import numpy_helper

from triton_builder.core.cases import Array
from triton_builder.core.errors import InputError
from triton_builder.formats.onnx.nodes import Nodes, attribute, drop_unused_weights, set_nodes
from triton_builder.formats.onnx.weights import PRODUCTS, gather_from_8_bits, nodes_of, quantizable
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.checkpoints.onnx_file import opset_of

BLOCK = 128
# Without VNNI, two products of an unsigned input and a weight are summed in 16 bits: 2 * (2 * 102) * 80 just fits.
INPUT_STEPS, WEIGHT_STEPS = 102, 80
INPUT_ZERO = INPUT_STEPS
RUNTIME_DOMAIN = "com.microsoft"


def quantize(model: onnx.ModelProto, request: ExportRequest) -> None:
    graph = model.graph
    weights = quantizable(graph, [*PRODUCTS, "Gather"])
    if not any(node.name in weights and node.op_type in PRODUCTS for node in graph.node):
        raise InputError("int8 would change nothing: the model has no linear layer", "Set precision: fp32.")
    kept = nodes_of(request.model.kept, request.call.module, weights, strict=not request.is_searched)
    nodes = Nodes("int8", opset_of(model))
    products, rewritten = _Products(graph, nodes), []
    for node in graph.node:
        if node.name not in weights or node.name in kept:
            rewritten.append(node)
            continue
        weight = numpy_helper.to_array(weights[node.name])
        if node.op_type == "Gather":
            gather_from_8_bits(graph, nodes, node, weight)
        else:
            products.replace(node, weight)
        rewritten += nodes.take()
    set_nodes(graph, rewritten)
    drop_unused_weights(graph)
    if all(entry.domain != RUNTIME_DOMAIN for entry in model.opset_import):
        model.opset_import.add(domain=RUNTIME_DOMAIN, version=1)


class _Products:
    def __init__(self, graph: onnx.GraphProto, nodes: Nodes) -> None:
        self._graph = graph
        self._nodes = nodes
        # Products that share an input, as query, key and value do, share its nodes. So do those that share a weight.
        self._inputs: dict[str, tuple[str, str]] = {}
        self._weights: dict[tuple[str, int], tuple[str, str]] = {}

    def replace(self, node: onnx.NodeProto, weight: Array) -> None:
        nodes, is_transposed = self._nodes, attribute(node, "transB", 0)
        weight = weight if is_transposed else weight.T  # [outputs, inputs]
        if node.input[0] not in self._inputs:
            self._inputs[node.input[0]] = self._rounded_rows(node.input[0], weight.shape[1])
        if (node.input[1], is_transposed) not in self._weights:
            self._weights[node.input[1], is_transposed] = self._rounded_weight(weight)
        rows, row_peaks = self._inputs[node.input[0]]
        columns, column_scales = self._weights[node.input[1], is_transposed]
        step = nodes.constant(attribute(node, "alpha", 1.0) / INPUT_STEPS, np.float32)
        zero = nodes.constant(INPUT_ZERO, np.uint8)
        product = nodes.add("MatMulIntegerToFloat", rows, columns, step, column_scales, zero, domain=RUNTIME_DOMAIN)
        if not any(node.input[2:]):
            nodes.add("Mul", product, row_peaks, output=node.output[0])
            return
        bias = node.input[2]
        if (beta := attribute(node, "beta", 1.0)) != 1:
            bias = nodes.add("Mul", bias, nodes.constant(beta, np.float32))
        nodes.add("Add", nodes.add("Mul", product, row_peaks), bias, output=node.output[0])

    def _rounded_rows(self, values: str, width: int) -> tuple[str, str]:
        """Returns the rows in 8 bits, and the peak of each. With one scale for a batch, requests would meet."""
        nodes, rotation = self._nodes, _rotation(width)
        blocks = nodes.add("Reshape", values, nodes.constant([-1, len(rotation)]))
        rotated = nodes.add("MatMul", blocks, nodes.constant(rotation, np.float32))
        rotated = nodes.reshape_like(rotated, values)
        peaks = nodes.add("Max", nodes.row_maxima(nodes.add("Abs", rotated)), nodes.constant(1e-30, np.float32))
        grid = nodes.constant(1 / INPUT_STEPS, np.float32), nodes.constant(INPUT_ZERO, np.uint8)
        return nodes.add("QuantizeLinear", nodes.add("Div", rotated, peaks), *grid), peaks

    def _rounded_weight(self, weight: Array) -> tuple[str, str]:
        """Returns it as [inputs, outputs] in 8 bits, and the scale of each output."""
        rotation = _rotation(weight.shape[1])
        rotated = (weight.reshape(-1, len(rotation)) @ rotation).reshape(weight.shape)
        scales = np.maximum(np.abs(rotated).max(1), np.float32(1e-30)) / np.float32(WEIGHT_STEPS)
        steps = np.rint(rotated / scales[:, None]).astype(np.int8)
        return self._nodes.weight(self._graph, steps.T), self._nodes.weight(self._graph, scales)


@functools.cache
def _rotation(width: int) -> Array:
    """Returns an orthogonal Hadamard matrix, of the largest block that divides the width.

    Its rows have random signs, since otherwise an offset that all channels share would pile up in the first.
    """
    size, matrix = math.gcd(width, BLOCK), np.ones([1, 1])
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.default_rng(0).choice([-1, 1], [size, 1])
    return np.asarray(signs * matrix / math.sqrt(size), np.float32)
