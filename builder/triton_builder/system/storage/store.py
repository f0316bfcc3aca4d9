"""Defines the interface of a store of checkpoints, and implements it for the local disk."""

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
    """The folder where downloads are kept, and the policy for downloading them again."""

    folder: Path
    digests: Digests
    freshness: Freshness


class Store(ABC):
    """A place that holds checkpoints. Its paths are POSIX paths, with no slash at the end."""

    @abstractmethod
    def fetch(self, path: str) -> Path | None:
        """Returns a local copy of a file, or None if there is no such file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Lists a folder, with a slash after each sub-folder. Returns no names if it does not exist."""

    @abstractmethod
    def origin(self, path: str) -> str:
        """Returns the path as messages and manifests show it."""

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
        return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries)

    def origin(self, path: str) -> str:
        return os.path.relpath(path, self._private) if self._private else os.path.normpath(path)


def names_in(folder: str, files: Iterable[str]) -> list[str]:
    """Returns the direct entries of a folder, given a flat list of paths."""
    prefix = f"{folder}/" if folder else ""
    parts = (file.removeprefix(prefix).partition("/") for file in files if file.startswith(prefix))
    return sorted({name + slash for name, slash, _ in parts if name})
