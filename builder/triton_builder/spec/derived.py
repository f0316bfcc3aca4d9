"""Replaces dims that are defined by others, such as `steps: frames // 4`, with their definitions."""

import graphlib
from contextlib import suppress
from typing import Any

from triton_builder.core.axes import dims_in, normalized, substituted


def with_derived_dims_inlined(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the spec without derived dims. A definition that is not sound stays, for the schema to report."""
    if not isinstance(models := document.get("models"), dict):
        return document
    shared = _mapping(document.get("dims"))
    inlined = {name: _model(model, shared) if isinstance(model, dict) else model for name, model in models.items()}
    return _without(document, _definitions(shared)) | {"models": inlined}


def _model(model: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    definitions = _definitions(shared | _mapping(model.get("dims")))

    def axis(written: object) -> object:
        with suppress(ValueError):
            return substituted(normalized(written), definitions) if isinstance(written, str) else written
        return written

    def tensor(keys: object) -> object:
        lists = {key: value for key, value in _mapping(keys).items() if key in ("shape", "range")}
        changes: dict[str, object] = {key: list(map(axis, one)) for key, one in lists.items() if isinstance(one, list)}
        changes |= {"default": axis(keys["default"])} if isinstance(keys, dict) and "default" in keys else {}
        return _mapping(keys) | changes if changes else keys

    sides = [side for side in ("inputs", "outputs") if isinstance(model.get(side), dict)]
    tensors = {side: {name: tensor(keys) for name, keys in model[side].items()} for side in sides}
    return _without(model, definitions) | tensors


def _definitions(dims: dict[str, Any]) -> dict[str, str]:
    """Returns each derived dim in terms of the dims that have sizes of their own."""
    written, definitions = {}, dict[str, str]()
    for name, value in dims.items():
        with suppress(ValueError):
            if isinstance(value, str) and set(dims_in(text := normalized(value))) <= dims.keys():
                written[name] = text
    with suppress(graphlib.CycleError, ValueError):
        for name in graphlib.TopologicalSorter({name: dims_in(text) for name, text in written.items()}).static_order():
            if name in written:
                definitions[name] = normalized(substituted(written[name], definitions))
    return definitions


def _without(section: dict[str, Any], derived: dict[str, str]) -> dict[str, Any]:
    if not (dims := _mapping(section.get("dims"))):
        return section
    return section | {"dims": {name: value for name, value in dims.items() if name not in derived}}


def _mapping(node: object) -> dict[Any, Any]:
    return node if isinstance(node, dict) else {}
