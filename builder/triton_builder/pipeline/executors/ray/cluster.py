"""Hands a build's tasks to Ray, which places them and runs those of a lost worker again."""

import dataclasses
import logging
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from triton_builder.core.errors import BuilderError, InputError, MachineError, abridge, needs_extra
from triton_builder.core.evidence import Evidence
from triton_builder.pipeline.executors.ray.connection import connected
from triton_builder.pipeline.executors.ray.node import NodeJob, NodeResult, run_job
from triton_builder.pipeline.executors.ray.transfer import send_data, stage_code
from triton_builder.pipeline.keys import keys_of
from triton_builder.pipeline.lookup import require_variables_seen, state_of
from triton_builder.pipeline.tasks import Executor, Outcome, Policy, Task
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import VARIABLE
from triton_builder.system.cache.shared import READ_ONLY, URL, SharedCache
from triton_builder.system.cache.store import Cache, Entry

log = logging.getLogger(__name__)

RETRIES = 3
MOST_CPUS = 4
TYPE = "accelerator_type:"  # the resource that Ray gives each node with a GPU
PRESENCE = 0.001  # the amount of it to request, as Ray's own accelerator_type option does


class RayExecutor(Executor):
    """Runs tasks on Ray. It connects on first use, so a fully cached build needs no cluster."""

    def __init__(self, address: str, project: Project, cache: Cache, shared: SharedCache | None, wait: float) -> None:
        if shared is None or shared.read_only:
            raise InputError(
                "Ray's nodes pass their results on through the shared cache",
                f"Set {URL} to a place that they and this machine can write, and leave {READ_ONLY} unset.",
            )
        self._address, self._project, self._cache, self._shared, self._wait = address, project, cache, shared, wait
        self._stack = ExitStack()
        self._connected: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def _ray(self) -> Any:
        if self._connected is None:
            with needs_extra("ray", "--ray"):
                import ray
            log.info("connecting to Ray at %s", self._address)
            environment = stage_code(self._project, self._cache, self._stack.enter_context(self._cache.scratch()))
            self._stack.enter_context(connected(ray, self._address, environment))
            self._connected = ray
        return self._connected

    def has_gpus(self) -> bool:
        """Returns whether the cluster has GPUs, or may get them: an autoscaler adds them only once there are tasks."""
        return bool(self._wait and self._project.spec.gpus) or any(node.get("GPU") for node in self._nodes())

    def require_can_run(self, project: Project, tasks: Sequence[Task]) -> None:
        for task in [task for task in tasks if not self._wait and not self._offering(task)]:
            raise self._nobody_offers(task)

    def run(self, project: Project, tasks: Sequence[Task], policy: Policy) -> Generator[Outcome, None, None]:
        ray, shared = self._ray, self._shared
        # One process per task, since a task changes its import path.
        function, pending, keys = ray.remote(max_calls=1, max_retries=RETRIES)(run_job), {}, {}
        for task in tasks:
            typed = dataclasses.replace(project, gpu_type=task.gpu_type)
            keys[task] = {name: keys_of(typed, name, task.gpu, self._cache).check for name in task.names}
            data = send_data(project, task.names, self._cache, shared)
            job = NodeJob(project.as_plain(), task, keys[task], data, shared.remote.url, policy)
            pending[function.options(name=_label(task), **self._needs(task)).remote(job)] = task
        offered = dict.fromkeys(tasks, time.monotonic())
        log.info("building on Ray: %s", "; ".join(map(_label, tasks)))
        while pending:
            for reference in ray.wait(list(pending), timeout=1)[0]:
                task = pending.pop(reference)
                with self._reporting(task):
                    done: NodeResult = ray.get(reference)
                log.info("%s: finished on %s", _label(task), done.host)
                for name, result in done.results.items():
                    if isinstance(result, BuilderError):
                        yield Outcome(name, result, gpu_type=task.gpu_type)
                    else:
                        self._require_same_files(project, name, entry := shared.take(keys[task][name], result))
                        yield Outcome(name, entry, tuple(done.steps[name]), task.gpu_type)
            for task in pending.values():  # Ray would wait for a lost node for ever
                if self._offering(task):
                    offered[task] = time.monotonic()
                elif time.monotonic() - offered[task] >= self._wait:
                    raise self._nobody_offers(task)

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def _offering(self, task: Task) -> list[dict[str, float]]:
        wanted = ["CPU", *(["GPU"] if task.gpu else []), *([TYPE + task.gpu_type.name] if task.gpu_type else [])]
        return [node for node in self._nodes() if all(map(node.get, wanted))]

    def _needs(self, task: Task) -> dict[str, object]:
        """Returns a task's resource request. Ray gives torch as many threads as the task has CPUs."""
        cpus = min([MOST_CPUS, *(node["CPU"] for node in self._offering(task))]) if self._offering(task) else 1
        resources = {TYPE + task.gpu_type.name: PRESENCE} if task.gpu_type else {}
        return {"num_cpus": cpus, "num_gpus": int(task.gpu is not None), "resources": resources}

    def _nobody_offers(self, task: Task) -> MachineError:
        if task.gpu_type is None:
            return MachineError("no node of the Ray cluster has a CPU for tasks", "--ray-wait waits for one to start.")
        name = task.gpu_type.name
        types = sorted({key.removeprefix(TYPE) for node in self._nodes() for key in node if key.startswith(TYPE)})
        if name in types:
            return MachineError(
                f"the Ray nodes of the type {name} offer no GPU, or no CPU",
                "Check their drivers and resources, or pass --target cpu.",
            )
        return MachineError(
            f"no node of the Ray cluster offers the GPU type {name}; it has {', '.join(types) or 'none'}",
            f"Add a node with the resource {TYPE}{name}, choose types with --gpu, or let one start with --ray-wait.",
        )

    def _require_same_files(self, project: Project, name: str, entry: Entry[Evidence]) -> None:
        """Raises if the node saw other files or variables.

        Code that tolerates a missing file would build another model.
        """
        state = state_of(project, name, self._cache)
        require_variables_seen(name, entry, state, "on the Ray node")
        files = {fact: value for fact, value in entry.facts().items() if not fact.startswith(VARIABLE)}
        facts = {fact: value for fact, value in files.items() if state.is_users(fact) and state.has(fact)}
        if changed := state.first_change(facts):
            raise InputError(
                f"{name} reads {changed}, which was not the same on the Ray node",
                "Large files, hidden files and those outside the code's folders travel only if depends_on lists them.",
            )

    @contextmanager
    def _reporting(self, task: Task) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = [line for line in str(error).splitlines() if line.strip()][-1]
            raise MachineError(
                f"{_label(task)} failed on Ray: {type(error).__name__}: {cause[:500]}",
                f"A lost worker's task is tried {RETRIES} more times. Each node needs triton-builder's dependencies.",
            ) from error


def _label(task: Task) -> str:
    return abridge(task.names) + (f" for {task.gpu_type.name}" if task.gpu_type else "")
