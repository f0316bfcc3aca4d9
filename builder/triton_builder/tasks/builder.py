"""The base of every task's build side: it writes the task's files, and compares it with its library."""

import shutil
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Contract
from triton_builder.tasks import runtime
from triton_builder.tasks.outcome import Compared
from triton_builder.tasks.reference import LibraryReference
from triton_builder.tasks.runtime.interfaces import Row

PACKAGE = "task_runtime"
ENTRY_POINT = """import os
import sys

# Where torch is installed, transformers would import it for nothing. Without it, it would warn.
sys.modules.setdefault("torch", None)
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

from {package}.{server} import Server
from {package}.{module} import {task}


class TritonPythonModel(Server):
    kind = {task}
"""


class TaskBuilder:
    """The constructor writes the task into `folder`."""

    runtime: type  # its class in the server
    server: str  # the module of the runtime that hosts that class
    contract: Contract

    def __init__(self, reference: LibraryReference, folder: Path) -> None:
        self.reference = reference
        self.folder = folder
        self.notes: list[str] = []
        self._write_code()

    def answer(self, request: Arrays) -> Arrays:
        """Runs the task in this process, with eager PyTorch behind its calls."""
        raise NotImplementedError

    def compare(self) -> list[Compared]:
        """Compares it with its library on every sample, or raises CheckError."""
        raise NotImplementedError

    def evidence(self) -> dict[str, Any]:
        """Returns the fields of its evidence that depend on its kind."""
        raise NotImplementedError

    def rows_to_check_on(self) -> dict[str, Row]:
        """Returns the rows that a model of lower precision is checked on too, by what they show."""
        return {}

    def for_calibration(self, row: Row) -> Row:
        """Returns a row of calibration data as it is sent."""
        return row

    def _write_code(self) -> None:
        (self.folder / PACKAGE).mkdir()
        for file in Path(runtime.__file__).parent.glob("*.py"):
            shutil.copyfile(file, self.folder / PACKAGE / file.name)
        module = self.runtime.__module__.rpartition(".")[2]
        code = ENTRY_POINT.format(package=PACKAGE, server=self.server, module=module, task=self.runtime.__name__)
        (self.folder / "model.py").write_text(code)
