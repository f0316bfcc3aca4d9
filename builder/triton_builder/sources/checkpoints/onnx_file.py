"""Lists an ONNX file's weights. No module can load them, since exporters rename and transpose them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from triton_builder.core.errors import InputError
from triton_builder.sources.checkpoints.contents import COPY_AGAIN, Checkpoint, Stored


def load_graph(path: Path) -> onnx.ModelProto:
    """Loads an ONNX model without its external data."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError("it is cut short, or not an ONNX file", COPY_AGAIN) from error
    if not (model.graph.output and model.opset_import):
        raise InputError("it is cut short: its graph has no outputs or no opset", COPY_AGAIN)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    """Returns the version of the standard operators that it uses."""
    return int(max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")))


def read(path: Path) -> Checkpoint:
    def refuse(keys: Sequence[str]) -> dict[str, Any]:
        raise InputError("a module cannot take its weights from an ONNX file", "Remove 'factory' to serve the file.")

    stored = {
        tensor.name: Stored(tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name)
        for tensor in load_graph(path).graph.initializer
    }
    return Checkpoint("ONNX", stored, refuse)
