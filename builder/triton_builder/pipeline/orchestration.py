"""Runs a whole build, or says what one would do."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triton_builder.core.errors import BuilderError, CheckError, combined
from triton_builder.core.manifest import Manifest
from triton_builder.core.runtime import Runtime
from triton_builder.formats import find_conflicts
from triton_builder.pipeline.lookup import Caches
from triton_builder.pipeline.prerequisites import needs_on_server
from triton_builder.pipeline.publishing import Publisher, Validation
from triton_builder.pipeline.scheduler import ModelResult, Scheduler
from triton_builder.pipeline.targets import Hardware
from triton_builder.pipeline.tasks import Executor, Policy
from triton_builder.serving.reports import BuildPlan, BuildReport, ModelReport, PlannedModel, Status
from triton_builder.serving.repository import safeguards
from triton_builder.serving.repository.owners import Owners
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.settings import notes_on_server
from triton_builder.sources.fetching import SourceFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    files: SourceFiles
    hardware: Hardware
    caches: Caches
    executor: Executor
    policy: Policy
    repository: Repository
    validation: Validation
    may_replace: bool  # the models of other specs

    def run(self, names: Sequence[str]) -> BuildReport:
        project, launcher = self.files.project, self.validation.launcher
        needs = {name: needs_on_server(project, name, on_gpu=self.hardware.on_gpu) for name in names}

        def prepare_server() -> None:
            if launcher:
                launcher.prepare(needs.values())

        with self.repository.locked():
            published = self._published(names)
            if launcher:
                launcher.require_meets(needs)
            results = self._scheduler(published).run(self.hardware.tasks(project, names), prepare_server)
            renewed = self._renew(names, results, published)
            self.repository.remove_unused_parts()
            owners = Owners(self.repository, project.file)
            owners.claim(names)
            notes = safeguards.notes_on_the_rest(self.repository, project.names, names, owners)
            server_notes, details = notes_on_server(self.repository.manifests().values(), project.spec.triton)
        models = [self._report(renewed.get(name) or published[name], results[name], name in renewed) for name in names]
        return BuildReport(
            repository=self.repository.root,
            target=self.hardware.target,
            models=models,
            notes=notes + server_notes,
            details=details,
        )

    def plan(self, names: Sequence[str]) -> BuildPlan:
        published = self._published(names)
        results = self._scheduler(published).plan(self.hardware.tasks(self.files.project, names))
        publisher, models = self._publisher(results), []
        for name in names:
            reason = results[name].reason or publisher.why_outdated(name, published)
            steps = self._steps(results[name], is_renewed=bool(reason), is_served=bool(self.validation.launcher))
            models.append(
                PlannedModel(name=name, status=_status(results[name], bool(reason)), steps=steps, reason=reason)
            )
        notes = []
        if self.executor.has_own_packages:
            notes.append("The packages in the builder image were not compared; a change to them rebuilds too.")
        return BuildPlan(repository=self.repository.root, target=self.hardware.target, models=models, notes=notes)

    def _published(self, names: Sequence[str]) -> dict[str, Manifest]:
        published = safeguards.replaceable(self.repository, names, may_drop_plans=not self.hardware.fell_back)
        if not self.may_replace:
            project = self.files.project
            Owners(self.repository, project.file).require_own(names, project.names, published)
        left_out = self.files.project.spec.gpus.keys() - {gpu.name for gpu in self.hardware.types}
        safeguards.keep_every_gpu_served(published, names, left_out)
        return published

    def _scheduler(self, published: Mapping[str, Manifest]) -> Scheduler:
        return Scheduler(self.files, self.caches, self.executor, self.policy, published)

    def _publisher(self, results: Mapping[str, ModelResult]) -> Publisher:
        return Publisher(
            self.files.project, self.hardware, results, self.caches.local, self.repository, self.validation
        )

    def _renew(
        self, names: Sequence[str], results: Mapping[str, ModelResult], published: Mapping[str, Manifest]
    ) -> dict[str, Manifest]:
        """Publishes the outdated models, or raises if any model has failed."""
        failures: dict[str, BuilderError] = {name: result.error for name, result in results.items() if result.error}
        publisher, project = self._publisher(results), self.files.project
        sound = [name for name in names if failures.keys().isdisjoint(project.select([name]))]
        outdated = [name for name in sound if not self.policy.reuse or publisher.why_outdated(name, published)]
        staged = publisher.stage(outdated, published) if outdated else {}
        try:
            staged = publisher.validate(staged)
        except CheckError as error:
            if not self.policy.keep_going:
                raise
            failures |= publisher.failures_on_server(outdated, staged) or dict.fromkeys(outdated, error)
        if failures:
            raise combined(failures, len(names))
        renewed = {name: one for name, one in staged.items() if (one.part_of or name) in outdated}
        if renewed:
            publisher.publish(renewed)
        return renewed

    def _steps(self, result: ModelResult, *, is_renewed: bool, is_served: bool) -> list[str]:
        last = (["validate", "publish"] if is_served else ["publish"]) if is_renewed else []
        return [*result.steps, *last]

    def _report(self, manifest: Manifest, result: ModelResult, is_renewed: bool) -> ModelReport:
        warnings = []
        if not (manifest.served and manifest.served.image):  # a container would have compared versions itself
            conflicts = find_conflicts(manifest, Runtime.of_release(self.files.project.release))
            warnings = [f"{conflict.problem}. {conflict.fix}" for conflict in conflicts]
        report = ModelReport.of(manifest, _status(result, is_renewed), warnings)
        return report.model_copy(
            update={"steps": self._steps(result, is_renewed=is_renewed, is_served=bool(manifest.served))}
        )


def _status(result: ModelResult, is_renewed: bool) -> Status:
    return "built" if result.steps else "cached" if is_renewed else "unchanged"
