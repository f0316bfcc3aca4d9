"""The arguments of one worker process."""

from dataclasses import dataclass, field
from pathlib import Path

from triton_builder.core.gpu import Gpu
from triton_builder.formats.python.files import copy_files
from triton_builder.pipeline.keys import Keys
from triton_builder.pipeline.lookup import search_path
from triton_builder.pipeline.tasks import Policy
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import variable_digests


@dataclass(frozen=True)
class WorkerJob:
    project: Project
    keys: dict[str, Keys]  # by model; all have the same sources
    gpu: Gpu | None
    policy: Policy
    cache: Path
    scratch: Path
    replay: Path | None = None  # a saved failure, whose input is checked first
    libraries: list[str] = field(default_factory=list)  # folders whose packages replace the installed ones
    # Taken from the parent process, since it looks the results up again.
    variables: dict[str, str] = field(default_factory=variable_digests)
    import_path: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.import_path.extend(search_path(self.project, self.sources))

    @property
    def sources(self) -> tuple[str, ...]:
        return self.project.sources(next(iter(self.keys)))

    def code_of(self, name: str) -> Path:
        """The folder with a Python model's files."""
        return self.scratch / "code" / name

    def stage_code(self) -> None:
        """Copies Python models' files in the parent, since all of a worker's models depend on any file it reads."""
        for name in {involved for own in self.keys for involved in self.project.involved(own)}:
            if self.project.spec.models[name].has_own_code:
                copy_files(self.project, name, self.code_of(name))
