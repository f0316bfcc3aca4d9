"""What an executor is asked to build, and what it reports."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from triton_builder.core.errors import BuilderError
from triton_builder.core.evidence import Evidence
from triton_builder.core.gpu import Gpu
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import Entry

StepName = Literal["export", "compile", "check", "validate", "publish"]


@dataclass(frozen=True)
class Task:
    """Models to export, compile and check for one kind of hardware."""

    names: tuple[str, ...]
    gpu: Gpu | None  # the GPU that checks them
    gpu_type: Gpu | None = None  # the GPU type to build plans for, if the spec lists types


@dataclass(frozen=True)
class Policy:
    reuse: bool = True  # whether to use cached results
    keep_going: bool = False  # whether to continue after a model fails
    jobs: int = 1  # worker processes at a time


@dataclass(frozen=True)
class Outcome:
    """One model of a task: its cache entry, or why it has none."""

    name: str
    result: Entry[Evidence] | BuilderError
    steps: tuple[StepName, ...] = ()  # the steps that ran because they were not cached
    gpu_type: Gpu | None = None


class Executor(Protocol):
    """Runs the steps that need the user's code."""

    has_own_packages: bool = False  # if so, only the executor can tell whether a cache entry is valid

    def run(self, project: Project, tasks: Sequence[Task], policy: Policy) -> Generator[Outcome, None, None]:
        """Yields each model as it finishes. Closing the generator stops all work."""

    def require_can_run(self, project: Project, tasks: Sequence[Task]) -> None:
        """Raises for tasks that are sure to fail, before any weights are downloaded."""
        return
