"""The main job: load, export, check, lay out, validate on Triton, publish."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from triton_builder.cache.store import Cache, cache_folder
from triton_builder.errors import InputError
from triton_builder.hardware import Target, choose_gpu
from triton_builder.jobs.arguments import as_list, require_choice
from triton_builder.jobs.rollout import Rollout, import_ahead
from triton_builder.jobs.summaries import BuildReport
from triton_builder.repository import guards
from triton_builder.repository.publish import Repository
from triton_builder.serving.launchers import ServerChoice, choose_launcher
from triton_builder.serving.server import DEFAULT_TIMEOUT
from triton_builder.spec.project import Project
from triton_builder.spec.reader import read_project
from triton_builder.storage.fetching import SourceFiles, freshness_of
from triton_builder.worker.schedule import obtain_entries

log = logging.getLogger(__name__)

BuildServer = Literal[ServerChoice, "none"]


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
    freshness = freshness_of(offline=offline, refresh=refresh)
    project = read_project(Path(spec), as_list(overrides))
    names = project.select(as_list(only))
    target = target or project.spec.target
    gpu = choose_gpu(target)
    log.info("target: %s", f"gpu ({gpu.name})" if gpu else "cpu" + " (no GPU found)" * (target == "auto"))
    destination = Repository(Path(repository) if repository else project.path(project.spec.repository))
    if project.folder.is_relative_to(destination.root):
        raise InputError(f"the repository {destination.root} holds the spec", "Give the models a folder of their own.")
    store = Cache(cache_folder())
    launcher = None
    if server != "none":
        server = "docker" if in_container and server == "auto" else server
        launcher = choose_launcher(server, store.folder, project.release, image=image, gpus=gpu is not None)
    fell_back = gpu is None and target == "auto"
    files = SourceFiles(project, store, freshness)

    def prepare(missing: Sequence[str]) -> Project:
        fetched = files.fetch(missing)
        if launcher:
            launcher.prepare()  # better to hear before the exports than after them that the server cannot run here
        import_ahead()
        return fetched

    with destination.locked():
        published = guards.replaceable(destination, names, may_drop_plans=not fell_back)
        try:
            if in_container:
                from triton_builder.worker.in_container import obtain_entries_in_container

                project = files.fetch(names)
                entries, built = obtain_entries_in_container(project, names, gpu, store, reuse=cache, base=builder_base)
            else:
                project = files.identify(names)
                entries, built = obtain_entries(project, names, gpu, store, reuse=cache, before_building=prepare)
            rollout = Rollout(
                project, entries, store, destination, published, launcher, timeout, gpu is not None, fell_back
            )
            models = rollout.run(names, built, reuse=cache)
        finally:
            store.digests.save()
        notes = guards.notes_on_the_rest(destination, project.names, names)
    return BuildReport(repository=destination.root, target="gpu" if gpu else "cpu", models=models, notes=notes)
