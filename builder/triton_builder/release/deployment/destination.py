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
from triton_builder.release.deployment.hand_written import as_served_now, require_unpinned
from triton_builder.release.deployment.history import History
from triton_builder.release.deployment.stored_versions import read_version, version_numbers
from triton_builder.release.deployment.versions import CONFIG, RECORDS, WARMUP, Version
from triton_builder.serving.api.settings import TASK_KIND
from triton_builder.serving.repository.config import CALLED_VERSIONS
from triton_builder.system.cache.store import CASES
from triton_builder.system.storage.remote import Remote

log = logging.getLogger(__name__)

LOCK = "deploy.lock"
HEADER = b"# Deployed by triton-builder. Change it with deploy or rollback; edits here are overwritten.\n"
# Triton passes over a model whose config does not parse. With no config at all, it might make one up.
PLACEHOLDER = HEADER + b"The files of this model are still being uploaded.\n"


@dataclass(frozen=True)
class Live:
    """A model as the destination serves it."""

    config: pb.ModelConfig
    manifest: Manifest
    is_managed: bool = True  # false until a hand-written one has been taken over

    @property
    def version(self) -> int:
        return int(max(self.config.version_policy.specific.versions))

    @property
    def pins(self) -> dict[str, int]:
        """The versions that an ensemble, a task or a front model calls."""
        if CALLED_VERSIONS in self.config.parameters:
            return dict(json.loads(self.config.parameters[CALLED_VERSIONS].string_value))
        return {
            step.model_name: step.model_version
            for step in self.config.ensemble_scheduling.step
            if step.model_version > 0
        }


class Destination:
    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._unfinished: set[str] = set()
        self._history = History()

    def require_deployed(self) -> None:
        if HISTORY not in self.remote.names(""):
            raise InputError(f"nothing has been deployed to {self.remote}")

    def read_history(self) -> History:
        self._history = History.read(self.remote)
        return self._history

    @contextmanager
    def locked(self) -> Iterator[History]:
        if not self.remote.claim(LOCK):
            raise InputError(
                f"another deployment to {self.remote} is under way", f"If it was killed, delete {self.remote}/{LOCK}."
            )
        try:
            yield self.read_history()
        finally:
            for path in (*self._unfinished, LOCK):  # Triton does not start beside a model that has no sound config
                with suppress(BuilderError):
                    self.remote.remove(path)

    def survey(self, names: Collection[str], *, take_over: bool = False) -> dict[str, Live]:
        """Returns the models that this tool has deployed.

        Any of `names` that something else has put there is refused, or with `take_over` returned too.
        """
        live = {}
        for name in self.remote.names(""):
            content = self.remote.read(f"{name}/{CONFIG}") or b""
            if content.startswith(HEADER) and content != PLACEHOLDER:
                config = self._parsed(f"{name}/{CONFIG}", content)
                version = max(config.version_policy.specific.versions, default=0)
                live[name] = Live(config, self.version(name, version).manifest)
            elif name in names and content != PLACEHOLDER and (self.remote.names(name) or self.remote.size(name)):
                if not take_over:
                    raise InputError(
                        f"{self.remote}/{name} was not put there by deploy, so it will not be replaced",
                        "Pass --take-over to add a version beside its own, or deploy to another place.",
                    )
                live[name] = self._hand_written(name, content)
        if taken := [name for name, model in live.items() if not model.is_managed]:
            require_unpinned(self.remote, taken, others=[name for name in self.remote.names("") if name not in live])
        return live

    def _hand_written(self, name: str, content: bytes) -> Live:
        config, manifest = as_served_now(self.remote, name, content)
        if (recorded := self.find(name, manifest.version)) and not recorded.manifest.hand_written:
            raise InputError(
                f"{self.remote}/{name} has a hand-written config, but serves version {manifest.version} from deploy",
                "Name your own version in its version_policy, and deploy again.",
            )
        # Listed so that a rollback notices if they have gone. Triton itself writes __pycache__.
        paths = self._files_under(f"{name}/{manifest.version}")
        files = [path.removeprefix(f"{name}/") for path in paths if path.count("/") > 1]
        own = [file for file in files if not {RECORDS, "__pycache__"} & set(file.split("/"))]
        return Live(config, manifest.model_copy(update={"files": dict.fromkeys([CONFIG, *own], "")}), is_managed=False)

    def take_over(self, model: Live) -> None:
        """Records a hand-written model as a version, and ties its config to what it serves now."""
        version = Version.of(model.manifest, model.version)
        self.remote.copy(f"{model.config.name}/{CONFIG}", f"{version.paths[CONFIG]}.original")
        self.remote.write(version.paths[CONFIG], text_format.MessageToString(model.config).encode())
        self.remote.write(version.manifest_path, model.manifest.as_json())
        self.serve(model.config)

    def files_of(self, name: str, number: int) -> list[str]:
        """Returns all that Triton may load for a version."""
        version = self.find(name, number)
        if version and not version.manifest.hand_written:
            return list(version.paths.values())
        entries = [entry for entry in self.remote.names(name) if entry == str(number) or not entry.isdecimal()]
        return [path for entry in entries for path in self._files_under(f"{name}/{entry}")]

    def _files_under(self, path: str) -> list[str]:
        entries = [
            entry
            for entry in self.remote.names(path)
            if self.remote.size(f"{path}/{entry}") is not None or self.remote.names(f"{path}/{entry}")
        ]
        return [file for entry in entries for file in self._files_under(f"{path}/{entry}")] if entries else [path]

    def download_cases(self, name: str, number: int, file: Path) -> bool:
        """Returns whether the version has any. One that an earlier release has deployed does not."""
        path = self.version(name, number).cases_path
        if is_there := self.remote.size(path) is not None:
            self.remote.download(path, file)
        return is_there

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

    def next_version(self, manifest: Manifest) -> int:
        return max(self._unused_number(manifest.name), manifest.version)

    def add_version(self, folder: Path, manifest: Manifest, *, is_first: bool) -> int:
        name = manifest.name
        if is_first:
            self._unfinished.add(name)
            self.remote.write(f"{name}/{CONFIG}", PLACEHOLDER)
        new = Version.of(manifest, self.next_version(manifest))
        log.info("%s: uploading version %d", name, new.number)
        for file, path in self._begin(new).items():
            self.remote.upload(folder / file, path)
        if CASES in manifest.files:
            self.remote.upload(folder / CASES, new.cases_path)
        return new.number

    def renumber(self, name: str, number: int) -> int:
        """Copies a version to the next free number, and returns that number."""
        old = self.version(name, number)
        new = Version.of(old.manifest, self._unused_number(name))
        log.info("%s: copying version %d to %d", name, number, new.number)
        for file, path in self._begin(new).items():
            self.remote.copy(old.paths[file], path)
        if self.remote.size(old.cases_path) is not None:
            self.remote.copy(old.cases_path, new.cases_path)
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
        own = [
            *(path for path in version.paths.values() if path not in keep),
            version.cases_path,
            version.manifest_path,
        ]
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
        if version.manifest.hand_written:
            return config
        config.ClearField("version_policy")
        config.version_policy.specific.versions.extend(sorted({versions[name], *beside}))
        for entry in (entry for sample in config.model_warmup for entry in sample.inputs.values()):
            entry.input_data_file = posixpath.basename(paths[f"{WARMUP}/{entry.input_data_file}"])
        for step in config.ensemble_scheduling.step:
            step.model_version = versions[step.model_name]
        # Only tasks and fronts get pinned versions. The tasks of earlier releases have neither parameter.
        if TASK_KIND in config.parameters or CALLED_VERSIONS in config.parameters:
            called = {model: versions[model] for model in version.manifest.calls}
            config.parameters[CALLED_VERSIONS].string_value = json.dumps(called)
        return config

    def serve(self, config: pb.ModelConfig) -> None:
        text = text_format.MessageToString(config, use_short_repeated_primitives=True)
        self._unfinished.discard(config.name)  # first: a write that seems to fail may have gone through
        self.remote.write(f"{config.name}/{CONFIG}", HEADER + text.encode())

    def _unused_number(self, name: str) -> int:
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
