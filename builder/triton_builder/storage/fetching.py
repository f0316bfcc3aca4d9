"""From a checkpoint as the user wrote it to files on this machine."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_builder.cache.digests import digest_of
from triton_builder.cache.store import Cache
from triton_builder.errors import InputError, at, needs_extra
from triton_builder.spec.project import Project
from triton_builder.spec.schema import S3
from triton_builder.storage.hub import open_hub
from triton_builder.storage.layouts import WEIGHTS, locate, require_content
from triton_builder.storage.located import Located
from triton_builder.storage.store import Disk, Freshness, Store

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
                from triton_builder.storage.s3 import open_bucket
            return open_bucket(written, self.s3, self.base, self.cache, self.freshness)
        if scheme := re.match(r"[a-z][a-z0-9+]+://", written):
            raise InputError(f"{scheme[0]} is not supported", "Give a local path, hf://ORG/NAME or s3://BUCKET/KEY.")
        path = os.path.expanduser(written)
        return Disk(self.base, path), path

    def locate(self, written: str, beside: Sequence[str] = ()) -> Located:
        return locate(*self.open(written), self.cache.digests, beside=beside)

    def collect(self, places: Sequence[str]) -> Located:
        """Plain files, from anywhere."""
        files = {}
        for written in places:
            store, path = self.open(written)
            if (file := store.fetch(path)) is None:
                raise InputError(f"{written} does not exist, or is not a file")
            require_content(written, file)
            files[os.path.basename(path)] = file
        sums = {name: self.cache.digests.file(file) for name, file in files.items()}
        return Located(origin=", ".join(files), main=next(iter(files)), files=files, sha256=digest_of(sums))

    def hub_unless_local(self, written: str) -> str:
        """Like transformers, this takes ORG/NAME for a folder if there is one."""
        is_local = (self.base / written).exists() or written.endswith(WEIGHTS)
        return f"hf://{written}" if HUB_ID.fullmatch(written) and not is_local else written


def freshness_of(*, offline: bool, refresh: bool) -> Freshness:
    if offline and refresh:
        raise InputError("--offline and --refresh exclude each other")
    return "offline" if offline else "refresh" if refresh else "check"


def with_files(project: Project, names: Sequence[str], cache: Cache, freshness: Freshness = "check") -> Project:
    """The project, now with the files that these models' sources name."""
    located = {}
    for name in sorted({source for model in names for source in project.sources(model)}):
        source = project.spec.sources[name]
        fetcher = Fetcher(project.folder, source.s3, cache, freshness)
        if source.huggingface:
            with at(f"sources.{name}.huggingface"):
                place = fetcher.hub_unless_local(source.huggingface)
                located[name, "huggingface"] = fetcher.locate(place, beside=["config.json"])
        for key, written in (("nemo", source.nemo), ("checkpoint", source.checkpoint)):
            if written:
                with at(f"sources.{name}.{key}"):
                    located[name, key] = fetcher.locate(written)
    for name in sorted({model for chosen in names for model in project.involved(chosen)}):
        model = project.spec.models[name]
        if model.files:
            settings = project.spec.sources[model.source].s3 if model.source else S3()
            with at(f"models.{name}.files"):
                located[name, "files"] = Fetcher(project.folder, settings, cache, freshness).collect(model.files)
    return dataclasses.replace(project, located=located)
