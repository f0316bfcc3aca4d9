"""Writes what every task's version folder has: the runtime's code, its entry point and its settings."""

import json
import shutil
from pathlib import Path
from typing import Any

from triton_builder.tasks import runtime
from triton_builder.tasks.runtime.interfaces import SETTINGS
from triton_builder.tasks.runtime.unary import UnaryTask

PACKAGE = "task_runtime"
ENTRY_POINT = """from {package}.{server}_server import Server
from {package}.{module} import {task}


class TritonPythonModel(Server):
    kind = {task}
"""


def write_runtime(folder: Path, task: type) -> None:
    (folder / PACKAGE).mkdir()
    for file in Path(runtime.__file__).parent.glob("*.py"):
        shutil.copyfile(file, folder / PACKAGE / file.name)
    server, module = "unary" if issubclass(task, UnaryTask) else "decoding", task.__module__.rpartition(".")[2]
    (folder / "model.py").write_text(
        ENTRY_POINT.format(package=PACKAGE, server=server, module=module, task=task.__name__)
    )


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    (folder / SETTINGS).write_text(json.dumps(settings, indent=1, sort_keys=True))
