"""Content digests, remembered between runs so that an untouched checkpoint is read once."""

import hashlib
import json
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from triton_builder.files import files_under, write_atomically

# Some file systems keep whole seconds, so a file this young could change again under the same timestamps.
SETTLED_NS = 2 * 10**9


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()


def digest_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Digests:
    def __init__(self, memo: Path) -> None:
        self._memo = memo
        self._changed = False
        try:
            self._known: dict[str, list[str]] = dict(json.loads(memo.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._known = {}

    def file(self, path: str | Path) -> str | None:
        """None for anything but a readable, regular file."""
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return None
            # Tools can set mtime back; nothing can set ctime.
            stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            known = self._known.get(str(path))
            if known and known[0] == stamp:
                return known[1]
            settled = time.time_ns() - status.st_ctime_ns > SETTLED_NS
            digest = digest_file(path)
        except OSError:
            return None
        if settled:
            self._known[str(path)] = [stamp, digest]
            self._changed = True
        return digest

    def tree(self, path: Path) -> str | None:
        """The digest of a file, or of all the files in a folder."""
        if not path.is_dir():
            return self.file(path)
        files = files_under(path).items()
        return digest_of({name: self.file(file) for name, file in files if "__pycache__" not in file.parts})

    def save(self) -> None:
        if self._changed:
            current = {path: known for path, known in self._known.items() if os.path.exists(path)}
            with suppress(OSError):  # the memo only saves time
                write_atomically(self._memo, json.dumps(current).encode())
