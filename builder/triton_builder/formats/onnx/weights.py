"""Finds the nodes of a graph whose weights can have 8 bits, and the sub-modules that they came from."""

import fnmatch
import math
from collections.abc import Collection, Iterator

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from triton_builder.core.errors import InputError, suggest
from triton_builder.formats.onnx.calibration import INT8
from triton_builder.formats.onnx.copy import INNER
from triton_builder.formats.onnx.nodes import Nodes, attribute
from triton_builder.sources.eager.precision import sub_modules

PRODUCTS = ("Gemm", "MatMul")
SMALLEST_TABLE = 2**20  # elements


def quantizable(graph: onnx.GraphProto, operators: Collection[str]) -> dict[str, onnx.TensorProto]:
    """Returns the weight of each such node that is a plain product, a convolution, or a lookup in a large table."""

    def fits(node: onnx.NodeProto, weight: onnx.TensorProto) -> bool:
        if weight.data_type != onnx.TensorProto.FLOAT:
            return False
        if node.op_type == "Gather":
            return len(weight.dims) == 2 and not attribute(node, "axis", 0) and math.prod(weight.dims) >= SMALLEST_TABLE
        return node.op_type == "Conv" or (len(weight.dims) == 2 and not attribute(node, "transA", 0))

    weights = _weights_by_node(graph, operators)
    return {
        node.name: weights[node.name] for node in graph.node if node.name in weights and fits(node, weights[node.name])
    }


def gather_from_8_bits(graph: onnx.GraphProto, nodes: Nodes, node: onnx.NodeProto, table: np.ndarray) -> None:
    """Adds the nodes that replace a lookup. Only the rows that are looked up are converted back."""
    ids, scales = node.input[1], INT8.weight_scales(table, 0)
    steps = nodes.weight(graph, INT8.rounded(table / scales).astype(np.int8))
    rows = nodes.cast(nodes.add("Gather", steps, ids), onnx.TensorProto.FLOAT)
    nodes.add("Mul", rows, nodes.add("Gather", nodes.weight(graph, scales), ids), output=node.output[0])


def _weights_by_node(graph: onnx.GraphProto, operators: Collection[str]) -> dict[str, onnx.TensorProto]:
    """Returns the constant operand of each such node. Nodes without a name get one."""
    constants, weights = {tensor.name: tensor for tensor in graph.initializer}, {}
    for index, node in enumerate(graph.node):
        place = 0 if node.op_type == "Gather" else 1
        if node.op_type == "Identity" and node.input[0] in constants:  # the exporter stores equal weights once
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type in operators and node.input[place] in constants:
            node.input[place] = constants[node.input[place]].name
            node.name = node.name or f"{node.op_type}_{index}"
            weights[node.name] = constants[node.input[place]]
    return weights


def nodes_of(
    patterns: Collection[str], module: torch.nn.Module, weights: dict[str, onnx.TensorProto], *, strict: bool
) -> set[str]:
    """Returns the nodes of the matching sub-modules. With `strict`, a pattern that has none is an error.

    They are found by weight, since exporters name nodes differently.
    """
    layers, found = sub_modules(module), set[str]()
    arrays = {node: numpy_helper.to_array(weight) for node, weight in weights.items() if patterns}
    forms = {
        node: [_rows(one) for one in ((array, array.T) if array.ndim == 2 else (array,))]
        for node, array in arrays.items()
    }
    for pattern in patterns:
        named = [layers[name] for name in fnmatch.filter(layers, pattern)]
        rows = {row for layer in named for array in _weights_of(layer) for row in _rows(array)}
        own = {
            node for node in weights if any(form and form <= rows for form in forms[node]) or _is_named(node, pattern)
        }
        if strict and named and not own:
            raise InputError(
                f"keep_fp32: '{pattern}' has no effect, since 8 bits change only linear layers", "Remove it."
            )
        if strict and not own:
            kind, names = ("sub-module", layers) if layers else ("node", [node.removeprefix(INNER) for node in weights])
            raise InputError(f"keep_fp32: there is no {kind} '{pattern}'; {suggest(pattern, names, limit=8)}")
        found |= own
    return found


def _is_named(node: str, pattern: str) -> bool:
    spellings = [node.removeprefix(INNER), ".".join(node.strip("/").split("/")[1:-1])]
    return bool(fnmatch.filter(spellings, pattern) or fnmatch.filter(spellings, f"{pattern}.*"))


def _rows(array: np.ndarray) -> set[int]:
    """Hashes each row. Of a filter only the signs count, since exporters fold a batch norm's scale into it."""
    if array.ndim <= 2:
        return {hash(row.tobytes()) for row in array}
    filters = np.sign(array.reshape(len(array), -1)).astype(np.int8)
    return {hash((array.shape, index, (row * row[0]).tobytes())) for index, row in enumerate(filters) if row.all()}


def _weights_of(layer: torch.nn.Module) -> Iterator[np.ndarray]:
    computed = [getattr(part, "weight", None) for part in layer.modules()]  # covers weight_norm
    for tensor in (*layer.parameters(), *layer.buffers(), *computed):
        if isinstance(tensor, torch.Tensor) and tensor.dim() >= 2:
            yield tensor.detach().cpu().numpy()
