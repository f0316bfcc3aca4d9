"""Writes the first spec for a model."""

import contextlib
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_builder.core.arguments import require_choice
from triton_builder.core.contract import ExportFormatName, Frozen
from triton_builder.core.errors import InputError, at, machine_errors
from triton_builder.core.s3_settings import s3_settings
from triton_builder.formats import load_project, require_takes_onnx
from triton_builder.pipeline.adoption.repository import draft_repository, is_repository
from triton_builder.sources.base import DraftRequest, relative_to_spec
from triton_builder.sources.drafting.adding import with_draft
from triton_builder.sources.drafting.draft import Draft
from triton_builder.sources.fetcher import Fetcher
from triton_builder.sources.kinds import SOURCES
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.files import write_atomically

log = logging.getLogger(__name__)


class InitReport(Frozen):
    spec: Path
    models: list[str]
    notes: list[str]


@machine_errors()
@using_cache()
def init(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] = "builder.yaml",
    *,
    format: ExportFormatName | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    args: Mapping[str, Any] | None = None,
    s3: Mapping[str, Any] | None = None,
    add: bool = False,
) -> InitReport:
    """Write a spec for a Hub id, a model's file or folder, a factory, or a whole Triton repository.

    An existing file is never replaced. With `add`, the models are added to it.
    """
    require_choice("format", format or "onnx", ExportFormatName)
    written, spec = os.fspath(source), Path(output)
    if add:
        load_project(spec)
    elif os.path.lexists(spec):
        raise _exists(spec)
    fetcher = Fetcher(Path.cwd(), s3_settings(s3), Cache(cache_folder()))
    log.info("looking at %s", written)
    with contextlib.redirect_stdout(sys.stderr):  # the user's code may print
        if is_repository(Path(written)):
            if format or checkpoint or args:
                raise InputError("a repository goes without --format, --checkpoint and --arg", "Edit the spec instead.")
            draft = draft_repository(Path(written), spec.parent, fetcher)
        else:
            draft = _draft(DraftRequest(written, fetcher, spec.parent, format, args or {}))
    if checkpoint:
        if "checkpoint" in draft.source:
            raise InputError(f"{written} holds its own weights", "Leave out --checkpoint.")
        fetcher.locate(os.fspath(checkpoint))
        draft.source["checkpoint"] = relative_to_spec(spec.parent, os.fspath(checkpoint))
    if settings := fetcher.s3.model_dump(exclude_defaults=True):
        paths = {key: relative_to_spec(spec.parent, value) for key, value in settings.items() if key == "credentials"}
        draft.source["s3"] = settings | paths
    if add:
        _add(spec, draft)
    else:
        _write(spec, draft)
    return InitReport(spec=spec, models=[*draft.models, *draft.ensembles, *draft.tasks], notes=draft.notes)


def _write(spec: Path, draft: Draft) -> None:
    spec.parent.mkdir(parents=True, exist_ok=True)
    try:
        with spec.open("x", encoding="utf-8") as file:
            file.write(draft.text())
    except FileExistsError:
        raise _exists(spec) from None


def _add(spec: Path, draft: Draft) -> None:
    with at(str(spec)):
        text = with_draft(spec.read_bytes().decode(), draft)
    mode = spec.stat().st_mode
    write_atomically(spec.resolve(), text.encode())
    spec.chmod(mode)


def _exists(spec: Path) -> InputError:
    return InputError(
        f"{spec} exists already, and is left as it is", "Add to it with --add, or name another file with --output."
    )


def _draft(request: DraftRequest) -> Draft:
    draft = next(filter(None, (source.draft(request) for source in SOURCES.values())))
    if draft.transformers:
        from triton_builder.tasks.drafting import add_tasks  # it needs transformers

        add_tasks(draft)
    if request.format and "checkpoint" in draft.source and request.located.is_onnx:
        require_takes_onnx(request.format)
    return draft
