"""Reads and writes the cache that machines share, at TRITON_BUILDER_REMOTE_CACHE.

v1/files/SHA256                  artifacts, cases, lists of libraries, and what travels to Ray's nodes
v1/entries/KEY/TIME-ID.json      an entry's record and facts, written once its files are there

No file is ever changed, and each appears whole, so writers need no lock.
"""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from triton_builder.core.contract import Frozen
from triton_builder.core.errors import BuilderError, MachineError
from triton_builder.core.evidence import Evidence
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.store import Cache, Entry, entry_id
from triton_builder.system.digests import digest_file
from triton_builder.system.network import is_offline
from triton_builder.system.storage.remote import Remote
from triton_builder.system.storage.urls import open_remote

log = logging.getLogger(__name__)

URL, READ_ONLY = "TRITON_BUILDER_REMOTE_CACHE", "TRITON_BUILDER_REMOTE_CACHE_READ_ONLY"
FILES, ENTRIES = "v1/files", "v1/entries"
MOST_CANDIDATES = 200
PLAIN_PATH = re.compile(r"(?!\.\.?(/|$))[^/\0]+(/(?!\.\.?(/|$))[^/\0]+)*")


class Damaged(MachineError):
    pass


class Listing(Frozen):
    key: str
    record: Evidence
    own_facts: dict[str, str | None]
    # The digest of a file with the other facts. They are thousands, and the same after each edit of the user's code.
    libraries: str


class SharedCache:
    """The shared cache. Its methods raise on failure; a job that can do without it calls them under `optional`."""

    def __init__(self, url: str, local: Cache, *, read_only: bool = False) -> None:
        self.read_only = read_only
        self._url, self._local = url, local
        self._failure: BuilderError | None = None
        self._saw_damage = False  # then files are uploaded again, since a size does not show which others are damaged
        self._libraries: dict[str, dict[str, str | None]] = {}

    @classmethod
    def from_environment(cls, local: Cache) -> Self | None:
        read_only = os.environ.get(READ_ONLY, "").lower() not in ("", "0", "false", "no", "off")
        url = os.environ.get(URL)
        if not url or (is_offline() and "://" in url.removeprefix("file://")):
            return None
        return cls(url, local, read_only=read_only)

    @functools.cached_property
    def _opened(self) -> Remote:
        return open_remote(self._url)

    @property
    def remote(self) -> Remote:
        if self._failure:
            raise self._failure  # a server that does not answer is waited for once
        return self._opened

    @contextmanager
    def optional(self, *, writing: bool = False) -> Iterator[None]:
        try:
            yield
        except BuilderError as error:
            if not self._failure:
                action = "writing " if writing else ""
                log.warning("going on without %sthe shared cache: %s. %s", action, error.message, error.fix)
            if writing:
                self.read_only = True  # a full disk, or credentials that only read, still serve for restoring
            else:
                self._failure = error

    def restore(self, key: str, state: MachineState, *, download: bool = True) -> Entry[Evidence] | str | None:
        """Copies the newest entry that is valid here into the local cache, and returns it.

        Otherwise it returns why the nearest entry is not valid, or None if there is none.
        """
        changes = []
        for path, listing in self._listings(key):
            with self._skipping_damaged(path):
                if changed := state.first_change(listing.own_facts):
                    changes.append(changed)
                elif changed := state.first_change(self._facts(path, listing)):
                    changes.insert(0, changed)
                else:
                    return self._download(path, listing) if download else self._local_entry(path, listing)
        return f"the shared cache has a build, but {changes[0]} differs here" if changes else None

    def restore_for_container(self, key: str, state: MachineState) -> None:
        """Downloads the newest entry for each set of libraries, since only the container can check its own system."""
        seen = set()
        for path, listing in self._listings(key):
            if listing.libraries not in seen and not state.first_change(listing.own_facts):
                with self._skipping_damaged(path):
                    self._download(path, listing)
                    seen.add(listing.libraries)

    def take(self, key: str, identity: str) -> Entry[Evidence]:
        """Downloads the entry that a Ray node has just built or found valid."""
        for path, listing in self._listings(key, identity):
            with self._skipping_damaged(path):
                return self._download(path, listing)
        raise MachineError(
            f"a node has put its result into {self.remote}, and this machine does not find it there",
            f"{URL} must name a place that all machines share.",
        )

    def offer(self, entry: Entry[Evidence], state: MachineState, *, is_new: bool = False) -> bool:
        """Upload whatever the shared cache lacks of an entry. Returns whether that was anything."""
        if self.read_only:
            return False
        key, facts = entry.folder.parent.name, entry.facts()
        own = {fact: value for fact, value in facts.items() if state.is_users(fact)}
        libraries = json.dumps({fact: value for fact, value in facts.items() if fact not in own}).encode()
        listing = Listing(key=key, record=entry.record, own_facts=own, libraries=hashlib.sha256(libraries).hexdigest())
        sent = [self.put_file(entry.folder / file, digest) for file, digest in entry.record.files.items()]
        if self._lacks(listing.libraries, len(libraries)):
            self.remote.write(f"{FILES}/{listing.libraries}", libraries)
        listed = [_identity(name) for name in sorted(self.remote.names(f"{ENTRIES}/{key}"), reverse=True)]
        # What was just built comes first, even if it was there before, so that --no-cache displaces a stale entry.
        if entry.folder.name in (listed[:1] if is_new else listed):
            return any(sent)
        built_at = (entry.folder / "record.json").stat().st_mtime_ns
        path = f"{ENTRIES}/{key}/{built_at:020}-{entry.folder.name}.json"
        self.remote.write(path, listing.model_dump_json().encode())
        return True

    def put_file(self, file: Path, digest: str) -> bool:
        if is_new := self._lacks(digest, file.stat().st_size):
            self.remote.upload(file, f"{FILES}/{digest}")
        return is_new

    def get_file(self, digest: str, file: Path) -> None:
        if self.remote.size(_place_of(digest)) is None:
            raise Damaged(f"the file {digest[:12]} is missing")
        file.parent.mkdir(parents=True, exist_ok=True)
        self.remote.download(_place_of(digest), file)
        if digest_file(file) != digest:
            self._discard(_place_of(digest))
            raise Damaged(f"the file {digest[:12]} has another digest")

    def _lacks(self, digest: str, size: int) -> bool:
        return self._saw_damage or self.remote.size(f"{FILES}/{digest}") != size

    def _listings(self, key: str, identity: str | None = None) -> Iterator[tuple[str, Listing]]:
        names = [name for name in self.remote.names(f"{ENTRIES}/{key}") if identity in (None, _identity(name))]
        for name in sorted(filter(_identity, names), reverse=True)[:MOST_CANDIDATES]:
            path, listing = f"{ENTRIES}/{key}/{name}", None
            with self._skipping_damaged(path):
                listing = _parsed(self.remote.read(path), key)
            if listing:
                yield path, listing

    def _facts(self, path: str, listing: Listing) -> dict[str, str | None]:
        if listing.libraries not in self._libraries:
            with self._local.scratch() as scratch:
                self.get_file(listing.libraries, scratch / "libraries")
                self._libraries[listing.libraries] = json.loads((scratch / "libraries").read_bytes())
        facts = listing.own_facts | self._libraries[listing.libraries]
        if entry_id(listing.record, facts) != _identity(path):
            raise Damaged("its record or its facts were altered")
        return facts

    def _download(self, path: str, listing: Listing) -> Entry[Evidence]:
        facts = self._facts(path, listing)
        if (known := self._local_entry(path, listing)).is_intact(self._local.digests):
            return known
        with self._local.scratch() as scratch:
            for file, digest in listing.record.files.items():
                self.get_file(digest, scratch / "entry" / file)
            return self._local.models.store(listing.key, scratch / "entry", listing.record, facts)

    def _local_entry(self, path: str, listing: Listing) -> Entry[Evidence]:
        return Entry(self._local.models.folder / listing.key / _identity(path), listing.record)

    @contextmanager
    def _skipping_damaged(self, path: str) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            log.warning("passing over a damaged entry of the shared cache: %s", damage.message)
            self._saw_damage = True
            self._discard(path)

    def _discard(self, path: str) -> None:
        """Removes a damaged file, so that the next build can replace it."""
        if not self.read_only:
            with suppress(BuilderError):
                self.remote.remove(path)


def _identity(path: str) -> str:
    found = re.search(r"\d+-([0-9a-f]{32})\.json$", path)
    return found[1] if found else ""


def _place_of(digest: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise Damaged("it names a file by no digest")
    return f"{FILES}/{digest}"


def _parsed(content: bytes | None, key: str) -> Listing | None:
    """Parses and validates a listing. Returns None if another machine has just removed it."""
    try:
        listing = None if content is None else Listing.model_validate_json(content)
    except ValueError as error:
        raise Damaged("it cannot be read") from error
    if listing and (listing.key != key or not all(map(PLAIN_PATH.fullmatch, listing.record.files))):
        raise Damaged("it is another model's, or names a file outside its folder")
    return listing
