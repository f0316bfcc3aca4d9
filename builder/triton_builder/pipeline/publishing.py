"""The second half of a build: from cache entries to published models, by way of a server."""

import functools
import importlib
import logging
import shutil
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.manifest import Manifest, Served
from triton_builder.serving.launchers.base import Launcher
from triton_builder.serving.reports import ModelReport, Status
from triton_builder.serving.repository.guards import keep_dependants_working
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.versions import Runtime, find_conflicts
from triton_builder.spec.project import Project
from triton_builder.spec.schema import SERVING_KEYS
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.digests import digest_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    project: Project
    entries: Mapping[str, Entry]
    cache: Cache
    repository: Repository
    published: Mapping[str, Manifest]
    launcher: Launcher | None
    timeout: float
    on_gpu: bool
    no_gpu_found: bool

    def run(self, names: Sequence[str], built: Collection[str], *, reuse: bool) -> list[ModelReport]:
        outdated = [name for name in names if not (reuse and self._is_current(name))]
        renewed = self._renew(outdated) if outdated else {}
        reports = []
        for name in names:
            manifest = renewed.get(name) or self.published[name]
            status: Status = "built" if name in built else "cached" if name in renewed else "unchanged"
            reports.append(ModelReport.of(manifest, status, self._obstacle(manifest), self._conflicts(manifest)))
        return reports

    def _obstacle(self, manifest: Manifest) -> str | None:
        return self.launcher.obstacle(manifest) if self.launcher else "no server was asked for"

    def _conflicts(self, manifest: Manifest) -> list[str]:
        """With the release that the spec names, as long as no container has had its say."""
        if manifest.served and manifest.served.image:
            return []
        conflicts = find_conflicts(manifest, Runtime.of_release(self.project.release))
        return [f"{conflict.problem}. {conflict.fix}" for conflict in conflicts]

    def _fell_back(self, name: str) -> bool:
        return self.no_gpu_found and self.entries[name].record.format == "tensorrt"

    def _fingerprint(self, name: str) -> str:
        settings = self.project.section(name).model_dump(include=SERVING_KEYS)
        steps = [self._fingerprint(step) for step in self.project.needs(name)]
        record, release = self.entries[name].record.model_dump(), self.project.spec.triton
        server = [release, self.on_gpu and self.project.needs_tf32_unforced]
        return digest_of([name, record, settings, steps, server, self._fell_back(name), self.cache.tool_digest])

    def _is_current(self, name: str) -> bool:
        manifest = self.published.get(name)
        if manifest is None or manifest.fingerprint != self._fingerprint(name):
            return False
        if self.launcher and not self._obstacle(manifest) and not _came_from(manifest.served, self.launcher):
            return False
        return not manifest.altered_files(self.repository.root / name, self.cache.digests.file)

    def _renew(self, names: Sequence[str]) -> dict[str, Manifest]:
        # Imported here: protobuf, gRPC and NumPy would be most of the time of a build with nothing to do.
        from triton_builder.serving.repository.layout import lay_out

        stage = self.repository.staged
        staged: dict[str, Manifest] = {}
        # A model is validated with those that it needs, changed or not.
        for name in self.project.select(names):
            staged[name] = lay_out(
                stage / name,
                self.project,
                self.entries[name],
                self._fingerprint(name),
                {step: staged[step] for step in self.project.needs(name)},
                functools.partial(self._place, name),
                on_gpu=self.on_gpu,
                fell_back=self._fell_back(name),
            )
            if name in self.published:
                self.repository.keep_users_files(self.published[name])
        keep_dependants_working(self.published, staged)
        servable = {name: manifest for name, manifest in staged.items() if not self._obstacle(manifest)}
        if self.launcher and servable:
            from triton_builder.serving.replay import replay_on_launched

            for name, served in replay_on_launched(self.launcher, stage, servable, self.timeout).items():
                staged[name] = staged[name].model_copy(update={"level": "served", "served": served})
        log.info("publishing %s", ", ".join(names))
        for name in names:
            staged[name].write(stage / name)
        self.repository.publish(names)
        return {name: staged[name] for name in names}

    def _place(self, name: str, source: Path, file: str, digest: str) -> None:
        """A published file that is still right is linked: a change of config then copies no weights."""
        old, new = self.repository.root / name / file, self.repository.staged / name / file
        new.parent.mkdir(parents=True, exist_ok=True)
        if not old.is_symlink() and self.cache.digests.file(old) == digest:
            with suppress(OSError):  # not every file system has hard links
                new.hardlink_to(old)
        if not new.exists():
            self.cache.digests.expect(old, shutil.copyfile(source, new), digest)


def get_ready(launcher: Launcher | None) -> None:
    """Before the exports, so that a server which cannot run here fails first, and the slow imports cost no time."""
    if launcher:
        launcher.prepare()
    threading.Thread(target=importlib.import_module, args=["triton_builder.serving.repository.layout"]).start()


def _came_from(served: Served | None, launcher: Launcher) -> bool:
    return served is not None and (served.server, served.image_id) == (launcher.kind, launcher.image()[1])
