"""A repository that Triton polls. Its configs name the versions to serve, so all other files can arrive unseen.

NAME/config.pbtxt                         what is served; writing it is the one step that changes anything
NAME/7/..., NAME/warmup/7.*               version 7's files
NAME/config.7.pbtxt, manifest.7.json      version 7 as it was built, for a rollback
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.deployment.history import History
from triton_builder.errors import BuilderError, InputError
from triton_builder.repository.layers import served_files
from triton_builder.repository.manifest import Manifest, parse_manifest
from triton_builder.storage.remote import Remote

log = logging.getLogger(__name__)

CONFIG, LOCK = "config.pbtxt", "deploy.lock"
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
        return {step.model_name: step.model_version for step in self.config.ensemble_scheduling.step}


class Destination:
    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._unfinished: set[str] = set()
        self._history = History()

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
        """The models that this tool has deployed, once it is clear that `names` are free or among them."""
        live = {}
        for name in self.remote.names(""):
            content = self.remote.read(f"{name}/{CONFIG}") or b""
            if content.startswith(HEADER) and content != PLACEHOLDER:
                config = self._parsed(f"{name}/{CONFIG}", content)
                version = max(config.version_policy.specific.versions, default=0)
                live[name] = Live(config, self.manifest(name, version))
            elif name in names and content != PLACEHOLDER and (self.remote.names(name) or self.remote.size(name)):
                raise InputError(
                    f"{self.remote}/{name} was not put there by deploy, so it will not be replaced",
                    "Move it away, or deploy to another place.",
                )
        return live

    def manifest(self, name: str, version: int) -> Manifest:
        path = f"{name}/manifest.{version}.json"
        if (manifest := parse_manifest(self._required(path), f"{self.remote}/{path}")) is None:
            raise InputError(f"{self.remote}/{path} is not a manifest")
        return manifest

    def require_whole(self, name: str, version: int) -> None:
        for path in _places(self.manifest(name, version), version).values():
            if self.remote.size(path) is None:
                raise InputError(f"{self.remote}/{path} is gone, so version {version} cannot be served again")

    def add_version(self, folder: Path, manifest: Manifest, *, is_first: bool) -> int:
        name = manifest.name
        if is_first:
            self._unfinished.add(name)
            self.remote.write(f"{name}/{CONFIG}", PLACEHOLDER)
        version = max(self._next_version(name), manifest.version)
        log.info("%s: uploading version %d", name, version)
        for file, path in _places(manifest, version).items():
            self.remote.upload(folder / file, path)
        self.remote.write(f"{name}/manifest.{version}.json", manifest.as_json())
        return version

    def renumber(self, name: str, old: int) -> int:
        """A copy under the next number."""
        manifest, new = self.manifest(name, old), self._next_version(name)
        log.info("%s: copying version %d to %d", name, old, new)
        for source, path in zip(_places(manifest, old).values(), _places(manifest, new).values(), strict=True):
            self.remote.copy(source, path)
        self.remote.write(f"{name}/manifest.{new}.json", manifest.as_json())
        return new

    def config_for(self, name: str, versions: Mapping[str, int], beside: Collection[int]) -> pb.ModelConfig:
        """To serve its entry of `versions`, and those `beside` it. An ensemble names its steps' exact versions."""
        version = versions[name]
        config = self._parsed(path := f"{name}/config.{version}.pbtxt", self._required(path))
        config.ClearField("version_policy")
        config.version_policy.specific.versions.extend(sorted({version, *beside}))
        for entry in (entry for sample in config.model_warmup for entry in sample.inputs.values()):
            entry.input_data_file = f"{version}.{entry.input_data_file}"
        for step in config.ensemble_scheduling.step:
            step.model_version = versions[step.model_name]
        return config

    def serve(self, config: pb.ModelConfig) -> None:
        text = text_format.MessageToString(config, use_short_repeated_primitives=True)
        self._unfinished.discard(config.name)  # first: a write that seems to fail may have gone through
        self.remote.write(f"{config.name}/{CONFIG}", HEADER + text.encode())

    def _next_version(self, name: str) -> int:
        """No number is used twice, not even that of an upload which broke off, or of a model that was deleted."""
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


def _places(manifest: Manifest, version: int) -> dict[str, str]:
    """Where each file of a built model goes."""
    places = {}
    for file in served_files(manifest):
        folder, _, rest = file.partition("/")
        renamed = {CONFIG: f"config.{version}.pbtxt", "warmup": f"warmup/{version}.{rest}"}
        places[file] = f"{manifest.name}/{renamed.get(folder, f'{version}/{rest}')}"
    return places
