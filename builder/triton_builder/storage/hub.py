"""hf://ORG/NAME[@REVISION][/PATH], through Hugging Face's own cache, which other tools share."""

import importlib
import json
import logging
import os
import re
import urllib.parse
from contextlib import suppress
from pathlib import Path
from typing import Any

from triton_builder.cache.digests import digest_of
from triton_builder.cache.store import Cache
from triton_builder.cache.watcher import hub_home
from triton_builder.errors import InputError, MachineError, needs_extra
from triton_builder.files import files_under, write_atomically
from triton_builder.storage.store import Freshness, Store, names_in

log = logging.getLogger(__name__)

URL = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?(?:/(.*))?")
SECONDS_TO_ANSWER = 10


def open_hub(url: str, cache: Cache, freshness: Freshness) -> tuple[Store, str]:
    if not (found := URL.fullmatch(url)):
        raise InputError(
            f"'{url}' is not a place on the Hub", "Write hf://ORG/NAME, then @REVISION and /PATH if needed."
        )
    revision = urllib.parse.unquote(found[2] or "main")
    return Hub(found[1], revision, cache, freshness), found[3] or ""


class Hub(Store):
    def __init__(self, repository: str, revision: str, cache: Cache, freshness: Freshness) -> None:
        self._repository, self._revision = repository, revision
        self._cache = cache
        is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
        self._freshness = "offline" if is_offline else freshness
        self._endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        downloads = Path(os.environ.get("HF_HUB_CACHE") or hub_home() / "hub").expanduser().absolute()
        self._cached = downloads / f"models--{repository.replace('/', '--')}"
        self._commit, self._files = self._look_up()

    def _listing_of(self, commit: str) -> Path:
        return (
            self._cache.folder / "downloads" / digest_of([self._endpoint, self._repository, commit])[:32] / "files.json"
        )

    def _ask_directly(self) -> tuple[str, list[str]] | None:
        """Importing the client would be half of an unchanged build. It gets its turn whenever this does not work."""
        import http.client
        import urllib.request

        revision = urllib.parse.quote(self._revision, safe="")
        with suppress(OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
            url = f"{self._endpoint}/api/models/{self._repository}/revision/{revision}"
            with urllib.request.urlopen(url, timeout=SECONDS_TO_ANSWER) as answer:
                info = json.load(answer)
            return info["sha"], [file["rfilename"] for file in info["siblings"]]
        return None

    def _look_up(self) -> tuple[str, list[str]]:
        if self._freshness == "check":
            with suppress(OSError, ValueError):  # a commit never changes, so a pinned one is asked about once
                return self._revision, json.loads(self._listing_of(self._revision).read_bytes())
        reason = "the build is offline"
        if self._freshness != "offline":
            try:
                place = self._endpoint, self._repository, self._revision
                commit, names = self._ask_directly() or _client().look_up(*place, SECONDS_TO_ANSWER)
                if not self._listing_of(commit).exists():
                    write_atomically(self._listing_of(commit), json.dumps(names).encode())
                return commit, names
            except MachineError as error:
                if self._freshness == "refresh":
                    raise
                reason = error.message
        commit = self._downloaded_commit()
        if not (files := files_under(self._cached / "snapshots" / commit)):
            raise MachineError(f"{self._repository}@{self._revision} has not been downloaded, and {reason}")
        if self._freshness != "offline":
            log.warning("%s. Using %s as it was last downloaded.", reason, self._repository)
        self._freshness = "offline"
        return commit, list(files)

    def _downloaded_commit(self) -> str:
        reference = self._cached / "refs" / self._revision
        return reference.read_text().strip() if reference.is_file() else self._revision

    def names(self, folder: str) -> list[str]:
        return names_in(folder, self._files)

    def origin(self, path: str) -> str:
        return f"hf://{self._repository}@{self._commit}/{path}".rstrip("/")

    def commits(self) -> dict[str, str]:
        return {self._repository: self._commit}

    def fetch(self, path: str) -> Path | None:
        if path not in self._files:
            return None
        file = self._cached / "snapshots" / self._commit / path
        damaged = file.is_file() and not self._is_intact(file)
        if self._freshness == "offline":
            if damaged:
                raise MachineError(f"the downloaded {self.origin(path)} is damaged", "Build with the Hub in reach.")
            return file
        again = damaged or self._freshness == "refresh"
        if again or not file.is_file() or self._downloaded_commit() != self._commit:
            log.info("downloading %s from %s", path, self._repository)
            # By the revision's name, which is what leaves a note of its commit for offline use.
            got = _client().download(
                self._endpoint, self._repository, self._revision, path, self._cached.parent, again=again
            )
            if got != file:
                raise MachineError(f"{self._repository}@{self._revision} changed during the download", "Try again.")
            if not self._is_intact(file):
                raise MachineError(f"{self.origin(path)} arrived damaged: its SHA-256 is not the Hub's", "Try again.")
        return file

    def _is_intact(self, file: Path) -> bool:
        """The Hub's cache names each large file after its SHA-256."""
        name = file.resolve().name
        return not re.fullmatch(r"[0-9a-f]{64}", name) or self._cache.digests.file(file) == name


def _client() -> Any:
    with needs_extra("huggingface", "a model on the Hub"):
        return importlib.import_module("triton_builder.storage.hub_client")
