"""Decides which steps must run, and hands them to an executor."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from triton_builder.core.errors import BuilderError, abridge
from triton_builder.core.evidence import Evidence
from triton_builder.core.manifest import Manifest
from triton_builder.pipeline.assembly import assemble
from triton_builder.pipeline.keys import Keys, changed_parts, keys_of
from triton_builder.pipeline.lookup import Caches, state_of
from triton_builder.pipeline.tasks import Executor, Outcome, Policy, StepName, Task
from triton_builder.sources.fetching import SourceFiles
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.store import Entry

log = logging.getLogger(__name__)

LAST_STEP = 1  # after a step for each model: validating and publishing them all, or writing their files


@dataclass
class ModelResult:
    """One model over all types of GPU, before or after its steps have run."""

    parts: Mapping[str, str]  # the digests of its cache keys' inputs
    entry: Entry[Evidence] | None = None
    steps: list[StepName] = field(default_factory=list)
    reason: str | None = None  # why the steps run
    error: BuilderError | None = None

    def as_outcome(self, name: str) -> Outcome:
        result = self.error or self.entry
        assert result is not None
        return Outcome(name, result, tuple(self.steps))


@dataclass(frozen=True)
class Scheduler:
    files: SourceFiles
    caches: Caches
    executor: Executor
    policy: Policy
    published: Mapping[str, Manifest] = field(default_factory=dict)  # used to report what has changed

    def plan(self, tasks: Sequence[Task]) -> dict[str, ModelResult]:
        """Returns what `run` would do. For a shared-cache entry it reads only the record, and downloads no files."""
        results: dict[str, ModelResult] = {}
        found = [outcome for task in tasks for outcome in self._look_up(task, results, dry_run=True)]
        for name, result in results.items():
            if not result.steps:
                self._join(name, result, tasks, found)
        return results

    def run(self, tasks: Sequence[Task], before_building: Callable[[], None] = lambda: None) -> dict[str, ModelResult]:
        """Raises the first failure, unless the policy is to keep going."""
        results: dict[str, ModelResult] = {}
        outcomes = []
        for outcome in self._outcomes(tasks, results, before_building):
            result = results[outcome.name]
            if isinstance(outcome.result, BuilderError):
                if not self.policy.keep_going:
                    raise outcome.result
                result.error = result.error or outcome.result
                continue
            state = state_of(self.files.project, outcome.name, self.caches.local)
            self.caches.share(outcome.name, outcome.result, state, is_new=bool(outcome.steps))
            outcomes.append(outcome)
        for name, result in results.items():
            result.steps = list(dict.fromkeys(step for one in outcomes if one.name == name for step in one.steps))
            if not result.error:
                self._join(name, result, tasks, outcomes)
        return results

    def _outcomes(
        self, tasks: Sequence[Task], results: dict[str, ModelResult], before_building: Callable[[], None]
    ) -> Iterator[Outcome]:
        missing = []
        for task in tasks:
            cached = list(self._look_up(task, results, dry_run=False))
            yield from cached
            names = [name for name in task.names if name not in {outcome.name for outcome in cached}]
            missing += [dataclasses.replace(task, names=group) for group in worker_groups(self.files.project, names)]
        if missing:
            self.executor.require_can_run(self.files.project, missing)
            project = self.files.fetch([name for task in missing for name in task.names])
            before_building()
            total = sum(len(task.names) for task in missing) + LAST_STEP
            announce_step(1, total)
            with closing(self.executor.run(project, missing, self.policy)) as outcomes:
                for finished, outcome in enumerate(outcomes, 1):
                    yield outcome
                    announce_step(finished + 1, total)

    def _look_up(self, task: Task, results: dict[str, ModelResult], *, dry_run: bool) -> Iterator[Outcome]:
        """Yields what the caches hold, and notes the steps of the other models in `results`."""
        project = dataclasses.replace(self.files.identify(task.names), gpu_type=task.gpu_type)
        cache, is_remote = self.caches.local, self.executor.has_own_packages
        states: dict[tuple[str, ...], MachineState] = {}  # shared, since each remembers what it has looked up
        for name in task.names:
            keys = keys_of(project, name, task.gpu, cache)
            result = results.setdefault(name, ModelResult(keys.parts))
            if is_remote and not dry_run:
                continue
            state = states.setdefault(project.sources(name), state_of(project, name, cache, for_container=is_remote))
            label = f"{name} for {task.gpu_type.name}" if task.gpu_type else name
            found: Entry[Evidence] | str | None = "the cache is off"
            if self.policy.reuse:
                found = self.caches.find(label, keys, state, download=not dry_run)
            if isinstance(found, Entry):
                yield Outcome(name, found, gpu_type=task.gpu_type)
                continue
            change = found or self._what_changed(name, keys)
            result.reason = result.reason or change or "the cache has no build with these settings and weights"
            if dry_run:
                steps = self.caches.steps_to_run(keys, state if self.policy.reuse else None)
                result.steps = list(dict.fromkeys([*result.steps, *steps]))
            elif change:
                log.info("%s: %s", label, change)

    def _what_changed(self, name: str, keys: Keys) -> str | None:
        manifest = self.published.get(name)
        changed = changed_parts(manifest.built_from, keys.parts) if manifest else []
        return f"{abridge(changed)} changed" if changed else None

    def _join(self, name: str, result: ModelResult, tasks: Sequence[Task], outcomes: Sequence[Outcome]) -> None:
        """Merges a model's entries for all GPU types into one."""
        entries = {one.gpu_type: one.result for one in outcomes if one.name == name and isinstance(one.result, Entry)}
        result.entry = assemble(name, [entries[task.gpu_type] for task in tasks if name in task.names])


def announce_step(number: int, total: int) -> None:
    log.info("step %d of %d", number, total, extra={"step": f"[{number}/{total}] "})


def worker_groups(project: Project, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Groups the models by worker process, so that each group loads its sources once."""
    groups: dict[object, list[str]] = collections.defaultdict(list)
    for name in names:
        # A `prepare` hook may patch a library for the whole process, so no other model shares that.
        has_hook = name in project.spec.models and project.spec.models[name].prepare
        groups[project.sources(name), name if has_hook else None].append(name)
    return [tuple(group) for group in groups.values()]
