"""Runs tasks in worker processes on this machine, side by side as far as the policy and the memory allow."""

import collections
import dataclasses
import logging
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from triton_builder.core.errors import BuilderError, CheckError, MachineError, abridge
from triton_builder.pipeline.events import Receiver
from triton_builder.pipeline.executors.resources import memory_estimate
from triton_builder.pipeline.gpu_runtime import gpu_runtime_for
from triton_builder.pipeline.keys import keys_of
from triton_builder.pipeline.prerequisites import require_can_build
from triton_builder.pipeline.tasks import Executor, Outcome, Policy, Task
from triton_builder.pipeline.worker.job import WorkerJob
from triton_builder.spec.project import Project
from triton_builder.system.cache.shared import URL
from triton_builder.system.cache.store import Cache
from triton_builder.system.digests import digest_of
from triton_builder.system.hardware import choose_gpu, cores, find_gpu
from triton_builder.system.memory import available_memory
from triton_builder.system.network import offline_variables
from triton_builder.system.processes import describe_exit, import_path, supervised

log = logging.getLogger(__name__)

NEARLY_FULL = 2**20
Lines = queue.Queue[tuple["Worker", str | None]]  # None once a worker has ended


class LocalExecutor(Executor):
    def __init__(self, cache: Cache, replay: Path | None = None) -> None:
        """`replay` is a saved failure, whose input is checked first."""
        self._cache, self._replay = cache, replay

    def require_can_run(self, project: Project, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if not _is_for_another_gpu(task):
                require_can_build(project, task.names, on_gpu=task.gpu is not None)

    def run(self, project: Project, tasks: Sequence[Task], policy: Policy) -> Generator[Outcome, None, None]:
        # This machine's own type of GPU first, so that its plans are shared even if another type's are missing.
        foreign = [task for task in tasks if _is_for_another_gpu(task)]
        if any(task.gpu and not task.gpu_type for task in tasks):
            choose_gpu("gpu")  # raises if the container cannot see its host's GPU
        crowded_out: list[Task] = []
        yield from self._side_by_side(project, [task for task in tasks if task not in foreign], policy, crowded_out)
        yield from self._side_by_side(project, crowded_out, dataclasses.replace(policy, jobs=1), [])
        for task in foreign:
            assert task.gpu_type
            own = find_gpu() or "no GPU"
            error = MachineError(
                f"no cache has {abridge(task.names)} for {task.gpu_type}, and this machine has {own}",
                f"Run build --gpu {task.gpu_type.name} on such a machine, with the same packages and the same {URL}. "
                "Or build with --ray.",
            )
            yield from (Outcome(name, error, gpu_type=task.gpu_type) for name in task.names)

    def _side_by_side(
        self, project: Project, tasks: Sequence[Task], policy: Policy, crowded_out: list[Task]
    ) -> Generator[Outcome, None, None]:
        """Runs tasks in parallel workers. Models that run out of memory beside others are added to `crowded_out`."""
        waiting = collections.deque(_split(tasks, policy.jobs))
        slots, memory = min(policy.jobs, len(waiting)), available_memory()
        running: dict[Worker, int] = {}  # each worker's estimated memory
        lines: Lines = queue.Queue()
        with ExitStack() as stack:
            while waiting or running:
                while waiting and len(running) < slots:
                    need = memory_estimate(project, waiting[0].names)
                    if running and sum(running.values()) + need > memory:
                        break
                    worker = stack.enter_context(Worker(waiting.popleft(), self._cache))
                    worker.start(self._job(project, worker, policy), lines, share=slots)
                    running[worker] = need
                worker, line = lines.get()
                if worker not in running:
                    continue
                if outcome := worker.read(line):
                    if slots > 1 and worker.lacked_memory(outcome):
                        log.info("%s: out of memory, so it will be built alone", outcome.name)
                        crowded_out.append(dataclasses.replace(worker.task, names=(outcome.name,)))
                    else:
                        yield outcome
                if line is None or not worker.unreported:
                    worker.close()
                    del running[worker]
                    if worker.unreported:
                        waiting.append(dataclasses.replace(worker.task, names=tuple(worker.unreported)))

    def _job(self, project: Project, worker: "Worker", policy: Policy) -> WorkerJob:
        task = worker.task
        project = dataclasses.replace(project, gpu_type=task.gpu_type)
        keys = {name: keys_of(project, name, task.gpu, self._cache) for name in task.names}
        if self._replay:  # use another key: a replay has one more check than a build
            keys = {name: dataclasses.replace(one, check=digest_of([one.check])) for name, one in keys.items()}
        libraries = gpu_runtime_for(project, task.names, self._cache) if task.gpu else []
        return WorkerJob(project, keys, task.gpu, policy, self._cache.folder, worker.scratch, self._replay, libraries)


class Worker(ExitStack):
    """One worker process. Closing it kills the process and deletes its scratch folder."""

    def __init__(self, task: Task, cache: Cache) -> None:
        super().__init__()
        self.task, self._cache = task, cache
        self.scratch = self.enter_context(cache.scratch())
        self._receiver = Receiver(task.names, cache)
        self._has_failed = False

    @property
    def unreported(self) -> list[str]:
        return self._receiver.unreported

    def start(self, job: WorkerJob, lines: Lines, *, share: int) -> None:
        """Starts the process. `share` is the number of concurrent workers, which split the cores."""
        log.info("%s: importing torch", ", ".join(job.sources or self.task.names))
        job.stage_code()
        (self.scratch / "job").write_bytes(pickle.dumps(job))
        env = {"OMP_NUM_THREADS": str(max(cores() // share, 1))} if share > 1 else {}
        env |= os.environ | offline_variables() | {"PYTHONPATH": os.pathsep.join([*job.libraries, *import_path()])}
        # On a GPU, transformers would swap in kernels from the Hub, which no exporter can see into.
        env["USE_HUB_KERNELS"] = "NO"
        # NVIDIA's images set the first, which makes fp32 inexact. A plan loads only if the second is as at its build.
        for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"):
            env.pop(name, None)
        read_end, write_end = os.pipe()
        threading.Thread(target=self._relay, args=[read_end, lines], daemon=True).start()
        with open(write_end):
            command = [sys.executable, "-P", "-u", "-m", "triton_builder.pipeline.worker.main"]
            command += [str(self.scratch / "job"), str(write_end)]
            child = supervised(command, cwd=job.project.folder, env=env, pass_fds=[write_end])
            self._process, self._output = self.enter_context(child)

    def _relay(self, descriptor: int, lines: Lines) -> None:
        with open(descriptor) as events:
            for line in events:
                lines.put((self, line))
        lines.put((self, None))

    def read(self, line: str | None) -> Outcome | None:
        if line is not None:
            outcome = self._receiver.read(line)
        elif (status := self._process.wait()) == 0 and self._has_failed:
            return None  # it stopped after a failure; another worker builds the rest
        else:
            outcome = self._receiver.crash(describe_exit(status), self._output.lines())
        if outcome is None:
            return None
        result = outcome.result
        self._has_failed = isinstance(result, BuilderError)
        # On a full disk torch's writers raise something obscure, or abort.
        if isinstance(result, CheckError) and shutil.disk_usage(self.scratch).free < NEARLY_FULL:
            fix = "Run triton-builder cache prune, or set TRITON_BUILDER_CACHE."
            result = MachineError(f"no space is left for the cache, {self._cache.folder}", fix)
        return dataclasses.replace(outcome, result=result, gpu_type=self.task.gpu_type)

    def lacked_memory(self, outcome: Outcome) -> bool:
        if not isinstance(outcome.result, BuilderError):
            return False
        return self._process.poll() == -signal.SIGKILL or "out of memory" in outcome.result.message.lower()


def _is_for_another_gpu(task: Task) -> bool:
    return bool(task.gpu and task.gpu_type and not task.gpu.is_like(find_gpu()))


def _split(tasks: Iterable[Task], count: int) -> list[Task]:
    """Halves the largest task until there are `count` tasks. Each half loads the sources again."""
    parts = list(tasks)
    while 0 < len(parts) < count and len((largest := max(parts, key=lambda task: len(task.names))).names) > 1:
        middle, index = (len(largest.names) + 1) // 2, parts.index(largest)
        halves = largest.names[:middle], largest.names[middle:]
        parts[index : index + 1] = [dataclasses.replace(largest, names=half) for half in halves]
    return parts
