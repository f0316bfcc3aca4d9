"""Adds nodes to an ONNX graph, at any opset."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FIRST_COMPARING_INTEGERS = 9
FIRST_WITH_AXES_AS_INPUT = 13
FIRST_WITH_ALLOWZERO = 14
FIRST_MAXIMUM_WITH_AXES_AS_INPUT = 18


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

    def weight(self, graph: onnx.GraphProto, array: np.ndarray) -> str:
        """Unlike a constant it adds no node, and may be stored outside the graph's file."""
        graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name

    def reshape_like(self, values: str, model: str) -> str:
        """Without `allowzero`, an axis of length 0 would take the length of another."""
        options: dict[str, Any] = {"allowzero": 1} if self._opset >= FIRST_WITH_ALLOWZERO else {}
        return self.add("Reshape", values, self.add("Shape", model), **options)

    def row_maxima(self, values: str) -> str:
        if self._opset < FIRST_MAXIMUM_WITH_AXES_AS_INPUT:
            return self.add("ReduceMax", values, axes=[-1])
        return self.add("ReduceMax", values, self.constant([-1]))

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


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def drop_unused_weights(graph: onnx.GraphProto) -> None:
    """The exporter stores equal weights once, and the Identity nodes that copy them go too."""
    used = names_read_in(graph)
    for index in reversed(range(len(graph.node))):
        if graph.node[index].op_type == "Identity" and graph.node[index].output[0] not in used:
            del graph.node[index]
    used = names_read_in(graph)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def names_read_in(graph: onnx.GraphProto) -> set[str]:
    own = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    return own.union(*(names_read_in(subgraph) for node in graph.node for subgraph in subgraphs(node)))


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
