"""Fetches the files at a path or a URL to this machine."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.errors import InputError, needs_extra
from triton_builder.core.s3_settings import S3
from triton_builder.sources.checkpoints.layouts import WEIGHTS, Beside, locate, require_content
from triton_builder.system.cache.store import Cache
from triton_builder.system.digests import digest_of
from triton_builder.system.storage.hub import open_hub
from triton_builder.system.storage.located import Located
from triton_builder.system.storage.store import Disk, Downloads, Freshness, Store

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


@dataclass(frozen=True)
class Fetcher:
    base: Path  # of relative paths
    s3: S3
    cache: Cache
    freshness: Freshness = "check"

    def open(self, written: str) -> tuple[Store, str]:
        """Returns the store for a path or URL, and the path inside that store."""
        written, downloads = (
            written.rstrip("/") or written,
            Downloads(self.cache.downloads, self.cache.digests, self.freshness),
        )
        if written.startswith("hf://"):
            return open_hub(written, downloads)
        if written.startswith("s3://"):
            with needs_extra("s3", "an s3:// checkpoint"):
                from triton_builder.system.storage.s3_downloads import open_bucket
            return open_bucket(written, self.s3, self.base, downloads)
        if scheme := re.match(r"[a-z][a-z0-9+]+://", written):
            raise InputError(f"{scheme[0]} is not supported", "Give a local path, hf://ORG/NAME or s3://BUCKET/KEY.")
        path = os.path.expanduser(written)
        return Disk(self.base, path), path

    def locate(self, written: str) -> Located:
        return locate(*self.open(written), self.cache.digests)

    def collect(self, places: Sequence[str]) -> Located:
        """Fetches plain files from any mix of paths and URLs."""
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

    def some_of(self, written: str, fetch: Beside, what: str) -> Located:
        """Fetches some files of a folder or a Hub repository. `what` says what they are, if there are none."""
        store, folder = self.open(self.hub_unless_local(written))
        if not (files := fetch(store, folder)):
            raise InputError(f"{written} is not a folder with {what}")
        for name, file in files.items():
            require_content(store.origin(posixpath.join(folder, name)), file)
        return Located(
            origin=store.origin(folder),
            main=next(iter(files)),
            files=files,
            sha256=digest_of({name: self.cache.digests.file(file) for name, file in files.items()}),
            hub=store.commits(),
            downloads=[] if isinstance(store, Disk) else list(files.values()),
        )

    def hub_unless_local(self, written: str) -> str:
        """Turns ORG/NAME into an hf:// URL unless a local folder has that name, as transformers does."""
        is_local = (self.base / written).exists() or written.endswith(WEIGHTS)
        return f"hf://{written}" if HUB_ID.fullmatch(written) and not is_local else written


def freshness_of(*, offline: bool, refresh: bool) -> Freshness:
    if offline and refresh:
        raise InputError("--offline and --refresh exclude each other")
    return "offline" if offline else "refresh" if refresh else "check"
