"""Drafts a task and runs it in the test's own process, with eager PyTorch behind it and no export."""

import tempfile
from pathlib import Path

import yaml

import triton_builder
from triton_builder.formats import load_project
from triton_builder.sources.fetching import with_files
from triton_builder.sources.reference import Reference
from triton_builder.system.cache.store import Cache
from triton_builder.tasks.kinds import written_task
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.tensors import one_row


def drafted(folder):
    """Returns the spec that init writes for `folder / "net"`."""
    if not (spec := folder / "builder.yaml").exists():
        triton_builder.init(folder / "net", spec)
    return yaml.safe_load(spec.read_text())


def written(folder, name, *overrides):
    drafted(folder)
    project = with_files(load_project(folder / "builder.yaml", overrides), [name], Cache(folder / "cache"))
    reference = Reference(project, project.sources(name), "cpu", None)
    return written_task(LibraryReference(project, reference, name), Path(tempfile.mkdtemp(dir=folder)))


def ask(task, /, **row):
    """Returns the answer to one row, with texts as str."""
    answer = task.answer(one_row(row, task.contract.inputs))
    return {
        name: b"".join(array.flat).decode() if array.dtype == object else array[0] for name, array in answer.items()
    }
