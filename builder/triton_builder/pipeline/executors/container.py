"""Runs tasks in the builder container, which fills the mounted cache as a local build would."""

import collections
import dataclasses
import logging
import os
import pickle
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from docker.types import Mount

from triton_builder.core.errors import MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.pipeline.events import Receiver
from triton_builder.pipeline.executors import container_main
from triton_builder.pipeline.gpu_runtime import gpu_runtime_requirement
from triton_builder.pipeline.keys import keys_of
from triton_builder.pipeline.lookup import Caches, require_variables_seen, state_of
from triton_builder.pipeline.prerequisites import packages_to_build
from triton_builder.pipeline.tasks import Executor, Outcome, Policy, Task
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.containers.engine import Engine, connect
from triton_builder.system.containers.images import obtain_image
from triton_builder.system.containers.lease import Container, Lease, leased
from triton_builder.system.containers.recipes import builder_image
from triton_builder.system.hardware import find_gpu
from triton_builder.system.network import offline_variables

log = logging.getLogger(__name__)


class ContainerExecutor(Executor):
    """Runs tasks in the builder container. Only the host accesses the shared cache and its credentials."""

    has_own_packages = True

    def __init__(self, caches: Caches, base: str | None, *, gpus: bool) -> None:
        """`base` is the builder image's base image. `gpus` gives the container the host's GPUs."""
        self._caches, self._base, self._gpus = caches, base, gpus

    def run(self, project: Project, tasks: Sequence[Task], policy: Policy) -> Generator[Outcome, None, None]:
        project, engine = _with_home_expanded(project), connect()
        image = builder_image_for(engine, project, self._base, gpus=self._gpus)
        names: dict[tuple[Gpu | None, Gpu | None], list[str]] = collections.defaultdict(list)
        for task in tasks:
            names[task.gpu, task.gpu_type] += task.names
        own = find_gpu() if self._gpus else None  # this GPU's type is built first, as in a local build
        for gpu, gpu_type in sorted(names, key=lambda pair: not (pair[0] and pair[0].is_like(own))):
            task = Task(tuple(names[gpu, gpu_type]), gpu, gpu_type)
            yield from self._run_one(engine, image, dataclasses.replace(project, gpu_type=gpu_type), task, policy)

    def _run_one(self, engine: Engine, image: str, project: Project, task: Task, policy: Policy) -> Iterator[Outcome]:
        cache, shared = self._caches.local, self._caches.shared
        states = {name: state_of(project, name, cache, for_container=True) for name in task.names}
        if shared and policy.reuse:
            with shared.optional():
                for name, state in states.items():
                    shared.restore_for_container(keys_of(project, name, task.gpu, cache).check, state)
        arguments = {
            "project": project.as_plain(),
            "cache": str(cache.folder),
            "gpu": task.gpu and task.gpu.model_dump(),
            "policy": dataclasses.asdict(policy),
        }
        with cache.scratch() as scratch, leased(engine) as lease:
            (scratch / "arguments").write_bytes(pickle.dumps(arguments, protocol=4))
            container = self._start(engine, lease, image, project, [str(scratch / "arguments"), *task.names])
            receiver = Receiver(task.names, cache)
            for outcome in filter(None, map(receiver.read, container.lines())):
                if isinstance(outcome.result, Entry):
                    require_variables_seen(
                        outcome.name, outcome.result, states[outcome.name], "in the builder container"
                    )
                yield dataclasses.replace(outcome, gpu_type=task.gpu_type)
            while receiver.unreported:
                yield receiver.crash(f"exited with status {container.wait()}")

    def _start(self, engine: Engine, lease: Lease, image: str, project: Project, arguments: list[str]) -> Container:
        log.info("starting the builder container")
        hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")} | offline_variables()
        try:
            return lease.start(
                image,
                ["python3", "-P", "-m", container_main.__name__, *arguments],
                gpus=self._gpus,
                mounts=_mounts(project, self._caches.local),
                # A rootless engine maps the container's root to the user.
                user="0:0" if engine.is_rootless else f"{os.getuid()}:{os.getgid()}",
                environment=hub | {"HF_HOME": str(hub_home()), "HOME": "/tmp", "USER": "builder"},
            )
        except MachineError as error:
            if "bind source path does not exist" in error.message:
                raise container_main.not_shared() from error
            raise


def hub_home() -> Path:
    """HF_HOME, with its documented default. The host need not have huggingface_hub."""
    folder = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(folder).expanduser().absolute()


def builder_image_for(engine: Engine, project: Project, base: str | None, *, gpus: bool) -> str:
    """Returns the name of a spec's builder image, and makes it if the engine lacks it."""
    base = base or project.release.builder_base
    obtain_image(engine, base, for_gpus=gpus)
    own = [*project.spec.requirements, *(line for model in project.spec.models.values() for line in model.requirements)]
    needed = {line for name in project.names for line in packages_to_build(project, name)}
    onnxruntime = gpu_runtime_requirement(project.release) if gpus else None
    return builder_image(engine, base, sorted(needed.difference(own)), own, onnxruntime)


def _with_home_expanded(project: Project) -> Project:
    """Expands ~ in the sources' paths, since the container has another home folder."""
    fields = project.as_plain()
    for source in fields["spec"].get("sources", {}).values():
        source["depends_on"] = [os.path.expanduser(path) for path in source.get("depends_on", ())]
        source["factory"] = source.get("factory") and os.path.expanduser(source["factory"])
    return Project.from_plain(fields)


def _mounts(project: Project, cache: Cache) -> list[Mount]:
    """Returns bind mounts at the host's own paths, so that messages and cache entries hold on both sides."""
    writable = [project.folder, cache.folder, hub_home(), *map(Path, filter(None, [os.environ.get("HF_HUB_CACHE")]))]
    for folder in writable:
        folder.mkdir(parents=True, exist_ok=True)
    read = project.all_code_folders()
    read += [file for located in project.located.values() for file in located.files.values()]
    for source in project.spec.sources.values():
        read += map(project.path, source.depends_on)
    for model in project.spec.models.values():
        read += map(project.path, [*model.example_files, *model.request_folders])
        read += [project.path(model.code)] if model.code else []
    read += [
        project.path(file)
        for name in project.names
        for file in (*project.data_files(name), *project.calibration_of(name))
    ]
    mounted: dict[Path, bool] = {}
    for paths, read_only in ((writable, False), (read, True)):
        # Mount both a symlink and its target.
        for path in sorted({Path(form(path)) for path in paths for form in (os.path.abspath, os.path.realpath)}):
            if path.exists() and not any(path.is_relative_to(folder) for folder in mounted):
                mounted[path] = read_only
    return [Mount(str(path), str(path), "bind", read_only=read_only) for path, read_only in mounted.items()]
