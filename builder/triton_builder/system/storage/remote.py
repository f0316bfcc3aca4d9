"""A place that several machines read and write: the shared cache, or the repository that a server polls."""

import re
from abc import ABC, abstractmethod
from pathlib import Path

SECRETS = re.compile(r"(?<=://)(?:[^/@]*:.*|[^/]*)@|\?.*")  # a password may have slashes


class Remote(ABC):
    """Paths are relative to its URL. A file appears whole or not at all. Any failure is a BuilderError."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __str__(self) -> str:
        """Without the password or the token that a URL may hold."""
        return SECRETS.sub("", self.url)

    def masked(self, message: str) -> str:
        """A library may quote any piece of a URL that it cannot parse."""
        message = message.replace(self.url, str(self))
        for secret in SECRETS.findall(self.url):
            for piece in re.findall(r"[^/:@?&=]{4,}", secret):
                message = message.replace(piece, "***")
        return message

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Of the files and folders in it. Nothing if there is no such folder."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """None if there is no such file."""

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
        """Make an empty file, unless there is one. Of several who try at once, one succeeds."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file, or a folder with all that it holds. It need not exist."""
