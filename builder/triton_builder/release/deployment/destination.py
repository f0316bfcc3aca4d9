"""Reads and writes the repository that Triton polls.

A model's config names the versions to serve, so all other files arrive unseen, and writing it is the one step that
changes anything.
"""

import json
import logging
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.errors import BuilderError, InputError
from triton_builder.core.manifest import HISTORY, Manifest
from triton_builder.release.deployment.history import History
from triton_builder.release.deployment.stored_versions import read_version, version_numbers
from triton_builder.release.deployment.versions import CONFIG, WARMUP, Version
from triton_builder.serving.api.settings import TASK_KIND
from triton_builder.system.storage.remote import Remote

log = logging.getLogger(__name__)

LOCK = "deploy.lock"
CALLED_VERSIONS = "called_versions"  # a task's parameter: see tasks/runtime/server.py
HEADER = b"# Deployed by triton-builder. Change it with deploy or rollback; edits here are overwritten.\n"
# Triton passes over a model whose config does not parse. With no config at all, it might make one up.
PLACEHOLDER = HEADER + b"The files of this model are still being uploaded.\n"


@dataclass(frozen=True)
class Live:
    """A model as the destination serves it."""

    config: pb.ModelConfig
    manifest: Manifest

    @property
    def version(self) -> int:
        return int(max(self.config.version_policy.specific.versions))

    @property
    def pins(self) -> dict[str, int]:
        """The versions that an ensemble or a task calls."""
        if CALLED_VERSIONS in self.config.parameters:
            return dict(json.loads(self.config.parameters[CALLED_VERSIONS].string_value))
        return {step.model_name: step.model_version for step in self.config.ensemble_scheduling.step}


class Destination:
    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._unfinished: set[str] = set()
        self._history = History()

    def require_deployed(self) -> None:
        if HISTORY not in self.remote.names(""):
            raise InputError(f"nothing has been deployed to {self.remote}")

    @contextmanager
    def locked(self) -> Iterator[History]:
        if not self.remote.claim(LOCK):
            raise InputError(
                f"another deployment to {self.remote} is under way", f"If it was killed, delete {self.remote}/{LOCK}."
            )
        try:
            self._history = History.read(self.remote)
            yield self._history
        finally:
            for path in (*self._unfinished, LOCK):  # Triton does not start beside a model that has no sound config
                with suppress(BuilderError):
                    self.remote.remove(path)

    def survey(self, names: Collection[str]) -> dict[str, Live]:
        """Returns the models that this tool has deployed. Refuses any of `names` that something else put there."""
        live = {}
        for name in self.remote.names(""):
            content = self.remote.read(f"{name}/{CONFIG}") or b""
            if content.startswith(HEADER) and content != PLACEHOLDER:
                config = self._parsed(f"{name}/{CONFIG}", content)
                version = max(config.version_policy.specific.versions, default=0)
                live[name] = Live(config, self.version(name, version).manifest)
            elif name in names and content != PLACEHOLDER and (self.remote.names(name) or self.remote.size(name)):
                raise InputError(
                    f"{self.remote}/{name} was not put there by deploy, so it will not be replaced",
                    "Move it away, or deploy to another place.",
                )
        return live

    def find(self, name: str, number: int) -> Version | None:
        return read_version(self.remote, name, number)

    def version(self, name: str, number: int) -> Version:
        if (found := self.find(name, number)) is None:
            raise InputError(
                f"{self.remote}/{name}/{number} is gone, so that version cannot be served again",
                "triton-builder deployments lists what can be restored. To start a model anew, delete its folder.",
            )
        return found

    def versions(self, name: str) -> list[Version]:
        """Returns every version of a model that this tool has uploaded, whole or in part."""
        return [version for number in version_numbers(self.remote, name) if (version := self.find(name, number))]

    def lost_files(self, version: Version) -> list[str]:
        return [path for path in version.paths.values() if self.remote.size(path) is None]

    def require_whole(self, name: str, number: int) -> None:
        if lost := self.lost_files(self.version(name, number)):
            raise InputError(f"{self.remote}/{lost[0]} is gone, so version {number} cannot be served again")

    def add_version(self, folder: Path, manifest: Manifest, *, is_first: bool) -> int:
        name = manifest.name
        if is_first:
            self._unfinished.add(name)
            self.remote.write(f"{name}/{CONFIG}", PLACEHOLDER)
        new = Version.of(manifest, max(self._next_version(name), manifest.version))
        log.info("%s: uploading version %d", name, new.number)
        for file, path in self._begin(new).items():
            self.remote.upload(folder / file, path)
        return new.number

    def renumber(self, name: str, number: int) -> int:
        """Copies a version to the next free number, and returns that number."""
        old = self.version(name, number)
        new = Version.of(old.manifest, self._next_version(name))
        log.info("%s: copying version %d to %d", name, number, new.number)
        for file, path in self._begin(new).items():
            self.remote.copy(old.paths[file], path)
        return new.number

    def _begin(self, version: Version) -> dict[str, str]:
        """Writes the manifest and returns the files still to write.

        The manifest goes first so that `prune` recognizes an interrupted upload.
        """
        self.remote.write(version.manifest_path, version.manifest.as_json())
        present = {path for path in version.shared_paths if self.remote.size(path) is not None}
        return {file: path for file, path in version.paths.items() if path not in present}

    def remove_version(self, version: Version, *, keep: Collection[str]) -> None:
        """Deletes only this version's files. The manifest goes last, so that the next `prune` can finish."""
        own = [*(path for path in version.paths.values() if path not in keep), version.manifest_path]
        for path in own:
            self.remote.remove(path)
        folders = {str(folder) for path in own for folder in PurePosixPath(path).parents[:-2]}
        for folder in sorted(folders, key=len, reverse=True):
            if not self.remote.names(folder):
                self.remote.remove(folder)

    def config_for(self, name: str, versions: Mapping[str, int], beside: Collection[int]) -> pb.ModelConfig:
        """Returns a config that serves `versions[name]` and those `beside` it. It pins the versions that it calls."""
        version = self.version(name, versions[name])
        paths = version.paths
        config = self._parsed(paths[CONFIG], self._required(paths[CONFIG]))
        config.ClearField("version_policy")
        config.version_policy.specific.versions.extend(sorted({versions[name], *beside}))
        for entry in (entry for sample in config.model_warmup for entry in sample.inputs.values()):
            entry.input_data_file = posixpath.basename(paths[f"{WARMUP}/{entry.input_data_file}"])
        for step in config.ensemble_scheduling.step:
            step.model_version = versions[step.model_name]
        if TASK_KIND in config.parameters:  # the tasks of earlier releases call their models by name
            called = {model: versions[model] for model in version.manifest.calls}
            config.parameters[CALLED_VERSIONS].string_value = json.dumps(called)
        return config

    def serve(self, config: pb.ModelConfig) -> None:
        text = text_format.MessageToString(config, use_short_repeated_primitives=True)
        self._unfinished.discard(config.name)  # first: a write that seems to fail may have gone through
        self.remote.write(f"{config.name}/{CONFIG}", HEADER + text.encode())

    def _next_version(self, name: str) -> int:
        """Returns a version number never used before, even by an interrupted upload or a deleted model."""
        present = (int(entry) for entry in self.remote.names(name) if entry.isdecimal())
        return 1 + max([self._history.highest_version(name), *present])

    def _required(self, path: str) -> bytes:
        if (content := self.remote.read(path)) is None:
            raise InputError(f"{self.remote}/{path} is gone", "Restore it, or delete the model's folder and deploy.")
        return content

    def _parsed(self, path: str, content: bytes) -> pb.ModelConfig:
        try:
            return text_format.Parse(content, pb.ModelConfig())
        except (text_format.ParseError, ValueError) as error:
            raise InputError(f"{self.remote}/{path} is damaged: {error}") from error
