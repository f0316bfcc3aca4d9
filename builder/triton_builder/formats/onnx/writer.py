"""Writes an ONNX file one weight at a time. `onnx.save` needs four times the model's size to do it at once."""

from pathlib import Path

import onnx

LENGTH_DELIMITED = 2  # protobuf's wire type for a nested message


def save_in_pieces(model: onnx.ModelProto, path: Path) -> None:
    """Empties the model. A message's fields may come in any order, so the graph's weights can follow the rest of it."""
    weights = []
    for tensor in model.graph.initializer:
        content = tensor.SerializeToString()
        weights += [_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(content)), content]
    model.graph.ClearField("initializer")
    graph = [model.graph.SerializeToString(), *weights]
    model.ClearField("graph")
    head = _head(onnx.ModelProto.GRAPH_FIELD_NUMBER, sum(map(len, graph)))
    with path.open("wb") as file:
        file.writelines([model.SerializeToString(), head, *graph])


def _head(field: int, length: int) -> bytes:
    """The field's tag, then its length in groups of seven bits."""
    head = bytearray([field << 3 | LENGTH_DELIMITED])
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])
