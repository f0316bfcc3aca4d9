"""Applies KEY=VALUE arguments, which change a spec for one run."""

from collections.abc import Iterator
from typing import Any

import yaml

from triton_builder.core.errors import InputError, suggest
from triton_builder.spec.loader import SpecLoader, on_one_line

NAMED_SECTIONS = ("sources", "dims", "models", "ensembles", "tasks")


def apply_override(document: Any, override: str) -> Any:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"'{override}' is not an override", "Write KEY=VALUE, such as dims.batch.max=16.")
    try:
        _require_known_name(document, key)
        return _with_value(document, key.split("."), read_value(text))
    except (InputError, ValueError) as error:
        raise InputError(f"override '{override}': {error}") from error


def overrides_in(document: dict[str, Any], base: dict[str, Any]) -> Iterator[str]:
    """Yields a spec's changes to the one that it extends, as overrides.

    Each key of a named source, dim or model is replaced whole.
    """
    for section, value in document.items():
        if section in NAMED_SECTIONS and isinstance(value, dict):
            for name, keys in value.items():
                merges = isinstance(keys, dict) and name in (base.get(section) or ())
                changes = {f"{name}.{key}": new for key, new in keys.items()} if merges else {name: keys}
                yield from (f"{section}.{key}={on_one_line(new)}" for key, new in changes.items())
        elif section != "extends":
            yield f"{section}={on_one_line(value)}"


def read_value(text: str) -> Any:
    try:
        return yaml.load(text, SpecLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"'{text}' is not a YAML value: {getattr(error, 'problem', error)}") from error


def _require_known_name(document: Any, key: str) -> None:
    """Refuses a key inside an unknown model or dim as a typo. A new one must be given whole."""
    section, _, rest = key.partition(".")
    known = document.get(section)
    if section not in NAMED_SECTIONS or not isinstance(known, dict) or "." not in rest:
        return
    if not any(f"{rest}.".startswith(f"{name}.") for name in known):
        name = rest.partition(".")[0]
        raise ValueError(f"{section} has no '{name}'; {suggest(name, map(str, known))}")


def _with_value(node: Any, path: list[str], value: Any) -> Any:
    """Returns a copy with the value set, since other parts of the spec may share this node through a YAML alias."""
    if not path:
        return value
    if isinstance(node, list):
        if not path[0].isdecimal() or (index := int(path[0])) >= len(node):
            raise ValueError(f"'{path[0]}' is not an index into a list of {len(node)}")
        return [*node[:index], _with_value(node[index], path[1:], value), *node[index + 1 :]]
    if node is None:
        node = {}
    if not isinstance(node, dict):
        raise ValueError(f"cannot set '{path[0]}' inside {node!r}; replace that whole value")
    # A model's name may hold dots.
    length = next((length for length in range(len(path), 1, -1) if ".".join(path[:length]) in node), 1)
    key = ".".join(path[:length])
    return node | {key: _with_value(node.get(key), path[length:], value)}
