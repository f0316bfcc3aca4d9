"""Rewrites an ONNX graph's random operators to read the tables that `FixedNoise` gives PyTorch."""

import itertools
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from triton_builder.core.errors import CheckError
from triton_builder.sources.checkpoints.onnx_file import opset_of
from triton_builder.sources.eager.noise import TABLE_LENGTH, Distribution, noise_table

DISTRIBUTIONS: dict[str, Distribution] = {
    "RandomNormal": "normal",
    "RandomNormalLike": "normal",
    "RandomUniform": "uniform",
    "RandomUniformLike": "uniform",
    "Bernoulli": "uniform",
}
TABLES: dict[Distribution, str] = {name: f"noise/{name}" for name in typing.get_args(Distribution)}
FIRST_OPSET = 11
FIRST_WITH_CAST_LIKE = 15


def draws_noise(model: onnx.ModelProto) -> bool:
    return any(node.op_type in (*DISTRIBUTIONS, "Multinomial") for one in _graphs(model.graph) for node in one.node)


def fix_noise(model: onnx.ModelProto) -> None:
    """Replaces each random operator in place. The tables become initializers, named as in `TABLES`."""
    opset = opset_of(model)
    if opset < FIRST_OPSET:
        raise CheckError(f"a graph that samples can be checked from opset {FIRST_OPSET} on, and this has {opset}")
    numbers = itertools.count()
    for graph in list(_graphs(model.graph)):
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "Multinomial":
                raise CheckError(
                    "ONNX's Multinomial cannot be given PyTorch's noise, so it cannot be checked",
                    "Use format: torchscript, or return the probabilities.",
                )
            if node.op_type in DISTRIBUTIONS:
                replacement = _lookup(node, _Nodes(f"noise/{next(numbers)}"), opset)
                del graph.node[index]
                for new in reversed(replacement):
                    graph.node.insert(index, new)
    model.graph.initializer.extend(numpy_helper.from_array(noise_table(kind, 0), name) for kind, name in TABLES.items())


class _Nodes(list[onnx.NodeProto]):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.append(helper.make_node(operator, inputs, [name := f"{self._prefix}/{len(self)}"], **attributes))
        return name

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


def _lookup(node: onnx.NodeProto, nodes: _Nodes, opset: int) -> _Nodes:
    add, constant = nodes.add, nodes.constant
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}

    def converted(value: str) -> str:
        if "dtype" not in given and node.input and opset >= FIRST_WITH_CAST_LIKE:
            return add("CastLike", value, node.input[0])
        return add("Cast", value, to=given.get("dtype", TensorProto.FLOAT))

    shape = add("Shape", node.input[0]) if node.input else constant(given["shape"])
    row = add("Concat", constant([1]), add("Slice", shape, constant([1]), constant([2**31 - 1])), axis=0)
    positions = add("Range", constant(0), add("ReduceProd", row, keepdims=0), constant(1))
    entries = add("Gather", TABLES[DISTRIBUTIONS[node.op_type]], add("Mod", positions, constant(TABLE_LENGTH)))
    noise = add("Reshape", add("Expand", add("Reshape", entries, row), shape), shape)
    if node.op_type == "Bernoulli":
        converted(add("Less", noise, add("Cast", node.input[0], to=TensorProto.FLOAT)))
    else:
        start = given.get("mean", given.get("low", 0))
        width = given.get("scale", given.get("high", 1) - given.get("low", 0))
        converted(add("Add", add("Mul", noise, constant(width, np.float32)), constant(start, np.float32)))
    nodes[-1].output[0] = node.output[0]
    return nodes


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields the graph's sub-graphs, and then the graph."""
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)
    yield graph
