"""Finds references to undefined names. It reads the raw document, so they are reported along with schema errors."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from triton_builder.core.axes import dims_in, normalized
from triton_builder.core.errors import suggest
from triton_builder.core.manifest import gatherer_of

Place = tuple[str | int, ...]
Problem = tuple[Place, str]


def wrong_references(document: dict[str, Any]) -> Iterator[Problem]:
    sources, models = _mapping(document, "sources"), _mapping(document, "models")
    for name in models:
        model = _mapping(models, name)
        yield from _unknown(("models", name, "source"), "source", [model.get("source")], sources)
        yield from _unknown(("models", name, "calls"), "model", model.get("calls"), models)
        dims = _mapping(document, "dims") | _mapping(model, "dims")
        for tensor in (inputs := _mapping(model, "inputs")):
            place, declared = ("models", name, "inputs", tensor), _mapping(inputs, tensor)
            yield from _unknown((*place, "shape"), "dim", _dims_named(declared.get("shape")), dims)
            if isinstance(link := declared.get("from"), str) and "." in link:
                producer, _, output = link.rpartition(".")
                yield from _unknown((*place, "from"), "model", [producer], models)
                if isinstance(outputs := _mapping(models, producer).get("outputs"), list | dict) and outputs:
                    yield from _unknown((*place, "from"), f"output of {producer} named", [output], outputs)
    for name, ensemble in _mapping(document, "ensembles").items():
        steps = ensemble.get("steps") if isinstance(ensemble, dict) else ensemble
        yield from _unknown(("ensembles", name), "model", steps, models)
        if name in models:
            yield ("ensembles", name), "a model has this name already"
    for name, task in _mapping(document, "tasks").items():
        yield from _unknown(("tasks", name), "model", [task.get("model") if isinstance(task, dict) else task], models)
        for taken in {name, gatherer_of(name)} & {*models, *_mapping(document, "ensembles")}:
            yield ("tasks", name), f"it needs the name '{taken}', which a model or an ensemble has"


def _dims_named(shape: object) -> list[str]:
    names = []
    for axis in shape if isinstance(shape, list) else ():
        with suppress(ValueError):  # the schema reports it
            names += dims_in(normalized(axis)) if isinstance(axis, str) else []
    return names


def _mapping(node: dict[Any, Any], key: object) -> dict[Any, Any]:
    return child if isinstance(child := node.get(key), dict) else {}


def _unknown(place: Place, kind: str, names: object, known: Any) -> Iterator[Problem]:
    for name in names if isinstance(names, list) else ():
        if isinstance(name, str) and name not in known:
            yield place, f"no {kind} '{name}'; {suggest(name, map(str, known))}"
