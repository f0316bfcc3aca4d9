"""Downloads all that a spec's build needs, for a machine with no network."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from triton_builder.core.arguments import as_list, require_choice
from triton_builder.core.contract import Frozen
from triton_builder.core.errors import machine_errors
from triton_builder.core.gpu import Target
from triton_builder.formats import load_project
from triton_builder.pipeline.build import BuildServer
from triton_builder.pipeline.executors.container import builder_image_for, hub_home
from triton_builder.pipeline.gpu_runtime import gpu_runtime_for
from triton_builder.pipeline.lookup import search_path
from triton_builder.pipeline.prerequisites import needs_on_server, packages_to_build
from triton_builder.serving.launchers.base import Needs
from triton_builder.serving.launchers.choice import choose_launcher
from triton_builder.serving.launchers.container import with_requirements
from triton_builder.sources.fetching import with_files
from triton_builder.sources.kinds import SOURCES
from triton_builder.spec.project import Project
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.containers.engine import connect
from triton_builder.system.hardware import find_gpu

log = logging.getLogger(__name__)


class FetchReport(Frozen):
    folders: dict[str, Path]  # by the variable that names each on the other machine
    images: list[str]
    packages: list[str]  # what pip must have installed there, beside triton-builder


@machine_errors()
@using_cache()
def fetch(
    spec: str | os.PathLike[str] = "builder.yaml",
    overrides: Sequence[str] = (),
    *,
    target: Target | None = None,
    server: BuildServer = "auto",
    image: str | None = None,
    in_container: bool = False,
    builder_base: str | None = None,
) -> FetchReport:
    """Downloads what `build` would with the same arguments, so that it then runs offline. Needs no GPU for `gpu`."""
    require_choice("server", server, BuildServer)
    require_choice("target", target or "auto", Target)
    project, cache = load_project(Path(spec), as_list(overrides)), Cache(cache_folder())
    target = target or project.spec.target
    on_gpu = target == "gpu" or (target == "auto" and find_gpu() is not None)
    project = with_files(project, project.names, cache)
    cache.digests.save()
    _run_factories(project)
    images = []
    if in_container:
        images.append(builder_image_for(connect(), project, builder_base, gpus=on_gpu))
    elif on_gpu:
        gpu_runtime_for(project, project.names, cache)
    if server != "none":
        server = "docker" if in_container and server == "auto" else server
        launcher = choose_launcher(server, cache.folder, project.release, image=image, gpus=on_gpu)
        needs: list[Needs] = [needs_on_server(project, name, on_gpu=on_gpu) for name in project.names]
        launcher.prepare(needs)
        if name := launcher.image()[0]:
            images += dict.fromkeys([name, with_requirements(connect(), name, needs)])
    folders = {"TRITON_BUILDER_CACHE": cache.folder}
    hub_cache = Path(os.environ.get("HF_HUB_CACHE") or hub_home() / "hub").expanduser()
    if hub_cache.exists():
        folders["HF_HUB_CACHE"] = hub_cache
    packages = {line for name in project.names for line in packages_to_build(project, name)}
    return FetchReport(folders=folders, images=images, packages=[] if in_container else sorted(packages))


def _run_factories(project: Project) -> None:
    """A factory may download weights itself, as with from_pretrained."""
    for name, settings in project.spec.sources.items():
        source = SOURCES[settings.kind]
        if source.runs_user_code:
            log.info("%s: running its factory", name)
            with contextlib.chdir(project.folder), mock.patch.object(sys, "path", search_path(project, (name,))):
                source.load(project, name, "cpu")
