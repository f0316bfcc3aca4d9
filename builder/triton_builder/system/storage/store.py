"""What every place that holds checkpoints can do, and the simplest of them, this machine's disk."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from triton_builder.system.digests import Digests

# check: ask whether a download is still current. refresh: download again. offline: ask nothing.
Freshness = Literal["check", "refresh", "offline"]


@dataclass(frozen=True)
class Downloads:
    """Where downloads are kept, and when they are made again."""

    folder: Path
    digests: Digests
    freshness: Freshness


class Store(ABC):
    """Paths are POSIX paths, with no slash at the end."""

    @abstractmethod
    def fetch(self, path: str) -> Path | None:
        """A local copy, or None if there is no such file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds, sub-folders with a slash at the end. Nothing if there is no such folder."""

    @abstractmethod
    def origin(self, path: str) -> str:
        """The path as messages and manifests give it."""

    def commits(self) -> dict[str, str]:
        return {}


class Disk(Store):
    def __init__(self, base: Path, written: str) -> None:
        self._base = base
        self._private = os.path.dirname(written) if os.path.isabs(written) else None

    def fetch(self, path: str) -> Path | None:
        return self._base / path if (self._base / path).is_file() else None

    def names(self, folder: str) -> list[str]:
        entries = (self._base / folder).iterdir() if (self._base / folder).is_dir() else ()
        return sorted(entry.name + "/" * entry.is_dir() for entry in entries)

    def origin(self, path: str) -> str:
        return os.path.relpath(path, self._private) if self._private else os.path.normpath(path)


def names_in(folder: str, files: Iterable[str]) -> list[str]:
    """One level of a flat list of paths."""
    prefix = f"{folder}/" if folder else ""
    parts = (file.removeprefix(prefix).partition("/") for file in files if file.startswith(prefix))
    return sorted({name + slash for name, slash, _ in parts if name})
