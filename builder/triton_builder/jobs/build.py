"""The main job: load, export, check, lay out, validate on Triton, publish."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from triton_builder.cache.digests import digest_of
from triton_builder.cache.store import Cache, Entry, cache_folder
from triton_builder.errors import InputError, suggest
from triton_builder.hardware import Gpu, Target, choose_gpu
from triton_builder.jobs.arguments import require_choice
from triton_builder.jobs.report import BuildReport, ModelReport, Status
from triton_builder.repository import guards
from triton_builder.repository.manifest import Manifest
from triton_builder.repository.publish import Repository
from triton_builder.serving.launchers import ServerChoice, choose_launcher
from triton_builder.serving.server import DEFAULT_TIMEOUT, Launcher
from triton_builder.spec.project import Project
from triton_builder.spec.reader import read_project
from triton_builder.spec.schema import SERVING_KEYS
from triton_builder.worker.schedule import build_missing, find_cached

log = logging.getLogger(__name__)

BuildServer = Literal[ServerChoice, "none"]


def build(
    spec: str | os.PathLike[str] = "builder.yaml",
    overrides: Sequence[str] = (),
    *,
    repository: str | os.PathLike[str] | None = None,
    target: Target | None = None,
    server: BuildServer = "auto",
    only: Sequence[str] = (),
    cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
) -> BuildReport:
    """Build a spec's models and publish them. If any fails, this raises a BuilderError and publishes nothing."""
    require_choice("server", server, BuildServer)
    require_choice("target", target or "auto", Target)
    project = read_project(Path(spec), overrides)
    names = _select(project, only)
    target = target or project.spec.target
    gpu = choose_gpu(target)
    log.info("target: %s", f"gpu ({gpu.name})" if gpu else "cpu" + " (no GPU found)" * (target == "auto"))
    destination = Repository(Path(repository) if repository else project.path(project.spec.repository))
    store = Cache(cache_folder())
    launcher = None if server == "none" else choose_launcher(server, store.folder)
    with destination.locked():
        published = guards.replaceable(destination, names, may_drop_plans=gpu is not None or target == "cpu")
        try:
            models = _Build(project, gpu, store, destination, published, launcher, timeout).run(names, reuse=cache)
        finally:
            store.digests.save()
        notes = guards.notes_on_the_rest(destination, project.names, names)
    return BuildReport(repository=destination.root, target="gpu" if gpu else "cpu", models=models, notes=notes)


def _select(project: Project, only: Sequence[str]) -> list[str]:
    for name in only:
        if name not in project.names:
            raise InputError(f"the spec has no model '{name}'; {suggest(name, project.names)}")
    wanted = {*only, *(step for name in only for step in project.steps(name))}
    return [name for name in project.names if name in wanted or not only]


@dataclass(frozen=True)
class _Build:
    project: Project
    gpu: Gpu | None
    cache: Cache
    repository: Repository
    published: Mapping[str, Manifest]
    launcher: Launcher | None
    timeout: float

    def run(self, names: Sequence[str], *, reuse: bool) -> list[ModelReport]:
        cached, missing = find_cached(self.project, names, self.gpu, self.cache, reuse=reuse)
        if missing and self.launcher:
            self.launcher.prepare()  # better to hear now than after the exports that it cannot run here
        entries = cached | build_missing(self.project, missing, self.gpu, self.cache)
        outdated = [name for name in names if not (reuse and self._is_current(name, entries))]
        renewed = self._renew(outdated, entries) if outdated else {}
        reports = []
        for name in names:
            manifest = renewed.get(name) or self.published[name]
            status: Status = "built" if name in missing else "cached" if name in renewed else "unchanged"
            reports.append(ModelReport.of(manifest, status, self._obstacle(manifest)))
        return reports

    def _obstacle(self, manifest: Manifest) -> str | None:
        return self.launcher.obstacle(manifest) if self.launcher else "no server was asked for"

    def _fingerprint(self, name: str, entries: Mapping[str, Entry]) -> str:
        settings = self.project.section(name).model_dump(include=SERVING_KEYS)
        steps = [self._fingerprint(step, entries) for step in self.project.steps(name)]
        record = entries[name].record.model_dump()
        return digest_of([name, record, settings, steps, self.project.spec.triton, self.cache.tool_digest])

    def _is_current(self, name: str, entries: Mapping[str, Entry]) -> bool:
        manifest = self.published.get(name)
        if manifest is None or manifest.fingerprint != self._fingerprint(name, entries):
            return False
        served_by = manifest.served and manifest.served.server
        if self.launcher and served_by != self.launcher.kind and not self._obstacle(manifest):
            return False
        return not manifest.altered_files(self.repository.root / name, self.cache.digests.file)

    def _renew(self, names: Sequence[str], entries: Mapping[str, Entry]) -> dict[str, Manifest]:
        # Imported here: protobuf, gRPC and NumPy would be most of the time of a build with nothing to do.
        from triton_builder.repository.layout import lay_out
        from triton_builder.serving.replay import replay_on_launched

        stage = self.repository.staged
        staged: dict[str, Manifest] = {}
        # An ensemble is validated with its steps, changed or not.
        for name in _select(self.project, names):
            steps = {step: staged[step] for step in self.project.steps(name)}
            fingerprint = self._fingerprint(name, entries)
            staged[name] = lay_out(stage / name, self.project, entries[name], fingerprint, steps, self.gpu is not None)
            if name in self.published:
                self.repository.keep_users_files(self.published[name])
        guards.keep_ensembles_loadable(self.published, staged)
        servable = {name: manifest for name, manifest in staged.items() if not self._obstacle(manifest)}
        if self.launcher and servable:
            for name, served in replay_on_launched(self.launcher, stage, servable, self.timeout).items():
                staged[name] = staged[name].model_copy(update={"level": "served", "served": served})
        log.info("publishing %s", ", ".join(names))
        for name in names:
            staged[name].write(stage / name)
        self.repository.publish(names)
        return {name: staged[name] for name in names}
