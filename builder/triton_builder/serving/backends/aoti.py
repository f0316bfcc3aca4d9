"""The embedded back end for the `torch_aoti` platform."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from triton_builder.serving.backends.base import Arrays, Backend, Config, Refusal
from triton_builder.serving.backends.torchscript import checked_output, require_supported_types


class TritonPythonModel(Backend):
    default_filename = "model.pt2"

    def load(self, path: Path, config: Config) -> None:
        """Like the native back end, this reads no parameters and compares no input with the package."""
        require_supported_types(config)
        if "sequence_batching" in config:
            raise Refusal("sequence batching is not supported")
        self._loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
        arguments, results = (json.loads(text)[1] for text in self._loader.get_call_spec())
        count = len(arguments["children_spec"][0]["children_spec"])
        inputs = {_index(tensor["name"], "INPUT", "ARGS", count): tensor["name"] for tensor in config["input"]}
        if len(inputs) != count:
            raise Refusal(f"configuration expects {len(config['input'])} inputs, model provides {count}")
        self._inputs = [inputs[index] for index in range(count)]
        count = len(results["children_spec"]) or 1
        self._outputs = {_index(tensor["name"], "OUTPUT", "RESULT", count): tensor for tensor in config["output"]}

    def run(self, inputs: Arrays) -> Arrays:
        results = self._loader.run([_as_tensor(inputs[name]) for name in self._inputs])
        return {
            tensor["name"]: checked_output(tensor["name"], results[index], tensor["data_type"])
            for index, tensor in self._outputs.items()
        }


def _index(name: str, side: str, other_form: str, count: int) -> int:
    found = re.fullmatch(rf"{side}__(\d+)|{other_form}\[(\d+)\]|RESULT", name)
    if not found or (index := int(found[1] or found[2] or 0)) >= count:
        raise Refusal(f"the model has no {side.lower()} '{name}'; they are {side}__0 to {side}__{count - 1}")
    return index


def _as_tensor(array: Any) -> torch.Tensor:
    """A package checks strides, and NumPy gives an empty array other ones than torch does."""
    return torch.tensor(array) if array.size else torch.tensor(array).new_empty(array.shape)
