"""Binds a model's flat inputs and constants to the parameters of its method."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from triton_builder.core.errors import InputError, suggest
from triton_builder.spec.schema import Model


@dataclass(frozen=True)
class Binding:
    paths: dict[str, list[str]]  # by input: a parameter, then keys or indices inside it
    constants: dict[str, Any]
    positional: list[str]  # the parameters to pass by position
    by_order: dict[str, str]  # by parameter: the input that got it for lack of a matching name

    def arguments(self, inputs: Mapping[str, torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        tree = _Branch()
        for path, value in self.constants.items():
            tree.put(path.split("."), value)
        for name, keys in self.paths.items():
            tree.put(keys, inputs[name])
        keywords = {parameter: _built(value) for parameter, value in tree.items()}
        return [keywords.pop(parameter) for parameter in self.positional], keywords


class _Branch(dict[str, Any]):
    def put(self, path: list[str], value: object) -> None:
        key, *rest = path
        if key in self and not (rest and isinstance(self[key], _Branch)):
            raise InputError(f"'{key}' is given twice", "Give each part of it by a dotted path, such as batch.mode.")
        if rest:
            self.setdefault(key, _Branch()).put(rest, value)
        else:
            self[key] = value


def _built(value: object) -> object:
    if not isinstance(value, _Branch):
        return value
    if not all(key.isdecimal() for key in value):
        return {key: _built(child) for key, child in value.items()}
    if gaps := [index for index in range(len(value)) if str(index) not in value]:
        raise InputError(f"item {gaps[0]} of a tuple argument is neither an input nor a constant")
    return tuple(_built(value[str(index)]) for index in range(len(value)))


def bind(function: object, model: Model) -> Binding:
    if not callable(function):
        raise InputError(f"'{model.method}' is a {type(function).__name__}, not a method")
    if isinstance(function, torch.ScriptMethod):
        kinds = {argument.name: "POSITIONAL_OR_KEYWORD" for argument in function.schema.arguments[1:]}
    else:
        kinds = {name: parameter.kind.name for name, parameter in inspect.signature(function).parameters.items()}
    named = [name for name, kind in kinds.items() if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
    paths = {
        name: (tensor.argument or name).split(".")
        for name, tensor in model.inputs.items()
        if tensor.argument or name in named
    }
    taken = {path[0] for path in paths.values()} | {path.partition(".")[0] for path in model.constants}
    if "VAR_KEYWORD" not in kinds.values() and (unknown := sorted(taken - kinds.keys())):
        raise InputError(f"{model.method} has no parameter '{unknown[0]}'; {suggest(unknown[0], named)}")
    ordered = [name for name, kind in kinds.items() if kind.startswith("POSITIONAL")]
    free = [name for name in ordered if name not in taken]
    by_order = {}
    for name in [name for name in model.inputs if name not in paths]:
        if free:
            by_order[free[0]] = name
            paths[name] = [free.pop(0)]
        elif "VAR_POSITIONAL" in kinds.values():
            paths[name] = [f"*{name}"]
            ordered.append(f"*{name}")
        elif "VAR_KEYWORD" in kinds.values():
            paths[name] = [name]
        else:
            raise InputError(f"{model.method} has no parameter left for the input '{name}'; {suggest(name, named)}")
    # Forward hooks see positional arguments only, so the leading ones go that way.
    positional = ordered[: ordered.index(free[0])] if free else ordered
    return Binding(paths, model.constants, positional, by_order)
