"""A model of the spec as a function from named tensors to named tensors, and as a module ready for export."""

import copy
import inspect
from collections.abc import Mapping

import torch

from triton_builder.contract import Contract, Precision
from triton_builder.eager.outputs import name_outputs
from triton_builder.eager.sources import attribute
from triton_builder.errors import InputError, suggest
from triton_builder.spec.schema import Model

COMPUTE_TYPE = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Call:
    def __init__(self, module: torch.nn.Module, model: Model) -> None:
        self.module = module
        self._model = model
        self._positional, self._keywords, self.bound_by_order = _bind(attribute(module, model.method), model)

    def __call__(self, inputs: Mapping[str, torch.Tensor], precision: Precision = "fp32") -> dict[str, torch.Tensor]:
        cast = {name: _cast(tensor, precision) for name, tensor in inputs.items()}
        # Calling the module itself runs its hooks too.
        function = self.module if self._model.method == "forward" else getattr(self.module, self._model.method)
        result = function(
            *(cast[name] for name in self._positional),
            **{parameter: cast[name] for parameter, name in self._keywords.items()},
            **self._model.constants,
        )
        return name_outputs(result, self._model.outputs)

    def in_precision(self, precision: Precision) -> "Call":
        if precision == "fp32":
            return self
        module = copy.deepcopy(self.module).to(COMPUTE_TYPE[precision])
        # Code such as `image.float() / 255` makes fp32 tensors, which a half-precision layer would refuse.
        for layer in module.modules():
            if layer._parameters and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(lambda _, arguments: _cast_all(arguments, precision))
        return Call(module, self._model)


class Boundary(torch.nn.Module):
    """What gets exported: the contract's tensors in and out, in its order and dtypes, whatever the precision."""

    def __init__(self, call: Call, contract: Contract, precision: Precision) -> None:
        super().__init__()
        self._call = call.in_precision(precision)
        self._contract = contract
        self._precision = precision
        self.model = self._call.module
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {
            declared.name: tensor if declared.shape else tensor.reshape(())
            for declared, tensor in zip(self._contract.inputs, tensors, strict=True)
        }
        outputs = self._call(inputs, self._precision)
        served = []
        for declared in self._contract.outputs:
            tensor, dtype = outputs[declared.name], getattr(torch, declared.dtype)
            tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
            served.append(tensor if declared.shape else tensor.reshape(1))
        return tuple(served)


def _cast(tensor: torch.Tensor, precision: Precision) -> torch.Tensor:
    dtype = COMPUTE_TYPE[precision]
    stays = not tensor.is_floating_point() or tensor.dtype == dtype
    return tensor if stays or (precision == "fp32" and tensor.dtype == torch.float64) else tensor.to(dtype)


def _cast_all(values: tuple[object, ...], precision: Precision) -> tuple[object, ...]:
    return tuple(_cast(value, precision) if isinstance(value, torch.Tensor) else value for value in values)


def _bind(function: object, model: Model) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """The inputs to pass by position; then, by parameter, those to pass as keywords and those bound by order."""
    if not callable(function):
        raise InputError(f"'{model.method}' is a {type(function).__name__}, not a method")
    if isinstance(function, torch.ScriptMethod):
        kinds = {argument.name: "POSITIONAL_OR_KEYWORD" for argument in function.schema.arguments[1:]}
    else:
        kinds = {name: parameter.kind.name for name, parameter in inspect.signature(function).parameters.items()}
    named = [name for name, kind in kinds.items() if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
    keywords = {name: name for name in model.inputs if name in named}
    taken = {*keywords, *model.constants}
    free = [name for name, kind in kinds.items() if kind.startswith("POSITIONAL") and name not in taken]
    left = []
    for name in [name for name in model.inputs if name not in named]:
        if free:
            keywords[free.pop(0)] = name
        elif "VAR_POSITIONAL" in kinds.values():
            left.append(name)
        elif "VAR_KEYWORD" in kinds.values():
            keywords[name] = name
        else:
            raise InputError(f"{model.method} has no parameter left for the input '{name}'; {suggest(name, named)}")
    by_order = {parameter: name for parameter, name in keywords.items() if parameter != name}
    # Forward hooks see positional arguments only, so the leading ones go that way.
    positional = []
    for name, kind in kinds.items():
        if not kind.startswith("POSITIONAL") or name not in keywords:
            break
        positional.append(keywords.pop(name))
    return positional + left, keywords, by_order
