"""Adds nodes to an ONNX graph, at any opset."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FIRST_COMPARING_INTEGERS = 9
FIRST_WITH_AXES_AS_INPUT = 13


class Nodes:
    """Collects new nodes. Each method adds some, and returns the name of their result."""

    def __init__(self, prefix: str, opset: int) -> None:
        self._names = (f"{prefix}/{number}" for number in itertools.count())
        self._opset = opset
        self._nodes: list[onnx.NodeProto] = []

    def take(self) -> list[onnx.NodeProto]:
        """Returns the nodes that were added since the last call."""
        taken, self._nodes = self._nodes, []
        return taken

    def add(self, operator: str, *inputs: str, output: str = "", label: str = "", **attributes: Any) -> str:
        name = next(self._names)
        node_name = f"{name}: {label}" if label else name
        self._nodes.append(helper.make_node(operator, inputs, [output or name], node_name, **attributes))
        return output or name

    def constant(self, value: object, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, value: str, element: int) -> str:
        return self.add("Cast", value, to=element)

    def less(self, left: str, right: str) -> str:
        if self._opset < FIRST_COMPARING_INTEGERS:
            left, right = self.cast(left, TensorProto.DOUBLE), self.cast(right, TensorProto.DOUBLE)
        return self.add("Less", left, right)

    def outside(self, values: str, lowest: str, highest: str) -> str:
        return self.add("Or", self.less(values, lowest), self.less(highest, values))

    def count(self, flags: str, axes: Sequence[int] | None = None) -> str:
        """Counts the true flags along these axes, or else along all."""
        numbers = self.cast(flags, TensorProto.INT32)
        if axes is None:
            return self.add("ReduceSum", numbers, keepdims=0)
        if not axes:
            return numbers
        if self._opset < FIRST_WITH_AXES_AS_INPUT:
            return self.add("ReduceSum", numbers, axes=axes, keepdims=0)
        return self.add("ReduceSum", numbers, self.constant(axes), keepdims=0)

    def fail_unless_zero(self, count: str, message: str, after: str = "") -> str:
        """Returns [0], or fails with the message. ONNX has no operator that raises an error.

        So this reshapes one element to 1 + `count`, in a node that is named after the error, which ONNX Runtime quotes.
        Unlike a bad index, that fails on a GPU too. `after` is the result of a check that must come first.
        """
        shape = self.add("Add", self.cast(count, TensorProto.INT64), self.constant([1]))
        return self.add("Reshape", after or self.constant([0]), shape, label=message)


def set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Renames values wherever a node makes or takes them. The graph's own signature keeps the old names."""
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for subgraph in subgraphs(node):
            rename(subgraph, names)
            for output in subgraph.output:
                output.name = names.get(output.name, output.name)
