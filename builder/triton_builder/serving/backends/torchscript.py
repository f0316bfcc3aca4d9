"""The embedded `pytorch` back end."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from triton_builder.serving.backends.base import Arrays, Backend, Config, Refusal, data_type_of, parameter, refuse
from triton_builder.serving.backends.mismatch import Mismatch

DATA_TYPES = {f"TYPE_{name}" for name in ["BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64"]}
SWITCHES = ("INFERENCE_MODE", "DISABLE_OPTIMIZED_EXECUTION")
TRUE, FALSE = ("true", "on", "1"), ("false", "off", "0")


class TritonPythonModel(Backend):
    default_filename = "model.pt"

    def load(self, path: Path, config: Config) -> None:
        require_supported_types(config)
        if threads := parameter(config, "INTRA_OP_THREAD_COUNT"):
            torch.set_num_threads(int(threads))
        self._inference_mode = _switch(config, "INFERENCE_MODE", default=True)
        self._optimize = not _switch(config, "DISABLE_OPTIMIZED_EXECUTION", default=False)
        self._module = torch.jit.load(path, map_location="cpu")  # eval() is never called
        refuse(mismatches(config, self._module))
        self._inputs = argument_order([tensor["name"] for tensor in config["input"]], self._module)
        self._output_types = {tensor["name"]: tensor["data_type"] for tensor in config["output"]}
        self._outputs = positions(list(self._output_types))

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


def mismatches(config: Config, module: Any) -> Iterator[Mismatch]:
    for tensor in (*config["input"], *config["output"]):
        name = tensor["name"]
        if tensor["data_type"] not in (*DATA_TYPES, "TYPE_STRING"):  # the native back end has strings too
            problem = f"unsupported datatype {tensor['data_type']} for '{name}'"
            yield Mismatch(problem, "Cast it inside the model.", (name,))
        if config.get("sequence_batching", {}).get("state") and not re.fullmatch(r".*__\d+", name):
            problem = f"with sequence state, '{name}' must follow the naming convention <name>__<index>"
            yield Mismatch(problem, "Rename every input, output, state and control so.", (name,))
    for name in SWITCHES:
        if (value := parameter(config, name)) is not None and value.lower() not in (*TRUE, *FALSE):
            yield Mismatch(
                f"parameter {name} is '{value}', which is not a boolean", 'Write "true" or "false".', (name,)
            )
    if not _takes_a_dict(module):
        yield from _argument_mismatches([tensor["name"] for tensor in config["input"]], module)


def _argument_mismatches(names: list[str], module: Any) -> Iterator[Mismatch]:
    arguments = module.forward.schema.arguments[1:]
    parameters = [argument.name for argument in arguments]
    for argument in arguments:
        if argument.type.kind() not in ("TensorType", "ListType"):
            problem = f"argument '{argument.name}' is of type {argument.type}; only tensors are supported"
            yield Mismatch(problem, "Wrap the model so that it takes tensors alone, and export it again.", ("input",))
    if len(arguments) != len(names):
        problem = f"configuration expects {len(names)} inputs, model provides {len(arguments)}"
        yield Mismatch(problem, f"List {', '.join(parameters)}, also those with a default.", ("input",))
    elif set(names) != set(parameters) and sorted(positions(names).values()) != list(range(len(names))):
        problem = f"the indices of the inputs {names} have a gap, which crashes the native back end"
        yield Mismatch(problem, "Number them from 0, each once.", ("input",))


def argument_order(names: list[str], module: Any) -> list[str] | None:
    """Returns the inputs in the order of forward's arguments, or None if it takes one dict."""
    if _takes_a_dict(module):
        return None
    parameters = [argument.name for argument in module.forward.schema.arguments[1:]]
    return parameters if set(names) == set(parameters) else sorted(names, key=positions(names).__getitem__)


def _takes_a_dict(module: Any) -> bool:
    return [argument.type.kind() for argument in module.forward.schema.arguments[1:]] == ["DictType"]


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


def is_indexed(name: str) -> bool:
    _, separator, index = name.partition("__")
    return bool(separator) and (index.isdecimal() or not index)


def positions(names: Sequence[str]) -> dict[str, int]:
    """Returns each tensor's position: from NAME__index if every name has that form, else from the order."""
    if all(map(is_indexed, names)):
        return {name: int(name.partition("__")[2] or 0) for name in names}
    return {name: position for position, name in enumerate(names)}


def _switch(config: Config, name: str, *, default: bool) -> bool:
    value = parameter(config, name)
    return default if value is None else value.lower() in TRUE
