"""The embedded `onnxruntime` back end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from triton_builder.serving.backends.base import Arrays, Backend, Config, data_type_of, parameter, refuse
from triton_builder.serving.backends.mismatch import Mismatch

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
        refuse(mismatches(config, self._session))
        inputs = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._scalars = {value.name for value in inputs if not value.shape}
        self._outputs = [tensor["name"] for tensor in config["output"]]

    def run(self, inputs: Arrays) -> Arrays:
        # With batching on, the native back end gives every row the first row's scalar, too.
        feed = {name: np.asarray(array.flat[0]) if name in self._scalars else array for name, array in inputs.items()}
        return dict(zip(self._outputs, map(np.atleast_1d, self._session.run(self._outputs, feed)), strict=True))


def mismatches(config: Config, session: onnxruntime.InferenceSession) -> Iterator[Mismatch]:
    inputs = {value.name: value for value in session.get_inputs()}
    required = [tensor for tensor in config["input"] if not tensor.get("optional")]
    if len(required) != len(inputs):
        problem = f"configuration expects {len(required)} inputs, model provides {len(inputs)}"
        yield Mismatch(
            problem, f"List {', '.join(inputs)}. Only an input with an initializer can be optional.", ("input",)
        )
    if len(required) < len(config["input"]) and config["max_batch_size"]:
        problem = "an optional input is not supported for a model that batches"
        yield Mismatch(problem, "Make it required, or set max_batch_size to 0.", ("optional",))
    inputs |= {value.name: value for value in session.get_overridable_initializers()}
    outputs = {value.name: value for value in session.get_outputs()}
    for side, values in (("input", inputs), ("output", outputs)):
        for tensor in config[side]:
            name = tensor["name"]
            if name not in values:
                problem = f"unexpected {side} '{name}'; the model has: {', '.join(values)}"
                yield Mismatch(problem, "Use the graph's name.", (side, name))
                continue
            for problem, fix in _differences(
                tensor, values[name], config["max_batch_size"] > 0, exact=side == "output"
            ):
                yield Mismatch(problem, fix, (side, name))


def _differences(tensor: Config, value: Any, batches: bool, *, exact: bool) -> Iterator[tuple[str, str]]:
    name, element = tensor["name"], value.type.removeprefix("tensor(").removesuffix(")")
    provided = data_type_of({"float": "float32", "double": "float64"}.get(element, element))
    if provided != tensor["data_type"]:
        yield (
            f"configuration expects {tensor['data_type']} for '{name}', model provides {provided}",
            f"Write {provided}.",
        )
    if tensor.get("allow_ragged_batch"):  # the model gets it flattened
        return
    dims = [int(size) for size in (tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])]
    shape = [axis if isinstance(axis, int) else -1 for axis in value.shape]
    if not shape:
        if set(dims) - {1}:
            yield f"'{name}' is a scalar, so its dims must be [1], not {dims}", "Write dims: [1]."
        return
    dims = [-1, *dims] if batches else dims
    # An input's config may pin a symbolic axis. An output's must match it exactly.
    fits = (axis == size or (axis == -1 and not exact) for axis, size in zip(shape, dims, strict=True))
    if len(shape) != len(dims) or not all(fits):
        problem = f"tensor '{name}': the model expects shape {shape} but the configuration specifies {dims}"
        yield problem, _how_to_write(shape, batches)


def _how_to_write(shape: list[int], batches: bool) -> str:
    if batches and shape[0] != -1:
        return "Export it with a dynamic first axis, or set max_batch_size to 0."
    dims = shape[1:] if batches else shape
    return f"Write dims: {dims}." if dims else "Write dims: [1] and reshape: {shape: []}."
