"""Writes the first spec for a model."""

import contextlib
import logging
import os
import posixpath
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_builder.core.arguments import require_choice
from triton_builder.core.contract import ExportFormat, Frozen
from triton_builder.core.errors import InputError, machine_errors, needs_extra
from triton_builder.core.s3_settings import s3_settings
from triton_builder.sources.checkpoints.layouts import WEIGHTS, final_folder
from triton_builder.sources.drafting.draft import Block, Draft, model_name
from triton_builder.sources.fetching import Fetcher
from triton_builder.spec.sources import file_of
from triton_builder.system.cache.store import Cache, cache_folder

log = logging.getLogger(__name__)

FACTORY = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w.]*")


class InitReport(Frozen):
    spec: Path
    models: list[str]
    notes: list[str]


@machine_errors()
def init(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] = "builder.yaml",
    *,
    format: ExportFormat | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    args: Mapping[str, Any] | None = None,
    s3: Mapping[str, Any] | None = None,
) -> InitReport:
    """Write a spec for a Hub id, a model's file or folder, or a factory. An existing file is never replaced."""
    require_choice("format", format or "onnx", ExportFormat)
    written, spec = os.fspath(source), Path(output)
    if os.path.lexists(spec):
        raise _exists(spec)
    fetcher = Fetcher(Path.cwd(), s3_settings(s3), Cache(cache_folder()))
    log.info("looking at %s", written)
    with contextlib.redirect_stdout(sys.stderr):  # the user's code may print
        draft = _draft(written, fetcher, spec.parent, format, dict(args or {}))
    if checkpoint:
        if "checkpoint" in draft.source:
            raise InputError(f"{written} holds its own weights", "Leave out --checkpoint.")
        fetcher.locate(os.fspath(checkpoint))
        draft.source["checkpoint"] = _seen_from(spec.parent, os.fspath(checkpoint))
    if settings := fetcher.s3.model_dump(exclude_defaults=True):
        paths = {key: _seen_from(spec.parent, value) for key, value in settings.items() if key == "credentials"}
        draft.source["s3"] = settings | paths
    text = draft.text()
    spec.parent.mkdir(parents=True, exist_ok=True)
    try:
        with spec.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise _exists(spec) from None
    return InitReport(spec=spec, models=list(draft.models), notes=draft.notes)


def _exists(spec: Path) -> InputError:
    return InputError(f"{spec} exists already, and is left as it is", "Name another file with --output.")


def _draft(written: str, fetcher: Fetcher, folder: Path, form: ExportFormat | None, args: dict[str, Any]) -> Draft:
    if FACTORY.fullmatch(written):
        return _from_factory(written, folder, form or "torchscript", args)
    if written.endswith(".py"):
        raise InputError(f"{written} is a file, and a factory is a name in one", f"Write {written}:NAME.")
    place = fetcher.hub_unless_local(written)
    store, path = fetcher.open(place)
    kept = written if place != written else _seen_from(folder, written)
    stem = posixpath.basename(path or place.partition("@")[0].rstrip("/"))
    inner = path if path.endswith(WEIGHTS) else final_folder(store, path)
    names = [] if path.endswith(WEIGHTS) else store.names(inner)
    if "config.json" in names and not any(name.endswith(".nemo") for name in names):
        _refuse(args)
        with needs_extra("huggingface", "a transformers model"):
            from triton_builder.sources.huggingface import draft as from_huggingface
        name = model_name(Path(path).resolve().name if stem in (".", "..") else stem)
        return from_huggingface.draft(store, inner, kept, name, form or "onnx")
    located = fetcher.locate(place)
    kept, name = kept if place == written else place, model_name(Path(located.main).stem)
    from triton_builder.sources.drafting import from_module  # late, like all that imports torch
    from triton_builder.sources.eager.modules import ready
    from triton_builder.sources.loading import load_nemo, load_program

    if located.main.endswith(".nemo"):
        subnets = load_nemo(located, args)
        from triton_builder.sources.nemo import draft as from_nemo

        return from_nemo.draft(subnets, Block({"nemo": kept} | ({"args": args} if args else {})), name, form or "onnx")
    _refuse(args)
    is_onnx = located.is_onnx
    if is_onnx and form == "torchscript":
        raise InputError("an ONNX file can become the formats onnx and tensorrt")
    form = form or ("onnx" if is_onnx else "torchscript")
    return from_module.draft(ready(load_program(located)), Block(checkpoint=kept), name, form)


def _refuse(args: Mapping[str, Any]) -> None:
    if args:
        raise InputError("--arg goes with a factory or a .nemo file")


def _from_factory(function: str, folder: Path, form: ExportFormat, args: dict[str, Any]) -> Draft:
    from triton_builder.sources.drafting import from_module
    from triton_builder.sources.eager.modules import ready
    from triton_builder.sources.loading import call_factory

    location, _, attribute = function.rpartition(":")
    source = Block(factory=f"{_seen_from(folder, location)}:{attribute}" if file_of(function) else function)
    if args:
        source["args"] = args
    import_path = list(sys.path)
    sys.path.insert(0, str(folder.resolve()))  # as in a build
    try:
        module = ready(call_factory(Path.cwd(), function, args, seed=0).float())
        return from_module.draft(module, source, model_name(attribute), form)
    finally:
        sys.path[:] = import_path


def _seen_from(folder: Path, written: str) -> str:
    """A spec's paths are relative to the spec."""
    return written if "://" in written or written.startswith(("/", "~")) else os.path.relpath(written, folder.resolve())
