"""The host's side of `build --in-container`."""

import logging
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from docker.types import Mount

from triton_builder.cache.store import Cache, Entry
from triton_builder.cache.watcher import hub_home
from triton_builder.containers.engine import connect
from triton_builder.containers.lease import leased
from triton_builder.containers.recipes import builder_image
from triton_builder.errors import MachineError
from triton_builder.hardware import Gpu
from triton_builder.spec.project import Project
from triton_builder.spec.schema import file_of
from triton_builder.worker.contained import NOT_SHARED, NOT_SHARED_FIX
from triton_builder.worker.events import receive

log = logging.getLogger(__name__)

ADAPTERS = {"huggingface": "transformers>=5", "nemo": "nemo-toolkit[asr]>=3"}


def obtain_entries_in_container(
    project: Project, names: Sequence[str], gpu: Gpu | None, cache: Cache, *, reuse: bool, base: str | None
) -> tuple[dict[str, Entry], set[str]]:
    engine = connect()
    image = builder_image(engine, base or project.release.builder_base, _requirements(project))
    # Plain data only: the container has its own versions of Python and of every library.
    order = {
        "spec": _plain_spec(project),
        "file": str(project.file),
        "overrides": project.overrides,
        "located": {key: located.model_dump(mode="json") for key, located in project.located.items()},
        "pinned": dict(project.pinned),
        "cache": str(cache.folder),
        "names": list(names),
        "target": "gpu" if gpu else "cpu",
        "reuse": reuse,
    }
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    with cache.scratch() as scratch, leased(engine) as lease:
        (scratch / "order").write_bytes(pickle.dumps(order, protocol=4))
        log.info("starting the builder container")
        try:
            container = lease.start(
                image,
                ["python3", "-P", "-m", "triton_builder.worker.contained", str(scratch / "order")],
                gpus=gpu is not None,
                mounts=_mounts(project, cache),
                # Without root, the engine maps the container's root to the user.
                user="0:0" if engine.is_rootless else f"{os.getuid()}:{os.getgid()}",
                environment=hub | {"HF_HOME": str(hub_home()), "HOME": "/tmp", "USER": "builder"},
            )
        except MachineError as error:
            if "bind source path does not exist" in error.message:
                raise MachineError(NOT_SHARED, NOT_SHARED_FIX) from error
            raise
        return receive(container.lines(), len(names), lambda: (f"exited with status {container.wait()}", []))


def _requirements(project: Project) -> list[str]:
    sources, models = project.spec.sources.values(), project.spec.models.values()
    adapters = [needed for key, needed in ADAPTERS.items() if any(getattr(source, key) for source in sources)]
    return [*adapters, *project.spec.requirements, *(line for model in models for line in model.requirements)]


def _plain_spec(project: Project) -> dict[str, Any]:
    spec = project.spec.model_dump(by_alias=True, exclude_unset=True)
    for source in spec.get("sources", {}).values():  # the container has another home
        source["depends_on"] = [os.path.expanduser(path) for path in source.get("depends_on", ())]
        source["factory"] = source.get("factory") and os.path.expanduser(source["factory"])
    return spec


def _mounts(project: Project, cache: Cache) -> list[Mount]:
    """Everything keeps its path, so messages and cache entries mean the same on both sides."""
    writable = [project.folder, cache.folder, hub_home(), *map(Path, filter(None, [os.environ.get("HF_HUB_CACHE")]))]
    for folder in writable:
        folder.mkdir(parents=True, exist_ok=True)
    read = project.code_folders(tuple(project.spec.sources))
    read += [file for located in project.located.values() for file in located.files.values()]
    for source in project.spec.sources.values():
        read += map(project.path, source.depends_on)
    for model in project.spec.models.values():
        read += map(project.path, model.example_files)
        read += [project.path(model.code)] if model.code else []
        for function in (model.examples, model.prepare):
            if isinstance(function, str) and (file := file_of(function)):
                read.append(project.path(file).parent)
    mounted: dict[Path, bool] = {}
    for paths, read_only in ((writable, False), (read, True)):
        # Both a link and what it leads to.
        for path in sorted({Path(form(path)) for path in paths for form in (os.path.abspath, os.path.realpath)}):
            if path.exists() and not any(path.is_relative_to(folder) for folder in mounted):
                mounted[path] = read_only
    return [Mount(str(path), str(path), "bind", read_only=read_only) for path, read_only in mounted.items()]
