"""What a Ray task does: the steps of a local build, for the models of one source and one type of GPU."""

import dataclasses
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.errors import BuilderError, InputError, abridge
from triton_builder.pipeline.executors.ray.transfer import Data, below, unpack
from triton_builder.pipeline.keys import key_of
from triton_builder.pipeline.lookup import obtain_entries, state_of
from triton_builder.pipeline.targets import Part
from triton_builder.spec.project import Project
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.files import files_under


@dataclass(frozen=True)
class Task:
    project: dict[str, object]  # as plain data, since a node may have another pydantic
    step: Part
    keys: dict[str, str]
    data: Data
    shared_cache: str
    reuse: bool


@dataclass(frozen=True)
class Done:
    entries: dict[str, str]  # each model's id in the shared cache
    built: set[str]
    host: str


def run_task(task: Task) -> Done | BuilderError:
    """A failed check is returned, not raised: it is a result, and no reason for Ray to try again."""
    cache, working_folder = Cache(cache_folder()), Path.cwd()
    _forget_rays_folders(working_folder)
    # Not in the cache's folder, whose files the watcher passes over.
    with tempfile.TemporaryDirectory(prefix="triton-builder-") as folder:
        prefix = Path(folder).resolve()
        try:
            return _build(task, working_folder, prefix, cache)
        except BuilderError as error:
            error.message = f"{error.message.replace(str(prefix), '')}\n  on the Ray node {socket.gethostname()}"
            error.fix = error.fix.replace(str(prefix), "")
            if stayed := _empty_files_read(prefix):
                hint = f"The code reads {abridge(stayed)}, which did not travel: list that in depends_on."
                error.fix = f"{hint} {error.fix}".strip()
            return error
        finally:
            cache.digests.save()


def _build(task: Task, working_folder: Path, prefix: Path, cache: Cache) -> Done:
    shared = SharedCache(task.shared_cache, cache)
    places, sent = unpack(task.data, working_folder, prefix, cache, shared), Project.from_plain(task.project)
    located = {
        key: found.model_copy(update={"files": {part: places[file] for part, file in found.files.items()}})
        for key, found in sent.located.items()
        if all(file in places for file in found.files.values())
    }
    project = dataclasses.replace(sent, file=below(prefix, sent.file), located=located, gpu_type=task.step.gpu_type)
    project.folder.mkdir(parents=True, exist_ok=True)
    for name in [name for name, key in task.keys.items() if key_of(project, name, task.step.gpu, cache) != key]:
        raise InputError(
            f"{name}: the files that the spec names are not the same on the node",
            "Give them by paths relative to the spec, so that they travel.",
        )
    entries, built = obtain_entries(project, task.step.names, task.step.gpu, cache, reuse=task.reuse)
    for name, entry in entries.items():
        shared.offer(entry, state_of(project, name, cache), is_new=name in built)
    return Done({name: entry.folder.name for name, entry in entries.items()}, built, socket.gethostname())


def _empty_files_read(prefix: Path) -> list[str]:
    """By their access times, which `unpack` has set to 0. A file system that keeps none gives no hint."""
    files = ((file, file.lstat()) for file in files_under(prefix).values())
    return [file.name for file, status in files if not status.st_size and status.st_atime and not status.st_mtime]


def _forget_rays_folders(working_folder: Path) -> None:
    """Ray puts its own copies of some libraries first. A model must get those that a local build would."""
    import ray

    inside_ray = os.path.join(os.path.dirname(ray.__file__), "")
    sys.path[:] = [
        entry for entry in sys.path if not entry.startswith(inside_ray) and Path(entry).absolute() != working_folder
    ]
