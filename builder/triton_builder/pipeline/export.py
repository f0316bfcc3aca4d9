"""Exports and checks a spec's models, and writes them as loose files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from triton_builder.core.arguments import as_list, require_choice
from triton_builder.core.contract import Frozen
from triton_builder.core.errors import InputError, abridge, machine_errors
from triton_builder.core.gpu import Target
from triton_builder.formats import export_format, load_project
from triton_builder.pipeline.executors.local import LocalExecutor
from triton_builder.pipeline.lookup import Caches
from triton_builder.pipeline.loose_files import loose_files, write_loose
from triton_builder.pipeline.scheduler import Scheduler
from triton_builder.pipeline.tasks import Policy, Task
from triton_builder.sources.fetcher import freshness_of
from triton_builder.sources.fetching import SourceFiles
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.digests import Digests
from triton_builder.system.hardware import choose_gpu
from triton_builder.system.network import offline_if

PLAN_NOT_RUN = "Built without a GPU: the ONNX graph was checked, and the TensorRT-RTX plan beside it has not been run."


class Exported(Frozen):
    name: str
    format: str
    precision: str | None
    files: list[Path]
    error: float
    tolerance: float
    notes: list[str]


class ExportReport(Frozen):
    target: Literal["gpu", "cpu"]
    models: list[Exported]
    notes: list[str]


@machine_errors()
@using_cache()
def export(
    spec: str | os.PathLike[str] = "builder.yaml",
    overrides: Sequence[str] = (),
    *,
    output: str | os.PathLike[str] = "exported",
    target: Target | None = None,
    only: Sequence[str] = (),
    force: bool = False,
    cache: bool = True,
    offline: bool = False,
    refresh: bool = False,
) -> ExportReport:
    """Exports and checks a spec's models. If any fails, this raises a BuilderError and writes nothing."""
    require_choice("target", target or "auto", Target)
    freshness = freshness_of(offline=offline, refresh=refresh)
    project, folder, store = load_project(Path(spec), as_list(overrides)), Path(output), Cache(cache_folder())
    chosen = project.select(as_list(only))
    names = [name for name in chosen if export_format(project, name)]
    if not names:
        raise InputError("there is nothing to export: Python models, ensembles and tasks exist only on a server")
    gpu = choose_gpu(target or project.spec.target)
    try:
        with offline_if(offline):
            sources, caches = SourceFiles(project, store, freshness), Caches(store, SharedCache.from_environment(store))
            project = sources.fetch(names)
            scheduler = Scheduler(sources, caches, LocalExecutor(store), Policy(reuse=cache))
            results = scheduler.run([Task(tuple(names), gpu)])
        entries = {name: result.entry for name, result in results.items() if result.entry}
        files, models = dict[str, Path](), []
        for name in names:
            own, record = loose_files(project, name, entries[name]), entries[name].record
            if shared := sorted(own.keys() & files.keys()):
                raise InputError(f"{name} and another model would both be {shared[0]}", "Change export_as.")
            files |= own
            notes = [*record.notes, *record.details, *([PLAN_NOT_RUN] if record.has_stand_in else [])]
            fields = record.model_dump(include={"format", "precision", "tolerance"})
            error = max(error for check in record.checks for error in check.errors.values())
            models.append(
                Exported(name=name, files=[folder / file for file in own], error=error, notes=notes, **fields)
            )
        inputs = {path.resolve() for located in project.located.values() for path in located.files.values()}
        _require_room(folder, files, inputs, store.digests, force=force)
        write_loose(folder, files)
    finally:
        store.digests.save()
    left = [name for name in chosen if name not in names]
    notes = [f"Left out, since they exist only on a server: {abridge(left)}."] if left else []
    return ExportReport(target="gpu" if gpu else "cpu", models=models, notes=notes)


def _require_room(folder: Path, files: dict[str, Path], inputs: set[Path], digests: Digests, *, force: bool) -> None:
    """Raises if the export would overwrite other files, such as those that a training run left."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder", "Choose another --output.")
    for name, new in files.items():
        old = folder / name
        if old.resolve() in inputs or old.is_dir():
            what = "a folder" if old.is_dir() else "a checkpoint of this spec"
            raise InputError(f"{old} is {what}", "Choose another --output, or another export_as.")
        if os.path.lexists(old) and not force and digests.file(old) != digests.file(new):
            raise InputError(f"{old} exists with other content, so nothing was written", "--force replaces it.")
