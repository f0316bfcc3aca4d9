"""The winners as a spec that extends the user's, which is left as it is."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from triton_builder.errors import InputError
from triton_builder.files import write_atomically
from triton_builder.spec.schema import Model
from triton_builder.tuning.results import Settings

HEADER = "# Written by triton-builder tune. Build this file, or copy its keys into the spec that it extends.\n"


def written_out(model: Model, settings: Settings) -> Settings:
    """Each changed key in full: the spec may have it in a short form, into which nothing can be merged."""
    own = model.model_dump(mode="json", exclude_unset=True)
    return {key: _merged(own.get(key), value) for key, value in settings.items()}


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def read_overlay(path: Path, spec: Path) -> dict[str, Settings]:
    """The models that an earlier run left there. Any other file is the user's."""
    if not os.path.lexists(path):
        return {}
    try:
        text = path.read_text(encoding="utf-8")
        document = yaml.safe_load(text)
        if (
            text.startswith(HEADER)
            and document.keys() == {"extends", "models"}
            and document["extends"] == _link(path, spec)
        ):
            return dict(document["models"])
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError):
        pass
    raise InputError(f"{path} exists, and is not what tune wrote for {spec}", "Name another file with --output.")


def write_overlay(path: Path, spec: Path, models: Mapping[str, Settings], remarks: Sequence[str]) -> None:
    body = yaml.safe_dump({"extends": _link(path, spec), "models": dict(models)}, sort_keys=False, allow_unicode=True)
    write_atomically(path, "".join([HEADER, *(f"# {remark}\n" for remark in remarks), body]).encode())


def _link(path: Path, spec: Path) -> str:
    return os.path.relpath(spec.parent.resolve() / spec.name, path.parent.resolve())
