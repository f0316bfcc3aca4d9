"""Computes content digests and remembers them between runs, so that an unchanged checkpoint is read once."""

import hashlib
import json
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from triton_builder.system.files import files_under, write_atomically

# A file this young could change again under the same timestamps. Some file systems keep only whole seconds.
SETTLED_NS, SETTLED_WHOLE_SECONDS_NS = 5 * 10**7, 2 * 10**9


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()


def digest_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Digests:
    def __init__(self, memo: Path) -> None:
        self._memo = memo
        self._known = self._remembered()
        self._learnt: dict[str, list[str]] = {}

    def _remembered(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._memo.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def file(self, path: str | Path) -> str | None:
        """Returns a file's SHA-256, or None for anything but a readable, regular file."""
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return None
            stamp = _stamp(status)
            known = self._known.get(str(path))
            if known and known[0] == stamp:
                return known[1]
            wait = SETTLED_NS if status.st_ctime_ns % 10**9 else SETTLED_WHOLE_SECONDS_NS
            settled = time.time_ns() - status.st_ctime_ns > wait
            digest = digest_file(path)
        except OSError:
            return None
        if settled:
            self._known[str(path)] = self._learnt[str(path)] = [stamp, digest]
        return digest

    def expect(self, path: Path, written: Path, digest: str) -> None:
        """Records the digest of `written`, a new file in a private folder, under the `path` that it will move to."""
        self._known[str(path)] = self._learnt[str(path)] = [_stamp(written.stat()), digest]

    def tree(self, path: Path) -> str | None:
        """Returns the digest of a file, or of all the files in a folder."""
        if not path.is_dir():
            return self.file(path)
        return digest_of({name: self.file(file) for name, file in files_under(path, without="__pycache__").items()})

    def save(self) -> None:
        if self._learnt:
            merged = self._remembered() | self._learnt  # a worker has saved its own meanwhile
            current = {path: known for path, known in merged.items() if os.path.exists(path)}
            with suppress(OSError):  # the memo only saves time
                write_atomically(self._memo, json.dumps(current).encode())


def _stamp(status: os.stat_result) -> str:
    """Returns a stamp that changes whenever the file does. It includes ctime, since tools can set mtime back."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
