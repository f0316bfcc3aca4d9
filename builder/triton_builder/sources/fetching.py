"""From a checkpoint as the user wrote it to files on this machine."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.errors import InputError, at, needs_extra
from triton_builder.core.s3_settings import S3
from triton_builder.sources.checkpoints.layouts import WEIGHTS, locate, require_content
from triton_builder.spec.project import Project
from triton_builder.spec.sources import FILE_KEYS
from triton_builder.system.cache.store import Cache
from triton_builder.system.digests import digest_of
from triton_builder.system.storage.hub import open_hub
from triton_builder.system.storage.located import Located
from triton_builder.system.storage.store import Disk, Freshness, Store

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


@dataclass(frozen=True)
class Fetcher:
    base: Path  # of relative paths
    s3: S3
    cache: Cache
    freshness: Freshness = "check"

    def open(self, written: str) -> tuple[Store, str]:
        """The store, and the path inside it."""
        written = written.rstrip("/") or written
        if written.startswith("hf://"):
            return open_hub(written, self.cache, self.freshness)
        if written.startswith("s3://"):
            with needs_extra("s3", "an s3:// checkpoint"):
                from triton_builder.system.storage.s3_downloads import open_bucket
            return open_bucket(written, self.s3, self.base, self.cache, self.freshness)
        if scheme := re.match(r"[a-z][a-z0-9+]+://", written):
            raise InputError(f"{scheme[0]} is not supported", "Give a local path, hf://ORG/NAME or s3://BUCKET/KEY.")
        path = os.path.expanduser(written)
        return Disk(self.base, path), path

    def locate(self, written: str, beside: Sequence[str] = ()) -> Located:
        return locate(*self.open(written), self.cache.digests, beside=beside)

    def collect(self, places: Sequence[str]) -> Located:
        """Plain files, from anywhere."""
        files, downloads = {}, []
        for written in places:
            store, path = self.open(written)
            if (file := store.fetch(path)) is None:
                raise InputError(f"{written} does not exist, or is not a file")
            require_content(written, file)
            files[os.path.basename(path)] = file
            if not isinstance(store, Disk):
                downloads.append(file)
        sums = {name: self.cache.digests.file(file) for name, file in files.items()}
        return Located(
            origin=", ".join(files), main=next(iter(files)), files=files, sha256=digest_of(sums), downloads=downloads
        )

    def hub_unless_local(self, written: str) -> str:
        """Like transformers, this takes ORG/NAME for a folder if there is one."""
        is_local = (self.base / written).exists() or written.endswith(WEIGHTS)
        return f"hf://{written}" if HUB_ID.fullmatch(written) and not is_local else written


def freshness_of(*, offline: bool, refresh: bool) -> Freshness:
    if offline and refresh:
        raise InputError("--offline and --refresh exclude each other")
    return "offline" if offline else "refresh" if refresh else "check"


class SourceFiles:
    """The files that a project's sources name. The Hub and S3 are asked about each once."""

    def __init__(self, project: Project, cache: Cache, freshness: Freshness = "check") -> None:
        self._project, self._cache, self._freshness = project, cache, freshness
        self._opened: dict[tuple[str, str], tuple[Store, str]] = {}
        self._located: dict[tuple[str, str], Located] = {}
        self._pinned: dict[tuple[str, str], str] = {}

    def identify(self, names: Sequence[str]) -> Project:
        """Enough for these models' keys. A commit on the Hub never changes, so its files can wait for `fetch`."""
        return self._gather(names, from_hub=self._freshness == "refresh")

    def fetch(self, names: Sequence[str]) -> Project:
        return self._gather(names, from_hub=True)

    def _gather(self, names: Sequence[str], *, from_hub: bool) -> Project:
        project = self._project
        for name in sorted({source for model in names for source in project.sources(model)}):
            for key in FILE_KEYS:
                if getattr(project.spec.sources[name], key) and (name, key) not in self._located:
                    with at(f"sources.{name}.{key}"):
                        self._locate(name, key, from_hub=from_hub)
        for name in sorted({model for chosen in names for model in project.involved(chosen)}):
            model = project.spec.models[name]
            if model.files and (name, "files") not in self._located:
                with at(f"models.{name}.files"):
                    self._located[name, "files"] = self._fetcher(model.source).collect(model.files)
        return dataclasses.replace(project, located=dict(self._located), pinned=dict(self._pinned))

    def _locate(self, name: str, key: str, *, from_hub: bool) -> None:
        if (name, key) not in self._opened:
            fetcher, written = self._fetcher(name), getattr(self._project.spec.sources[name], key)
            self._opened[name, key] = fetcher.open(
                fetcher.hub_unless_local(written) if key == "huggingface" else written
            )
        store, path = self._opened[name, key]
        if store.commits():
            self._pinned[name, key] = store.origin(path)
        if from_hub or not store.commits():
            beside = ["config.json"] * (key == "huggingface")
            self._located[name, key] = locate(store, path, self._cache.digests, beside=beside)

    def _fetcher(self, source: str | None) -> Fetcher:
        settings = self._project.spec.sources[source].s3 if source else S3()
        return Fetcher(self._project.folder, settings, self._cache, self._freshness)


def with_files(project: Project, names: Sequence[str], cache: Cache, freshness: Freshness = "check") -> Project:
    """The project, now with the files that these models' sources name."""
    return SourceFiles(project, cache, freshness).fetch(names)
