"""Finds the nodes of an ONNX graph that look a request's values up in a table."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx
from onnx import TensorProto

from triton_builder.formats.bounds import index_message
from triton_builder.formats.onnx.nodes import Nodes, attribute, set_nodes, subgraphs
from triton_builder.verification.traces.observation import Tables

ALONG_AN_AXIS = {"Gather", "GatherElements", "Scatter", "ScatterElements"}
BY_COORDINATES = {"GatherND", "ScatterND"}
# Whatever the values that go in, only the sizes bound what comes out.
BOUNDED_BY_SIZES = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "IsNaN", "IsInf"}
BOUNDED_BY_SIZES |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
SAME_SHAPE = {"Identity", "Cast"}


@dataclass(frozen=True)
class Lookup:
    """Its tensors are named as in the graph, and are all int64."""

    index: str
    lowest: str
    highest: str
    message: str
    input: str | None  # the graph's input, if the index is that very tensor
    is_nested: bool  # in a branch or a loop


@dataclass(frozen=True)
class _Known:
    """What is known of a graph's values so far."""

    sources: dict[str, frozenset[str]]  # the inputs whose values each one follows
    origins: dict[str, str]  # what each one is a copy or a cast of
    shapes: dict[str, tuple[int, ...]]  # of the weights

    def origin(self, name: str) -> str:
        return self.origins.get(name, name)


def replace_indices(
    graph: onnx.GraphProto, nodes: Nodes, tables: Tables | None, checked: Callable[[Lookup], str]
) -> None:
    """Gives each lookup the index that `checked` returns, after the nodes that it has added to `nodes`.

    Without `tables` the source is an ONNX file, and ONNX's own rules say which indices are valid.
    """
    inputs = {value.name for value in graph.input}

    def visit(current: onnx.GraphProto, known: _Known) -> None:
        known.shapes.update({tensor.name: tuple(tensor.dims) for tensor in current.initializer})
        rewritten = []
        for node in current.node:
            position = _index_position(node, tables)
            if position is not None and (sources := known.sources.get(node.input[position])):
                shape = known.shapes.get(known.origin(node.input[0])) if node.op_type in ALONG_AN_AXIS else None
                length = shape[attribute(node, "axis", 0)] if shape else None
                is_strict = tables is not None and tables.refuses_negative(shape)
                origin = known.origin(node.input[position])
                lookup = Lookup(
                    nodes.cast(node.input[position], TensorProto.INT64),
                    *_bounds(node, nodes, length, is_strict=is_strict),
                    message=index_message(sources, length),
                    input=origin if origin in inputs else None,
                    is_nested=current is not graph,
                )
                _learn(node, known)
                node.input[position] = checked(lookup)
                rewritten += nodes.take()
            else:
                _learn(node, known)
            for subgraph in subgraphs(node):
                known.sources.update(dict.fromkeys((value.name for value in subgraph.input), _sources(node, known)))
                visit(subgraph, known)
                for value in subgraph.output:
                    _spread(node, known, known.sources.get(value.name, frozenset()))
            rewritten.append(node)
        if len(rewritten) > len(current.node):
            set_nodes(current, rewritten)

    visit(graph, _Known({name: frozenset([name]) for name in inputs}, {}, {}))


def _learn(node: onnx.NodeProto, known: _Known) -> None:
    if node.op_type in SAME_SHAPE:
        known.origins[node.output[0]] = known.origin(node.input[0])
    if node.op_type == "Constant" and node.attribute[0].HasField("t"):
        known.shapes[node.output[0]] = tuple(node.attribute[0].t.dims)
    if node.op_type not in BOUNDED_BY_SIZES:
        _spread(node, known, _sources(node, known))
    if node.op_type == "TopK":
        del known.sources[node.output[1]]


def _sources(node: onnx.NodeProto, known: _Known) -> frozenset[str]:
    return frozenset().union(*(known.sources.get(name, ()) for name in node.input))


def _spread(node: onnx.NodeProto, known: _Known, sources: frozenset[str]) -> None:
    for name in filter(None, node.output):
        known.sources[name] = known.sources.get(name, frozenset()) | sources


def _index_position(node: onnx.NodeProto, tables: Tables | None) -> int | None:
    if node.op_type in ALONG_AN_AXIS | BY_COORDINATES:
        return 1
    return 0 if node.op_type == "OneHot" and tables else None


def _bounds(node: onnx.NodeProto, nodes: Nodes, length: int | None, *, is_strict: bool) -> tuple[str, str]:
    """Returns the lowest and the highest valid index. For coordinates, both have an entry for each axis."""
    if length is not None:
        return nodes.constant(0 if is_strict else -length), nodes.constant(length - 1)
    if node.op_type == "OneHot":
        size, is_strict = nodes.add("Squeeze", nodes.cast(node.input[1], TensorProto.INT64)), True
    elif node.op_type in ALONG_AN_AXIS:
        size = nodes.add("Gather", nodes.add("Shape", node.input[0]), nodes.constant(attribute(node, "axis", 0)))
    else:
        start = nodes.constant([attribute(node, "batch_dims", 0)])
        count = nodes.add("Gather", nodes.add("Shape", node.input[1]), nodes.constant([-1]))
        size = nodes.add("Slice", nodes.add("Shape", node.input[0]), start, nodes.add("Add", start, count))
        is_strict = False
    zero = nodes.constant(0)
    return zero if is_strict else nodes.add("Sub", zero, size), nodes.add("Sub", size, nodes.constant(1))
