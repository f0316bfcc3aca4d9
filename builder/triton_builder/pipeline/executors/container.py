"""The host's side of `build --in-container`."""

import logging
import os
import pickle
from collections.abc import Sequence
from pathlib import Path

from docker.types import Mount

from triton_builder.core.errors import MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.pipeline.events import receive
from triton_builder.pipeline.executors.container_main import NOT_SHARED, NOT_SHARED_FIX
from triton_builder.pipeline.keys import key_of
from triton_builder.pipeline.lookup import require_variables_seen, share_entries, state_of
from triton_builder.spec.project import Project
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.containers.engine import connect
from triton_builder.system.containers.lease import leased
from triton_builder.system.containers.recipes import builder_image

log = logging.getLogger(__name__)

ADAPTERS = {"huggingface": "transformers>=5", "nemo": "nemo-toolkit[asr]>=3"}


def obtain_entries_in_container(
    project: Project,
    names: Sequence[str],
    gpu: Gpu | None,
    cache: Cache,
    *,
    reuse: bool,
    base: str | None,
    gpus: bool = False,
    shared: SharedCache | None = None,
) -> tuple[dict[str, Entry], set[str]]:
    """`gpus` lets the container see the host's. The shared cache and its credentials stay with the host."""
    project = _with_home_expanded(project)
    engine = connect()
    image = builder_image(engine, base or project.release.builder_base, _requirements(project))
    if shared and reuse:
        with shared.optional():
            for name in names:
                shared.restore_for_container(key_of(project, name, gpu, cache), state_of(project, name, cache))
    order = {
        "project": project.as_plain(),
        "cache": str(cache.folder),
        "names": list(names),
        "gpu": gpu and gpu.model_dump(),
        "reuse": reuse,
    }
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    with cache.scratch() as scratch, leased(engine) as lease:
        (scratch / "order").write_bytes(pickle.dumps(order, protocol=4))
        log.info("starting the builder container")
        try:
            container = lease.start(
                image,
                ["python3", "-P", "-m", "triton_builder.pipeline.executors.container_main", str(scratch / "order")],
                gpus=gpus,
                mounts=_mounts(project, cache),
                # Without root, the engine maps the container's root to the user.
                user="0:0" if engine.is_rootless else f"{os.getuid()}:{os.getgid()}",
                environment=hub | {"HF_HOME": str(hub_home()), "HOME": "/tmp", "USER": "builder"},
            )
        except MachineError as error:
            if "bind source path does not exist" in error.message:
                raise MachineError(NOT_SHARED, NOT_SHARED_FIX) from error
            raise
        entries, built = receive(container.lines(), len(names), lambda: (f"exited with status {container.wait()}", []))
    for name, entry in entries.items():
        require_variables_seen(name, entry, state_of(project, name, cache), "in the builder container")
    share_entries(project, entries, built, cache, shared)
    return entries, built


def hub_home() -> Path:
    """HF_HOME, with its documented default. The host need not have huggingface_hub."""
    folder = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(folder).expanduser().absolute()


def _requirements(project: Project) -> list[str]:
    sources, models = project.spec.sources.values(), project.spec.models.values()
    adapters = [needed for key, needed in ADAPTERS.items() if any(getattr(source, key) for source in sources)]
    return [*adapters, *project.spec.requirements, *(line for model in models for line in model.requirements)]


def _with_home_expanded(project: Project) -> Project:
    """The container has another home."""
    fields = project.as_plain()
    for source in fields["spec"].get("sources", {}).values():
        source["depends_on"] = [os.path.expanduser(path) for path in source.get("depends_on", ())]
        source["factory"] = source.get("factory") and os.path.expanduser(source["factory"])
    return Project.from_plain(fields)


def _mounts(project: Project, cache: Cache) -> list[Mount]:
    """Everything keeps its path, so messages and cache entries mean the same on both sides."""
    writable = [project.folder, cache.folder, hub_home(), *map(Path, filter(None, [os.environ.get("HF_HUB_CACHE")]))]
    for folder in writable:
        folder.mkdir(parents=True, exist_ok=True)
    read = project.all_code_folders()
    read += [file for located in project.located.values() for file in located.files.values()]
    for source in project.spec.sources.values():
        read += map(project.path, source.depends_on)
    for model in project.spec.models.values():
        read += map(project.path, model.example_files)
        read += [project.path(model.code)] if model.code else []
    mounted: dict[Path, bool] = {}
    for paths, read_only in ((writable, False), (read, True)):
        # Both a link and what it leads to.
        for path in sorted({Path(form(path)) for path in paths for form in (os.path.abspath, os.path.realpath)}):
            if path.exists() and not any(path.is_relative_to(folder) for folder in mounted):
                mounted[path] = read_only
    return [Mount(str(path), str(path), "bind", read_only=read_only) for path, read_only in mounted.items()]
