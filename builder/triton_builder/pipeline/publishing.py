"""The last steps of a build: lay the checked models out, validate them on Triton, and publish them."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.errors import BuilderError, CheckError, abridge
from triton_builder.core.evidence import Evidence
from triton_builder.core.manifest import Manifest
from triton_builder.pipeline.keys import changed_parts
from triton_builder.pipeline.scheduler import ModelResult
from triton_builder.pipeline.targets import Hardware
from triton_builder.serving.launchers.base import Launcher
from triton_builder.serving.repository.origin import Origin, allows_tf32_override
from triton_builder.serving.repository.placement import decoding_tasks_over, shared_device
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import keep_dependants_working, replaceable, with_needs
from triton_builder.spec.project import Project
from triton_builder.spec.schema import SERVING_KEYS
from triton_builder.system.cache.store import Cache, Entry
from triton_builder.system.digests import digest_of

log = logging.getLogger(__name__)

LAYOUT_CODE = ("core/", "formats/", "serving/", "pipeline/publishing.py")


@dataclass(frozen=True)
class Validation:
    launcher: Launcher | None
    timeout: float

    def is_due(self, manifest: Manifest) -> bool:
        """Whether this server has yet to run the model."""
        if self.launcher is None:
            return False
        served = manifest.served
        return served is None or (served.server, served.image_id) != (self.launcher.kind, self.launcher.image()[1])


@dataclass(frozen=True)
class Publisher:
    project: Project
    hardware: Hardware
    results: Mapping[str, ModelResult]
    cache: Cache
    repository: Repository
    validation: Validation

    def why_outdated(self, name: str, repository: Mapping[str, Manifest]) -> str | None:
        """Returns why the published model must be replaced, or None if it is up to date."""
        if (published := repository.get(name)) is None or (published.part and published.part not in repository):
            return "it is not in the repository"
        if waiting := [one for one in self.project.select([name]) if self.results[one].entry is None]:
            return f"{abridge(waiting)} will change"
        if published.fingerprint != (origin := self._origin(name)).fingerprint:
            changed = changed_parts(published.built_from, origin.built_from)
            changed = changed or [need for need in self.project.needs(name) if self._has_changed(need, repository)]
            return f"{abridge(changed)} changed" if changed else "the repository has another build of it"
        for folder in filter(None, [name, published.part]):
            if altered := repository[folder].altered_files(self.repository.root / folder, self.cache.digests.file):
                return f"{folder}/{altered[0]} was altered"
        return "it has not run on this server" if self.validation.is_due(published) else None

    def stage(self, names: Sequence[str], published: Mapping[str, Manifest]) -> dict[str, Manifest]:
        """Lays these models out beside the repository, with those that they need, changed or not."""
        # Imported here: protobuf, gRPC and NumPy would take most of the time of a no-op build.
        from triton_builder.serving.repository.layout import Layout

        staged: dict[str, Manifest] = {}
        for name in self.project.select(names):
            needs = {need: staged[need] for need in self.project.needs(name)}
            layout = Layout(self.repository.staged, self.project, self._origin(name), self._place)
            staged |= {manifest.name: manifest for manifest in layout.write(name, self._entry(name), needs)}
        replaceable(self.repository, [name for name, one in staged.items() if one.part_of], may_drop_plans=True)
        for name in staged.keys() & published.keys():
            self.repository.keep_users_files(published[name])
        keep_dependants_working(published, staged)
        return staged

    def validate(self, staged: Mapping[str, Manifest]) -> dict[str, Manifest]:
        """Returns the manifests with the server's results added, if there is a server."""
        launcher, timeout = self.validation.launcher, self.validation.timeout
        if not (launcher and staged):
            return dict(staged)
        from triton_builder.serving.replay import replay_on_launched

        results = replay_on_launched(launcher, self.repository.staged, staged, timeout)
        return {name: manifest.validated(results[manifest.part_of or name]) for name, manifest in staged.items()}

    def failures_on_server(self, names: Sequence[str], staged: Mapping[str, Manifest]) -> dict[str, BuilderError]:
        """Validates each model on a server of its own, since one that does not load takes the others down."""
        failures: dict[str, BuilderError] = {}
        for name in names:
            if not any(need in failures for need in self.project.select([name])):
                try:
                    self.validate(with_needs(staged, [name]))
                except CheckError as error:
                    failures[name] = error
        return failures

    def publish(self, manifests: Mapping[str, Manifest]) -> None:
        log.info("publishing %s", ", ".join(manifests))
        for name, manifest in manifests.items():
            manifest.write(self.repository.staged / name)
        self.repository.publish(list(manifests))

    def _has_changed(self, name: str, repository: Mapping[str, Manifest]) -> bool:
        return name not in repository or repository[name].fingerprint != self._origin(name).fingerprint

    def _entry(self, name: str) -> Entry[Evidence]:
        entry = self.results[name].entry
        assert entry is not None
        return entry

    def _origin(self, name: str) -> Origin:
        project, evidence = self.project, self._entry(name).record
        settings = project.section(name).model_dump(include=SERVING_KEYS)
        settings |= {"triton": project.spec.triton}
        parts = {key: digest_of(value)[:8] for key, value in settings.items()} | dict(self.results[name].parts)
        fell_back = self.hardware.fell_back and bool(evidence.plans)
        server = [
            fell_back,
            self.hardware.on_gpu and allows_tf32_override(project),
            [decoding_tasks_over(project, name), shared_device(project, name)],
            self.cache.code_digest(*LAYOUT_CODE),
        ]
        needs = [self._origin(need).fingerprint for need in project.needs(name)]
        fingerprint = digest_of([name, evidence.model_dump(), settings, needs, server])
        return Origin(self.hardware.target, fell_back, fingerprint, parts)

    def _place(self, source: Path, new: Path, digest: str) -> None:
        """Copies a cache file, or hard-links an identical published one, so that a config change copies no weights."""
        old = self.repository.root / new.relative_to(self.repository.staged)
        new.parent.mkdir(parents=True, exist_ok=True)
        if not old.is_symlink() and self.cache.digests.file(old) == digest:
            with suppress(OSError):  # not every file system has hard links
                new.hardlink_to(old)
        if not new.exists():
            self.cache.digests.expect(old, shutil.copyfile(source, new), digest)
