"""Makes an fp16 graph overflow and round on a CPU as it does on a GPU.

ONNX Runtime computes such a graph in fp32 from end to end. Here each node computes in fp32 and its result is
rounded to fp16, like a GPU kernel with an fp32 accumulator. The reference evaluator agrees, but is far slower.
"""

import itertools
from collections.abc import Iterator

import onnx
from onnx import TensorProto

from triton_builder.core.errors import CheckError

# These do no arithmetic, or take their type from an attribute, a subgraph or a sequence.
LEFT_ALONE = ("Cast", "Constant", "EyeLike", "Identity", "If", "Loop", "Optional", "Random", "Scan", "Shape")


def round_after_every_node(model: onnx.ModelProto) -> onnx.ModelProto:
    typed = onnx.shape_inference.infer_shapes(model)
    _rewrite(typed.graph, {}, (f"rounding/{number}" for number in itertools.count()))
    return typed


def _rewrite(graph: onnx.GraphProto, outer_types: dict[str, int], names: Iterator[str]) -> None:
    values = (*graph.input, *graph.value_info, *graph.output)
    types = outer_types | {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    used = {name for node in graph.node for name in node.input} - {""}
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rewrite(attribute.g, types, names)
        if node.op_type.startswith(LEFT_ALONE) or "Sequence" in node.op_type:
            nodes.append(node)
            continue
        if any(name in used and name not in types for name in node.output):
            raise CheckError(f"the type of the {node.op_type} node's result is unknown, so fp16 cannot be checked")
        before, after = [], []
        for index, name in enumerate(node.input):
            if types.get(name) == TensorProto.FLOAT16:
                node.input[index] = next(names)
                before.append(onnx.helper.make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT))
        for index, name in enumerate(node.output):
            if types.get(name) == TensorProto.FLOAT16:
                node.output[index] = next(names)
                after.append(onnx.helper.make_node("Cast", [node.output[index]], [name], to=TensorProto.FLOAT16))
        nodes += [*before, node, *after]
    del graph.node[:]
    graph.node.extend(nodes)
