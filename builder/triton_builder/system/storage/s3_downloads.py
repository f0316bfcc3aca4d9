"""Fetches s3://BUCKET/KEY into the cache's `downloads/`: one folder per URL, with the server's last answer about it."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from triton_builder.core.errors import MachineError
from triton_builder.core.s3_settings import S3
from triton_builder.system.digests import digest_of
from triton_builder.system.files import flush, write_atomically
from triton_builder.system.network import USE_LAST_DOWNLOAD
from triton_builder.system.storage.s3 import CHUNK, S3Remote
from triton_builder.system.storage.s3_client import Unreachable, bucket_and_key
from triton_builder.system.storage.store import Downloads, Store

log = logging.getLogger(__name__)

ATTEMPTS_WITHOUT_PROGRESS = 3


def open_bucket(url: str, settings: S3, base: Path, downloads: Downloads) -> tuple[Store, str]:
    bucket, key = bucket_and_key(url)
    return Bucket(bucket, settings, base, downloads), key


class Bucket(Store):
    def __init__(self, name: str, settings: S3, base: Path, downloads: Downloads) -> None:
        self._downloads, self._freshness, self._checks_etag = downloads, downloads.freshness, settings.verify_etag
        if self._offline:  # even the search for credentials could wait for a network
            settings = settings.model_copy(update={"anonymous": True})
        self._s3 = S3Remote(f"s3://{name}", settings, base)

    @property
    def _offline(self) -> bool:
        return self._freshness == "offline"

    def origin(self, path: str) -> str:
        return f"{self._s3.url}/{path}"

    def names(self, folder: str) -> list[str]:
        names: list[str] = self._ask(folder, "listing.json", lambda: self._s3.listing(folder))
        return names

    def fetch(self, path: str) -> Path | None:
        if not path or (head := self._ask(path, "head.json", lambda: self._head(path))) is None:
            return None
        folder = self._folder(path)
        # Named by its version, so that a build which is reading it never sees the next one.
        file = folder / f"{digest_of(head)[:32]}.object"
        with filelock.FileLock(folder / "lock"):
            if self._freshness == "refresh" or not self._is_intact(file):
                if self._offline:
                    raise MachineError(f"the cache has no whole copy of {self.origin(path)}", "Build with S3 in reach.")
                self._download(path, head, file)
        return file

    def _folder(self, path: str) -> Path:
        return self._downloads.folder / digest_of([self._s3.endpoint, self._s3.url.removeprefix("s3://"), path])[:32]

    def _ask(self, path: str, memory: str, question: Callable[[], Any]) -> Any:
        """Returns the server's answer and saves it. Offline, returns the saved answer."""
        kept = self._folder(path) / memory
        if not self._offline:
            try:
                answer = question()
                write_atomically(kept, json.dumps(answer).encode())
                return answer
            except Unreachable as error:
                if kept.exists():
                    error.fix = USE_LAST_DOWNLOAD
                raise
        if not kept.exists():
            raise MachineError(f"{self.origin(path)} has not been downloaded, and the build is offline")
        os.utime(kept)  # for `cache prune`
        return json.loads(kept.read_bytes())

    def _head(self, path: str) -> dict[str, Any] | None:
        if (head := self._s3.head(path)) is None:
            return None
        encrypted = head.get("ServerSideEncryption", "").startswith("aws:kms")  # then the ETag is no MD5
        return {"etag": head["ETag"], "size": head["ContentLength"], "encrypted": encrypted}

    def _is_intact(self, file: Path) -> bool:
        noted = file.with_suffix(".sha256")
        return noted.exists() and noted.read_text() == self._downloads.digests.file(file)

    def _download(self, path: str, head: dict[str, Any], file: Path) -> None:
        partial, url = file.with_suffix(".partial"), self.origin(path)
        if self._freshness == "refresh":
            partial.unlink(missing_ok=True)
        partial.touch()
        resumed = partial.stat().st_size
        if head["size"] - resumed > shutil.disk_usage(file.parent).free:
            fix = "Run triton-builder cache prune, or set TRITON_BUILDER_CACHE."
            raise MachineError(f"{url} has {head['size'] / 1e9:.3g} GB, more than the cache has room for", fix)
        log.info("%s %s", "resuming" if resumed else "downloading", url)
        self._complete(path, head, partial)
        if not self._matches(path, head, partial):
            partial.unlink()
            if resumed:
                return self._download(path, head, file)
            raise MachineError(
                f"{url} arrived damaged: it does not match its size and ETag",
                "Try again. If this server's ETags are not MD5 digests, set s3.verify_etag: false.",
            )
        flush(partial)
        partial.replace(file)
        write_atomically(file.with_suffix(".sha256"), str(self._downloads.digests.file(file)).encode())
        for other in file.parent.iterdir():
            if other.suffix in (".object", ".partial", ".sha256") and other.stem != file.stem:
                other.unlink()
        return None

    def _complete(self, path: str, head: dict[str, Any], partial: Path) -> None:
        failures = 0
        while (start := partial.stat().st_size) < head["size"]:
            try:
                self._append(path, head, partial, start)
                if partial.stat().st_size == start:
                    raise Unreachable(f"S3 sends nothing of {self.origin(path)}")
            except Unreachable as error:
                failures = failures + 1 if partial.stat().st_size == start else 0
                if failures == ATTEMPTS_WITHOUT_PROGRESS:
                    error.fix = "The next build resumes the download."
                    raise

    def _append(self, path: str, head: dict[str, Any], partial: Path, start: int) -> None:
        url = self.origin(path)
        with partial.open("ab") as stream:
            for chunk in self._s3.chunks(path, start, head["etag"]):
                stream.write(chunk)
                log.info("downloading %s: %d%%", url, 100 * stream.tell() // head["size"], extra={"update": True})

    def _matches(self, path: str, head: dict[str, Any], file: Path) -> bool:
        """Checks a file's size and ETag. An ETag is the object's MD5, or for N parts the MD5 of their MD5s and -N."""
        if file.stat().st_size != head["size"]:
            return False
        etag = re.fullmatch(r'"?([0-9a-f]{32})(?:-(\d+))?"?', head["etag"])
        if not etag or head["encrypted"] or not self._checks_etag:
            return True
        if not etag[2]:
            return next(_md5s(file, [head["size"]])).hex() == etag[1]

        def size_of(part: int) -> int:
            return int(self._s3.head(path, PartNumber=part)["ContentLength"])

        def fits(sizes: list[int]) -> bool:
            return hashlib.md5(b"".join(_md5s(file, sizes)), usedforsecurity=False).hexdigest() == etag[1]

        parts = int(etag[2])
        return fits([size_of(1)] * parts) or fits([size_of(part + 1) for part in range(parts)])


def _md5s(file: Path, sizes: list[int]) -> Iterator[bytes]:
    with file.open("rb") as stream:
        for left in sizes:
            md5 = hashlib.md5(usedforsecurity=False)
            while chunk := stream.read(min(left, CHUNK)):
                md5.update(chunk)
                left -= len(chunk)
            yield md5.digest()
