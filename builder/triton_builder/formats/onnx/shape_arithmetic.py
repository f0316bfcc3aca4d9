"""Removes the nodes with which a traced graph works out, in every layer, sizes that are already known.

ONNX's shape inference names each axis whose length varies, and axes with one name have one length. So a size need be
read only once, and a Reshape that keeps an axis need not read it at all. Later reads become copies of the first, and
ONNX Runtime then merges the nodes that follow them.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from triton_builder.formats.onnx.nodes import attribute, names_read_in, subgraphs

Size = int | str | None  # a length, the name of one, or neither
KEEP_AXIS = 0  # in the shape that a Reshape is given
MOST_AXES = 16  # a larger tensor holds no shape


def simplify_shapes(model: onnx.ModelProto) -> None:
    graph, shapes = model.graph, _inferred_shapes(model)
    sizes: dict[str, np.ndarray] = {}  # the tensors that hold sizes, as arrays of Size
    first_reader: dict[str, str] = {}  # for each name of a length, the first scalar that holds it
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[0] in shapes and node.input[1] in sizes:
            _make_shape_constant(graph, node, shapes[node.input[0]], sizes[node.input[1]].tolist())
        if (held := _sizes_in(node, sizes, shapes)) is None:
            continue
        output = node.output[0]
        sizes[output] = held
        if node.op_type == "Constant":
            continue
        if all(isinstance(size, int) for size in held.flat):
            value = numpy_helper.from_array(held.astype(np.int64))
            node.CopyFrom(helper.make_node("Constant", [], [output], node.name, value=value))
        elif held.ndim == 0 and isinstance(length_name := held.item(), str):
            first = first_reader.setdefault(length_name, output)
            if first != output:
                node.CopyFrom(helper.make_node("Identity", [first], [output], node.name))
    _drop_unused_nodes(graph)


def _inferred_shapes(model: onnx.ModelProto) -> dict[str, list[Size]]:
    """Inference would copy the weights, so it is given an outline of the graph that has them as inputs."""
    graph = model.graph
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= MOST_AXES]
    weights = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if math.prod(tensor.dims) > MOST_AXES
    ]
    outline = helper.make_graph(graph.node, graph.name, [*graph.input, *weights], [], small)
    inferred = onnx.shape_inference.infer_shapes(
        helper.make_model(outline, opset_imports=model.opset_import), data_prop=True
    ).graph
    return {
        value.name: [_size_of(axis) for axis in value.type.tensor_type.shape.dim]
        for value in (*inferred.input, *inferred.value_info)
        if value.type.tensor_type.HasField("shape")
    }


def _size_of(axis: onnx.TensorShapeProto.Dimension) -> Size:
    return int(axis.dim_value) if axis.HasField("dim_value") else axis.dim_param or None


def _sizes_in(
    node: onnx.NodeProto, sizes: Mapping[str, np.ndarray], shapes: Mapping[str, list[Size]]
) -> np.ndarray | None:
    """Returns a node's result, if it only reads sizes or moves them about."""
    if node.op_type == "Constant":
        value = attribute(node, "value", None)
        is_small = value and value.data_type == onnx.TensorProto.INT64 and math.prod(value.dims) <= MOST_AXES
        return numpy_helper.to_array(value).astype(object) if is_small and len(value.dims) < 2 else None
    if node.op_type == "Shape" and node.input[0] in shapes:
        return np.array(shapes[node.input[0]][attribute(node, "start", 0) : attribute(node, "end", None)], object)
    if not node.input or not all(name in sizes for name in node.input):
        return None
    first, *others = (sizes[name] for name in node.input)
    if node.op_type == "Concat":
        return np.concatenate([first, *others])
    if not all(isinstance(size, int) for other in others for size in other.flat):
        return None
    if node.op_type == "Gather":
        return np.array(first[others[0].astype(int)], object)
    if node.op_type == "Slice" and len(others) in (2, 3):  # with no step
        return first[others[0].item() : others[1].item()]
    if node.op_type == "Squeeze" and first.size == 1:
        return first.reshape(())
    if node.op_type == "Unsqueeze" and first.ndim == 0 and others and others[0].size == 1:
        return first.reshape(1)
    return None


def _make_shape_constant(graph: onnx.GraphProto, reshape: onnx.NodeProto, had: list[Size], wanted: list[Size]) -> None:
    """Gives a Reshape a constant shape, if each size in it is a number or the size that the input has there."""
    is_constant = all(isinstance(size, int) for size in wanted)
    if is_constant or KEEP_AXIS in wanted:  # a 0 that is there already may mean a length of 0
        return
    shape = []
    for axis, size in enumerate(wanted):
        if isinstance(size, int):
            shape.append(size)
        elif size is not None and had[axis : axis + 1] == [size]:
            shape.append(KEEP_AXIS)
        else:
            return
    reshape.input[1] = f"{reshape.output[0]}/shape"
    graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), reshape.input[1]))
    del reshape.attribute[:]  # with `allowzero`, a 0 would be a length


def _drop_unused_nodes(graph: onnx.GraphProto) -> None:
    used = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if used.isdisjoint(node.output):
            del graph.node[index]
        else:
            used.update(node.input, *map(names_read_in, subgraphs(node)))
