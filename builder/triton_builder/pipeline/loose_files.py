"""A model's files outside any repository, under the names that the spec asks for."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from triton_builder.core.evidence import Evidence
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import ARTIFACT, Entry
from triton_builder.system.files import files_under, flush


def loose_files(project: Project, name: str, entry: Entry[Evidence]) -> dict[str, Path]:
    """Returns the cache entry's files, keyed by their output names."""
    files, record = files_under(entry.folder / ARTIFACT), entry.record
    template = project.spec.models[name].export_as
    wanted = template and _filled(template, project, name, entry)
    stem = posixpath.splitext(wanted)[0] if wanted else name
    if any("/" in file for file in files):  # a graph refers to its external data by name, so it gets a folder
        return {f"{stem}/{posixpath.basename(file)}": path for file, path in files.items()}
    if wanted and not record.has_stand_in:  # a stand-in does not get the plan's name
        return dict.fromkeys([wanted], *files.values())
    return {stem + file.removeprefix("model"): path for file, path in files.items()}


def _filled(template: str, project: Project, name: str, entry: Entry[Evidence]) -> str:
    source = str(project.spec.models[name].source)
    weights = entry.record.weights[project.sources(name).index(source)]
    origin = next(filter(None, (getattr(weights, key) for key in ("checkpoint", *project.files_of(source)))), source)
    folder, file = posixpath.split(origin)
    # A distributed checkpoint is named after its iteration's folder.
    checkpoint = posixpath.basename(folder) if file == "model" and folder else posixpath.splitext(file)[0]
    return template.format(model=name, checkpoint=checkpoint, weights="ema" if weights.kind == "ema" else "reg")


def write_loose(folder: Path, files: Mapping[str, Path]) -> None:
    """Copies all files before renaming any into place, so that a full disk leaves the old ones intact."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as staging:
        copies = {name: Path(staging, str(index)) for index, name in enumerate(files)}
        for name, copy in copies.items():
            flush(shutil.copyfile(files[name], copy))
        for name, copy in copies.items():
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(copy, folder / name)
