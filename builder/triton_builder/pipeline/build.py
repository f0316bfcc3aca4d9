"""The main job: load, export, check, lay out, validate on Triton, publish."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from triton_builder.core.arguments import PathLike, as_list, require_choice, require_positive
from triton_builder.core.contract import ExportFormatName
from triton_builder.core.errors import InputError, machine_errors
from triton_builder.core.gpu import Target
from triton_builder.formats import load_project
from triton_builder.pipeline.executors.local import LocalExecutor
from triton_builder.pipeline.lookup import Caches
from triton_builder.pipeline.orchestration import Build
from triton_builder.pipeline.publishing import Validation
from triton_builder.pipeline.targets import Hardware, choose_hardware
from triton_builder.pipeline.tasks import Executor, Policy
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT
from triton_builder.serving.launchers.choice import ServerChoice, choose_launcher
from triton_builder.serving.reports import BuildPlan, BuildReport
from triton_builder.serving.repository.publish import Repository
from triton_builder.sources.fetcher import freshness_of
from triton_builder.sources.fetching import SourceFiles
from triton_builder.spec.project import Project
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.digests import digest_of
from triton_builder.system.network import offline_if

if TYPE_CHECKING:
    import torch

    from triton_builder.pipeline.executors.ray.cluster import RayExecutor

log = logging.getLogger(__name__)

BuildServer = Literal[ServerChoice, "none"]
Buildable: TypeAlias = "PathLike | Mapping[str, Any] | torch.nn.Module"


@overload
def build(
    spec: Buildable = ..., overrides: Sequence[str] = ..., *, dry_run: Literal[False] = ..., **options: Any
) -> BuildReport: ...
@overload
def build(
    spec: Buildable = ..., overrides: Sequence[str] = ..., *, dry_run: bool, **options: Any
) -> BuildReport | BuildPlan: ...
@machine_errors()  # type: ignore[misc]  # the overloads leave the other keywords to this signature
def build(
    spec: Buildable = "builder.yaml",
    overrides: Sequence[str] = (),
    *,
    examples: Sequence[Mapping[str, Any]] = (),
    name: str | None = None,
    format: ExportFormatName | None = None,
    repository: str | os.PathLike[str] | None = None,
    target: Target | None = None,
    server: BuildServer = "auto",
    image: str | None = None,
    in_container: bool = False,
    builder_base: str | None = None,
    only: Sequence[str] = (),
    gpus: Sequence[str] = (),
    ray: str | None = None,
    ray_wait: float = 0,
    cache: bool = True,
    offline: bool = False,
    refresh: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    jobs: int = 1,
    keep_going: bool = False,
    replace: bool = False,
    dry_run: bool = False,
) -> BuildReport | BuildPlan:
    """Build a spec's models and publish them. If any fails, this raises a BuilderError and publishes nothing.

    `spec` is a file or a mapping. Or it is a module, which takes `examples` of its arguments, a `name` and a `format`.
    """
    require_choice("server", server, BuildServer)
    require_choice("target", target or "auto", Target)
    if (image and server == "none") or (builder_base and not in_container):
        raise InputError("--image goes with --server docker, and --builder-base with --in-container")
    if (ray is not None and in_container) or (ray_wait and ray is None):
        raise InputError("--ray-wait goes with --ray, and --in-container does not")
    require_positive(jobs=[jobs])
    freshness = freshness_of(offline=offline, refresh=refresh)
    if isinstance(spec, str | os.PathLike | Mapping):
        if examples or name or format:
            raise InputError("examples, name and format go with a module, and a spec has keys for them")
        project = load_project(spec if isinstance(spec, Mapping) else Path(spec), as_list(overrides))
    else:
        repository = repository or "model_repository"
        written = _spec_for_module(spec, examples, name or "model", format or "onnx", Path(repository))
        project = load_project(written, as_list(overrides))
    names, target = project.select(as_list(only)), target or project.spec.target
    destination = Repository(Path(repository) if repository else project.path(project.spec.repository))
    if project.folder.is_relative_to(destination.root):
        raise InputError(f"the repository {destination.root} holds the spec", "Give the models a folder of their own.")
    local = Cache(cache_folder())
    with using_cache(), offline_if(offline), ExitStack() as stack:
        caches = Caches(local, SharedCache.from_environment(local))
        stack.callback(local.digests.save)
        cluster = None if ray is None else stack.enter_context(_ray_executor(ray, project, caches, ray_wait))
        hardware = choose_hardware(project, target, as_list(gpus), cluster.has_gpus if cluster else None)
        log.info("target: %s", hardware)
        executor = cluster or (
            _container_executor(caches, builder_base, hardware) if in_container else LocalExecutor(local)
        )
        launcher = None
        if server != "none":
            server = "docker" if in_container and server == "auto" else server
            launcher = choose_launcher(
                server, local.folder, project.release, image=image, gpus=hardware.here is not None
            )
        files, policy = SourceFiles(project, local, freshness), Policy(cache, keep_going, jobs)
        job = Build(files, hardware, caches, executor, policy, destination, Validation(launcher, timeout), replace)
        return job.plan(names) if dry_run else job.run(names)


def _spec_for_module(
    module: object, examples: Sequence[Mapping[str, Any]], name: str, form: str, repository: Path
) -> Path:
    """Its folder is the same each time, so that a later build counts as one of the same spec."""
    import torch

    from triton_builder.pipeline.live_module import write_project

    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"build takes a spec's path, a mapping or a torch.nn.Module, and not a {type(module).__name__}"
        )
    folder = cache_folder() / "modules" / digest_of([str(repository.resolve()), name])[:32]
    return write_project(folder, module, examples, name, form)


def _ray_executor(address: str, project: Project, caches: Caches, wait: float) -> "RayExecutor":
    from triton_builder.pipeline.executors.ray.cluster import RayExecutor

    return RayExecutor(address, project, caches.local, caches.shared, wait)


def _container_executor(caches: Caches, base: str | None, hardware: Hardware) -> Executor:
    from triton_builder.pipeline.executors.container import ContainerExecutor  # the docker SDK is slow to import

    return ContainerExecutor(caches, base, gpus=hardware.here is not None)
