"""Fetches hf://ORG/NAME[@REVISION][/PATH] into huggingface_hub's own cache, which other tools share."""

import json
import logging
import os
import re
import urllib.parse
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from triton_builder.core.errors import InputError, MachineError, needs_extra
from triton_builder.system.digests import digest_of
from triton_builder.system.files import write_atomically
from triton_builder.system.network import FETCH_FIRST, USE_LAST_DOWNLOAD
from triton_builder.system.storage.store import Downloads, Store, names_in

if TYPE_CHECKING:
    from triton_builder.system.storage.hub_client import HubClient

log = logging.getLogger(__name__)

URL = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?(?:/(.*))?")
COMMIT = re.compile(r"[0-9a-f]{40}")


def open_hub(url: str, downloads: Downloads) -> tuple[Store, str]:
    if not (found := URL.fullmatch(url)):
        raise InputError(
            f"'{url}' is not a place on the Hub", "Write hf://ORG/NAME, then @REVISION and /PATH if needed."
        )
    revision = urllib.parse.unquote(found[2] or "main")
    return Hub(found[1], revision, downloads), found[3] or ""


class Hub(Store):
    """One revision of a repository. A commit never changes, so its file list and digests are asked for once."""

    def __init__(self, repository: str, revision: str, downloads: Downloads) -> None:
        self._repository, self._revision = repository, revision
        self._downloads, self._freshness = downloads, downloads.freshness
        self._commit, self._files = self._look_up()

    @cached_property
    def _client(self) -> "HubClient":
        with needs_extra("huggingface", "a model on the Hub"):
            from triton_builder.system.storage.hub_client import HubClient
        return HubClient(self._repository)

    def _memo(self, commit: str, name: str) -> Path:
        place = [os.environ.get("HF_ENDPOINT"), self._repository, commit]
        return self._downloads.folder / digest_of(place)[:32] / name

    def _look_up(self) -> tuple[str, list[str]]:
        if self._freshness == "check":
            with suppress(OSError, ValueError):
                return self._revision, json.loads(self._memo(self._revision, "files.json").read_bytes())
        reason, client = "the build is offline", self._client
        if client.is_offline:
            self._freshness = "offline"
        if self._freshness != "offline":
            try:
                commit, names = client.look_up(self._revision)
            except MachineError as error:
                is_pinned = COMMIT.fullmatch(self._revision) and self._freshness != "refresh"
                if not is_pinned:
                    error.fix = error.fix or USE_LAST_DOWNLOAD
                    raise
                reason = error.message
            else:
                if not (listing := self._memo(commit, "files.json")).exists():
                    write_atomically(listing, json.dumps(names).encode())
                return commit, names
        downloaded = client.downloaded_commit(self._revision)
        if not (downloaded and (files := client.downloaded_files(downloaded))):
            raise MachineError(
                f"{self._repository}@{self._revision} has not been downloaded, and {reason}", FETCH_FIRST
            )
        self._freshness = "offline"
        return downloaded, files

    def names(self, folder: str) -> list[str]:
        return names_in(folder, self._files)

    def origin(self, path: str) -> str:
        return f"hf://{self._repository}@{self._commit}/{path}".rstrip("/")

    def commits(self) -> dict[str, str]:
        return {self._repository: self._commit}

    def fetch(self, path: str) -> Path | None:
        if path not in self._files:
            return None
        file = self._client.downloaded_file(self._commit, path)
        is_damaged = file is not None and not self._is_intact(path, file)
        if self._freshness == "offline":
            if is_damaged:
                raise MachineError(f"the downloaded {self.origin(path)} is damaged", "Build with the Hub in reach.")
            return file
        again = is_damaged or self._freshness == "refresh"
        if again or file is None:
            log.info("downloading %s from %s", path, self._repository)
            file = self._client.download(self._commit, path, again=again)
            if not self._is_intact(path, file):
                raise MachineError(f"{self.origin(path)} arrived damaged: its SHA-256 is not the Hub's", "Try again.")
        if self._client.downloaded_commit(self._revision) != self._commit:
            self._client.remember(self._revision)
        return file

    def _is_intact(self, path: str, file: Path) -> bool:
        """Checks a file against its ETag, which for a large file is its SHA-256. A file with no such ETag passes."""
        memo = self._memo(self._commit, f"{digest_of(path)[:32]}.etag")
        if not memo.exists() and self._freshness != "offline":
            with suppress(MachineError):
                write_atomically(memo, self._client.etag(self._commit, path).encode())
        etag = memo.read_text() if memo.exists() else ""
        return not re.fullmatch(r"[0-9a-f]{64}", etag) or self._downloads.digests.file(file) == etag
