"""Defines storage that several machines read and write: the shared cache, or the repository that a server polls."""

import re
from abc import ABC, abstractmethod
from pathlib import Path

SECRETS = re.compile(r"(?<=://)(?:[^/@]*:.*|[^/]*)@|\?.*")  # a password may have slashes


class Remote(ABC):
    """Shared storage, with paths relative to its URL. Writes are atomic, and any failure is a BuilderError."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __str__(self) -> str:
        """Returns the URL without the password or token that it may hold."""
        return SECRETS.sub("", self.url)

    def masked(self, message: str) -> str:
        """Masks the URL's secrets in a message, since a library may quote any piece of a URL that it cannot parse."""
        message = message.replace(self.url, str(self))
        for secret in SECRETS.findall(self.url):
            for piece in re.findall(r"[^/:@?&=]{4,}", secret):
                message = message.replace(piece, "***")
        return message

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Returns the names of the files and folders in a folder, or none if it does not exist."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """Returns a file's size in bytes, or None if there is no such file."""

    @abstractmethod
    def read(self, path: str) -> bytes | None: ...

    @abstractmethod
    def download(self, path: str, file: Path) -> None: ...

    @abstractmethod
    def write(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def upload(self, file: Path, path: str) -> None: ...

    @abstractmethod
    def copy(self, source: str, path: str) -> None: ...

    @abstractmethod
    def claim(self, path: str) -> bool:
        """Creates an empty file unless it exists, and returns whether it did. Of concurrent callers, one succeeds."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file, or a folder with all that it holds. It need not exist."""
