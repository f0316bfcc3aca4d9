"""Turns whatever a model returns into flat, named tensors."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from triton_builder.core.errors import InputError, suggest

Wanted = list[str] | dict[str, int | str] | None


class Named(dict[str, Any]):
    """Outputs whose names a library has fixed: a list selects among them, and never renames them by position."""


def name_outputs(result: object, wanted: Wanted) -> dict[str, torch.Tensor]:
    if isinstance(result, Named) and isinstance(wanted, list):
        wanted = {name: name for name in wanted}
    leaves = dict(_leaves(result, ()))
    if not leaves:
        raise InputError("the model returns no tensor")
    outputs = {}
    for name, key in _keys_by_name(list(leaves), wanted).items():
        if not isinstance(leaf := leaves[key], torch.Tensor):
            raise InputError(
                f"output '{name}' is a {type(leaf).__name__}, not a tensor",
                "Select the tensors to serve with a mapping, such as outputs: {logits: 0}.",
            )
        outputs[name] = leaf
    return outputs


def _leaves(value: object, path: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    """Yields each nested value other than None, with a key such as `hidden` or `states.1`."""
    if isinstance(value, Mapping):
        children = list(value.items())
    elif dataclasses.is_dataclass(value):
        children = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        children = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        if value is not None:
            yield ".".join(map(str, path)), value
        return
    for key, child in children:
        yield from _leaves(child, (*path, key))


def _keys_by_name(keys: list[str], wanted: Wanted) -> dict[str, str]:
    if isinstance(wanted, dict) and wanted:
        return {name: _select(keys, selector) for name, selector in wanted.items()}
    defaults = {_default_name(key): key for key in keys}
    if not wanted:
        if len(defaults) < len(keys):
            raise InputError(f"the keys {', '.join(keys)} make no distinct tensor names", "Name them with 'outputs'.")
        return defaults
    if all(name in defaults for name in wanted):
        return {name: defaults[name] for name in wanted}
    if len(wanted) != len(keys):
        raise InputError(
            f"'outputs' has {len(wanted)} names, but the model returns {len(keys)}: {', '.join(defaults)}",
            "Name each one, or select some with a mapping from name to index or key.",
        )
    for name, key in zip(wanted, keys, strict=True):
        if name in keys and name != key:
            raise InputError(
                f"by its place in 'outputs', '{name}' would name the model's '{key}' and not its own '{name}'",
                "Say which is which with a mapping from name to key.",
            )
    return dict(zip(wanted, keys, strict=True))


def _select(keys: list[str], selector: int | str) -> str:
    if isinstance(selector, int):
        if selector >= len(keys):
            raise InputError(f"there is no output {selector}: the model returns {len(keys)}, counted from 0")
        return keys[selector]
    if selector not in keys:
        raise InputError(f"the model returns no '{selector}'; {suggest(selector, keys)}")
    return selector


def _default_name(key: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", key)
    return name if name[:1].isalpha() else f"output_{name}".rstrip("_")
