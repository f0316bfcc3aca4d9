"""Writes the best settings as a spec that extends the user's, which is left unchanged."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from triton_builder.core.errors import InputError
from triton_builder.performance.tuning.results import Settings
from triton_builder.spec.schema import Model
from triton_builder.system.digests import digest_of
from triton_builder.system.files import write_atomically

HEADER = "# Written by triton-builder tune ({digest}). Build this file, or copy its keys into the spec it extends."


def written_out(model: Model, settings: Settings) -> Settings:
    """Returns each changed key in full, since nothing can be merged into a short form in the spec."""
    own = model.model_dump(mode="json", exclude_unset=True)
    return {key: _merged(own.get(key), value) for key, value in settings.items()}


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def read_overlay(path: Path, spec: Path) -> dict[str, Settings]:
    """Returns the settings that an earlier run wrote. Any other or edited file is the user's, and is refused."""
    if not os.path.lexists(path):
        return {}
    with suppress(OSError, ValueError):
        header, _, body = path.read_text(encoding="utf-8").partition("\n")
        if header == _header(body) and (document := yaml.safe_load(body))["extends"] == _link(path, spec):
            return dict(document["models"])
    raise InputError(f"{path} exists, and is not what tune wrote for {spec}", "Move it, or name another with --output.")


def write_overlay(path: Path, spec: Path, models: Mapping[str, Settings], remarks: Sequence[str]) -> None:
    body = "".join(f"# {remark}\n" for remark in remarks)
    body += yaml.safe_dump({"extends": _link(path, spec), "models": dict(models)}, sort_keys=False, allow_unicode=True)
    write_atomically(path, f"{_header(body)}\n{body}".encode())


def _header(body: str) -> str:
    return HEADER.format(digest=digest_of(body)[:8])


def _link(path: Path, spec: Path) -> str:
    return os.path.relpath(spec.parent.resolve() / spec.name, path.parent.resolve())
