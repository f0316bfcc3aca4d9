"""Which hardware a build is for, and which models are built for each type of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton_builder.core.errors import InputError, suggest
from triton_builder.core.gpu import Gpu, Target
from triton_builder.spec.project import Project
from triton_builder.system.hardware import choose_gpu, find_gpu


@dataclass(frozen=True)
class Part:
    names: tuple[str, ...]
    gpu: Gpu | None  # what checks them
    gpu_type: Gpu | None  # what their plans are for, if the spec lists types


@dataclass(frozen=True)
class Fleet:
    on_gpu: bool
    types: list[Gpu]
    here: Gpu | None  # this machine's GPU, if the models can run on it

    def parts(self, project: Project, names: Sequence[str]) -> list[Part]:
        """A plan is built for every type. Any other model runs on all of them, and is checked on the first."""
        if not self.types:
            return [Part(tuple(names), self.here, None)]
        plans = tuple(filter(project.is_plan, names))
        shares = zip(self.types, [tuple(names), *[plans] * len(self.types)], strict=False)
        return [Part(share, gpu if self.on_gpu else None, gpu) for gpu, share in shares if share]

    def describe(self, target: Target) -> str:
        names = ", ".join(gpu.name for gpu in self.types or filter(None, [self.here]))
        if self.on_gpu:
            return f"gpu ({names})"
        return "cpu" + " (no GPU found)" * (target == "auto") + f", with stand-ins for {names}" * bool(names)


def choose_fleet(
    project: Project, target: Target, only: Sequence[str], cluster_has_gpus: Callable[[], bool] | None = None
) -> Fleet:
    listed = project.spec.gpus
    for name in [name for name in only if name not in listed]:
        raise InputError(f"the spec's 'gpus' has no '{name}'; {suggest(name, listed)}")
    types = [Gpu(name=name, compute_capability=listed[name]) for name in listed if name in only or not only]
    if not types and not cluster_has_gpus:
        return Fleet((gpu := choose_gpu(target)) is not None, [], gpu)
    own = None if target == "cpu" else find_gpu()
    on_gpu = target == "gpu" or (target == "auto" and (cluster_has_gpus() if cluster_has_gpus else own is not None))
    if on_gpu and not types:
        raise InputError(
            "on Ray, a build for GPUs needs to know their types",
            "List them in the spec, as in gpus: [L4, H100], or pass --target cpu.",
        )
    return Fleet(on_gpu, types, own if on_gpu and any(gpu.is_like(own) for gpu in types) else None)
