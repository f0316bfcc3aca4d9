"""The model that rearranges a task's key-value cache.

NVIDIA's image gives Python no way to compute on a GPU. This graph does it there, so the cache never leaves.
"""

import onnx
from onnx import helper

from triton_builder.core.contract import Contract, Tensor

PARTS = [f"part_{index}" for index in range(4)]
STATES = ["states_0", "states_1"]  # an encoder's, for two batches
CONTRACT = Contract(
    dims={},
    inputs=(
        *(Tensor(name=one, dtype="float32", shape=(f"{one}_rows", "heads", f"{one}_length", "width")) for one in PARTS),
        Tensor(name="index", dtype="int64", shape=("rows", "heads", "length")),
        *(Tensor(name=one, dtype="float32", shape=(f"{one}_rows", "positions", "channels")) for one in STATES),
        Tensor(name="states_index", dtype="int64", shape=("states_rows",)),
    ),
    outputs=(
        Tensor(name="gathered", dtype="float32", shape=("rows", "heads", "length", "width")),
        Tensor(name="gathered_states", dtype="float32", shape=("states_rows", "positions", "channels")),
    ),
)


def gatherer_graph() -> bytes:
    """Returns an ONNX graph that lines up the vectors of all parts, and picks one for each element of `index`.

    It does the same for the rows of the states. A call uses one of the two halves, and sends the other empty tensors.
    """
    types = {"float32": onnx.TensorProto.FLOAT, "int64": onnx.TensorProto.INT64}
    inputs, outputs = (
        [helper.make_tensor_value_info(tensor.name, types[tensor.dtype], tensor.shape) for tensor in side]
        for side in (CONTRACT.inputs, CONTRACT.outputs)
    )
    nodes = [
        *(helper.make_node("Flatten", [part], [f"{part}_vectors"], axis=3) for part in PARTS),
        helper.make_node("Concat", [f"{part}_vectors" for part in PARTS], ["vectors"], axis=0),
        helper.make_node("Gather", ["vectors", "index"], ["gathered"]),
        helper.make_node("Concat", STATES, ["states"], axis=0),
        helper.make_node("Gather", ["states", "states_index"], ["gathered_states"]),
    ]
    graph = helper.make_graph(nodes, "gatherer", inputs, outputs)
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )
