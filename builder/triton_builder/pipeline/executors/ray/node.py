"""The Ray task, which runs a local build's steps for the models of one source and one GPU type."""

import dataclasses
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.errors import BuilderError, InputError, abridge
from triton_builder.pipeline.executors.local import LocalExecutor
from triton_builder.pipeline.executors.ray.transfer import Data, below, unpack
from triton_builder.pipeline.keys import keys_of
from triton_builder.pipeline.lookup import Caches, state_of
from triton_builder.pipeline.scheduler import Scheduler
from triton_builder.pipeline.tasks import Policy, StepName, Task
from triton_builder.sources.fetching import SourceFiles
from triton_builder.spec.project import Project
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.files import files_under


@dataclass(frozen=True)
class NodeJob:
    project: dict[str, object]  # as plain data, since a node may have another pydantic
    task: Task
    keys: dict[str, str]  # the cache key of each model's check step
    data: Data
    shared_cache: str
    policy: Policy


@dataclass(frozen=True)
class NodeResult:
    results: dict[str, str | BuilderError]  # each model's id in the shared cache, or its failure
    steps: dict[str, list[StepName]]
    host: str


def run_job(job: NodeJob) -> NodeResult:
    """Builds the job's models on a node. Failures are returned, not raised, so that Ray does not retry them."""
    cache, working_folder = Cache(cache_folder()), Path.cwd()
    _forget_rays_folders(working_folder)
    # Not in the cache folder, whose files the watcher ignores.
    with tempfile.TemporaryDirectory(prefix="triton-builder-") as folder:
        prefix = Path(folder).resolve()
        results: dict[str, str | BuilderError]
        try:
            results, steps = _build(job, working_folder, prefix, cache)
        except BuilderError as error:
            results, steps = dict.fromkeys(job.task.names, error), {}
        finally:
            cache.digests.save()
        for failure in {result for result in results.values() if isinstance(result, BuilderError)}:
            _reword(failure, prefix)
        return NodeResult(results, steps, socket.gethostname())


def _build(
    job: NodeJob, working_folder: Path, prefix: Path, cache: Cache
) -> tuple[dict[str, str | BuilderError], dict[str, list[StepName]]]:
    shared = SharedCache(job.shared_cache, cache)
    places, sent = unpack(job.data, working_folder, prefix, cache, shared), Project.from_plain(job.project)
    located = {
        key: found.model_copy(update={"files": {part: places[file] for part, file in found.files.items()}})
        for key, found in sent.located.items()
        if all(file in places for file in found.files.values())
    }
    project = dataclasses.replace(sent, file=below(prefix, sent.file), located=located, gpu_type=job.task.gpu_type)
    project.folder.mkdir(parents=True, exist_ok=True)
    for name in [name for name, key in job.keys.items() if keys_of(project, name, job.task.gpu, cache).check != key]:
        raise InputError(
            f"{name}: the files that the spec names are not the same on the node",
            "Give them by paths relative to the spec, so that they travel.",
        )
    built = Scheduler(SourceFiles(project, cache), Caches(cache), LocalExecutor(cache), job.policy).run([job.task])
    results: dict[str, str | BuilderError] = {name: one.error for name, one in built.items() if one.error}
    for name, one in built.items():
        if one.entry:
            stored = cache.models.read(one.entry.folder)
            shared.offer(stored, state_of(project, name, cache), is_new=bool(one.steps))
            results[name] = stored.folder.name
    return results, {name: one.steps for name, one in built.items()}


def _reword(error: BuilderError, prefix: Path) -> None:
    """Rewrites an error with the user's own paths, and adds the node's name."""
    error.message = f"{error.message.replace(str(prefix), '')}\n  on the Ray node {socket.gethostname()}"
    error.fix = error.fix.replace(str(prefix), "")
    if stayed := _empty_files_read(prefix):
        hint = f"The code reads {abridge(stayed)}, which did not travel: list that in depends_on."
        error.fix = f"{hint} {error.fix}".strip()


def _empty_files_read(prefix: Path) -> list[str]:
    """Returns the placeholder files that were read, by their atime, which `unpack` zeroed. Finds none under noatime."""
    files = ((file, file.lstat()) for file in files_under(prefix).values())
    return [file.name for file, status in files if not status.st_size and status.st_atime and not status.st_mtime]


def _forget_rays_folders(working_folder: Path) -> None:
    """Removes Ray's vendored libraries and working folder from sys.path, so that imports match a local build."""
    import ray

    inside_ray = os.path.join(os.path.dirname(ray.__file__), "")
    sys.path[:] = [
        entry for entry in sys.path if not entry.startswith(inside_ray) and Path(entry).absolute() != working_folder
    ]
