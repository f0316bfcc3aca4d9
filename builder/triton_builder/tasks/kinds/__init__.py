"""A module for each task in `spec/task_kinds.py`. Each has:

- `model_for(drafted)`, which returns the model of a draft that the task fits, if any;
- `make_builder(reference, folder)`, which returns a TaskBuilder.
"""

import importlib
from pathlib import Path
from types import ModuleType

from triton_builder.tasks.builder import TaskBuilder
from triton_builder.tasks.reference import LibraryReference


def module_of(kind: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{kind}")


def written_task(reference: LibraryReference, folder: Path) -> TaskBuilder:
    builder: TaskBuilder = module_of(reference.project.kind_of_task(reference.name)).make_builder(reference, folder)
    return builder
