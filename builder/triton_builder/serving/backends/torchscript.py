"""The embedded `pytorch` back end."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from triton_builder.serving.backends.base import Arrays, Backend, Config, Refusal, data_type_of, parameter

DATA_TYPES = {f"TYPE_{name}" for name in ["BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64"]}


class TritonPythonModel(Backend):
    default_filename = "model.pt"

    def load(self, path: Path, config: Config) -> None:
        require_supported_types(config)
        if config.get("sequence_batching", {}).get("state"):
            for name in [tensor["name"] for tensor in (*config["input"], *config["output"])]:
                if not re.fullmatch(r".*__\d+", name):
                    raise Refusal(f"with sequence state, '{name}' must follow the naming convention <name>__<index>")
        if threads := parameter(config, "INTRA_OP_THREAD_COUNT"):
            torch.set_num_threads(int(threads))
        self._inference_mode = _switch(config, "INFERENCE_MODE", default=True)
        self._optimize = not _switch(config, "DISABLE_OPTIMIZED_EXECUTION", default=False)
        self._module = torch.jit.load(path, map_location="cpu")  # eval() is never called
        self._inputs = self._bind_inputs([tensor["name"] for tensor in config["input"]])
        self._output_types = {tensor["name"]: tensor["data_type"] for tensor in config["output"]}
        self._outputs = _positions(list(self._output_types))

    def _bind_inputs(self, names: list[str]) -> list[str] | None:
        """The inputs in the order of forward's arguments, or None if it takes one dict."""
        arguments = self._module.forward.schema.arguments[1:]
        if [argument.type.kind() for argument in arguments] == ["DictType"]:
            return None
        for argument in arguments:
            if argument.type.kind() not in ("TensorType", "ListType"):
                raise Refusal(f"argument '{argument.name}' is of type {argument.type}; only tensors are supported")
        if len(arguments) != len(names):
            raise Refusal(f"configuration expects {len(names)} inputs, model provides {len(arguments)}")
        parameters = [argument.name for argument in arguments]
        if set(names) == set(parameters):
            return parameters
        positions = _positions(names)
        if sorted(positions.values()) != list(range(len(names))):
            raise Refusal(f"the indices of the inputs {names} have a gap, which crashes the native back end")
        return sorted(names, key=positions.__getitem__)

    def run(self, inputs: Arrays) -> Arrays:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        arguments = [tensors] if self._inputs is None else [tensors[name] for name in self._inputs]
        with torch.inference_mode(self._inference_mode), torch.no_grad(), torch.jit.optimized_execution(self._optimize):
            result = self._module(*arguments)
        results = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(tensor, torch.Tensor) for tensor in results):
            raise Refusal("the model must return a tensor or a flat tuple of tensors")
        outputs = {}
        for name, position in self._outputs.items():
            if position >= len(results):
                raise Refusal(f"output '{name}' refers to index {position}, which does not exist")
            outputs[name] = checked_output(name, results[position], self._output_types[name])
        return outputs


def require_supported_types(config: Config) -> None:
    for tensor in (*config["input"], *config["output"]):
        if tensor["data_type"] not in DATA_TYPES:
            raise Refusal(f"unsupported datatype {tensor['data_type']} for '{tensor['name']}'")


def checked_output(name: str, tensor: torch.Tensor, data_type: str) -> Any:
    if (actual := data_type_of(str(tensor.dtype))) != data_type:
        raise Refusal(f"configuration expects {data_type} for '{name}', model provides {actual}")
    if tensor.dim() == 0:
        raise Refusal(f"output '{name}' is a scalar, which is not supported")
    return tensor.detach().numpy()


def _positions(names: Sequence[str]) -> dict[str, int]:
    """Returns each tensor's position: from NAME__index if every name has that form, else from the order."""
    parts = [name.partition("__") for name in names]
    if all(separator and (index.isdigit() or not index) for _, separator, index in parts):
        return {name: int(index or 0) for name, (_, _, index) in zip(names, parts, strict=True)}
    return {name: position for position, name in enumerate(names)}


def _switch(config: Config, name: str, *, default: bool) -> bool:
    value = parameter(config, name)
    if value is None:
        return default
    if value.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise Refusal(f"parameter {name} is '{value}', which is not a boolean")
    return value.lower() in ("true", "on", "1")
