"""Which hardware a build is for, and which models are built for each type of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from triton_builder.core.errors import InputError, suggest
from triton_builder.core.gpu import Gpu, Target
from triton_builder.formats import builds_plans
from triton_builder.pipeline.tasks import Task
from triton_builder.spec.project import Project
from triton_builder.system.hardware import choose_gpu, find_gpu


@dataclass(frozen=True)
class Hardware:
    on_gpu: bool
    types: list[Gpu]
    here: Gpu | None  # this machine's GPU, if the models can run on it
    was_open: bool  # the target was `auto`

    @property
    def fell_back(self) -> bool:
        """Whether it is the CPU only because no GPU was found."""
        return self.was_open and not self.on_gpu

    @property
    def target(self) -> Literal["gpu", "cpu"]:
        return "gpu" if self.on_gpu else "cpu"

    def tasks(self, project: Project, names: Sequence[str]) -> list[Task]:
        """Returns a task per GPU type. Plans are built for each type; other models are checked only on the first."""
        if not self.types:
            return [Task(tuple(names), self.here)]
        plans = tuple(name for name in names if builds_plans(project, name))
        shares = zip(self.types, [tuple(names), *[plans] * len(self.types)], strict=False)
        return [Task(share, gpu if self.on_gpu else None, gpu) for gpu, share in shares if share]

    def __str__(self) -> str:
        names = ", ".join(gpu.name for gpu in self.types or filter(None, [self.here]))
        if self.on_gpu:
            return f"gpu ({names})"
        cpu = "cpu (no GPU found)" if self.fell_back else "cpu"
        return f"{cpu}, with stand-ins for {names}" if names else cpu


def choose_hardware(
    project: Project, target: Target, only: Sequence[str], cluster_has_gpus: Callable[[], bool] | None = None
) -> Hardware:
    listed = project.spec.gpus
    for name in [name for name in only if name not in listed]:
        raise InputError(f"the spec's 'gpus' has no '{name}'; {suggest(name, listed)}")
    types = [Gpu(name=name, compute_capability=listed[name]) for name in listed if name in only or not only]
    if not types and not cluster_has_gpus:
        return Hardware((gpu := choose_gpu(target)) is not None, [], gpu, target == "auto")
    own = None if target == "cpu" else find_gpu()
    on_gpu = target == "gpu" or (target == "auto" and (cluster_has_gpus() if cluster_has_gpus else own is not None))
    if on_gpu and not types:
        raise InputError(
            "on Ray, a build for GPUs needs to know their types",
            "List them in the spec, as in gpus: [L4, H100], or pass --target cpu.",
        )
    return Hardware(on_gpu, types, own if on_gpu and any(gpu.is_like(own) for gpu in types) else None, target == "auto")
