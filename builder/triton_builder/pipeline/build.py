"""The main job: load, export, check, lay out, validate on Triton, publish."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from triton_builder.core.arguments import as_list, require_choice
from triton_builder.core.errors import InputError, machine_errors
from triton_builder.core.gpu import Target
from triton_builder.pipeline.publishing import Rollout, get_ready
from triton_builder.pipeline.scheduler import Supply
from triton_builder.pipeline.targets import choose_fleet
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT
from triton_builder.serving.launchers.choice import ServerChoice, choose_launcher
from triton_builder.serving.reports import BuildReport
from triton_builder.serving.repository import guards
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.settings import notes_on_server
from triton_builder.sources.fetching import SourceFiles, freshness_of
from triton_builder.spec.reader import read_project
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, cache_folder

log = logging.getLogger(__name__)

BuildServer = Literal[ServerChoice, "none"]


@machine_errors()
def build(
    spec: str | os.PathLike[str] = "builder.yaml",
    overrides: Sequence[str] = (),
    *,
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
) -> BuildReport:
    """Build a spec's models and publish them. If any fails, this raises a BuilderError and publishes nothing."""
    require_choice("server", server, BuildServer)
    require_choice("target", target or "auto", Target)
    if (image and server == "none") or (builder_base and not in_container):
        raise InputError("--image goes with --server docker, and --builder-base with --in-container")
    if (ray is not None and in_container) or (ray_wait and ray is None):
        raise InputError("--ray-wait goes with --ray, and --in-container does not")
    freshness = freshness_of(offline=offline, refresh=refresh)
    project = read_project(Path(spec), as_list(overrides))
    names, target = project.select(as_list(only)), target or project.spec.target
    destination = Repository(Path(repository) if repository else project.path(project.spec.repository))
    if project.folder.is_relative_to(destination.root):
        raise InputError(f"the repository {destination.root} holds the spec", "Give the models a folder of their own.")
    store = Cache(cache_folder())
    shared = SharedCache.from_environment(store)
    with ExitStack() as stack:
        stack.callback(store.digests.save)
        cluster = None
        if ray is not None:
            from triton_builder.pipeline.executors.ray.cluster import Cluster

            cluster = stack.enter_context(Cluster(ray, project, store, shared, ray_wait))
        fleet = choose_fleet(project, target, as_list(gpus), cluster.has_gpus if cluster else None)
        log.info("target: %s", fleet.describe(target))
        launcher = None
        if server != "none":
            server = "docker" if in_container and server == "auto" else server
            launcher = choose_launcher(server, store.folder, project.release, image=image, gpus=fleet.here is not None)
        fell_back = not fleet.on_gpu and target == "auto"
        stack.enter_context(destination.locked())
        published = guards.replaceable(destination, names, may_drop_plans=not fell_back)
        guards.keep_every_gpu_served(published, names, project.spec.gpus.keys() - {gpu.name for gpu in fleet.types})
        supply = Supply(SourceFiles(project, store, freshness), store, shared, cache, lambda: get_ready(launcher))
        parts = fleet.parts(project, names)
        if cluster:
            entries, built = supply.on_ray(parts, cluster)
        elif in_container:
            entries, built = supply.in_container(parts, fleet, builder_base)
        else:
            entries, built = supply.here(parts, fleet)
        rollout = Rollout(project, entries, store, destination, published, launcher, timeout, fleet.on_gpu, fell_back)
        models = rollout.run(names, built, reuse=cache)
        notes = guards.notes_on_the_rest(destination, project.names, names)
        notes += notes_on_server(destination.manifests().values(), project.spec.triton)
    return BuildReport(repository=destination.root, target="gpu" if fleet.on_gpu else "cpu", models=models, notes=notes)
