"""The embedded `onnxruntime` back end."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from triton_builder.serving.backends.base import Arrays, Backend, Config, Refusal, data_type_of, parameter

LEVELS = {-1: "ENABLE_BASIC", 1: "ENABLE_EXTENDED", 2: "DISABLE_ALL"}


class TritonPythonModel(Backend):
    default_filename = "model.onnx"

    def load(self, path: Path, config: Config) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(parameter(config, "intra_op_thread_count") or 0)
        options.inter_op_num_threads = int(parameter(config, "inter_op_thread_count") or 0)
        # Each model has a thread pool of its own, whose idle threads would take the cores from the next model.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        level = LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level"), "ENABLE_ALL")
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        graph = path / "model.onnx" if path.is_dir() else path
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        inputs = {value.name: value for value in self._session.get_inputs()}
        required = [tensor for tensor in config["input"] if not tensor.get("optional")]
        if len(required) != len(inputs):
            raise Refusal(f"configuration expects {len(required)} inputs, model provides {len(inputs)}")
        if len(required) < len(config["input"]) and config["max_batch_size"]:
            raise Refusal("an optional input is not supported for a model that batches")
        inputs |= {value.name: value for value in self._session.get_overridable_initializers()}
        outputs = {value.name: value for value in self._session.get_outputs()}
        for side, values in (("input", inputs), ("output", outputs)):
            for tensor in config[side]:
                if tensor["name"] not in values:
                    raise Refusal(f"unexpected {side} '{tensor['name']}'; the model has: {', '.join(values)}")
                _require_match(tensor, values[tensor["name"]], config["max_batch_size"] > 0, exact=side == "output")
        self._scalars = {name for name, value in inputs.items() if not value.shape}
        self._outputs = [tensor["name"] for tensor in config["output"]]

    def run(self, inputs: Arrays) -> Arrays:
        # With batching on, the native back end gives every row the first row's scalar, too.
        feed = {name: np.asarray(array.flat[0]) if name in self._scalars else array for name, array in inputs.items()}
        return dict(zip(self._outputs, map(np.atleast_1d, self._session.run(self._outputs, feed)), strict=True))


def _require_match(tensor: Config, value: Any, batches: bool, *, exact: bool) -> None:
    name, element = tensor["name"], value.type.removeprefix("tensor(").removesuffix(")")
    provided = data_type_of({"float": "float32", "double": "float64"}.get(element, element))
    if provided != tensor["data_type"]:
        raise Refusal(f"configuration expects {tensor['data_type']} for '{name}', model provides {provided}")
    dims = [int(size) for size in (tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])]
    shape = [axis if isinstance(axis, int) else -1 for axis in value.shape]
    if not shape:
        if set(dims) - {1}:
            raise Refusal(f"'{name}' is a scalar, so its dims must be [1], not {dims}")
        return
    dims = [-1, *dims] if batches else dims
    # An input's config may pin a symbolic axis. An output's must match it exactly.
    fits = (axis == size or (axis == -1 and not exact) for axis, size in zip(shape, dims, strict=True))
    if len(shape) != len(dims) or not all(fits):
        raise Refusal(f"tensor '{name}': the model expects shape {shape} but the configuration specifies {dims}")
